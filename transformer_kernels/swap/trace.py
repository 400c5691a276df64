"""Finds out what a method computes by running it on symbols, with no weights and no module.

A trace takes one side of a branch without a word, so only straight-line code that does nothing
but call its children and torch is accepted.
"""

import dis
import inspect
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..backends.torch_private import child_names
from ..nn import children
from ..nn.drop_in import stock_type
from . import source
from .rule import Unfit


class Symbol:
    def __add__(self, other: object) -> "Symbol":
        return Add(self, other)

    def __mul__(self, other: object) -> "Symbol":
        return Multiply(self, other)

    def __iadd__(self, other: object) -> "Symbol":
        raise Unfit("its code changes a tensor in place")

    __imul__ = __iadd__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None
    ) -> "Symbol":
        kwargs = dict(kwargs or {})
        name = children.activation_name(function)
        if function is F.gelu:
            name = children.GELU_FORMS.get(kwargs.pop("approximate", "none"))
        if name is None or len(args) != 1 or any(kwargs.values()):
            raise Unfit(f"its code calls {function.__name__}")
        return Activate(args[0], None, name)


@dataclass(frozen=True)
class Argument(Symbol):
    index: int


@dataclass(frozen=True)
class Add(Symbol):
    left: object
    right: object


@dataclass(frozen=True)
class Multiply(Symbol):
    left: object
    right: object


@dataclass(frozen=True)
class Project(Symbol):
    input: Symbol
    path: str


@dataclass(frozen=True)
class Drop(Symbol):
    input: Symbol
    path: str


@dataclass(frozen=True)
class Normalise(Symbol):
    input: Symbol
    path: str


@dataclass(frozen=True)
class Activate(Symbol):
    input: Symbol
    path: str | None  # None for a function that the code names itself
    name: str | None = None


@dataclass(frozen=True)
class Trace:
    result: object
    parameters: tuple[str, ...]
    leaves: tuple[str, ...]  # one for each call
    inlined: tuple[tuple[str, type], ...]  # children whose own forward was traced too


def _require_straight_line(function: Any) -> None:
    if not inspect.isfunction(function) or function.__closure__:
        raise Unfit("its code is wrapped or inherited through super()")
    for step in dis.get_instructions(function):
        if "JUMP" in step.opname or step.opname == "FOR_ITER":
            raise Unfit("its code branches or loops")
        if step.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in step.opname:
            raise Unfit("its code writes attributes")
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            from_torch = isinstance(value, ModuleType) and value.__name__.split(".")[0] == "torch"
            if not from_torch and not any(value is f for f, _ in children.ACTIVATION_FUNCTIONS):
                raise Unfit(f"its code uses {step.argval}")


class _StandIn:
    """Plays `self`, or one of its children."""

    def __init__(self, real: Any, path: str, calls: list[tuple[str, type | None]]) -> None:
        self.__real, self.__path, self.__calls = real, path, calls

    def __getattr__(self, name: str) -> "_StandIn":
        child = getattr(self.__real, name)
        if not isinstance(child, nn.Module) and children.activation_name(child) is None:
            raise Unfit(f"its code reads {name}")
        return _StandIn(child, f"{self.__path}.{name}".lstrip("."), self.__calls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for test, kind in (
            (children.is_linear, Project),
            (children.is_dropout, Drop),
            (children.is_norm, Normalise),
            (children.activation_name, Activate),
        ):
            if test(self.__real):
                self.__calls.append((self.__path, None))
                return kind(*args, self.__path, **kwargs)  # type: ignore[call-arg]
        self.__calls.append((self.__path, stock_type(self.__real)))
        try:
            return _run(self.__real, "forward", self, *args, **kwargs)
        except Unfit:
            name = type(self.__real).__name__
            raise Unfit(f"it calls {self.__path}, a {name}, which has no kernel") from None


def _run(module: nn.Module, method: str, stand_in: _StandIn, *args: Any, **kwargs: Any) -> Any:
    function = getattr(stock_type(module), method)
    if function is nn.Sequential.forward:
        (x,) = args
        for name in child_names(module):
            x = getattr(stand_in, name)(x)
        return x
    function = source.without_casts(function)
    _require_straight_line(function)
    return function(stand_in, *args, **kwargs)


def trace(module: nn.Module, method: str) -> Trace:
    calls: list[tuple[str, type | None]] = []
    try:
        parameters = tuple(inspect.signature(getattr(stock_type(module), method)).parameters)[1:]
        arguments = map(Argument, range(len(parameters)))
        result = _run(module, method, _StandIn(module, "", calls), *arguments)
    except Unfit:
        raise
    except Exception as error:  # symbols support next to nothing, so any other use of one fails
        raise Unfit("its code does more than call its children") from error
    leaves = tuple(path for path, cls in calls if cls is None)
    return Trace(result, parameters, leaves, tuple((p, c) for p, c in calls if c))
