"""Remembers what was read from a module, for every other whose guard finds the same facts."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any, TypeVar

from torch import nn

from ...backends import torch_private
from ..plain import own_class
from ..redirect import patched_function
from ..runtime.guard import Guard, NamesRead

Result = TypeVar("Result")

_MAX_KINDS = 512  # of classes and calls
_MAX_VARIANTS = 32  # of each
_known: OrderedDict[Any, list[tuple[Any, NamesRead, list[Any]]]] = OrderedDict()
_lock = threading.Lock()


def why_unrecordable() -> str | None:
    if any(torch_private.GLOBAL_HOOK_TABLES):
        return "a global hook watches every module"
    return patched_function()


def recall(
    module: nn.Module,
    signature: Any,
    read: Callable[[], tuple[Result, NamesRead]],
    closed: Container[nn.Module] = (),
    sharding: bool = True,
) -> tuple[Result, Guard]:
    key = (own_class(module), signature)
    guards: dict[int, Guard] = {}
    for result, names_read, facts in _known.get(key, ()):
        if id(names_read) not in guards:
            guards[id(names_read)] = Guard(module, names_read, closed, sharding)
        if guards[id(names_read)].facts == facts:
            return result, guards[id(names_read)]
    result, names_read = read()
    guard = Guard(module, names_read, closed, sharding)
    with _lock:
        earlier = _known.get(key, [])
        # Variants that share a names_read need only one guard between them to be told apart.
        names_read = next((x for _, x, _ in earlier if x.is_like(names_read)), names_read)
        _known[key] = [(result, names_read, guard.facts), *earlier][:_MAX_VARIANTS]
        if len(_known) > _MAX_KINDS:
            _known.popitem(last=False)
    return result, guard
