"""One test, in loops that run in C, that nothing has changed which some code may have read."""

import logging
import operator
import weakref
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
_MODELESS = (nn.Linear, nn.LayerNorm, nn.Embedding)  # the same in training and in eval mode
_UNCOMPARABLE = (AttributeError, RuntimeError, ValueError)  # as a tensor in a number's place is
_dtype_of = operator.attrgetter("dtype")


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
    plain = type(x) is Tensor and is_dense(x) and x.layout == torch.strided and not x.is_meta
    square = plain and x.dim() > 1 and x.shape[-1] == x.shape[-2] and x.numel() == x.shape[-1] ** 2
    return square and torch.equal(x, torch.ones_like(x).tril())


def _named(table: Iterable[Any], names: frozenset[str] | None) -> list[str]:
    if names is None:
        return [x for x in table if isinstance(x, str) and not x.startswith("__")]
    return sorted(names.intersection(table))


class Surroundings:
    """The globals, classes and configs that a module's code reads. Layers that are alike share it."""

    def __init__(self, names: frozenset[str] | None, facts: list[Any]) -> None:
        self._names, self._facts = names, facts
        self._seen: set[Any] = set()
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._classes: list[type] = []
        self._attributes: list[str] = []
        self._whole: list[Any] = list(torch_private.GLOBAL_HOOK_TABLES)

    def close(self) -> "Surroundings":
        """Returns one that is in use already, if that watches the same."""
        key = frozenset(self._seen)
        if (twin := _IN_USE.get(key)) is not None and twin.holds():
            return twin
        del self._facts
        self._copies, self._state = [x.copy() for x in self._whole], self._read()
        _IN_USE[key] = self
        return self

    def _read(self) -> list[Any]:
        entries = map(dict.get, self._tables, self._keys)
        return [*entries, *map(getattr, self._classes, self._attributes)]

    def holds(self) -> bool:
        try:
            return self._whole == self._copies and self._read() == self._state
        except _UNCOMPARABLE:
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
            names = [x for x in _named(defined, self._names) if not x.startswith("__")]
            for name in dict.fromkeys([*names, *["forward", "__call__"] * is_module]):
                found = getattr(owner, name, _named)  # some descriptors answer instances alone
                if found is _named or (self._names is None and not callable(found)):
                    continue
                self._seen.add((owner, name))
                self._classes.append(owner)
                self._attributes.append(name)
                if owner is stock:
                    self.watch_value(found, self._names, depth=1)

    def watch_entries(self, table: dict[str, Any], names: frozenset[str] | None, depth: int) -> None:
        for name in _named(table, names):
            if self._is_new(id(table), name):
                self._tables.append(table)
                self._keys.append(name)
            self.watch_value(table[name], names, depth)

    def watch_value(self, x: Any, names: frozenset[str] | None, depth: int) -> None:
        if type(x) in _PLAIN or isinstance(x, _CODE):
            self._facts.append(x)
            return
        self._facts.append(x.__func__ if isinstance(x, MethodType) else type(x))
        if not depth or isinstance(x, (Tensor, nn.Module, logging.Logger, MethodType)):
            return
        if isinstance(x, ModuleType):
            if names is not None:
                self.watch_entries(vars(x), names, depth - 1)
        elif isinstance(x, (tuple, list, set, dict)):
            if not isinstance(x, tuple) and self._is_new(id(x)):
                self._whole.append(x)
            for item in x.items() if isinstance(x, dict) else x:
                self.watch_value(item, names, depth - (not isinstance(x, tuple)))
        elif hasattr(x, "__dict__") and self._is_new(id(x)):
            self._whole.append(vars(x))
            # Its methods may lie in any file, and transformers' configs answer to further names.
            aliases, names = getattr(type(x), "attribute_map", {}), self._names
            names = names and names.union(aliases[name] for name in names.intersection(aliases))
            for name in _named(vars(x), names):
                self._facts.append(name)
                self.watch_value(vars(x)[name], names, depth - 1)
            self.watch_class(type(x), type(x))


