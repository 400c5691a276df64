"""A block's plan comes from what its code does. Code that one run could misread is left alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_kernels as tk
from transformer_kernels.swap.record import parser

from ..support.models import Kernels, assert_same

USE_RELU = False


def block(forward):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gate, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
            self.same, self.act, self.drop = nn.Linear(8, 8), nn.SiLU(), nn.Dropout(1.0)
            self.norm, self.rms, self.factor = nn.LayerNorm(8), nn.RMSNorm(8), 0.5

    Block.forward = forward
    return Block()


def fused_kernels(module, /, *args, **kwargs):
    fast = tk.accelerate(copy.deepcopy(module))
    with torch.no_grad():
        with Kernels() as kernels, tk.backend("native"):
            out = fast(*args, **kwargs)
        assert_same(out, module(*args, **kwargs))
    return kernels.calls


FEED_FORWARDS = {
    "plain": lambda m, x: m.down(m.act(m.up(x))),
    "function": lambda m, x: m.down(F.gelu(m.up(x), approximate="tanh")),
    "relu": lambda m, x: m.down(torch.relu(m.up(x))),
    "gated": lambda m, x: m.down(m.act(m.gate(x)) * m.up(x)),
    "gate last": lambda m, x: m.down(m.up(x) * m.act(m.gate(x))),
    "hidden dropout": lambda m, x: m.down(m.drop(m.act(m.up(x)))),
    "output dropout": lambda m, x: m.drop(m.down(m.act(m.up(x)))),
    "post-norm": lambda m, x: m.norm(x + m.drop(m.down(m.act(m.up(x))))),
    "mode branch": lambda m, x: m.down(m.act(m.up(x) if m.training else m.gate(x))),
    "post-RMS": lambda m, x: m.rms(m.down(m.act(m.up(x))) + x),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", FEED_FORWARDS)
def test_feed_forwards_are_fused_with_their_dropout_in_place(kind, training):
    """A rate of 1 makes dropout exact, so its position shows."""
    module = block(FEED_FORWARDS[kind]).train(training)
    assert fused_kernels(module, torch.randn(5, 8))["feed_forward_forward"] == 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("residual_shape", [(5, 8), (8,), (3, 5, 8)], ids=str)
def test_residual_norm(training, residual_shape):
    module = block(lambda m, x, skip: m.norm(m.drop(m.same(x)) + skip)).train(training)
    assert fused_kernels(module, torch.randn(5, 8), skip=torch.randn(residual_shape))


def test_sequential_is_fused_until_it_changes():
    stock = nn.Sequential(nn.Linear(8, 9), nn.GELU(), nn.Linear(9, 3))
    x = torch.randn(5, 8)
    assert fused_kernels(stock, x)["feed_forward_forward"] == 1
    fast = tk.accelerate(copy.deepcopy(stock))
    assert_same(fast[:2](x), stock[:2](x))
    assert_same(fast.append(nn.Tanh())(x), stock(x).tanh())


def _writes(m, x):
    m.last = m.up(x)
    return m.down(m.act(m.last))


def _helper(x):
    return F.relu(x) if USE_RELU else F.gelu(x)


LOOKALIKES = {
    "length branch": lambda m, x: m.down(m.act(m.up(x))) if x.shape[0] < 100 else m.same(x),
    "value branch": lambda m, x: m.down(m.act(m.up(x))) if x.sum() < 1e9 else m.same(x),
    "far clamp": lambda m, x: m.down(m.act(m.up(x)).clamp(max=1e3)),
    "cut": lambda m, x: m.down(m.act(m.up(x)))[:100],
    "across tokens": lambda m, x: m.down(m.act(m.up(x - x.mean(0)))),
    "type branch": lambda m, x: (
        m.same(x) if isinstance(x, torch.Tensor) else m.down(m.act(m.up(x)))
    ),
    "scaled": lambda m, x: m.down(m.act(m.up(x)) * m.factor),
    "constant": lambda m, x: m.down(m.act(m.up(x)) * 2),
    "unknown activation": lambda m, x: m.down(torch.tanh(m.up(x))),
    "dropout first": lambda m, x: m.down(m.act(m.drop(m.up(x)))),
    "writes": _writes,
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_lookalikes_keep_their_own_code(kind):
    module = block(LOOKALIKES[kind])
    kernels = fused_kernels(module, torch.randn(5, 8))
    assert kernels["linear_forward"] and not kernels["feed_forward_forward"]
    assert "has no plan: " in str(tk.explain(tk.accelerate(module)))


def test_attributes_written_by_a_forward_reach_the_module():
    module = tk.accelerate(block(_writes))
    module(torch.randn(5, 8))
    assert module.last.shape == (5, 12)


def test_a_global_that_a_helper_tests_is_guarded(monkeypatch):
    stock = block(lambda m, x: m.down(_helper(m.up(x))))
    fast, x = tk.accelerate(copy.deepcopy(stock)), torch.randn(5, 8)
    for value in (False, True, False):
        monkeypatch.setitem(globals(), "USE_RELU", value)
        with Kernels() as kernels:
            assert_same(fast(x), stock(x))
        assert kernels.calls["feed_forward_forward"] == 1


def test_a_plan_that_computes_something_else_is_refused(monkeypatch):
    found = parser._activation
    monkeypatch.setattr(parser, "_activation", lambda node: (x := found(node)) and (x[0], "relu"))
    module = block(FEED_FORWARDS["plain"])
    assert not fused_kernels(module, torch.randn(5, 8))["feed_forward_forward"]
    assert "another result" in str(tk.explain(tk.accelerate(module)))


def test_a_layer_that_cannot_be_read_runs_its_own_code(monkeypatch):
    monkeypatch.setattr(parser.Parser, "plan", lambda *_: 1 / 0)
    module = block(FEED_FORWARDS["plain"])
    assert fused_kernels(module, torch.randn(5, 8))["linear_forward"] == 2
    assert "ZeroDivisionError" in str(tk.explain(tk.accelerate(module)))


def test_reading_a_layer_calls_no_hook_and_draws_no_random_number():
    module, calls = tk.accelerate(block(FEED_FORWARDS["post-norm"])), []
    for part in (module, module.norm):
        part.register_forward_hook(lambda part, *_: calls.append(part))
    x, module.drop.p = torch.randn(5, 8), 0.5
    outs = []
    for _ in range(2):  # the first call reads it
        torch.manual_seed(1)
        outs.append(module(x))
    assert torch.equal(*outs) and calls == [module.norm, module] * 2


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm((5, 8)), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8)],
    ids=str,
)
def test_norms(norm):
    assert fused_kernels(norm, torch.randn(2, 5, 8))["add_norm_forward"] == 1


def _stores_a_child(m, x):
    m.last = m.same
    return m.same(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.same(x) if type(m.same) is nn.Linear else x,
        lambda m, x: m.same(x) * {m.same: 2}[m._modules["same"]],
        lambda m, x: m.same(x.to(m.same.weight.dtype)),
        _stores_a_child,
    ],
)
def test_code_that_inspects_a_child_sees_the_real_one(forward):
    stock = block(forward)
    fast, x = tk.accelerate(copy.deepcopy(stock)), torch.randn(5, 8)
    assert_same(fast(x), stock(x))
    assert getattr(fast, "last", fast.same) is fast.same


def test_a_discarded_in_place_call_still_happens():
    module = tk.accelerate(block(lambda m, x: (m.up(x), m.act(x), m.down(m.act(m.up(x))))[2]))
    module.act.inplace = True
    x = torch.randn(5, 8)
    expected = F.silu(x)
    with torch.no_grad():
        module(x)
    assert torch.equal(x, expected)


def test_keywords_may_have_any_name():
    module = block(lambda m, x, module, stock: m.same(x) * module * stock)
    assert fused_kernels(module, torch.randn(5, 8), module=2, stock=3)


def test_layers_that_the_kernels_do_not_take():
    stock = block(lambda m, x: m.up(x) + m.gate(x.cfloat()).real)
    stock.gate = nn.Linear(8, 12, dtype=torch.cfloat)
    stock.up.bias = nn.Parameter(torch.ones(1))
    x = torch.randn(5, 8)
    with tk.backend("native"):
        assert_same(tk.accelerate(copy.deepcopy(stock))(x), stock(x))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x)


class Registered(Plain):
    def __init_subclass__(cls, *, name):
        raise AssertionError("a subclass was made")


class OldStyle(Plain):
    def forward(self, x):
        return self.layer(super(self.__class__, self).forward(x))


class Named(Plain):
    def forward(self, x):
        return super().forward(x) * len(type(self).__name__ + self.__class__.__name__)


@pytest.mark.filterwarnings("ignore:.*nothing to swap")
@pytest.mark.parametrize(
    ("cls", "kernels"), [(Plain, 1), (Named, 1), (Registered, 0), (OldStyle, 0)]
)
def test_classes_that_cannot_take_a_subclass_are_left(cls, kernels):
    assert fused_kernels(cls(), torch.randn(5, 8))["linear_forward"] == kernels


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "convert", [torch.fx.symbolic_trace, torch.jit.script], ids=["fx", "script"]
)
def test_tracers_still_work(convert):
    stock = nn.Sequential(Plain(), nn.LayerNorm(8), nn.Dropout()).eval()
    x = torch.randn(5, 8)
    assert_same(convert(tk.accelerate(copy.deepcopy(stock)))(x), stock(x))
