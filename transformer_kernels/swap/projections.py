"""Our CPU product for a module's own `nn.Linear` children, whatever else its code does.

The children keep their class: quantisers and adapters look for exactly `nn.Linear`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import member
from . import children
from .classes import Method, Rule, alias, stock_type


def _project(child: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or type(args[0]) is not Tensor:
        return child.forward(*args, **kwargs)
    return functional.linear(args[0], *children.weights_of(child))


@dataclass(frozen=True)
class Projections(Rule):
    label = "projections"

    names: tuple[str, ...]

    def covers(self) -> tuple[str, ...]:
        return self.names

    def obstacle(self, module: nn.Module) -> str | None:
        for name in self.names:
            child = getattr(module, name, None)
            if children.read_linear(child) is None:
                return f"{name} {children.why_not_plain(child)}"
        return None

    def run(self, module: nn.Module, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler chooses its own products
            return stock(module, *args, **kwargs)
        stand_ins = {}
        for name in self.names:
            child = member(module, name)
            layer = children.read_linear(child)
            if layer is not None and layer.weight.is_cpu:
                stand_ins[name] = alias(child, {"forward": functools.partial(_project, child)})
        return stock(alias(module, stand_ins) if stand_ins else module, *args, **kwargs)


def rules_for(module: nn.Module) -> list[Rule]:
    cls = stock_type(module)
    names = tuple(
        name
        for name, child in module.named_children()
        if children.is_linear(child) and name.isidentifier()
    )
    # torch's own layers are matched by exact class too, and an alias would run a finaliser.
    if not names or cls.__module__.startswith("torch.") or hasattr(cls, "__del__"):
        return []
    return [Projections(names)]
