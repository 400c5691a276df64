import pytest
import torch

import transformer_kernels as tk

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("norm")


def operands(dtype, *shape, names=("input", "weight", "bias")):
    # A mean far from zero shows a tail lane that was counted.
    made = {"input": torch.randn(shape) + 3, "residual": torch.randn(shape)}
    made |= {"weight": torch.randn(shape[-1]), "bias": torch.randn(shape[-1])}
    return {name: made[name].to(dtype) for name in names}


WITH_RESIDUAL = ("input", "residual", "weight", "bias")
# 1 and 5 are below a vector; 256 to 1024 take one to four chunks a CUDA thread; 1001 is odd;
# 1536 and 5000 need several warps; 16392 is past what registers hold.
WIDTHS = [1, 5, 256, 384, 768, 1000, 1001, 1024, 1536, 5000, 16392]


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm(backend, dtype, width):
    check_op(backend, "layer_norm", **operands(dtype, 5, width), normalized_shape=(width,))


@pytest.mark.parametrize("width", [5, 768, 16392])
def test_rms_norm(backend, dtype, width):
    tensors = operands(dtype, 3, width, names=("input", "weight"))
    check_op(backend, "rms_norm", **tensors, normalized_shape=(width,), eps=1e-6)


@pytest.mark.parametrize("width", [5, 768, 16392])
@pytest.mark.parametrize("options", [{"weight_offset": 1.0}, {"round_first": True}], ids=str)
def test_gemmas_offset_and_llamas_rounding(backend, dtype, width, options):
    tensors = operands(dtype, 3, width, names=("input", "residual", "weight"))
    check_op(backend, "add_norm", **tensors, rms=True, eps=1e-6, **options)


@pytest.mark.parametrize("round_first", [False, True])
def test_the_order_of_rounding_is_the_one_asked_for(backend, round_first):
    x, weight = operands(torch.bfloat16, 4, 256, names=("input", "weight")).values()
    normal = torch.rms_norm(x.float(), (256,), None, 1e-6)
    expected = ((normal.bfloat16() if round_first else normal) * weight).bfloat16()
    x, weight = x.to(backend.device), weight.to(backend.device)
    out = tk.functional.rms_norm(x, (256,), weight, 1e-6, round_first=round_first)
    assert (out.cpu() != expected).float().mean() < 0.01  # the other order moves a quarter


def test_rms_norm_default_eps_is_torchs(backend, dtype):
    x = torch.full((2, 8), 1e-3, dtype=dtype, device=backend.device)
    torch.testing.assert_close(tk.functional.rms_norm(x, (8,)), torch.rms_norm(x, (8,)))


@pytest.mark.parametrize("width", [7, 768, 2048, 16392])
@pytest.mark.parametrize(
    "options",
    [{}, {"rms": True, "return_sum": True}, {"dropout_p": 0.1, "return_sum": True}],
    ids=str,
)
def test_add_norm(backend, dtype, width, options):
    check_op(backend, "add_norm", **operands(dtype, 2, 3, width, names=WITH_RESIDUAL), **options)


@pytest.mark.parametrize("names", [("input",), ("input", "weight"), ("input", "bias")], ids=str)
def test_weight_and_bias_are_optional(backend, names):
    tensors = operands(torch.float32, 4, 40, names=names)
    check_op(backend, "layer_norm", **tensors, normalized_shape=(40,), eps=0.1)


def test_several_normalised_dimensions(backend):
    tensors = {
        "input": torch.randn(3, 4, 6),
        "weight": torch.randn(4, 6),
        "bias": torch.randn(4, 6),
    }
    check_op(backend, "layer_norm", **tensors, normalized_shape=(4, 6))


def test_one_dimensional_input(backend):
    check_op(backend, "layer_norm", **operands(torch.float32, 24), normalized_shape=(24,))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide", [("weight", "bias"), ("residual", "weight", "bias")], ids=str)
