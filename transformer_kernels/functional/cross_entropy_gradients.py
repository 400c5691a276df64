"""Autograd for the loss. It never saves the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends.arguments import Loss
from ..backends.cross_entropy import LossOptions
from ..reference.cross_entropy import logits_of, statistics_of
from . import gradients

_INPUT_ALONE = gradients.as_bits([True, False, False])


def with_reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    reduce: bool,
    with_statistics: bool = False,
    source: Any = reference,
) -> tuple[Tensor, ...]:
    """What the op computes, with `source`'s function. It takes -1 for an ignored row."""
    scale, softcap = options.logit_scale, options.softcap or None
    loss = source.linear_cross_entropy(
        input, weight, target, bias=bias, ignore_index=-1, label_smoothing=options.label_smoothing,
        logit_scale=scale, softcap=softcap, reduction="sum" if reduce else "none",
    )  # fmt: skip
    if not with_statistics:
        return (loss,)
    return loss, statistics_of(logits_of(input, weight, bias, scale, softcap), target)


def with_kernel(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    reduce: bool,
    with_statistics: bool = False,
) -> tuple[Tensor, ...]:
    # Gradients that are known up to a factor are made now, while the logits exist, which saves a
    # product. Those of a sum are, and so is each row of the input's, which is all that a frozen
    # head needs. A head that learns has to wait for each row's upstream gradient.
    needs = gradients.as_bits(gradients.are_needed(x) for x in (input, weight, bias))
    early = needs if reduce or needs == _INPUT_ALONE else 0
    call = Loss(input, weight, bias, target, *options, reduce, with_statistics, early)
    return linear_cross_entropy_forward(*call)[: 1 + with_statistics]


def _save(ctx: Any, call: Loss, output: tuple[Tensor, ...]) -> None:
    ctx.options = LossOptions(call.label_smoothing, call.logit_scale, call.softcap)
    ctx.reduce, ctx.ready = call.reduce, call.needs
    _, statistics, *grads = output
    ctx.mark_non_differentiable(*grads, *[] if call.with_statistics else [statistics])
    ctx.save_for_backward(call.input, call.weight, call.bias, call.target, *grads)


def _backward(
    ctx: Any, grad_loss: Tensor | None, grad_statistics: Tensor | None, *_: None
) -> Sequence[Tensor | None]:
    """Of the statistics, only the entropy has a gradient."""
    input, weight, bias, target, *ready = ctx.saved_tensors
    has_entropy = grad_statistics is not None and grad_statistics.dim() == 2
    if gradients.is_differentiated_again():
        return gradients.through(
            lambda x, w, b: with_reference(x, w, b, target, ctx.options, ctx.reduce, has_entropy),
            (input, weight, bias),
            *(grad_loss, grad_statistics)[: 1 + has_entropy],
        )
    needs = gradients.as_bits(ctx.needs_input_grad)
    if grad_loss is None:
        grad_loss = input.new_zeros((), dtype=torch.float32)
    if needs & ctx.ready == needs and not has_entropy:
        if ctx.reduce:
            return [grad * grad_loss for grad in ready]
        if needs == _INPUT_ALONE:  # what arrives for an ignored row may be anything
            return [ready[0] * torch.where(target < 0, 0, grad_loss)[:, None]]
    grad_entropy = grad_statistics[:, 0] if has_entropy else None  # type: ignore[index]
    upstream = grad_loss.expand(target.shape), grad_entropy
    return linear_cross_entropy_backward(
        *upstream, input, weight, bias, target, *ctx.options, needs
    )


linear_cross_entropy_forward = gradients.register("linear_cross_entropy_forward", _save, _backward)
linear_cross_entropy_backward = gradients.refuse("linear_cross_entropy_backward")
