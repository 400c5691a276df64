"""What every op promises about the tensors it is given, wherever they lie and however few."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.check import baselines

from ..support.accuracy import assert_accurate, differentiate, place
from ..support.backends import BACKENDS
from ..support.layouts import at_odd_address, far_apart, from_element_one
from .test_attention import heads
from .test_feed_forward import block
from .test_gradients import CALLS, F32, FAMILY, call
from .test_linear import layer
from .test_moe import mixture
from .test_norm import WITH_RESIDUAL, operands
from .test_packed_attention import packed

NO_TOKENS = {
    "attention": lambda: heads(F32, 4, batch=0) | {"bias": torch.randn(4, 4)},
    "packed_attention": lambda: packed(F32, [0, 0]),
    "add_norm": lambda: operands(F32, 2, 0, 64, names=WITH_RESIDUAL),
    "layer_norm": lambda: operands(F32, 2, 0, 64) | {"normalized_shape": (64,)},
    "rms_norm": lambda: (
        operands(F32, 2, 0, 64, names=("input", "weight")) | {"normalized_shape": (64,)}
    ),
    "feed_forward": lambda: block(F32, (2, 0), 64, 8, gated=True),
    "moe_feed_forward": lambda: mixture(F32, (2, 0)),
    "linear": lambda: layer(F32, 0, 64, 8),
}


def laid_out(arguments, layout):
    return {key: layout(x) if torch.is_tensor(x) else x for key, x in arguments.items()}


def assert_layout_changes_nothing(op, arguments, layout, device):
    """`check_op` copies its operands' storage, which would undo these layouts."""
    arguments = laid_out(arguments, lambda x: x.to(device))
    wide = laid_out(arguments, lambda x: x.double() if x.is_floating_point() else x)
    ours = differentiate(getattr(tk.functional, op), laid_out(arguments, layout), upstream=layout)
    usual = differentiate(getattr(tk.functional, op), arguments)
    for key, exact in differentiate(getattr(tk.reference, op), wide).items():
        assert_accurate(ours[key].clone(), usual[key], exact, key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "name"),
    [
        (op, name)
        for op in CALLS
        for name, backend in BACKENDS.items()
        # These run in another process, and would be sent the whole buffer.
        if FAMILY.get(op, op) in backend.families
        and name not in ("sanitized", "neon", "cuda_fibers")
    ],
)
def test_offsets_past_32_bits(op, name):
    with BACKENDS[name].active() as backend:
        assert_layout_changes_nothing(op, CALLS[op](torch.float16, 9), far_apart(), backend.device)


def on_every_backend(op):
    @pytest.mark.family(FAMILY.get(op, op))
    class Tests:
        @pytest.mark.real_speed
        @pytest.mark.parametrize("tokens", [5, 40])
        def test_at_an_odd_address(self, backend, dtype, tokens):
            # A GPU's tensor is at least aligned to its element.
            layout = at_odd_address if backend.device == "cpu" else from_element_one
            assert_layout_changes_nothing(op, CALLS[op](dtype, tokens), layout, backend.device)

        def test_backward_twice_leaves_what_was_saved(self, backend):
            function, leaves = call(op, backend.device)
            out = function(*leaves)
            before, grad = out.detach().clone(), torch.randn_like(out)
            first, second = (
                torch.autograd.grad(out, leaves, grad * scale, retain_graph=True)
                for scale in (1, 4)
            )
            assert torch.equal(out, before)
            assert all(torch.equal(x * 4, y) for x, y in zip(first, second, strict=True))

        if op in NO_TOKENS:  # the loss then runs no kernel, and has a test of its own

            def test_no_tokens_give_gradients_of_zero(self, backend):
                """An optimiser skips a gradient of None, and distributed training waits for it."""
                arguments = laid_out(NO_TOKENS[op](), lambda x: place(x, backend.device))
                leaves = [x for x in arguments.values() if torch.is_tensor(x) and x.dtype == F32]
                for x in leaves:
                    x.requires_grad_()
                out = getattr(tk.functional, op)(**arguments)
                assert out.shape == getattr(tk.reference, op)(**arguments).shape
                out.sum().backward()
                assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in leaves)

        @pytest.mark.real_speed
        def test_float32_operands_under_autocast(self, backend):
            arguments = laid_out(CALLS[op](F32, 33), lambda x: x.to(backend.device))
            wide = laid_out(arguments, lambda x: x.double() if x.is_floating_point() else x)
            # The backward pass runs outside the block, as it does in training.
            narrowed = torch.autocast(backend.device, torch.bfloat16)
            ours, theirs = (
                differentiate(narrowed(getattr(source, op)), arguments)
                for source in (tk.functional, baselines)
            )
            for key, exact in differentiate(getattr(tk.reference, op), wide).items():
                assert_accurate(ours[key], theirs[key], exact, key)

    return Tests


for _op in CALLS:
    globals()[f"Test_{_op}"] = on_every_backend(_op)
