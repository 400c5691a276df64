"""Copies of a model's methods, in which a few of their globals are ours. Nothing global is patched.

The code is the model's own. A copy runs only in a call that a rehearsal has found fit for it.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..engine.libraries import ORIGINAL_GLOBALS
from .light_masks import MAKERS, stand_in_for

_LOSS = nn.CrossEntropyLoss


def _cross_entropy_loss(*args: Any, **options: Any) -> Callable[..., Any]:
    """Dynamo sends a loss module made while tracing straight to torch's op, past `Logits`."""
    if torch.compiler.is_dynamo_compiling() and not args:
        return functools.partial(F.cross_entropy, **options)
    return _LOSS(*args, **options)


_STAND_INS: dict[int, Any] = {id(make): stand_in_for(make) for make in MAKERS}
_STAND_INS[id(_LOSS)] = _cross_entropy_loss


def _stand_ins(function: Any) -> dict[str, Any]:
    names = function.__code__.co_names
    named = {name: function.__globals__.get(name) for name in names}
    found = {name: _STAND_INS[id(x)] for name, x in named.items() if id(x) in _STAND_INS}
    if _LOSS.__name__ in names and named.get("nn") is nn and nn.CrossEntropyLoss is _LOSS:
        found["nn"] = ModuleType("nn")
        vars(found["nn"]).update({**vars(nn), _LOSS.__name__: _cross_entropy_loss})
    return found


def _with(function: Any, scope: dict[str, Any], cells: Any) -> Any:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def copy_of(function: Any) -> Any:
    """The function itself if it names nothing with a stand-in. Decorators are copied with it."""
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        new = copy_of(inner)
        if new is inner or not getattr(function, "__closure__", None):
            return function
        cells = tuple(CellType(new) if x == CellType(inner) else x for x in function.__closure__)
        return _with(function, function.__globals__, cells)
    if not isinstance(function, FunctionType) or not (stand_ins := _stand_ins(function)):
        return function
    scope = function.__globals__ | stand_ins | {ORIGINAL_GLOBALS: function.__globals__}
    del scope["__name__"]  # or Dynamo would read the globals from the module of that name
    return _with(function, scope, function.__closure__)


class Copy:
    """A copy holds the globals of its time, so it is made anew whenever a guard has failed."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name = cls, name
        self._source: Any = None
        self.refresh()

    def refresh(self) -> None:
        stock = getattr(self.cls, self.name)
        inner = inspect.unwrap(stock)
        names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
        source = [stock, *(inner.__globals__.get(name) for name in names)]
        source += [vars(nn).get(name) for name in names]
        if self._source is None or any(
            a is not b for a, b in zip(source, self._source, strict=False)
        ):
            self._source, self.function = source, copy_of(stock)


@functools.cache
def copies_for(cls: type) -> dict[str, Copy]:
    """Of `forward`, and of the methods that make masks for it."""
    methods = {name: x for base in cls.__mro__[::-1] for name, x in vars(base).items()}
    helpers = [
        name
        for name, x in methods.items()
        if isinstance(x, FunctionType)
        and "mask" in name
        and name != "forward"
        and copy_of(x) is not x
    ]
    return {name: Copy(cls, name) for name in ("forward", *helpers)}
