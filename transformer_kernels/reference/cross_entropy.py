"""The language-model loss, with all of its logits in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
    """See `tk.functional.linear_cross_entropy`."""
    logits = F.linear(input, weight, bias).reshape(target.numel(), weight.shape[0])
    loss = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        target.flatten(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss
