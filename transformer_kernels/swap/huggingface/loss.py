"""`fused_loss`: the output projection waits until the model's own code asks for the loss.

The head returns `Logits` in place of a tensor. The model shifts its labels and normalises as it
always does, and its call of `F.cross_entropy` becomes `linear_cross_entropy`.
"""

import inspect
import operator
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import functional
from ...functional import autocast
from ...nn import children
from ...nn.drop_in import stock_type
from ..classes import Method, Rule, author, rules_of
from ..plan import Plan
from ..projections import Projections
from .library import is_stock_model


class Logits:
    """`linear(hidden, weight, bias)`, not computed yet. Any use but the loss's computes it."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.dtype, self.device = dtype, hidden.device
        self.shape = torch.Size((*hidden.shape[:-1], weight.shape[0]))

    def compute(self) -> Tensor:
        return functional.linear(self.hidden, self.weight, self.bias).to(self.dtype)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> "Logits":
        return Logits(self.hidden, self.weight, self.bias, torch.float32)

    def view(self, *shape: Any) -> Any:
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            return self.compute().view(*shape)
        hidden = self.hidden.reshape(*shape[:-1], self.hidden.shape[-1])
        return Logits(hidden, self.weight, self.bias, self.dtype)

    reshape = view

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and _is_plain_loss(*args, **kwargs):
            logits, target = args
            options = {name: kwargs[name] for name in _LOSS_OPTIONS if name in kwargs}
            loss = functional.linear_cross_entropy(
                logits.hidden, logits.weight, target, bias=logits.bias, **options
            )
            return loss if autocast.is_on(loss) else loss.to(logits.dtype)
        return function(*_computed(args), **{key: _computed(x) for key, x in kwargs.items()})


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_computed, value))
    return value.compute() if isinstance(value, Logits) else value


for _name in ("getitem", "add", "sub", "mul", "truediv", "neg", "matmul"):
    _operator = getattr(operator, _name)
    setattr(Logits, f"__{_name}__", lambda *args, _run=_operator: _run(*_computed(args)))
    setattr(Logits, f"__r{_name}__", lambda *args, _run=_operator: _run(*_computed(args[::-1])))

_LOSS_OPTIONS = ("ignore_index", "reduction", "label_smoothing")


def _is_plain_loss(*args: Any, **kwargs: Any) -> bool:
    """One label a row, and no class weights."""
    if len(args) != 2 or any(
        x is not None for key, x in kwargs.items() if key not in _LOSS_OPTIONS
    ):
        return False
    logits, target = args
    return isinstance(logits, Logits) and len(logits.shape) == 2 and target.dtype == torch.int64


class _Call(threading.local):
    waiting_head: nn.Module | None = None


_call = _Call()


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
        return Logits(hidden, weight, bias, hidden.dtype)


@dataclass(frozen=True)
class FusedLoss(Rule):
    label = "fused loss"
    drops_logits = True

    head: str
    labels_position: int
    builds_loss: bool  # its code makes an nn.CrossEntropyLoss
    masked: bool  # its loss is the plain mean over its labels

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
        # Dynamo sends a loss module that was made while tracing straight to torch, past `Logits`.
        take_over = self.builds_loss and torch.compiler.is_compiling()
        if (
            labels is None
            or self.obstacle(module)
            or (take_over and (positional or not self.masked))
        ):
            return stock(module, *args, **kwargs)
        _call.waiting_head = children.find(module, self.head)
        try:
            outputs = stock(module, *args, **({**kwargs, "labels": None} if take_over else kwargs))
        finally:
            _call.waiting_head = None

        fields = dict(enumerate(outputs)) if isinstance(outputs, tuple) else dict(outputs.items())
        if take_over:
            logits = outputs[0]
            fields = {
                "loss": F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1)),
                **fields,
            }
        kept: dict[Any, Any] = {key: x for key, x in fields.items() if not isinstance(x, Logits)}
        return tuple(kept.values()) if isinstance(outputs, tuple) else type(outputs)(**kept)


def _rule_for(model: Any) -> FusedLoss | None:
    """For a model of the library's own that takes labels and ends in a plain projection."""
    if not is_stock_model(model):
        return None
    cls = author(model)
    head, parameters = (
        model.get_output_embeddings(),
        list(inspect.signature(cls.forward).parameters),
    )
    if stock_type(head) is not nn.Linear or "labels" not in parameters:
        return None
    path = next(path for path, module in model.named_modules() if module is head)
    # An encoder-decoder calls its decoder with no labels, and works out the loss itself.
    owner = children.find(model, path.partition(".")[0])
    if isinstance(owner, PreTrainedModel):
        return None
    builds_loss = "CrossEntropyLoss" in inspect.unwrap(cls.forward).__code__.co_names
    masked = cls.__name__.endswith("ForMaskedLM")
    return FusedLoss(path, parameters.index("labels") - 1, builds_loss, masked)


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
