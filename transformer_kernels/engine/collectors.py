"""The hooks by which transformers collects outputs. Their closure is a private API of theirs."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from ..backends import torch_private
from .plain import COLLECTOR_HOOKS


class Collector(NamedTuple):
    active: Any  # its `get` gives the outputs that the running call collects, by name
    key: str  # the output that this hook adds to


def collectors_inside(module: nn.Module) -> tuple[Collector, ...]:
    """Those on the module itself still fire when a plan runs, so they do not count."""
    found = [
        Collector(hook.__globals__["_active_collector"], inspect.getclosurevars(hook)[0]["key"])
        for part in list(module.modules())[1:]
        for table in torch_private.own_hook_tables(part)
        for hook in table.values()
        if getattr(hook, "__module__", None) == COLLECTOR_HOOKS
    ]
    return tuple(dict.fromkeys(found))
