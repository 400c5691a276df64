"""The Hugging Face glue. It is imported only for a model of theirs."""

from torch import nn

from ..plan import Plan, SkipPadding
from . import library  # noqa: F401  (first: it refuses an old transformers)

# isort: split
from . import attention, bert_layers, gpt_attention, loss, padding
from .configs import restore

__all__ = ["extend", "restore"]


def extend(plan: Plan, model: nn.Module, skip_padding: SkipPadding, fused_loss: bool) -> None:
    attention.extend(plan, model)
    gpt_attention.extend(plan)
    padding.extend(plan, model, skip_padding)
    bert_layers.extend(plan)
    if fused_loss:
        loss.extend(plan)
