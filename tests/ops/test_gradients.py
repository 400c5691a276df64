"""What every backward pass promises. The op tests hold the gradients' values to the rule."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk
from transformer_kernels.backends import ops
from transformer_kernels.bench.memory import saved_bytes
from transformer_kernels.check import baselines

from ..support.accuracy import check_op, place
from ..support.layouts import reversed_dimensions
from ..support.models import Kernels
from ..support.routes import leave_to_torch
from .test_attention import heads
from .test_cross_entropy import head
from .test_feed_forward import block
from .test_linear import layer
from .test_moe import mixture
from .test_norm import WITH_RESIDUAL, operands
from .test_packed_attention import packed
from .test_projections import three_layers
from .test_rotary import embedding

F32 = torch.float32
# Each op's family, and arguments of about `n` tokens that use most of its options.
CALLS = {
    "attention": lambda dtype, n: (
        heads(dtype, n, n + 3, 16, batch=2, count=2, key_count=1)
        | {"bias": torch.randn(1, 2, n, n + 3).to(dtype), "is_causal": True, "enable_gqa": True}
        | {"query": torch.randn(2, n, 2, 16).to(dtype).transpose(1, 2)}  # as a model has it
    ),
    "packed_attention": lambda dtype, n: (
        packed(dtype, [n - 4, 4]) | {"sinks": torch.randn(2).to(dtype)}
    ),
    "add_norm": lambda dtype, n: operands(dtype, n, 40, names=WITH_RESIDUAL),
    "layer_norm": lambda dtype, n: operands(dtype, n, 40) | {"normalized_shape": (40,)},
    "rms_norm": lambda dtype, n: (
        operands(dtype, n, 40, names=("input", "weight")) | {"normalized_shape": (40,), "eps": 1e-6}
    ),
    "feed_forward": lambda dtype, n: block(dtype, (n,), 16, 40, gated=True),
    "moe_feed_forward": lambda dtype, n: mixture(dtype, (n,), 16, 12, gate="concatenated"),
    "rotary": lambda dtype, n: (
        embedding(dtype, n, with_key=False) | {"query_weight": torch.randn(16).to(dtype)}
    ),
    "linear": lambda dtype, n: layer(dtype, n, 16, 24),
    "project_qkv": lambda dtype, n: three_layers(dtype, (n,)),
    "linear_cross_entropy": lambda dtype, n: head(dtype, (n,)),
    "linear_log_probs": lambda dtype, n: (
        head(dtype, (n,)) | {"temperature": 0.7, "return_entropy": True}
    ),
}
DROPS = ("attention", "packed_attention", "add_norm", "feed_forward")
FAMILY = {
    "project_qkv": "projections",
    "moe_feed_forward": "moe",
    "packed_attention": "attention",
    "linear_cross_entropy": "cross_entropy",
    "linear_log_probs": "cross_entropy",
}
FAMILY |= dict.fromkeys(("add_norm", "layer_norm", "rms_norm"), "norm")
each_op = pytest.mark.parametrize("op", CALLS)


def call(op, device, dtype=F32, tokens=9, dropout=True):
    """A function of the op's floating-point operands, and those."""
    arguments = {key: place(x, device) for key, x in CALLS[op](dtype, tokens).items()}
    arguments |= {"dropout_p": 0.25} if dropout and op in DROPS else {}
    names = [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]

    def function(*leaves):
        out = getattr(tk.functional, op)(**arguments | dict(zip(names, leaves, strict=True)))
        return torch.cat(out, dim=-1) if isinstance(out, tuple) else out

    return function, [arguments[name].requires_grad_() for name in names]


def seeded_gradients(function, leaves):
    torch.manual_seed(3)
    return torch.autograd.grad(function(*leaves).float().square().sum(), leaves)


def on_every_backend(op):
    """Makes a class of the tests below for one op, on each backend of its family."""

    @pytest.mark.family(FAMILY.get(op, op))
    class Tests:
        def test_each_operand_alone(self, backend):
            arguments = CALLS[op](F32, 9)
            names = {
                k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
            }
            for name in sorted(names):
                check_op(backend, op, frozen=names - {name}, **arguments)

        @pytest.mark.parametrize(
            "upstream",
            [lambda g: g.flatten()[-1].expand(g.shape), reversed_dimensions],
            ids=["as from sum", "transposed"],
        )
        def test_upstream_gradient_of_any_strides(self, backend, upstream):
            check_op(backend, op, upstream=upstream, **CALLS[op](F32, 9))

        @pytest.mark.real_speed
        def test_results_repeat_bit_for_bit(self, backend):
            function, leaves = call(op, backend.device, torch.bfloat16, 300)
            first = seeded_gradients(function, leaves)
            for _ in range(3):
                assert all(map(torch.equal, seeded_gradients(function, leaves), first))

    return Tests


for _op in CALLS:
    globals()[f"Test_{_op}"] = on_every_backend(_op)


