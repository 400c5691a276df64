"""Lets `Logits` meet a model's loss under `torch.compile`.

Dynamo sends an `nn.CrossEntropyLoss` that was made while tracing straight to torch's op, past
`__torch_function__`. So it traces a copy of the `forward` in which that name is a function.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ...backends.torch_private import constant_when_compiling
from ..rule import Method

_NAME = nn.CrossEntropyLoss.__name__


def _cross_entropy_loss(weight: Any = None, **options: Any) -> Method:
    return functools.partial(F.cross_entropy, weight=weight, **options)


_nn = ModuleType("nn")
vars(_nn).update({**vars(nn), _NAME: _cross_entropy_loss})


def _copy(function: Any, scope: dict[str, Any], cells: Any) -> Method:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_functional_loss(forward: Any) -> Method:
    """`forward` itself if it makes no loss module. Its decorators are copied with it."""
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        new = with_functional_loss(inner)
        if new is inner or not getattr(forward, "__closure__", None):
            return forward
        cells = tuple(CellType(new) if x == CellType(inner) else x for x in forward.__closure__)
        return _copy(forward, forward.__globals__, cells)
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return forward
    stand_ins = {id(nn): _nn, id(nn.CrossEntropyLoss): _cross_entropy_loss}
    scope = {name: stand_ins.get(id(x), x) for name, x in forward.__globals__.items()}
    del scope["__name__"]  # or Dynamo would read the globals from the module of that name
    return _copy(forward, scope, forward.__closure__)


def watch_globals(forward: Any) -> Callable[[], bool]:
    """Tells whether the names that `forward` reads are still what a copy made now would hold."""
    inner = inspect.unwrap(forward)

    def read() -> list[object]:
        return [nn.CrossEntropyLoss, *map(inner.__globals__.get, inner.__code__.co_names)]

    seen = read()
    return constant_when_compiling(lambda: all(map(operator.is_, read(), seen)))
