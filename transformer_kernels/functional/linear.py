"""A plain projection. On AMD processors torch's own is far from the peak."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from . import autocast, gradients, routing


def is_left_to_torch(weight: Tensor) -> bool:
    """Whether `linear` has nothing to gain with this weight. On a GPU, cuBLAS is our kernel."""
    on_other_processor = (
        weight.dtype in routing.CPU_ROUTES["linear"] and routing.current_mode() == "auto"
    )
    return weight.is_cuda or on_other_processor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a two-dimensional weight of any strides, which is read where it lies."""
    if input.is_cuda or input.is_nested:  # cuBLAS is our kernel for a plain product
        return F.linear(input, weight, bias)
    input, weight, bias = tensors = autocast.narrow(input, weight, bias)
    if routing.choose("linear", tensors) == "native":
        return linear_forward(input, weight, bias)
    checks.layer(("weight", "bias"), weight, bias, input, checks.features(input))
    return F.linear(input, weight, bias)


def _product(input: Tensor, weight: Tensor) -> Tensor:
    """For a backward pass, whose forward pass has settled that the kernels can run."""
    if is_left_to_torch(weight):
        return F.linear(input, weight)
    return linear_forward(input, weight, None)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def input_gradient(grad_out: Tensor, weight: Tensor) -> Tensor:
    return _product(grad_out, weight.T)


def weight_gradient(grad_out: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """In the weight's own layout, which autograd then keeps without a copy."""
    grad_out, input = as_rows(grad_out), as_rows(input)
    if weight.stride(0) < weight.stride(1):
        return _product(input.T, grad_out.T).T
    return _product(grad_out.T, input.T)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _ = inputs
    ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Any, grad_out: Tensor) -> Sequence[Tensor | None]:
    input, weight = ctx.saved_tensors
    for_input, for_weight, for_bias = ctx.needs_input_grad
    return (
        input_gradient(grad_out, weight) if for_input else None,
        weight_gradient(grad_out, input, weight) if for_weight else None,
        as_rows(grad_out).sum(0) if for_bias else None,
    )


linear_forward = gradients.register("linear_forward", _save, _backward)
