"""The products that do more than one plain projection."""

import pytest
import torch

import transformer_kernels as tk

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("projections")


def three_layers(dtype, tokens, features=24, widths=(40, 8, 8)):
    tensors = {"input": torch.randn(*tokens, features).to(dtype)}
    for name, width in zip(("query", "key", "value"), widths, strict=True):
        tensors[f"w_{name}"] = (torch.randn(width, features) / max(features, 1) ** 0.5).to(dtype)
        tensors[f"b_{name}"] = torch.randn(width).to(dtype)
    return tensors


def with_residual(dtype, tokens, features=24, width=40):
    tensors = three_layers(dtype, tokens, features, (width,) * 3)
    names = {"input": "input", "weight": "w_query", "bias": "b_query"}
    return {k: tensors[x] for k, x in names.items()} | {
        "residual": 30 * torch.randn(*tokens, width).to(dtype)
    }


# One token streams the weights, and 300 take the GPU's large tiles.
@pytest.mark.parametrize("tokens", [(1,), (2, 35), (300,)], ids=str)
def test_three_widths(backend, dtype, tokens):
    check_op(backend, "project_qkv", **three_layers(dtype, tokens, 40, (136, 65, 7)))


@pytest.mark.real_speed
def test_weights_of_several_blocks(backend, dtype):
    check_op(backend, "project_qkv", **three_layers(dtype, (70,), 1100, (2100, 96, 1030)))


def test_a_key_with_no_bias(backend):
    check_op(backend, "project_qkv", **three_layers(torch.float32, (30,)) | {"b_key": None})


@pytest.mark.parametrize(
    "sizes", [((0,), 8, (4, 4, 4)), ((30,), 0, (4, 4, 4)), ((30,), 8, (4, 0, 4))], ids=str
)
def test_empty_operands(backend, sizes):
    check_op(backend, "project_qkv", **three_layers(torch.float32, *sizes))


@each_layout
def test_any_strides(backend, layout):
    for op, make in (("project_qkv", three_layers), ("linear", with_residual)):
        check_op(backend, op, **{k: layout(x) for k, x in make(torch.float32, (2, 15)).items()})


@pytest.mark.parametrize("tokens", [(1,), (2, 35), (300,)], ids=str)
def test_a_residual_is_added_in_the_product(backend, dtype, tokens):
    check_op(backend, "linear", **with_residual(dtype, tokens, 40, 136))


@pytest.mark.real_speed
def test_a_large_residual_is_rounded_once(backend):
    check_op(backend, "linear", **with_residual(torch.float32, (70,), 4000))


def test_a_float32_residual_widens_the_result(backend):
    tensors = with_residual(torch.bfloat16, (30,))
    tensors["residual"] = tensors["residual"].float()
    assert check_op(backend, "linear", **tensors).dtype == torch.float32


@pytest.mark.parametrize("mode", ["auto", "reference"])
@pytest.mark.parametrize(
    ("name", "bad"), [("w_key", torch.ones(8, 23)), ("b_value", torch.ones(7)), ("w_value", None)]
)
def test_a_bad_operand_is_named(mode, name, bad):
    with tk.backend(mode), pytest.raises(ValueError, match=f"^{name} "):
        tk.functional.project_qkv(**three_layers(torch.float32, (3,)) | {name: bad})
