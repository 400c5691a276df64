import pytest
import torch

import transformer_kernels as tk

from ..support.accuracy import check_op
from ..support.layouts import at_odd_address, each_layout, transposed

pytestmark = pytest.mark.family("linear")


def layer(dtype, tokens, width, outputs):
    tensors = {"input": torch.randn(tokens, width), "weight": torch.randn(outputs, width)}
    return {name: x.to(dtype) for name, x in {**tensors, "bias": torch.randn(outputs)}.items()}


@pytest.mark.parametrize("order", [torch.clone, transposed], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1, 768, 2),
        (3, 301, 77),
        (17, 33, 5),
        (130, 64, 200),
        (9, 2100, 13),
        (5, 8, 1100),
    ],
    ids=str,
)
def test_any_shape(backend, dtype, sizes, order):
    tensors = layer(dtype, *sizes)
    check_op(backend, "linear", **tensors | {"weight": order(tensors["weight"])})


@pytest.mark.parametrize("tokens", [2, 21])
@each_layout
def test_any_strides(backend, dtype, layout, tokens):
    tensors = layer(dtype, tokens, 40, 50)
    check_op(backend, "linear", **{name: layout(x) for name, x in tensors.items()})


@pytest.mark.parametrize("tokens", [1, 20])
def test_weights_at_an_odd_address(backend, dtype, tokens):
    x, weight, bias = layer(dtype, tokens, 64, 48).values()
    out = tk.functional.linear(x, at_odd_address(weight), at_odd_address(bias))
    assert torch.equal(out, tk.functional.linear(x, weight, bias))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=str)
def test_empty(backend, sizes):
    check_op(backend, "linear", **layer(torch.float32, *sizes) | {"bias": None})


@pytest.mark.real_speed
def test_long_sums_stay_accurate(backend, dtype):
    check_op(backend, "linear", **layer(dtype, 70, 11008, 96))
