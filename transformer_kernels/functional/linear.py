"""A plain projection. On AMD processors torch's own is far from the peak."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from . import autocast, gradients, routing

Product = Callable[[Tensor, Tensor, None], Tensor]  # `F.linear`, or our kernel for it


def is_left_to_torch(weight: Tensor) -> bool:
    """Whether `linear` has nothing to gain with this weight. On a GPU, cuBLAS is our kernel."""
    on_other_processor = (
        weight.dtype in routing.CPU_ROUTES["linear"] and routing.current_mode() == "auto"
    )
    return weight.is_cuda or on_other_processor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a two-dimensional weight of any strides, which is read where it lies."""
    checks.are_tensors(input=input, weight=weight)
    checks.are_tensors_or_none(bias=bias)
    if input.is_cuda or input.is_nested:  # cuBLAS is our kernel for a plain product
        return F.linear(input, weight, bias)
    input, weight, bias = tensors = autocast.narrow(input, weight, bias)
    if routing.choose("linear", tensors) == "native":
        return linear_forward(input, weight, bias)
    checks.layer(("weight", "bias"), weight, bias, input, checks.features(input))
    return F.linear(input, weight, bias)


def product(input: Tensor, weight: Tensor, bias: None = None) -> Tensor:
    """For a backward pass, whose forward pass has settled that the kernels can run."""
    if is_left_to_torch(weight):
        return F.linear(input, weight)
    return linear_forward(input, weight, None)


def as_rows(x: Tensor) -> Tensor:
    # `flatten` would fail on the batched gradients of `jacobian(vectorize=True)`.
    *leading, width = x.shape
    return x.reshape(math.prod(leading), width)


def weight_gradient(product: Product, grad_rows: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """In the weight's own layout, which autograd then keeps without a copy."""
    rows = input if input.dim() == 2 else as_rows(input)
    outer, inner = weight.stride()
    return (
        product(rows.T, grad_rows.T, None).T
        if outer < inner
        else product(grad_rows.T, rows.T, None)
    )


def linear_gradients(
    product: Product, needs: Sequence[bool], input: Tensor, weight: Tensor, grad_out: Tensor
) -> Sequence[Tensor | None]:
    for_input, for_weight, for_bias = needs
    grad_rows = as_rows(grad_out)
    return (
        product(grad_out, weight.T, None) if for_input else None,
        weight_gradient(product, grad_rows, input, weight) if for_weight else None,
        grad_rows.sum(0) if for_bias else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _ = inputs
    ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Any, grad_out: Tensor) -> Sequence[Tensor | None]:
    input, weight = ctx.saved_tensors
    return linear_gradients(product, ctx.needs_input_grad, input, weight, grad_out)


linear_forward = gradients.register("linear_forward", _save, _backward)
