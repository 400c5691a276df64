"""Autograd for the norms. It saves the sum alone: the statistics are cheaper to recompute."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference.dropout import drop_rows
from ..reference.norm import normalise
from . import gradients


class Options(NamedTuple):
    """The forward op's arguments, between its tensors and the two that choose its results."""

    eps: float
    rms: bool
    dropout_p: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, residual, weight, _, seed, *options, keep_sum, _ = inputs
    ctx.options = Options(*options)
    if not keep_sum:
        if residual is not None or ctx.options.dropout_p:
            raise ValueError("keep_sum must be True for the gradients of a sum")
        ctx.mark_non_differentiable(output[1])
    ctx.input_dtype = input.dtype
    ctx.save_for_backward(output[1] if keep_sum else input, weight, seed)


def _differentiable(ctx: Any, grad_out: Tensor, grad_sum: Tensor | None) -> Sequence[Tensor | None]:
    total, weight, seed = ctx.saved_tensors

    def plain(total: Tensor, weight: Tensor | None) -> Tensor:
        eps, rms, _, weight_offset, _ = ctx.options
        return normalise(total, 1, weight, None, eps, rms, weight_offset)

    total = total if total.requires_grad else total.detach().requires_grad_()
    grad, grad_weight = gradients.through(plain, (total, weight), grad_out)
    assert grad is not None
    grad = grad if grad_sum is None else grad + grad_sum
    grad_bias = grad_out.sum_to_size(total.shape[-1:])
    return drop_rows(grad, ctx.options.dropout_p, seed), grad, grad_weight, grad_bias


def from_kernel(
    kernel: gradients.Op,
    options: Options,
    input_dtype: torch.dtype,
    needs: Sequence[bool],
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    grad_out: Tensor,
    grad_sum: Tensor | None,
) -> Sequence[Tensor | None]:
    """The gradients of the input, the residual, the weight and the bias."""
    eps, rms, dropout_p, weight_offset, _ = options  # a rounding's gradient is 1
    for_input, for_residual, for_weight, for_bias = needs[:4]
    # With no dropout and no cast between them, one tensor is the gradient of both.
    same = not dropout_p and input_dtype == total.dtype
    wanted = (for_input and not same, for_residual or (for_input and same), for_weight or for_bias)
    grad_input, grad_residual, affine = kernel(
        grad_out, grad_sum, total, weight, seed, eps, rms, dropout_p, weight_offset,
        str(input_dtype).removeprefix("torch."), gradients.as_bits(wanted),
    )  # fmt: skip
    grad_input = grad_residual if same else grad_input
    return grad_input, grad_residual, *(affine.unbind() if wanted[2] else (None, None))


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_sum: Tensor | None
) -> Sequence[Tensor | None]:
    if gradients.is_differentiated_again() and grad_out is not None:
        return _differentiable(ctx, grad_out, grad_sum)
    if grad_out is None:  # only the sum was used
        assert grad_sum is not None
        return drop_rows(grad_sum, ctx.options.dropout_p, ctx.saved_tensors[2]), grad_sum

    total, weight, seed = ctx.saved_tensors
    known = (ctx.options, ctx.input_dtype, ctx.needs_input_grad)
    return from_kernel(add_norm_backward, *known, total, weight, seed, grad_out, grad_sum)


add_norm_forward = gradients.register("add_norm_forward", _save, _backward)
add_norm_backward = gradients.refuse("add_norm_backward")
