"""`fused_loss`: the output projection waits until the model's own code asks for the loss.

The head returns `Logits` in place of a tensor. The model shifts its labels and normalises as it
always does, and its call of `F.cross_entropy` becomes `linear_cross_entropy`.
"""

import inspect
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import functional
from ...backends.torch_private import constant_when_compiling
from ...functional import autocast
from ...nn import children
from ...nn.drop_in import stock_type
from ..classes import author, rules_of
from ..plan import Plan
from ..projections import Projections
from ..rule import Method, Rule
from .library import is_stock_model
from .logits import Logits
from .traceable import watch_globals, with_functional_loss


class _Call(threading.local):
    def __init__(self) -> None:
        # Not defaults of the class: after a graph break, torch 2.11's Dynamo would read those.
        self.waiting_head: nn.Module | None = None
        self.losses: list[Tensor] = []


_call = _Call()


@constant_when_compiling
def _warn_of_no_effect(cls: type) -> None:
    """A compiled model warns as it is traced."""
    warnings.warn(
        f"fused_loss had no effect on this call of {cls.__name__}: its code did not pass the "
        "logits straight to a cross-entropy",
        stacklevel=3,
    )


@dataclass(frozen=True)
class WaitingHead(Rule):
    label = "output projection"

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        weight, bias = module.weight, module.bias
        if kwargs or len(args) != 1 or not children.are_ordinary(weight, bias):
            return stock(module, *args, **kwargs)
        if _call.waiting_head is not module:
            return functional.linear(args[0], weight, bias)
        hidden, weight, bias = autocast.narrow(args[0], weight, bias)
        return Logits(hidden, weight, bias, hidden.dtype, _call.losses)


@dataclass(frozen=True)
class FusedLoss(Rule):
    label = "fused loss"
    drops_logits = True

    head: str
    labels_position: int

    def adapt(self, stock: Method) -> Method:
        traceable = with_functional_loss(stock)
        if traceable is stock:
            return stock
        is_current = watch_globals(stock)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (traceable if torch.compiler.is_compiling() and is_current() else stock)(
                *args, **kwargs
            )

        return forward

    def obstacle(self, module: nn.Module) -> str | None:
        names = self.head.split(".")
        for depth in range(1, len(names) + 1):
            path = ".".join(names[:depth])
            child = children.find(module, path)
            if child is None or not children.is_undisturbed(child):
                return f"{path} {children.why_not_plain(child)}"
        if not any(isinstance(rule, WaitingHead) for rule in rules_of(child)):
            return f"{self.head} has been replaced: call accelerate again"
        return None

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        positional = len(args) > self.labels_position
        labels = args[self.labels_position] if positional else kwargs.get("labels")
        if labels is None or self.obstacle(module):
            return stock(module, *args, **kwargs)
        losses: list[Tensor] = []
        _call.waiting_head, _call.losses = children.find(module, self.head), losses
        try:
            outputs = stock(module, *args, **kwargs)
        finally:
            _call.waiting_head, _call.losses = None, []

        fields = dict(enumerate(outputs)) if isinstance(outputs, tuple) else dict(outputs.items())
        kept: dict[Any, Any] = {key: x for key, x in fields.items() if not isinstance(x, Logits)}
        if not losses:
            kept = {key: x.compute() if isinstance(x, Logits) else x for key, x in fields.items()}
            _warn_of_no_effect(type(module))
        return tuple(kept.values()) if isinstance(outputs, tuple) else type(outputs)(**kept)


def _rule_for(model: Any) -> FusedLoss | None:
    """For a model of the library's own that takes labels and ends in a plain projection."""
    if not is_stock_model(model):
        return None
    head = model.get_output_embeddings()
    parameters = list(inspect.signature(author(model).forward).parameters)
    if stock_type(head) is not nn.Linear or "labels" not in parameters:
        return None
    path = next(path for path, module in model.named_modules() if module is head)
    # An encoder-decoder calls its decoder with no labels, and works out the loss itself.
    owner = children.find(model, path.partition(".")[0])
    if isinstance(owner, PreTrainedModel):
        return None
    return FusedLoss(path, parameters.index("labels") - 1)


def extend(plan: Plan) -> None:
    found = {model: rule for model in plan.rules if (rule := _rule_for(model))}
    if not found:
        raise ValueError(
            "fused_loss=True needs a Hugging Face causal or masked language model whose output "
            "projection is a plain nn.Linear"
        )
    for model, rule in found.items():
        parent_path, _, name = rule.head.rpartition(".")
        parent = children.find(model, parent_path)
        plan.rules[children.find(model, rule.head)] = [WaitingHead()]
        plan.rules[parent] = [
            other.without(name) if isinstance(other, Projections) else other
            for other in plan.rules[parent]
        ]
        plan.rules[model].insert(0, rule)
