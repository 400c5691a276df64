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


# Every count that the streaming product groups differently, and the first ones that it leaves.
@pytest.mark.parametrize("order", [torch.clone, transposed], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 24, 25])
def test_few_tokens(backend, dtype, tokens, order):
    tensors = layer(dtype, tokens, 555, 131)
    check_op(backend, "linear", tensors, **tensors | {"weight": order(tensors["weight"])})


def test_any_rank(backend):
    tensors = layer(torch.float32, 12, 9, 5)
    check_op(backend, "linear", **tensors | {"input": tensors["input"].view(2, 1, 3, 1, 1, 2, 9)})


@pytest.mark.parametrize("tokens", [2, 29])
@each_layout
def test_any_strides(backend, dtype, layout, tokens):
    tensors = layer(dtype, tokens, 40, 50)
    check_op(backend, "linear", **{name: layout(x) for name, x in tensors.items()})


@pytest.mark.parametrize("tokens", [1, 30])
def test_weights_at_an_odd_address(backend, dtype, tokens):
    x, weight, bias = layer(dtype, tokens, 64, 48).values()
    out = tk.functional.linear(x, at_odd_address(weight), at_odd_address(bias))
    assert torch.equal(out, tk.functional.linear(x, weight, bias))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=str)
def test_empty(backend, sizes):
    check_op(backend, "linear", **layer(torch.float32, *sizes) | {"bias": None})


@pytest.mark.real_speed
@pytest.mark.parametrize("order", [torch.clone, transposed], ids=["Linear", "Conv1D"])
@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_long_sums_stay_accurate(backend, dtype, tokens, order):
    tensors = layer(dtype, tokens, 11008, 96)
    check_op(backend, "linear", **tensors | {"weight": order(tensors["weight"])})


@pytest.mark.real_speed
@pytest.mark.parametrize("order", [torch.clone, transposed], ids=["Linear", "Conv1D"])
def test_few_tokens_on_an_output_head(backend, order):
    tensors = layer(torch.float32, 4, 70, 50257)
    check_op(backend, "linear", tensors, **tensors | {"weight": order(tensors["weight"])})
