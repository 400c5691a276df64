"""The Hugging Face glue. It is imported only for a model of theirs."""

from torch import nn

from ..plan import Plan, SkipPadding
from . import attention, gpt_attention, loss, padding
from .configs import restore

__all__ = ["extend", "restore"]


def extend(plan: Plan, model: nn.Module, skip_padding: SkipPadding, fused_loss: bool) -> None:
    attention.extend(plan, model)
    gpt_attention.extend(plan)
    padding.extend(plan, model, skip_padding)
    if fused_loss:
        loss.extend(plan)
