"""Autograd for the loss. It never saves the logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import reference
from ..backends.arguments import Loss
from ..backends.cross_entropy import LossOptions
from . import gradients


def with_reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    reduce: bool,
    source: Any = reference,
) -> Tensor:
    """What the op computes, with `source`'s function. It takes -1 for an ignored row."""
    return source.linear_cross_entropy(
        input, weight, target, bias=bias, ignore_index=-1, label_smoothing=options.label_smoothing,
        logit_scale=options.logit_scale, softcap=options.softcap or None,
        reduction="sum" if reduce else "none",
    )  # fmt: skip


def with_kernel(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    reduce: bool,
) -> Tensor:
    # A sum's gradients are known up to one factor, so they are made now, while the logits exist.
    # That saves a fourth product. A row's own upstream gradient has to be waited for.
    needs = gradients.as_bits(reduce and gradients.are_needed(x) for x in (input, weight, bias))
    return linear_cross_entropy_forward(input, weight, bias, target, *options, reduce, needs)[0]


def _save(ctx: Any, call: Loss, output: tuple[Tensor, ...]) -> None:
    ctx.options = LossOptions(call.label_smoothing, call.logit_scale, call.softcap)
    ctx.reduce, ctx.ready = call.reduce, call.needs
    _, *grads = output
    ctx.mark_non_differentiable(*grads)
    ctx.save_for_backward(call.input, call.weight, call.bias, call.target, *grads)


def _backward(ctx: Any, grad_loss: Tensor, *_: None) -> Sequence[Tensor | None]:
    input, weight, bias, target, *ready = ctx.saved_tensors
    if gradients.is_differentiated_again():
        return gradients.through(
            lambda x, w, b: with_reference(x, w, b, target, ctx.options, ctx.reduce),
            (input, weight, bias),
            grad_loss,
        )
    needs = gradients.as_bits(ctx.needs_input_grad)
    if ctx.reduce and needs & ctx.ready == needs:
        return [grad * grad_loss for grad in ready]
    grad_losses = grad_loss.expand(target.shape)
    return linear_cross_entropy_backward(
        grad_losses, input, weight, bias, target, *ctx.options, needs
    )


linear_cross_entropy_forward = gradients.register("linear_cross_entropy_forward", _save, _backward)
linear_cross_entropy_backward = gradients.refuse("linear_cross_entropy_backward")
