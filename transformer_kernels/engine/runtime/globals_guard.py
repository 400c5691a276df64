"""The globals, classes and configs that a module's code reads, and whether they have changed."""

import enum
import functools
import logging
import numbers
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
# What comparing raises when, say, a tensor has taken a number's place.
UNCOMPARABLE = (AttributeError, RuntimeError, TypeError, ValueError)
_ABSENT = object()


def named(table: Iterable[Any], names: frozenset[str] | None) -> list[str]:
    if names is None:
        return [x for x in table if isinstance(x, str) and not x.startswith("__")]
    return sorted(names.intersection(table))


class GlobalsGuard:
    """Layers that are alike share one, so that a call of their model need test it only once."""

    def __init__(self, names: frozenset[str] | None, facts: list[Any]) -> None:
        self._names, self._facts = names, facts
        self._seen: set[Any] = set()
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._owners: list[Any] = []
        self._attributes: list[str] = []
        self._sized: list[Any] = []
        self._whole: list[Any] = list(torch_private.GLOBAL_HOOK_TABLES)

    def close(self) -> "GlobalsGuard":
        """Returns one that is in use already, if that watches the same."""
        key = frozenset(self._seen)
        if (same := _IN_USE.get(key)) is not None and same.holds():
            return same
        del self._facts
        self._copies, self._state = [x.copy() for x in self._whole], self._read()
        _IN_USE[key] = self
        return self

    def _read(self) -> list[Any]:
        entries = map(dict.get, self._tables, self._keys)
        return [*entries, *map(len, self._sized), *map(getattr, self._owners, self._attributes)]

    def state(self) -> list[Any]:
        return [self._read(), [x.copy() for x in self._whole]]

    def holds(self) -> bool:
        try:
            return self._whole == self._copies and self._read() == self._state
        except UNCOMPARABLE:
            return False

    def _is_new(self, *key: Any) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def watch_class(self, cls: type, stock: type) -> None:
        is_module = issubclass(cls, nn.Module)
        for owner in dict.fromkeys((cls, stock)):
            if not self._is_new(owner):
                continue
            bases = [base for base in owner.__mro__ if base not in (nn.Module, object)]
            defined = {x for base in bases for x in vars(base)} if owner is stock else ()
            names = [x for x in named(defined, self._names) if not x.startswith("__")]
            for name in dict.fromkeys([*names, *["forward", "__call__"] * is_module]):
                found = getattr(owner, name, _ABSENT)  # some descriptors answer instances alone
                if found is _ABSENT or (self._names is None and not callable(found)):
                    continue
                self._seen.add((owner, name))
                self._owners.append(owner)
                self._attributes.append(name)
                if owner is stock:
                    self.watch_value(found, self._names, depth=2)

    def watch_entries(
        self, table: dict[str, Any], names: frozenset[str] | None, depth: int
    ) -> None:
        for name in named(table, names):
            if self._is_new(id(table), name):
                self._tables.append(table)
                self._keys.append(name)
            self.watch_value(table[name], names, depth)

    def watch_value(self, x: Any, names: frozenset[str] | None, depth: int) -> None:
        """What it cannot look into counts by its identity, so that no other passes for it."""
        if type(x) is FunctionType:
            # Its closure may hold the model. Autoreload gives the same function other code.
            self._facts += weakref.ref(x), x.__code__
            if self._is_new(x):
                self._owners.append(x)
                self._attributes.append("__code__")
            return
        if type(x) in _PLAIN or isinstance(x, (BuiltinFunctionType, type)):
            self._facts.append(x)
            return
        self._facts.append(type(x))
        if isinstance(x, (Tensor, logging.Logger)):
            return
        if (
            isinstance(x, (numbers.Number, enum.Enum))
            or getattr(type(x), "__module__", "") == "numpy"
        ):
            self._facts.append(x.tolist() if hasattr(x, "tolist") else x)
        elif (parts := _unchanging_parts(x)) is not None:
            for part in parts:
                self.watch_value(part, names, depth)
        elif isinstance(x, nn.Module) and any(torch_private.member_tables(x)):
            self._facts.append(weakref.ref(x))  # it may be the model, which must not be kept alive
        elif isinstance(x, ModuleType):
            self._facts.append(x)
            if depth and names is not None:
                self.watch_entries(vars(x), names, depth - 1)
        elif depth and isinstance(x, (list, set, dict)):
            if self._is_new(id(x)):
                self._whole.append(x)
            for item in x.items() if isinstance(x, dict) else x:
                self.watch_value(item, names, depth - 1)
        elif depth and hasattr(x, "__dict__"):
            if self._is_new(id(x)):
                self._watch_object(x, depth)
        else:
            self._facts.append(_Same(x))

    def _watch_object(self, x: Any, depth: int) -> None:
        # Its methods may lie in any file, and transformers' configs answer to further names.
        aliases, names = getattr(type(x), "attribute_map", {}), self._names
        names = names and names.union(aliases[name] for name in names.intersection(aliases))
        self._sized.append(vars(x))  # code may have asked for an attribute that was not there yet
        self._facts += named(vars(x), names)
        # Only the names that the code uses are followed, so a chain of them may be of any length.
        self.watch_entries(vars(x), names, depth - (names is None))
        self.watch_class(type(x), type(x))


class _Same:
    def __init__(self, x: Any) -> None:
        self.x = x

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and other.x is self.x

    def __hash__(self) -> int:
        return id(self.x)


def _unchanging_parts(x: Any) -> Iterable[Any] | None:
    if isinstance(x, functools.partial):
        return x.func, x.args, *x.keywords.items()
    if isinstance(x, MethodType):  # a module's own attributes are watched with that module
        return x.__func__, None if isinstance(x.__self__, nn.Module) else x.__self__
    return x if isinstance(x, (tuple, frozenset)) else None


_IN_USE: weakref.WeakValueDictionary[frozenset[Any], GlobalsGuard] = weakref.WeakValueDictionary()
