"""Our CPU product for a module's own `nn.Linear` children, whatever else its code does.

The children keep their class: quantisers and adapters look for exactly `nn.Linear`.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import member
from ..nn import children
from ..nn.drop_in import stock_type
from . import source
from .classes import Method, Rule, alias


class _Projection:
    """Stands in for a plain child during its parent's call."""

    __slots__ = ("_child",)

    def __init__(self, child: nn.Module) -> None:
        self._child = child

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor:
            return self._child(*args, **kwargs)
        return functional.linear(args[0], *children.weights_of(self._child))


@dataclass(frozen=True)
class Projections(Rule):
    label = "projections"

    names: tuple[str, ...]

    def without(self, name: str) -> "Projections":
        return Projections(tuple(other for other in self.names if other != name))

    def covers(self) -> tuple[str, ...]:
        return self.names

    def obstacle(self, module: nn.Module) -> str | None:
        for name in self.names:
            child = getattr(module, name, None)
            if children.read_linear(child) is None:
                return f"{name} {children.why_not_plain(child)}"
        return None

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler chooses its own products
            return stock(module, *args, **kwargs)
        stand_ins = {}
        for name in self.names:
            child = member(module, name)
            layer = children.read_linear(child)
            if layer is not None and layer.weight.is_cpu:
                stand_ins[name] = _Projection(child)
        return stock(alias(module, stand_ins) if stand_ins else module, *args, **kwargs)


def rules_for(module: nn.Module) -> list[Rule]:
    cls: Any = stock_type(module)
    names = [name for name, child in module.named_children() if children.is_linear(child)]
    # torch's own layers are matched by exact class too, and an alias would run a finaliser.
    if not names or cls.__module__.startswith("torch.") or hasattr(cls, "__del__"):
        return []
    if not inspect.isfunction(inspect.unwrap(cls.forward)):
        return []
    lent = tuple(name for name in names if name in source.only_called(cls, "forward"))
    return [Projections(lent)] if lent else []
