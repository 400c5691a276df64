"""Autograd for the projections. As in torch, a frozen weight keeps no input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.arguments import Linear, Qkv
from . import gradients, routing
from .products import projection_gradients, qkv_gradients

USUAL_DTYPES = (None,) * 7  # autograd casts each gradient that has another


def _is_left_to_torch(input: Tensor) -> bool:
    """Whether a plain product of a backward pass has nothing to gain with these rows."""
    if input.is_cuda:
        return True
    route = routing.CPU_ROUTES.by_dtype["linear"].get(input.dtype)
    if route is None or routing.current_mode() != "auto":
        return False
    return route == "torch" or not routing.pays_on_cpu("linear", input, "training", input.shape[0])


def product(input: Tensor, weight: Tensor, start: Tensor | None, _: torch.dtype | None) -> Tensor:
    """A `Product` that can be differentiated, once the forward pass has found that kernels run."""
    if not _is_left_to_torch(input):
        return linear_forward(input, weight, None, start)
    return F.linear(input, weight) if start is None else torch.addmm(start, input, weight.T)


def _save(ctx: Any, call: Linear, output: Tensor) -> None:
    ctx.save_for_backward(call.input if ctx.needs_input_grad[1] else None, call.weight)


def _backward(ctx: Any, grad_out: Tensor) -> Sequence[Tensor | None]:
    input, weight = ctx.saved_tensors
    narrow = grad_out.to(weight.dtype)  # a residual may have widened the result
    needs = ctx.needs_input_grad
    return *projection_gradients(product, needs, USUAL_DTYPES, input, weight, narrow), grad_out


def _save_qkv(ctx: Any, call: Qkv, output: tuple[Tensor, ...]) -> None:
    needs = gradients.needs_of(ctx, Qkv)
    input = call.input if needs.w_query or needs.w_key or needs.w_value else None
    own = (
        needs.w_query or needs.b_query,
        needs.w_key or needs.b_key,
        needs.w_value or needs.b_value,
    )
    ctx.mark_non_differentiable(
        *(x for x, y in zip(output, own, strict=True) if not (y or needs.input))
    )
    ctx.save_for_backward(input, call.w_query, call.w_key, call.w_value)


def _qkv_backward(ctx: Any, *grad_outputs: Tensor | None) -> Sequence[Tensor | None]:
    input, *weights = ctx.saved_tensors
    return qkv_gradients(product, ctx.needs_input_grad, USUAL_DTYPES, input, weights, grad_outputs)


linear_forward = gradients.register("linear_forward", _save, _backward)
qkv_forward = gradients.register("qkv_forward", _save_qkv, _qkv_backward)
