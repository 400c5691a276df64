"""Remembers what was read from a module, for every other whose guard finds the same facts."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Any, TypeVar

from torch import nn

from ...backends import torch_private
from ...nn.engine.guard import Footprint, Guard
from ...nn.engine.redirect import patched_function
from .dummy import own_class, undisturbed

Result = TypeVar("Result")

_MAX_KINDS = 512  # of classes and calls
_MAX_VARIANTS = 32  # of each
_known: OrderedDict[Any, list[tuple[Any, Footprint, list[Any]]]] = OrderedDict()
_lock = threading.Lock()


def why_unrecordable() -> str | None:
    if any(torch_private.GLOBAL_HOOK_TABLES):
        return "a global hook watches every module"
    return patched_function()


def recall(
    module: nn.Module,
    signature: Any,
    read: Callable[[], tuple[Result, Footprint]],
    closed: Container[nn.Module] = (),
    sharding: bool = True,
) -> tuple[Result, Guard]:
    key = (own_class(module), signature)
    guards: dict[int, Guard] = {}
    for result, footprint, facts in _known.get(key, ()):
        if id(footprint) not in guards:
            guards[id(footprint)] = Guard(module, footprint, closed, sharding)
        if guards[id(footprint)].facts == facts:
            return result, guards[id(footprint)]
    result, footprint = undisturbed(read)
    guard = Guard(module, footprint, closed, sharding)
    with _lock:
        earlier = _known.get(key, [])
        # Variants that share a footprint need only one guard between them to be told apart.
        footprint = next((x for _, x, _ in earlier if x.is_like(footprint)), footprint)
        _known[key] = [(result, footprint, guard.facts), *earlier][:_MAX_VARIANTS]
        if len(_known) > _MAX_KINDS:
            _known.popitem(last=False)
    return result, guard
