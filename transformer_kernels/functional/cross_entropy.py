"""A language model's output projection and loss together, without holding all the logits."""

import torch
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Loss
from ..backends.cross_entropy import LossOptions
from ..backends.torch_private import assert_on_device
from . import autocast, gradients, routing
from .cross_entropy_gradients import with_kernel, with_reference
from .products import as_rows, cublas_widens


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


def _limit(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """The logits' gradient is scaled up, so its sums would overflow in float16."""
    is_half = input.is_cuda and input.dtype is torch.float16
    if not is_half or cublas_widens(input.dtype, input.get_device()):
        return None
    reason = "it sums gradients in float32, which allow_fp16_accumulation rules out"
    return reason if gradients.are_needed(input, weight, bias) else None


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, weight, bias), target)`, as float32.

    `input` is `[..., features]`, `weight` is `[vocabulary, features]`, and `target` is `[...]` of
    int64 labels. Ignored rows are dropped before the product, which takes one sync on a GPU. Under
    `torch.compile` or graph capture they are masked instead, and labels are checked on the device.

    The logits are first multiplied by `logit_scale`, and then become `softcap * tanh(x / softcap)`.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    checks.are_tensors(input=input, weight=weight, target=target)
    checks.are_tensors_or_none(bias=bias)
    input, weight, bias = autocast.narrow(input, weight, bias)
    checks.fraction("label_smoothing", label_smoothing)
    options = LossOptions(
        label_smoothing, checks.factor("logit_scale", logit_scale), checks.softcap_for_op(softcap)
    )
    checks.shapes(Loss(input, weight, bias, target, *options, reduce=False, needs=0))
    route = routing.choose(
        "cross_entropy", (input, weight, bias, target), _limit(input, weight, bias)
    )
    if route == "either":
        route = "native"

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

    run = with_kernel if route == "native" else with_reference
    loss = run(input, weight, bias, target, options, reduce)
    if reduction == "mean":
        # As in torch, the mean of no rows is NaN and its gradients are zero.
        count = counted.sum()
        return loss / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(loss.dtype)
    if reduction == "none" and rows is not None:
        loss = loss.new_zeros(shape.numel()).index_copy(0, rows, loss)
    return loss if reduce else loss.view(shape)
