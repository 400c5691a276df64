"""Works out everything that `accelerate` will do, without touching the model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from ..nn.drop_in import stock_type
from . import recognise
from .classes import rules_of
from .rule import Rule

SkipPadding = bool | Literal["auto"]


@dataclass
class Plan:
    rules: dict[nn.Module, list[Rule]] = field(default_factory=dict)
    reasons: dict[nn.Module, list[str]] = field(default_factory=dict)  # for what is left alone
    steps: list[Callable[[], None]] = field(default_factory=list)  # besides swapping classes


def is_huggingface(model: nn.Module) -> bool:
    """A model of theirs implies that they are imported, so this never imports them."""
    if "transformers.modeling_utils" not in sys.modules:
        return False
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return any(isinstance(module, base) for module in model.modules())


def make_plan(
    model: nn.Module, skip_padding: SkipPadding = "auto", fused_loss: bool = False
) -> Plan:
    plan = Plan()
    for module in model.modules():
        if rules_of(module) and stock_type(module) is type(module):
            continue  # another library has derived its own class from ours
        if recognise.is_ours(module):
            continue
        plan.rules[module], reason = recognise.rules_for(module)
        plan.reasons[module] = [f"not fused: {reason}"] if reason else []
    if is_huggingface(model):
        from . import huggingface

        huggingface.extend(plan, model, skip_padding, fused_loss)
    elif skip_padding is True:
        raise ValueError("skip_padding=True needs a Hugging Face BERT or RoBERTa encoder")
    elif fused_loss:
        raise ValueError("fused_loss=True needs a Hugging Face causal or masked language model")
    return plan
