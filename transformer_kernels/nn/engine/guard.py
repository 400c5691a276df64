"""One test, in loops that run in C, that nothing has changed which some code may have read."""

import logging
import operator
from collections.abc import Container, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ..drop_in import STATE, STOCK, stock_type
from .plain import is_dense, why_not_plain

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_CODE = (FunctionType, BuiltinFunctionType, type)
_DEPTH = 3  # how far attributes are followed, as in `self.config.rope["theta"]`
_traits = operator.attrgetter("__class__", "dtype", "requires_grad")


@dataclass(frozen=True)
class Footprint:
    """What code that ran may have read. A function mode sees none of it."""

    names: frozenset[str] | None  # of attributes. None stands for all.
    scopes: tuple[tuple[dict[str, Any], frozenset[str]], ...] = ()  # globals, and the names used
    opaque: frozenset[str] = frozenset()  # attributes that it only handed on

    def is_like(self, other: "Footprint") -> bool:
        mine, theirs = ([(id(scope), names) for scope, names in x.scopes] for x in (self, other))
        return (self.names, self.opaque, mine) == (other.names, other.opaque, theirs)


def is_causal_pattern(x: Tensor) -> bool:
    """Whether a buffer is a square of ones on and below the diagonal."""
    if not _is_square(x):
        return False
    return torch.equal(x, torch.ones_like(x).tril())


def _is_square(x: Tensor) -> bool:
    plain = type(x) is Tensor and is_dense(x) and x.layout == torch.strided and not x.is_meta
    return plain and x.dim() >= 2 and x.shape[-1] == x.shape[-2] and x.numel() == x.shape[-1] ** 2


