"""Our CPU product for a module's own `nn.Linear` children, whatever else its code does.

The children keep their class: quantisers and adapters look for exactly `nn.Linear`.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import child, weight_and_bias
from ..functional.linear import is_left_to_torch
from ..functional.routing import is_small
from ..nn import children
from ..nn.drop_in import stock_type
from . import source
from .alias import alias
from .rule import Leaf, Method, Rule


class _Projection:
    """Stands in for a child during its parent's call."""

    __slots__ = ("_child",)

    def __init__(self, module: nn.Module) -> None:
        self._child = module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) == 1 and type(args[0]) is Tensor and not kwargs
        layer = children.read_linear(self._child) if usual else None
        return self._child(*args, **kwargs) if layer is None else functional.linear(args[0], *layer)


def _gains_nothing(layer: nn.Module, arguments: Sequence[Any]) -> bool:
    """One layer stands for its siblings, and the parent's first argument for their input."""
    weight = weight_and_bias(layer)[0]
    if not (isinstance(weight, Tensor) and weight.is_cpu) or is_left_to_torch(weight):
        return True
    return (
        bool(arguments)
        and is_small("projection weight", weight)
        and is_small("projection input", arguments[0])
    )


@dataclass(frozen=True)
class Projections(Rule):
    label = "projections"

    names: tuple[str, ...]

    def without(self, name: str) -> "Projections":
        return Projections(tuple(other for other in self.names if other != name))

    def leaves(self) -> list[Leaf]:
        return [(name, children.read_linear) for name in self.names]

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler chooses its own products
            return stock(module, *args, **kwargs)
        lent = {name: x for name in self.names if children.is_linear(x := child(module, name))}
        if not lent or _gains_nothing(next(iter(lent.values())), args or [*kwargs.values()]):
            return stock(module, *args, **kwargs)
        stand_ins = {name: _Projection(x) for name, x in lent.items()}
        return stock(alias(module, stand_ins), *args, **kwargs)


def rules_for(module: nn.Module) -> list[Rule]:
    cls: Any = stock_type(module)
    names = [name for name, found in module.named_children() if children.is_linear(found)]
    # torch's own layers are matched by exact class too, and an alias would run a finaliser.
    if not names or cls.__module__.startswith("torch.") or hasattr(cls, "__del__"):
        return []
    if not inspect.isfunction(inspect.unwrap(cls.forward)):
        return []
    lent = tuple(name for name in names if name in source.only_called(cls, "forward"))
    return [Projections(lent)] if lent else []