def test_mixed_dtypes_as_under_autocast(backend, narrow, wide):
    tensors = operands(narrow, 6, 96, names=WITH_RESIDUAL)
    tensors |= {name: tensors[name].float() for name in wide}
    check_op(backend, "add_norm", **tensors, return_sum=True)


@each_layout
def test_any_strides(backend, dtype, layout):
    tensors = operands(dtype, 2, 5, 64, names=WITH_RESIDUAL)
    check_op(backend, "add_norm", **{name: layout(x) for name, x in tensors.items()})


@pytest.mark.slow
@each_layout
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_any_strides_with_no_residual(backend, op, layout):
    """The backward pass then reads the input itself, and not a dense sum."""
    tensors = operands(torch.float32, 2, 5, 64, names=("input", "weight"))
    tensors = {name: layout(x) for name, x in tensors.items()}
    check_op(backend, op, **tensors, normalized_shape=(64,), eps=1e-6, upstream=layout)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_narrow_input_with_a_float32_weight(backend, op):
    tensors = {"input": torch.randn(8, 256).bfloat16(), "weight": torch.randn(256)}
    check_op(backend, op, **tensors, normalized_shape=(256,), eps=1e-6)


def test_broadcast_residual(backend):
    tensors = operands(torch.float32, 6, 32, names=WITH_RESIDUAL)
    check_op(backend, "add_norm", **tensors | {"residual": torch.randn(32).expand(6, 32)})


def test_mean_far_above_the_deviation(backend):
    check_op(backend, "layer_norm", input=torch.randn(64, 768) + 1000, normalized_shape=(768,))


def test_squares_do_not_overflow_float16(backend):
    x = (torch.randn(4, 256) * 20 + 300).half()
    check_op(backend, "rms_norm", input=x, normalized_shape=(256,), eps=1e-6)


def test_nan_stays_in_its_row(backend, dtype):
    x = torch.randn(3, 40, dtype=dtype, device=backend.device)
    x[1, 39] = torch.nan
    assert tk.functional.layer_norm(x, (40,)).isnan().sum(1).tolist() == [0, 40, 0]


@pytest.mark.parametrize("shape", [(2, 0, 64), (3, 0)])
def test_empty(backend, shape):
    check_op(backend, "add_norm", **operands(torch.float32, *shape, names=WITH_RESIDUAL))


@pytest.mark.real_speed
@pytest.mark.parametrize("shape", [(65537, 8), (1031, 768)])
def test_many_rows(backend, dtype, shape):
    check_op(backend, "add_norm", **operands(dtype, *shape, names=WITH_RESIDUAL), dropout_p=0.1)


# 40 is not whole vectors on a CPU, and 4100 does not fit a GPU's registers going backward.
@pytest.mark.parametrize("width", [40, 768, 4100])
@pytest.mark.parametrize("kind", ["number", "vector"])
def test_a_scale_on_the_branch(backend, dtype, width, kind):
    scale = 0.22 if kind == "number" else torch.randn(width).to(dtype)
    tensors = operands(dtype, 6, width, names=WITH_RESIDUAL)
    check_op(backend, "add_norm", **tensors, input_scale=scale, dropout_p=0.2, return_sum=True)


@pytest.mark.parametrize("width", [41, 768, 4100])
def test_the_backward_op_sums_the_inputs_gradient_over_the_tokens(backend, width):
    grad, total = torch.randn(2, 70, width, device=backend.device)
    seed = torch.tensor([5], device=backend.device)
    grad_input, _, sums = torch.ops.transformer_kernels.add_norm_backward(
        grad, None, total, None, None, None, seed, 1e-5, False, 0.3, 2.0, 0.0, "float32", 0b1001
    )
    torch.testing.assert_close(
        sums[1:], torch.stack([grad.sum(0), grad_input.sum(0)]), rtol=1e-4, atol=1e-4
    )
