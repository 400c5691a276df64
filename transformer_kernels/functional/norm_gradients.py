"""Autograd for the norms. It saves the sum alone: the statistics are cheaper to recompute."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.arguments import AddNorm
from ..backends.checks import DTYPE_NAMES
from ..reference.dropout import drop_rows
from ..reference.norm import normalise
from . import gradients


class Options(NamedTuple):
    """The forward op's arguments, between its tensors and the two that choose its results."""

    eps: float
    rms: bool
    dropout_p: float = 0.0
    input_factor: float = 1.0
    weight_offset: float = 0.0
    round_first: bool = False


def _save(ctx: Any, call: AddNorm, output: tuple[Tensor, Tensor]) -> None:
    ctx.options = Options(*(getattr(call, name) for name in Options._fields))
    if not call.keep_sum:
        is_scaled = call.input_scale is not None or call.input_factor != 1
        if call.residual is not None or call.dropout_p or is_scaled:
            raise ValueError("keep_sum must be True for the gradients of a sum")
        ctx.mark_non_differentiable(output[1])
    ctx.input_dtype = call.input.dtype
    total = output[1] if call.keep_sum else call.input
    input = call.input if gradients.needs_of(ctx, AddNorm).input_scale else None
    ctx.save_for_backward(total, call.weight, input, call.input_scale, call.seed)


def _differentiable(ctx: Any, grad_out: Tensor | None, grad: Any) -> Sequence[Tensor | None]:
    """`grad` is the sum's own gradient, or None."""
    total, weight, input, input_scale, seed = ctx.saved_tensors
    options, grad_weight, grad_bias = ctx.options, None, None

    def plain(total: Tensor, weight: Tensor | None) -> Tensor:
        return normalise(total, 1, weight, None, options.eps, options.rms, options.weight_offset)

    if grad_out is not None:
        total = total if total.requires_grad else total.detach().requires_grad_()
        own, grad_weight = gradients.through(plain, (total, weight), grad_out)
        grad = own if grad is None else own + grad
        grad_bias = grad_out.sum_to_size(total.shape[-1:])
    dropped = drop_rows(grad, options.dropout_p, seed) * options.input_factor
    grad_scale = None if input is None else (dropped * input).sum_to_size(total.shape[-1:])
    grad_input = dropped if input_scale is None else dropped * input_scale
    return grad_input, grad, grad_weight, grad_bias, grad_scale


def from_kernel(
    kernel: gradients.Op,
    options: Options,
    input_dtype: torch.dtype,
    sums_dtype: torch.dtype,
    needs: Sequence[bool],
    total: Tensor,
    weight: Tensor | None,
    input: Tensor | None,
    input_scale: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    grad_out: Tensor,
    grad_sum: Tensor | None,
) -> Sequence[Tensor | None]:
    """The gradients of the input, the residual, the weight, the bias and the input's scale.

    With no `input`, the last is that of a bias which the input's projection has added.
    """
    eps, rms, _, factor, weight_offset, _ = options  # a rounding's gradient is 1
    for_input, for_residual, for_weight, for_bias, third_row, *_ = needs
    # With nothing between them, one tensor is the gradient of both.
    same = not dropout_p and factor == 1 and input_scale is None and input_dtype == total.dtype
    for_affine = for_weight or for_bias or third_row
    wanted = (for_input and not same, for_residual or (for_input and same), for_affine, third_row)
    grad_input, grad_residual, sums = kernel(
        grad_out, grad_sum, total, weight, input, input_scale, seed, eps, rms, dropout_p, factor,
        weight_offset, DTYPE_NAMES[input_dtype], gradients.as_bits(wanted),
    )  # fmt: skip
    return (
        grad_residual if same else grad_input,
        grad_residual,
        *(sums.to(sums_dtype).unbind() if for_affine else ()),
    )


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_sum: Tensor | None
) -> Sequence[Tensor | None]:
    if gradients.is_differentiated_again() or grad_out is None:
        return _differentiable(ctx, grad_out, grad_sum)
    known = (add_norm_backward, ctx.options, ctx.input_dtype, torch.float32, ctx.needs_input_grad)
    saved = ctx.saved_tensors
    with gradients.untracked_views():
        return from_kernel(*known, *saved, ctx.options.dropout_p, grad_out, grad_sum)  # type: ignore[call-arg]


add_norm_forward = gradients.register("add_norm_forward", _save, _backward)
add_norm_backward = gradients.refuse("add_norm_backward")
