"""The globals, classes and configs that a module's code reads, and whether they have changed."""

import enum
import functools
import logging
import numbers
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from .probes import ROOT, Check, Fetch, Probes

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
        self._probes = Probes()
        for table in torch_private.GLOBAL_HOOK_TABLES:
            self._probe(table, Check.CONTENTS)

    def _probe(self, owner: Any, check: Check, fetch: Fetch | None = None, key: str = "") -> None:
        """Of the owner itself, or of its item or attribute."""
        at = self._probes.add(Fetch.KEY, ROOT, owner, Check.NOTHING if fetch else check)
        if fetch:
            self._probes.add(fetch, at, key, check)

    def close(self) -> "GlobalsGuard":
        """Returns one that is in use already, if that watches the same."""
        key = frozenset(self._seen)
        if (same := _IN_USE.get(key)) is not None and same.holds():
            return same
        del self._facts
        self._state = self._probes.close().read(None)
        _IN_USE[key] = self
        return self

    def state(self) -> list[Any]:
        return self._probes.read(None)

    def walk(self) -> Iterator[tuple[Any, ...]]:
        return self._probes.walk(None, self._state)

    def holds(self) -> bool:
        return self._probes.match(None, self._state, True)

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
                self._probe(owner, Check.VALUE, Fetch.ATTRIBUTE, name)
                if owner is stock:
                    self.watch_value(found, self._names, depth=2)

    def watch_entries(
        self, table: dict[str, Any], names: frozenset[str] | None, depth: int
    ) -> None:
        for name in named(table, names):
            if self._is_new(id(table), name):
                self._probe(table, Check.VALUE, Fetch.ITEM, name)
            self.watch_value(table[name], names, depth)

    def watch_value(self, x: Any, names: frozenset[str] | None, depth: int) -> None:
        """What it cannot look into counts by its identity, so that no other passes for it."""
        if type(x) is FunctionType:
            # Its closure may hold the model. Autoreload gives the same function other code.
            self._facts += weakref.ref(x), x.__code__
            if self._is_new(x):
                self._probe(x, Check.VALUE, Fetch.ATTRIBUTE, "__code__")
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
                self._watch_contents(x)
            for item in x.items() if isinstance(x, dict) else x:
                self.watch_value(item, names, depth - 1)
        elif depth and hasattr(x, "__dict__"):
            if self._is_new(id(x)):
                self._watch_object(x, depth)
        else:
            self._facts.append(_Same(x))

    def _watch_contents(self, x: Any) -> None:
        """A dict that makes its items as they are asked for, as `ACT2FN` does, equals no copy."""
        is_lazy = isinstance(x, dict) and type(x).__getitem__ is not dict.__getitem__
        self._probe(x, Check.LENGTH if is_lazy else Check.CONTENTS)
        for key in x if is_lazy else ():
            self._probe(x, Check.VALUE, Fetch.ITEM, key)

    def _watch_object(self, x: Any, depth: int) -> None:
        # Its methods may lie in any file, and transformers' configs answer to further names.
        aliases, names = getattr(type(x), "attribute_map", {}), self._names
        names = names and names.union(aliases[name] for name in names.intersection(aliases))
        # Code may have asked for an attribute that was not there yet.
        self._probe(vars(x), Check.LENGTH)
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
