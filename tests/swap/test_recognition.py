"""A library's block gets its plan from what its code does. These blocks pose as a library's."""

import copy
import enum
import functools
import gc
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_kernels as tk
from transformer_kernels.engine.capture import parser, spellings

from ..support.models import Kernels, assert_same

pytestmark = pytest.mark.usefixtures("as_a_library")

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


def explained(module):
    tk.accelerate(module)(torch.randn(5, 8))
    return str(tk.explain(module))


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
    "length branch": lambda m, x: m.down(m.act(m.up(x))) if x.shape[0] > 10 else m.same(x),
    "value branch": lambda m, x: m.down(m.act(m.up(x))) if x.sum() < 1e9 else m.same(x),
    "far clamp": lambda m, x: m.down(m.act(m.up(x)).clamp(max=1e3)),
    "cut": lambda m, x: m.down(m.act(m.up(x)))[:100],
    "across tokens": lambda m, x: m.down(m.act(m.up(x - x.mean(0)))),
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
    assert "has no plan: " in explained(module)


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
    found = spellings.activation
    monkeypatch.setattr(spellings, "activation", lambda node: (x := found(node)) and (x[0], "relu"))
    module = block(FEED_FORWARDS["plain"])
    assert not fused_kernels(module, torch.randn(5, 8))["feed_forward_forward"]
    assert "another result" in explained(module)


def test_a_layer_that_cannot_be_read_runs_its_own_code(monkeypatch):
    monkeypatch.setattr(parser.Parser, "plan", lambda *_: 1 / 0)
    module = block(FEED_FORWARDS["plain"])
    assert fused_kernels(module, torch.randn(5, 8))["linear_forward"] == 2
    assert "ZeroDivisionError" in explained(module)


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


def assert_still_stock(stock, *args):
    """Twice, since the second call runs on whatever the first has bound."""
    fast = tk.accelerate(copy.deepcopy(stock))
    for _ in range(2):
        outs = [model(*copy.deepcopy(args)) for model in (fast, stock)]
        assert_same(*outs)
        grads = [
            torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
            for out, model in zip(outs, (fast, stock), strict=True)
        ]
        assert_same(*grads, atol=1e-4)


Kind = enum.Enum("Kind", {"ONE": 1.0, "TWO": 2.0})
SETTINGS = {
    "numpy": (np.float64, lambda m: m.factor),
    "array": (lambda x: np.array([x]), lambda m: m.factor[0]),
    "enum": (Kind, lambda m: 1.0 if m.factor == Kind.ONE else 2.0),
    "partial": (lambda x: functools.partial(math.hypot, x), lambda m: m.factor(0)),
    "nested": (
        lambda x: functools.reduce(lambda y, _: SimpleNamespace(inner=y), range(5), x),
        lambda m: m.factor.inner.inner.inner.inner.inner,
    ),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_blocks_with_other_settings_share_no_plan(monkeypatch, kind):
    make, read = SETTINGS[kind]
    monkeypatch.setitem(globals(), "_read", read)
    stock = block(lambda m, x: m.down(m.act(m.up(x))) * _read(m))  # noqa: F821
    for value in (1.0, 2.0):
        stock.factor = make(value)
        assert_still_stock(stock, torch.randn(5, 8))


def test_a_setting_that_is_changed_in_place_takes_effect():
    module, x = block(lambda m, x: m.down(m.act(m.up(x))) * m.factor.value), torch.randn(5, 8)
    module.factor = SimpleNamespace(value=1.0)
    before = tk.accelerate(module)(x)
    module.factor.value = 2.0
    assert_same(module(x), 2 * before)


def test_a_function_that_is_given_other_code_takes_effect(monkeypatch):
    """As IPython's autoreload does it."""
    stock, x = block(lambda m, x: m.down(_helper(m.up(x)))), torch.randn(5, 8)
    fast = tk.accelerate(copy.deepcopy(stock))
    before = fast(x)
    monkeypatch.setattr(_helper, "__code__", (lambda x: F.silu(x)).__code__)
    assert_same(fast(x), stock(x))
    assert not torch.allclose(fast(x), before)


def _attend(m, x, memory, mask=None):
    heads = [y.view(*y.shape[:2], 2, 4).transpose(1, 2) for y in (m.same(x), memory, memory)]
    return F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)


def _mlp(m, x):
    return m.down(m.act(m.up(x)))


def _adds_in_place(m, x):
    out = _mlp(m, x)
    out += x
    return F.dropout(out, 0.0)


def _windowed(m, x):
    length = x.shape[1]
    scores = (m.same(x) @ x.mT).masked_fill(m.earlier.triu(-8)[:length, :length] == 0, -math.inf)
    return scores.softmax(-1) @ x


def _indexed(m, x):
    return _mlp(m, x) * (2 if m.layer_idx in {1, 3} else 1)


def _prunes(m, x):
    m.up.weight.data.mul_(0.5)
    return _mlp(m, x)


def _counts(m, x):
    m.earlier.add_(1)
    return _mlp(m, x) * m.earlier[0, 0]


