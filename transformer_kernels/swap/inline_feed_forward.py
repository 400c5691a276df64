"""A feed-forward that is three statements in the middle of a layer, as in BART and Whisper.

The layer's own code runs. For one call its first projection, activation and dropout pass their
input on, and its second projection is the whole fused block.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..nn import children
from ..nn.drop_in import stock_type
from . import source
from .alias import alias
from .rule import Leaf, Method, Rule

_PATTERN = re.compile(
    r"^(?P<x>\w+) = self\.(?P<activation>\w+)\(self\.(?P<first>\w+)\((?P=x)\)\)\n"
    r"(?P=x) = nn\.functional\.dropout\((?P=x), p=self\.(?P<rate>\w+), training=self\.training\)\n"
    r"(?P=x) = self\.(?P<last>\w+)\((?P=x)\)$",
    re.MULTILINE,
)


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class InlineFeedForward(Rule):
    label = "feed-forward"

    first: str
    activation: str
    rate: str
    last: str

    def leaves(self) -> Iterator[Leaf]:
        yield self.first, children.read_linear
        yield self.activation, children.read_activation
        yield self.last, children.read_linear

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo cannot trace an alias, and fuses the activation itself.
        if torch.compiler.is_compiling() or isinstance(parts := self.read(module), str):
            return stock(module, *args, **kwargs)
        first, activation, last = parts[self.first], parts[self.activation], parts[self.last]
        rate = getattr(module, self.rate) if module.training else 0.0

        def fused(x: Tensor) -> Tensor:
            return functional.feed_forward(x, *first, *last, activation=activation, dropout_p=rate)

        stand_ins = {self.first: _unchanged, self.activation: _unchanged, self.rate: 0.0}
        return stock(alias(module, {**stand_ins, self.last: fused}), *args, **kwargs)


def match(module: nn.Module) -> InlineFeedForward | None:
    cls = stock_type(module)
    code = source.statements(cls, "forward")
    found = _PATTERN.search(code)
    if found is None:
        return None
    rule = InlineFeedForward(*found.group("first", "activation", "rate", "last"))
    # Nothing else may meet a stand-in: no other statement, and no other method or function.
    names = [*rule.covers(), rule.rate]
    others = re.findall(r"\bself\b(?:\.(\w+))?", code[: found.start()] + code[found.end() :])
    if any(not name or name in names or source.is_method(cls, name) for name in others):
        return None
    first, activation, last = (children.find(module, name) for name in rule.covers())
    fits = (
        children.is_linear(first)
        and children.is_linear(last)
        and children.activation_name(activation)
    )
    return rule if fits and not hasattr(cls, "__del__") else None
