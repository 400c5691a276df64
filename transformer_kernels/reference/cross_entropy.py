"""The language-model loss and log-probabilities, with all of the logits in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def logits_of(
    input: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """One row for each token, in float32 or wider."""
    logits = F.linear(input, weight, bias).reshape(input.shape[:-1].numel(), weight.shape[0])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if scale != 1:
        logits = logits * scale
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def entropy_of(logits: Tensor) -> Tensor:
    """A label whose logit is minus infinity adds nothing."""
    log_probs = logits.log_softmax(1)
    return -(log_probs.exp() * log_probs.masked_fill(log_probs.isneginf(), 0)).sum(1)


def statistics_of(logits: Tensor, target: Tensor) -> Tensor:
    """Each row's entropy, mean, and 1 if its first maximum is its target. Ignored rows get 0."""
    is_top = (logits.argmax(1) == target).to(logits.dtype)
    columns = torch.stack([entropy_of(logits), logits.detach().mean(1), is_top], dim=1)
    return torch.where(((target >= 0) & (target < logits.shape[1]))[:, None], columns, 0)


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
    """See `tk.functional.linear_cross_entropy`."""
    loss = F.cross_entropy(
        logits_of(input, weight, bias, logit_scale, softcap),
        target.flatten(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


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
    """See `tk.functional.linear_log_probs`."""
    logits = logits_of(input, weight, bias, logit_scale, softcap) / temperature
    losses = F.cross_entropy(logits, target.flatten(), ignore_index=ignore_index, reduction="none")
    log_probs = -losses.view(target.shape)
    if not return_entropy:
        return log_probs
    return log_probs, entropy_of(logits).view(target.shape).masked_fill(target == ignore_index, 0)
