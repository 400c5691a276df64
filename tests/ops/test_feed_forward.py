import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.check.baselines import ACTIVATIONS

from ..support.accuracy import check_op
from ..support.layouts import each_layout, transposed

pytestmark = pytest.mark.family("feed_forward")


def block(dtype, tokens, width, hidden, outputs=None, gated=False):
    outputs = width if outputs is None else outputs
    shapes = {"w_in": (hidden, width), "b_in": (hidden,)}
    shapes |= {"w_out": (outputs, hidden), "b_out": (outputs,)}
    if gated:
        shapes |= {"w_gate": (hidden, width), "b_gate": (hidden,)}
    tensors = {name: torch.randn(s) * max(s[-1], 1) ** -0.5 for name, s in shapes.items()}
    return {
        name: x.to(dtype) for name, x in {"input": torch.randn(*tokens, width), **tensors}.items()
    }


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, dtype, activation, gated):
    tensors = block(dtype, (2, 21), 48, 100, gated=gated)
    check_op(backend, "feed_forward", **tensors, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_keeps_its_exact_formula(backend, activation):
    """The two GELUs differ by 5e-4."""
    x = torch.cat([torch.linspace(-8, 8, 4032), torch.tensor([-1e4, -100, -20, 20, 100, 1e4] * 8)])
    x, eye = x.view(-1, 16).to(backend.device), torch.eye(16, device=backend.device)
    out = tk.functional.feed_forward(x, eye, None, eye, None, activation=activation)
    torch.testing.assert_close(
        out.double(), ACTIVATIONS[activation](x.double()), rtol=3e-7, atol=2e-7
    )


# Odd sizes leave a tail in every direction. 400 tokens take the CPU's fused path, and 1100
# features its blocks of depth.
@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "outputs"),
    [(1, 1, 1, 1), (1, 64, 256, 64), (65, 33, 131, 7), (400, 40, 401, 50), (19, 1100, 50, 1030)],
)
def test_any_shape(backend, dtype, tokens, width, hidden, outputs):
    check_op(backend, "feed_forward", **block(dtype, (tokens,), width, hidden, outputs))


@pytest.mark.parametrize("layout", [torch.clone, transposed], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("frozen", [(), ("w_out", "b_in"), "all"], ids=["none", "some", "all"])
def test_many_dense_rows(backend, dtype, layout, frozen):
    """These take Hopper's TMA kernels, with a tail in every direction and tiles to spare."""
    tensors = block(dtype, (3, 371), 72, 264, 40)
    tensors |= {name: layout(tensors[name]) for name in ("w_in", "w_out")}
    check_op(backend, "feed_forward", list(tensors) if frozen == "all" else frozen, **tensors)


@pytest.mark.parametrize("order", [torch.clone, transposed], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("tokens", [1, 4, 11])
def test_few_tokens(backend, dtype, tokens, gated, order):
    tensors = block(dtype, (tokens,), 72, 530, gated=gated)
    check_op(backend, "feed_forward", **{name: order(x) for name, x in tensors.items()})


def test_biases_are_optional(backend, dtype):
    tensors = block(dtype, (9,), 32, 64, gated=True) | {"b_in": None, "b_gate": None, "b_out": None}
    check_op(backend, "feed_forward", **tensors, activation="silu")


@each_layout
def test_any_strides(backend, dtype, layout):
    tensors = block(dtype, (2, 17), 40, 110, gated=True)
    check_op(backend, "feed_forward", **{name: layout(x) for name, x in tensors.items()})


@pytest.mark.parametrize("tokens", [37, 400])
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_dropout_uses_the_reference_mask(backend, dtype, gated, tokens):
    tensors = block(dtype, (tokens,), 16, 420, gated=gated)
    check_op(backend, "feed_forward", **tensors, dropout_p=0.25)


@pytest.mark.parametrize(
    "sizes", [((2, 0), 8, 8, 8), ((3,), 0, 8, 8), ((3,), 8, 0, 8), ((3,), 8, 8, 0)]
)
def test_empty(backend, sizes):
    check_op(backend, "feed_forward", **block(torch.float32, *sizes))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_token(backend, activation):
    tensors = {name: x.to(backend.device) for name, x in block(torch.float32, (3,), 8, 16).items()}
    tensors["input"][1, 0] = torch.nan
    out = tk.functional.feed_forward(**tensors, activation=activation)
    assert out.isnan().sum(1).tolist() == [0, 8, 0]


@pytest.mark.real_speed
@pytest.mark.parametrize("tokens", [32, 300])
def test_bert_sizes(backend, dtype, tokens):
    check_op(backend, "feed_forward", **block(dtype, (tokens,), 768, 3072))


@pytest.mark.real_speed
def test_wide_layer_on_many_tokens(backend, dtype):
    check_op(backend, "feed_forward", **block(dtype, (900,), 1040, 96, gated=True))


@pytest.mark.parametrize("tokens", [1, 40, 600])
def test_a_residual_is_added_in_the_second_product(backend, dtype, tokens):
    tensors = block(dtype, (tokens,), 24, 40, gated=True)
    residual = torch.randn(tokens, len(tensors["w_out"])).to(dtype)
    check_op(backend, "feed_forward", **tensors, residual=residual)


@pytest.mark.parametrize("transposed", [False, True])
def test_gated_with_many_tokens(backend, transposed):
    """On Hopper these go through the TMA. The two weights are halves of one, as Phi-3's are."""
    tensors = block(torch.bfloat16, (300,), 72, 136, gated=True)
    both = torch.stack([tensors["w_gate"], tensors["w_in"]])
    tensors["w_gate"], tensors["w_in"] = both.mT.contiguous().mT if transposed else both
    check_op(backend, "feed_forward", **tensors, activation="silu")
