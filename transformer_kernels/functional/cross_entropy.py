"""A language model's output projection and loss together, without holding all the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import checks
from ..backends.torch_private import assert_on_device
from . import autocast, gradients, routing, self_check
from .linear import as_rows


def _plain(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
    reduce: bool,
) -> Tensor:
    """What the op computes. It takes -1 for an ignored row."""
    return reference.linear_cross_entropy(
        input, weight, target, bias=bias, ignore_index=-1, label_smoothing=smoothing,
        reduction="sum" if reduce else "none",
    )  # fmt: skip


def _with_kernel(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
    reduce: bool,
) -> Tensor:
    # A sum's gradients are known up to one factor, so they are made now, while the logits exist.
    # That saves a fourth product. A row's own upstream gradient has to be waited for.
    needs = gradients.as_bits(reduce and gradients.are_needed(x) for x in (input, weight, bias))
    return linear_cross_entropy_forward(input, weight, bias, target, smoothing, reduce, needs)[0]


def _trial(samples: self_check.Samples, dtype: torch.dtype, training: bool) -> self_check.Outcome:
    operands = [
        samples.normal(dtype, *shape, scale=0.5) for shape in ((40, 32), (9001, 32), (9001,))
    ]
    target = torch.arange(-1, 9000, 230, device=samples.device)
    return samples.compare(_with_kernel, _plain, training, operands, target, 0.1, True)


def _counted_rows(target: Tensor, ignore_index: int, vocabulary: int) -> Tensor | None:
    """The rows that are not ignored, or None if all count. This is the one sync."""
    labels = target.cpu()
    rows = (labels != ignore_index).nonzero().squeeze(1)
    outside = (labels[rows] < 0) | (labels[rows] >= vocabulary)
    if outside.any():
        raise ValueError(
            f"target holds the label {labels[rows][outside][0]}, which is neither in the "
            f"vocabulary of {vocabulary} nor the ignore_index {ignore_index}"
        )
    return None if len(rows) == len(labels) else rows.to(target.device)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, weight, bias), target)`, as float32.

    `input` is `[..., features]`, `weight` is `[vocabulary, features]`, and `target` is `[...]` of
    int64 labels. Ignored rows are dropped before the product, which takes one sync on a GPU. Under
    `torch.compile` or graph capture they are masked instead, and labels are checked on the device.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    input, weight, bias = autocast.narrow(input, weight, bias)
    checks.linear_cross_entropy(input, weight, bias, target, label_smoothing)
    route = routing.choose("cross_entropy", (input, weight, bias, target))
    if route == "either" and not self_check.is_needed(input):
        route = "native"
    if route == "either":
        route = self_check.route_after(
            _trial, input, input.dtype, gradients.are_needed(input, weight, bias)
        )

    shape, vocabulary, reduce = target.shape, weight.shape[0], reduction != "none"
    input, target = as_rows(input), target.flatten()
    counted = target != ignore_index
    rows = None
    if routing.can_read(target):
        rows = _counted_rows(target, ignore_index, vocabulary)
    elif route == "native":
        in_range = (target >= 0) & (target < vocabulary)
        assert_on_device((in_range | ~counted).all(), "target holds a label outside the vocabulary")
    target = torch.where(counted, target, -1)
    if rows is not None:
        input, target = input.index_select(0, rows), target.index_select(0, rows)

    run = _with_kernel if route == "native" else _plain
    loss = run(input, weight, bias, target, label_smoothing, reduce)
    if reduction == "mean":
        # As in torch, the mean of no rows is NaN and its gradients are zero.
        count = counted.sum()
        return loss / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(loss.dtype)
    if reduction == "none" and rows is not None:
        loss = loss.new_zeros(shape.numel()).index_copy(0, rows, loss)
    return loss if reduce else loss.view(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.label_smoothing, ctx.reduce, ctx.ready = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, *output[1:])


def _backward(ctx: Any, grad_loss: Tensor, *_: None) -> Sequence[Tensor | None]:
    input, weight, bias, target, *ready = ctx.saved_tensors
    options = (target, ctx.label_smoothing)
    if gradients.is_differentiated_again():
        return gradients.through(
            lambda x, w, b: _plain(x, w, b, *options, ctx.reduce), (input, weight, bias), grad_loss
        )
    needs = gradients.as_bits(ctx.needs_input_grad)
    if ctx.reduce and needs & ctx.ready == needs:
        return [grad * grad_loss for grad in ready]
    grad_losses = grad_loss.expand(target.shape)
    return linear_cross_entropy_backward(grad_losses, input, weight, bias, *options, needs)


linear_cross_entropy_forward = gradients.register("linear_cross_entropy_forward", _save, _backward)
linear_cross_entropy_backward = gradients.refuse("linear_cross_entropy_backward")
