"""A language model's output projection and loss together, without holding all the logits."""

from typing import Any, NamedTuple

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


def _losses(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    options: LossOptions,
    reduce: bool,
    with_statistics: bool = False,
) -> list[Tensor]:
    """The loss, or each token's, and then each token's statistics if they are asked for."""
    checks.are_tensors(input=input, weight=weight, target=target)
    checks.are_tensors_or_none(bias=bias)
    input, weight, bias = autocast.narrow(input, weight, bias)
    checks.shapes(Loss(input, weight, bias, target, *options, False, False, needs=0))
    route = routing.choose(
        "cross_entropy", (input, weight, bias, target), _limit(input, weight, bias)
    )
    if route == "either":
        route = "native"

    shape, vocabulary = target.shape, weight.shape[0]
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

    def for_each_token(x: Tensor) -> Tensor:
        if rows is not None:
            x = x.new_zeros(shape.numel(), *x.shape[1:]).index_copy(0, rows, x)
        return x.view((*shape, *x.shape[1:]))

    run = with_kernel if route == "native" else with_reference
    results = run(input, weight, bias, target, options, reduce, with_statistics)
    return list(results if reduce else map(for_each_token, results))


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
    checks.fraction("label_smoothing", label_smoothing)
    options = LossOptions(
        label_smoothing, checks.factor("logit_scale", logit_scale), checks.softcap_for_op(softcap)
    )
    (loss,) = _losses(input, weight, bias, target, ignore_index, options, reduction != "none")
    if reduction != "mean":
        return loss
    # As in torch, the mean of no rows is NaN and its gradients are zero.
    count = (target != ignore_index).sum()
    return loss / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(loss.dtype)


def _tempered(temperature: float, logit_scale: float, softcap: float | None) -> LossOptions:
    """`cap * tanh(scale * x / cap) / t` is the same formula with `cap` and `scale` over `t`."""
    temperature = checks.factor("temperature", temperature)
    scale, cap = checks.factor("logit_scale", logit_scale), checks.softcap_for_op(softcap)
    if max(scale, cap) / temperature > checks.LARGEST_FACTOR:
        raise ValueError(f"temperature is {temperature}, and the logits over it would overflow")
    return LossOptions(0.0, scale / temperature, cap / temperature)


class TokenScores(NamedTuple):
    """The last two describe the logits over the temperature, and have no gradient."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top: Tensor  # whether the target is what `argmax` would choose


def token_scores(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int = -100,
) -> TokenScores:
    """`linear_log_probs`, with all else that its kernel finds out about a token."""
    options = _tempered(temperature, logit_scale, softcap)
    losses, found = _losses(input, weight, bias, target, ignore_index, options, False, True)
    entropy, others = found[..., 0].clone(), found.detach()
    return TokenScores(-losses, entropy, others[..., 1], others[..., 2] != 0)


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Any:
    """Each target's entry in `log_softmax(F.linear(input, weight, bias) / temperature)`.

    The result is float32 of `target`'s shape. With `return_entropy`, the entropy of each token's
    distribution follows it. Both have gradients, and both are 0 at an ignored token.

    The other arguments are those of `linear_cross_entropy`. The temperature follows the softcap.
    """
    if return_entropy:
        options = (temperature, logit_scale, softcap, ignore_index)
        scores = token_scores(input, weight, bias, target, *options)
        return scores.log_probs, scores.entropy
    tempered = _tempered(temperature, logit_scale, softcap)
    return -_losses(input, weight, bias, target, ignore_index, tempered, reduce=False)[0]
