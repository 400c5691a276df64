"""Copies of a library's methods, in which a few of their globals are ours. Nothing is patched.

A copy holds the globals of its time. So it belongs to one analysis, whose guard watches those, and
runs only in the calls that this analysis serves.
"""

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..engine.libraries import ORIGINAL_GLOBALS, why_untrusted
from ..engine.plain import own_class
from ..engine.structure import is_pretrained
from .light_masks import MAKERS, stand_in_for

_LOSS = nn.CrossEntropyLoss
Copies = dict[int, dict[str, Any]]  # by the id of a model's own class, and the method's name


def _cross_entropy_loss(*args: Any, **options: Any) -> Callable[..., Any]:
    """Dynamo sends a loss module made while tracing straight to torch's op, past `Logits`."""
    if torch.compiler.is_dynamo_compiling() and not args:
        return functools.partial(F.cross_entropy, **options)
    return _LOSS(*args, **options)


_STAND_INS: dict[int, Any] = {id(make): stand_in_for(make) for make in MAKERS}
_STAND_INS[id(_LOSS)] = _cross_entropy_loss


def _names_in(code: CodeType) -> set[str]:
    """With those of its lambdas and comprehensions."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _stand_ins(function: Any) -> dict[str, Any]:
    names = _names_in(function.__code__)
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


def _copy_of(function: Any) -> Any:
    """The function itself if it is a user's, is static, or names nothing with a stand-in."""
    if type(function) is not FunctionType or why_untrusted(function):
        return function
    if (inner := getattr(function, "__wrapped__", None)) is not None:  # a decorator's
        new = _copy_of(inner)
        if new is inner or not function.__closure__:
            return function
        cells = tuple(CellType(new) if x == CellType(inner) else x for x in function.__closure__)
        return _with(function, function.__globals__, cells)
    if not (stand_ins := _stand_ins(function)):
        return function
    return with_globals(function, stand_ins)


def with_globals(function: Any, stand_ins: dict[str, Any]) -> Any:
    scope = function.__globals__ | stand_ins | {ORIGINAL_GLOBALS: function.__globals__}
    del scope["__name__"]  # or Dynamo would read the globals from the module of that name
    return _with(function, scope, function.__closure__)


@functools.cache
def mask_methods(cls: type) -> list[str]:
    """The names of those that make masks for its `forward`."""
    methods = {name: x for base in cls.__mro__[::-1] for name, x in vars(base).items()}
    return [name for name, x in methods.items() if "mask" in name and _copy_of(x) is not x]


def copies_of(model: nn.Module) -> Copies:
    """For it, and for the models inside it."""
    return {
        id(cls): {name: _copy_of(getattr(cls, name)) for name in ("forward", *mask_methods(cls))}
        for cls in map(own_class, filter(is_pretrained, model.modules()))
    }