def _registers(m, x):
    m.register_buffer("earlier", m.earlier + 1)
    return _mlp(m, x) * m.earlier[0, 0]


SMALL_SAMPLES_MISLEAD = {
    "write through data": _prunes,
    "counter": _counts,
    "new buffer": _registers,
    "pieces": lambda m, x: torch.cat([_attend(m, y, y) for y in x.split(16, dim=1)], 1),
    "window": _windowed,
    "index in a set": _indexed,
    "in place": _adds_in_place,
}


@pytest.mark.parametrize("kind", SMALL_SAMPLES_MISLEAD)
def test_what_a_small_sample_does_not_show(kind):
    stock = block(SMALL_SAMPLES_MISLEAD[kind])
    stock.register_buffer("earlier", torch.ones(40, 40).tril())
    stock.layer_idx = 1
    assert_still_stock(stock, torch.randn(3, 40, 8))


AROUND_A_CHILD = {
    "clone": (lambda m, x: x + _mlp(m, m.norm(x.clone())), lambda x, out: x.mul_(2)),
    "cast": (lambda m, x: _mlp(m, (x + m.norm(x)).to(x.dtype)), lambda x, out: out.double()),
    "contiguous": (
        lambda m, x: _mlp(m, m.norm(x.contiguous())),
        lambda x, out: out + x.view(-1)[0],
    ),
}


@pytest.mark.parametrize("kind", AROUND_A_CHILD)
def test_what_does_nothing_to_a_sample_may_matter_to_a_called_child(kind):
    forward, edit = AROUND_A_CHILD[kind]
    stock = block(forward)
    stock.norm.register_forward_hook(lambda module, args, out: edit(args[0], out))
    fast = tk.accelerate(copy.deepcopy(stock))
    for _ in range(2):  # the first call shows what the child returns
        x = torch.randn(6, 3, 8).transpose(0, 1)
        with Kernels() as kernels:
            assert_same(fast(x.clone()), stock(x))
    assert kernels.calls["feed_forward_forward"]


def test_an_axis_that_is_squeezed_only_for_a_single_query():
    stock = block(lambda m, x, memory: _mlp(m, _attend(m, x, memory)).squeeze(1))
    assert_still_stock(stock, torch.randn(3, 1, 8), torch.randn(3, 9, 8))


def test_a_larger_mask_that_is_cut_to_the_length():
    stock = block(lambda m, x, mask: _attend(m, x, x, mask[:, :, : x.size(1), : x.size(1)]))
    assert_still_stock(stock, torch.randn(3, 6, 8), torch.ones(1, 1, 9, 9).tril().bool())


def test_reading_draws_nothing_from_the_users_generators():
    noises = [lambda: torch.normal(0.0, 1.0, (12,)), lambda: np.random.rand() + 1]
    for noise in noises:
        stock, outs = block(lambda m, x, noise=noise: m.down(m.act(m.up(x)) * noise())), []
        for model in (stock, tk.accelerate(copy.deepcopy(stock))):
            torch.manual_seed(1), np.random.seed(1)
            outs.append([model(torch.ones(5, 8)) for _ in range(2)])
        assert_same(*outs)


def test_reading_leaves_no_copy_of_a_buffer():
    module = tk.accelerate(block(_mlp))
    module.register_buffer("bank", torch.ones(211, 223))
    gc.disable()
    try:
        module(torch.randn(5, 8))
        assert sum(type(x) is torch.Tensor and x.shape == (211, 223) for x in gc.get_objects()) == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(3, 6), (3, 1), (1, 6)], ids=str)
def test_an_argument_that_broadcasts(shape):
    stock = block(lambda m, x, given: _mlp(m, m.norm(x + m.down(given))))
    assert_still_stock(stock, torch.randn(3, 6, 8), torch.randn(*shape, 12))


@pytest.mark.parametrize("batches", [(3, 3), (3, 1), (1, 3)], ids=str)
def test_a_memory_that_broadcasts(batches):
    stock = block(lambda m, x, memory: _mlp(m, _attend(m, x, memory)))
    assert_still_stock(stock, torch.randn(batches[0], 6, 8), torch.randn(batches[1], 9, 8))


def test_a_mask_that_is_only_rather_low_keeps_its_value():
    stock = block(lambda m, x, mask: _attend(m, x, x, torch.where(mask, m.shift, -1e4)))
    stock.register_buffer("shift", torch.zeros(1))
    mask = torch.rand(3, 1, 6, 6) < 0.5
    mask[0] = False
    fast, x = tk.accelerate(copy.deepcopy(stock)), torch.randn(3, 6, 8)
    assert_same(fast(x, mask), stock(x, mask), atol=5e-3)  # as sharp as float32 is at 10,000


def test_true_and_one_are_other_calls():
    stock = block(lambda m, x, flag: _mlp(m, x) * (2 if flag is True else 1))
    fast, x = tk.accelerate(copy.deepcopy(stock)), torch.randn(5, 8)
    assert_same(*([model(x, flag) for flag in (True, 1)] for model in (fast, stock)))