class Produced(TorchDispatchMode):
    """The sizes of what our ops return."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if op.namespace == "transformer_kernels":
            self.sizes += [
                x.numel() for x in (out if isinstance(out, tuple) else [out]) if x.numel()
            ]
        return out


@pytest.mark.parametrize(
    ("op", "most"), [("attention", 1), ("add_norm", 1), ("feed_forward", 3), ("linear", 1)]
)
def test_no_gradient_is_computed_for_a_frozen_input(op, most):
    function, (first, *others) = call(op, "cpu")
    out = function(first, *(x.detach() for x in others))
    with Produced() as produced:
        out.backward(torch.ones_like(out))
    assert len(produced.sizes) == most


@pytest.mark.parametrize(
    ("op", "floats_per_token"),
    [("attention", 2 * 2 * (16 + 2)), ("add_norm", 40), ("feed_forward", 2 * 40)],
)
def test_little_is_saved_beyond_the_operands(device, op, floats_per_token):
    function, leaves = call(op, device, tokens=50)
    seed_bytes = 8
    with tk.backend("native"):
        assert (
            saved_bytes(lambda: function(*leaves), leaves) == 50 * 4 * floats_per_token + seed_bytes
        )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("op", DROPS)
def test_dropout_replays_under_checkpointing(device, op, reentrant):
    function, leaves = call(op, device)
    with tk.backend("native"):
        expected = seeded_gradients(function, leaves)
        torch.manual_seed(3)
        checkpoint(function, *leaves, use_reentrant=reentrant).square().sum().backward()
    assert all(torch.equal(x.grad, grad) for x, grad in zip(leaves, expected, strict=True))


def test_auto_keeps_dropout_and_deterministic_runs_on_our_kernels(device, monkeypatch):
    leave_to_torch(monkeypatch, F32, ["attention"])
    tensors = {k: x.to(device).requires_grad_() for k, x in heads(F32, 2, 9).items()}
    with Kernels() as kernels:
        tk.functional.attention(**tensors)
        assert not kernels.calls  # so torch's kernel is the usual route for this call
        tk.functional.attention(**tensors, dropout_p=0.1)
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            tk.functional.attention(**tensors).sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
    assert kernels.calls == {"attention_forward": 2, "attention_backward": 1}


def second_order(function, leaves):
    torch.manual_seed(3)
    grads = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)


@each_op
def test_double_backward(device, op):
    function, leaves = call(op, device)
    with tk.backend("native"):
        ours = second_order(function, leaves)
    with tk.backend("reference"):
        expected = second_order(function, leaves)
    for x, y in zip(ours, expected, strict=True):
        assert (x - y).norm() <= 1e-4 * y.norm() + 1e-4


def test_double_backward_of_self_attention_on_one_tensor():
    x = [torch.randn(1, 1, 5, 8, requires_grad=True)]
    ours = second_order(lambda x: tk.functional.attention(x, x, x), x)
    expected = second_order(lambda x: tk.reference.attention(x, x, x), x)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3)


@each_op
def test_torch_func(device, op):
    function, leaves = call(op, device, dropout=False)
    first, *others = (x.detach() for x in leaves)
    total = lambda x: function(x, *others).square().sum()  # noqa: E731
    expected = seeded_gradients(function, leaves)[0]
    close = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(torch.func.grad(total)(first), expected, **close)
    batched = torch.vmap(torch.func.grad(total))(first.expand(2, *first.shape))
    torch.testing.assert_close(batched[1], expected, **close)
    slope = torch.func.jvp(total, (first,), (expected,))[1]
    torch.testing.assert_close(slope, expected.square().sum(), **close)


@pytest.mark.slow
@each_op
def test_forward_mode_on_dual_tensors(device, op):
    function, leaves = call(op, device, dropout=False)
    expected = seeded_gradients(function, leaves)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x.detach(), t) for x, t in zip(leaves, expected, strict=True)]
        slope = forward_ad.unpack_dual(function(*duals).square().sum()).tangent
    torch.testing.assert_close(slope, sum(x.square().sum() for x in expected), rtol=1e-3, atol=0)


def test_a_backward_op_is_not_taken_for_a_constant():
    x = torch.randn(3, 8, requires_grad=True)
    grad = ops.add_norm_backward(x, None, x, *[None] * 4, 1e-5, False, 0.0, 1.0, 0.0, "float32", 1)[
        0
    ]
    with pytest.raises(RuntimeError, match="has no derivative"):
        grad.sum().backward()


@pytest.mark.family("norm")
@pytest.mark.parametrize("used", [0, 1])
def test_one_of_add_norms_two_results_unused(backend, used):
    tensors = {
        k: x.to(backend.device).requires_grad_() for k, x in CALLS["add_norm"](F32, 5).items()
    }
    ours, theirs = (
        seeded_gradients(
            lambda *_, f=f: f.add_norm(**tensors, dropout_p=0.2, return_sum=True)[used],
            [tensors["input"], tensors["residual"]],
        )
        for f in (tk.functional, baselines)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.family("dropout")
def test_dropout_alone(backend, dtype):
    x = torch.randn(3, 5, 301).to(dtype).transpose(0, 1).requires_grad_()
    results = []
    for mode in ("native", "reference"):
        with tk.backend(mode):
            torch.manual_seed(0)
            out = tk.functional.dropout(x, 0.3)
            results.append((out, *torch.autograd.grad(out, x, x.detach())))
    assert all(map(torch.equal, *results))
