"""The hooks by which transformers collects outputs. Their closure is a private API of theirs."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..backends import torch_private
from .plain import COLLECTOR_HOOKS

# A mixture of experts collects these on every step of training, so a plan reports them itself.
ROUTER_LOGITS = "router_logits"


class Collector(NamedTuple):
    active: Any  # its `get` gives the outputs that the running call collects, by name
    key: str  # the output that this hook adds to
    part: int  # of a result that is a tuple
    path: str  # of the module that has the hook

    def is_collecting(self) -> bool:
        return self.key in (self.active.get() or ())

    def add(self, x: Tensor) -> None:
        if self.is_collecting():
            self.active.get()[self.key].append(x)


def collectors_inside(module: nn.Module) -> tuple[Collector, ...]:
    """Those on the module itself still fire when a plan runs, so they do not count."""
    return tuple(
        Collector(hook.__globals__["_active_collector"], closure["key"], closure["index"], path)
        for path, part in list(module.named_modules())[1:]
        for table in torch_private.own_hook_tables(part)
        for hook in table.values()
        if getattr(hook, "__module__", None) == COLLECTOR_HOOKS
        for closure in [inspect.getclosurevars(hook).nonlocals]
    )