_IN_USE: weakref.WeakValueDictionary[frozenset[Any], Surroundings] = weakref.WeakValueDictionary()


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
        self.facts: list[Any] = [any(torch_private.GLOBAL_HOOK_TABLES)]
        self._surroundings = Surroundings(footprint.names, self.facts)
        self._own_names: list[str] = []  # the root's attributes
        self._modules: list[nn.Module] = []
        self._sized: list[Any] = []
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._tensor_tables: list[dict[str, Any]] = []
        self._tensor_keys: list[str] = []
        self._patterns: list[tuple[dict[str, Any], str]] = []
        self._whole: list[Any] = []
        self._empty: list[Any] = []
        self._no_backward_hooks: list[Any] = []

        def watch(module: nn.Module) -> None:
            if module is not root:
                self._watch_outside(module, sharding)
            self.facts.append(stock_type(module))
            self._surroundings.watch_class(type(module), stock_type(module))
            if module in closed:
                self.facts.append(STOCK.keys().isdisjoint(type(module).__mro__))
                return
            self._watch_inside(module, footprint, is_root=module is root)
            for name, child in torch_private.member_tables(module)[0].items():
                self.facts.append(name)
                if child is not None:
                    watch(child)

        watch(root)
        del watch  # it refers to itself, and so would keep the root alive
        for scope, names in footprint.scopes:
            self._surroundings.watch_entries(scope, names, _DEPTH)
        self._surroundings = self._surroundings.close()
        self._copies, self._state = [x.copy() for x in self._whole], self._read(root)

    def tensors(self) -> list[Tensor]:
        return list(map(operator.getitem, self._tensor_tables, self._tensor_keys))

    def _read(self, root: nn.Module) -> list[Any]:
        own, tensors = root.__dict__, [*map(dict.get, self._tensor_tables, self._tensor_keys)]
        state = [
            type(root),
            len(own),
            *map(own.get, self._own_names),
            *map(type, self._modules),
            *map(len, self._sized),
            *map(dict.get, self._tables, self._keys),
            *map(type, tensors),
            *map(_dtype_of, tensors),
        ]
        for table, key in self._patterns:
            state += id(table[key]), torch_private.version_of(table[key])
        return state

    def holds(self, root: nn.Module, unchanged: set[Surroundings] | None = None) -> bool:
        """`unchanged` are those that held earlier, if no code has run since that could change one."""
        if unchanged is None or self._surroundings not in unchanged:
            if not self._surroundings.holds():
                return False
            if unchanged is not None:
                unchanged.add(self._surroundings)
        if any(self._empty) or (torch.is_grad_enabled() and any(self._no_backward_hooks)):
            return False
        try:
            return self._whole == self._copies and self._read(root) == self._state
        except _UNCOMPARABLE:
            return False

    def _watch_outside(self, module: nn.Module, sharding: bool) -> None:
        """A replaced `forward`, or a compiled one, is a new attribute and so changes their count."""
        self._modules.append(module)
        self._sized.append(vars(module))
        for index, table in enumerate(torch_private.own_hook_tables(module)):
            unused = self._empty if index < 2 else self._no_backward_hooks
            (self._whole if table else unused).append(table)
        self.facts += why_not_plain(module, sharding=sharding), why_not_plain(module, weights=False)

    def _watch_inside(self, module: nn.Module, footprint: Footprint, is_root: bool) -> None:
        own, is_leaf = vars(module), type(module) in _MODELESS and footprint.names is not None
        for name in _named(own, footprint.names):
            if name == STATE or torch_private.is_bookkeeping(name) or (is_leaf and name == "training"):
                continue
            if isinstance(own[name], Tensor):  # as the weights of DataParallel's replicas are
                self._watch_tensor(own, name, footprint)
                continue
            if is_root:
                self._own_names.append(name)
            else:
                self._tables.append(own)
                self._keys.append(name)
            self.facts.append(name)
            if name not in footprint.opaque:
                self._surroundings.watch_value(own[name], footprint.names, _DEPTH)
        children, *tensor_tables = torch_private.member_tables(module)
        for table in tensor_tables:
            for name in table:
                self._watch_tensor(table, name, footprint)
        if not is_leaf:  # torch's own code reads no member that is added later
            (self._whole if children else self._empty).append(children)
            for table in tensor_tables:
                (self._sized if table else self._empty).append(table)

    def _watch_tensor(self, table: dict[str, Any], name: str, footprint: Footprint) -> None:
        x = table[name]
        if x is None:
            self._tables.append(table)
            self._keys.append(name)
            self.facts.append((name, None))
            return
        self._tensor_tables.append(table)
        self._tensor_keys.append(name)
        self.facts.append((name, x.dtype, None if x.is_nested else x.shape))
        if footprint.names is not None and not x.requires_grad and is_causal_pattern(x):
            self.facts.append("causal")
            self._patterns.append((table, name))