class Guard:
    """`facts` describes what it watches. Two modules with equal facts run the same way.

    It holds no tensor, and nothing that leads back to the root, so a model that is moved or deleted
    gives its memory back at once. Of the modules in `closed` it watches only the outside.
    """

    def __init__(
        self,
        root: nn.Module,
        footprint: Footprint,
        closed: Container[nn.Module] = (),
        sharding: bool = True,
    ) -> None:
        self.facts: list[Any] = []
        self._footprint, self._closed, self._sharding = footprint, closed, sharding
        self._seen: set[Any] = set()
        self._own_names: list[str] = []  # the root's attributes
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._owners: list[Any] = []
        self._attributes: list[str] = []
        self._sized: list[Any] = []
        self._empty: list[Any] = list(torch_private.GLOBAL_HOOK_TABLES)
        self._whole: list[Any] = [x for x in self._empty if x]
        self._empty = [x for x in self._empty if not x]
        self._tensor_tables: list[dict[str, Any]] = []
        self._tensor_keys: list[str] = []
        self._patterns: list[tuple[dict[str, Any], str]] = []
        self._modules: list[nn.Module] = []

        self.facts.append(any(torch_private.GLOBAL_HOOK_TABLES))
        self._watch_module(root, is_root=True)
        for scope, names in footprint.scopes:
            self._watch_entries(scope, names, _DEPTH)
        del self._footprint, self._closed, self._seen
        self._copies = [x.copy() for x in self._whole]
        self._state = self._read(root)

    def tensors(self) -> list[Tensor]:
        return list(map(operator.getitem, self._tensor_tables, self._tensor_keys))

    def _read(self, root: nn.Module) -> list[Any]:
        own = root.__dict__
        state = [
            type(root),
            len(own),
            *map(own.get, self._own_names),
            *map(type, self._modules),
            *map(len, self._sized),
            *map(dict.get, self._tables, self._keys),
            *map(getattr, self._owners, self._attributes),
            *map(_traits, map(dict.get, self._tensor_tables, self._tensor_keys)),
        ]
        for table, key in self._patterns:
            state += id(table[key]), torch_private.version_of(table[key])
        return state

    def holds(self, root: nn.Module) -> bool:
        try:
            if any(self._empty) or self._whole != self._copies:
                return False
            return self._read(root) == self._state
        except (AttributeError, RuntimeError, ValueError):  # such as a tensor in a number's place
            return False

    def _named(self, table: Iterable[Any], names: frozenset[str] | None) -> list[str]:
        if names is None:
            return [x for x in table if isinstance(x, str) and not x.startswith("__")]
        return sorted(names.intersection(table))

    def _is_new(self, *key: Any) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _watch_module(self, module: nn.Module, is_root: bool = False) -> None:
        own, names = vars(module), self._footprint.names
        if not is_root:
            self._modules.append(module)
            self._sized.append(own)
            self._owners.append(module)
            self._attributes.append(torch_private.COMPILED_CALL)
            for table in torch_private.own_hook_tables(module):
                (self._whole if table else self._empty).append(table)
            self.facts.append(why_not_plain(module, sharding=self._sharding))
            self.facts.append(why_not_plain(module, weights=False))
        self.facts.append(stock_type(module))
        self._watch_class(type(module), stock_type(module), names)
        if module in self._closed:
            self.facts.append(STOCK.keys().isdisjoint(type(module).__mro__))
            return
        for name in self._named(own, names):
            if name == STATE or torch_private.is_bookkeeping(name):
                continue
            if isinstance(own[name], Tensor):  # as the weights of DataParallel's replicas are
                self._watch_tensor(own, name)
                continue
            if is_root:
                self._own_names.append(name)
            else:
                self._tables.append(own)
                self._keys.append(name)
            self.facts.append(name)
            if name not in self._footprint.opaque:
                self._watch_value(own[name], names, _DEPTH)
        children, *tensor_tables = torch_private.member_tables(module)
        for table in tensor_tables:
            (self._sized if table else self._empty).append(table)
            for name in table:
                self._watch_tensor(table, name)
        (self._whole if children else self._empty).append(children)
        for name, child in children.items():
            self.facts.append(name)
            if child is not None:
                self._watch_module(child)

    def _watch_class(self, cls: type, stock: type, names: frozenset[str] | None) -> None:
        for owner in dict.fromkeys((cls, stock)):
            if not self._is_new(owner):
                continue
            inherited = (nn.Module, object) if issubclass(owner, nn.Module) else (object,)
            defined = {x for base in owner.__mro__ if base not in inherited for x in vars(base)}
            wanted = self._named(defined, names) if owner is stock else []
            if issubclass(owner, nn.Module):
                wanted = [*dict.fromkeys([*wanted, "forward", "__call__"])]
            for name in wanted:
                if not hasattr(owner, name):  # a descriptor that only instances can read
                    continue
                if names is None and not callable(getattr(owner, name)):
                    continue
                self._owners.append(owner)
                self._attributes.append(name)
                if owner is stock:
                    self._watch_value(getattr(owner, name), names, 1)

    def _watch_tensor(self, table: dict[str, Any], name: str) -> None:
        x = table[name]
        if x is None:
            self._tables.append(table)
            self._keys.append(name)
            self.facts.append((name, None))
            return
        self._tensor_tables.append(table)
        self._tensor_keys.append(name)
        self.facts.append((name, x.dtype, None if x.is_nested else x.shape))
        if self._footprint.names is not None and not x.requires_grad and is_causal_pattern(x):
            self.facts.append("causal")
            self._patterns.append((table, name))

    def _watch_entries(
        self, table: dict[str, Any], names: frozenset[str] | None, depth: int
    ) -> None:
        for name in self._named(table, names):
            if self._is_new(id(table), name):
                self._tables.append(table)
                self._keys.append(name)
            self._watch_value(table[name], names, depth)

    def _watch_value(self, x: Any, names: frozenset[str] | None, depth: int) -> None:
        if type(x) in _PLAIN or isinstance(x, _CODE):
            self.facts.append(x)
            return
        self.facts.append(x.__func__ if isinstance(x, MethodType) else type(x))
        if not depth or isinstance(x, (Tensor, nn.Module, logging.Logger, MethodType)):
            return
        if isinstance(x, ModuleType):
            if names is not None:
                self._watch_entries(vars(x), names, depth - 1)
        elif isinstance(x, (tuple, list, set, dict)):
            if not isinstance(x, tuple) and self._is_new(id(x)):
                self._whole.append(x)
            for item in x.items() if isinstance(x, dict) else x:
                self._watch_value(item, names, depth - isinstance(x, (list, set)))
        elif hasattr(x, "__dict__") and self._is_new(id(x)):
            self._whole.append(vars(x))
            names = self._footprint.names  # its methods may lie in another file
            # transformers' configs answer to other names than those that they store.
            aliases = getattr(type(x), "attribute_map", {})
            names = names and names.union(aliases[name] for name in names.intersection(aliases))
            for name in self._named(vars(x), names):
                self.facts.append(name)
                self._watch_value(vars(x)[name], names, depth - 1)
            self._watch_class(type(x), type(x), names)
