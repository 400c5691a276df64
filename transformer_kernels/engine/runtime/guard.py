"""One test, in a loop that runs in C, that nothing has changed which some code may have read."""

import contextlib
import operator
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ..libraries import why_untrusted
from ..plain import is_dense, why_not_plain
from ..quantised import Projection, projection_of
from ..state import STATE, STOCK, stock_type
from .globals_guard import UNCOMPARABLE, GlobalsGuard, named
from .probes import ROOT, Check, Fetch, Probes

_DEPTH = 3  # how far containers and Python modules are followed, as in `torch.nn.functional.relu`
_MODELESS = (nn.Linear, nn.LayerNorm, nn.Embedding)  # the same in training and in eval mode
_FORM = ("dtype", "shape", "layout")


@dataclass(frozen=True)
class NamesRead:
    """What code that ran may have read. A function mode sees none of it."""

    names: frozenset[str] | None  # of attributes. None stands for all.
    scopes: tuple[tuple[dict[str, Any], frozenset[str]], ...] = ()  # globals, and the names used
    opaque: frozenset[str] = frozenset()  # attributes that it only handed on
    has_rates: bool = False  # whether dropout rates are read on each call, and so may change

    def is_like(self, other: "NamesRead") -> bool:
        mine, theirs = ([(id(scope), names) for scope, names in x.scopes] for x in (self, other))
        return mine == theirs and replace(self, scopes=()) == replace(other, scopes=())


def is_rate(name: str, x: Any) -> bool:
    return type(x) is float and 0 < x < 1 and (name == "p" or "drop" in name)


def is_causal_pattern(x: Tensor) -> bool:
    """Whether a buffer is a square of ones on and below the diagonal."""
    plain = type(x) is Tensor and is_dense(x) and x.layout == torch.strided and not x.is_meta
    square = plain and x.dim() > 1 and x.shape[-1] == x.shape[-2] and x.numel() == x.shape[-1] ** 2
    return square and torch.equal(x, torch.ones_like(x).tril())


class Guard:
    """`facts` describes what it watches. Two modules with equal facts run the same way.

    It holds no tensor, and nothing that leads back to the root, so a model that is moved or deleted
    gives its memory back at once. Of the modules in `closed` it watches only the outside, and of
    those in `ignored` nothing. The guard of one of DataParallel's replicas serves the others too.
    """

    def __init__(
        self,
        root: nn.Module,
        names_read: NamesRead,
        closed: Container[nn.Module] = (),
        sharding: bool = True,
        ignored: Container[nn.Module] = (),
    ) -> None:
        self.names_read, self._root = names_read, weakref.ref(root)
        self.facts: list[Any] = [any(torch_private.GLOBAL_HOOK_TABLES)]
        self.globals_guard = GlobalsGuard(names_read.names, self.facts)
        self._pattern_paths: list[str] = []
        self._probes, self._is_replica = Probes(), torch_private.is_replica(root)
        self._modules: set[int] = set()  # the ids of those that it holds
        self._tensor_paths: list[str] = []
        self._tensors: Probes | None = None
        self._probes.add(Fetch.SAME, ROOT, check=Check.TYPE)
        self._watch(root, ROOT, "", closed, sharding, ignored)
        for scope, names in names_read.scopes:
            self.globals_guard.watch_entries(scope, names, _DEPTH)
        self.globals_guard = self.globals_guard.close()
        # Of the buffers that are causal masks, if there are any.
        self.patterns = (
            Probes.of_members(root, self._pattern_paths) if self._pattern_paths else None
        )
        self._state, self._versions = self._probes.close().read(root), self._read_versions(root)

    def tensors(self) -> list[Tensor]:
        root: Any = self._root()
        self._tensors = self._tensors or Probes.of_members(root, self._tensor_paths)
        return self._tensors.read(root)

    def _read_versions(self, root: nn.Module) -> list[Any]:
        found = self.patterns.read(root) if self.patterns and not self._is_replica else ()
        return [*map(id, found), *map(torch_private.version_of, found)]

    def state_of(self, root: nn.Module) -> list[Any]:
        """Equal for two moments between which nothing that it watches has changed."""
        return [self._probes.read(root), self._read_versions(root), self.globals_guard.state()]

    def walk(self, root: nn.Module) -> Iterator[tuple[Any, ...]]:
        """See `Probes.walk`."""
        yield from self._probes.walk(root, self._state)
        yield from self.globals_guard.walk()

    def watches_the_modules_of(self, other: "Guard") -> bool:
        return self._modules <= other._modules

    def holds(self, root: nn.Module, unchanged: set[Any] | None = None) -> bool:
        """`unchanged` has what was found to hold since a user's code last ran, and is added to."""
        if unchanged is None:
            unchanged = set()
        elif self in unchanged:
            return True
        if self.globals_guard not in unchanged and not self.globals_guard.holds():
            return False
        if not self._probes.match(root, self._state, torch.is_grad_enabled()):
            return False
        if self.patterns and self._read_versions(root) != self._versions:
            return False
        unchanged.add(self)
        unchanged.add(self.globals_guard)
        return True

    def _watch(
        self,
        module: nn.Module,
        at: int,
        prefix: str,
        closed: Container[nn.Module],
        sharding: bool,
        ignored: Container[nn.Module],
    ) -> None:
        """`at` is the probe that fetches the module."""
        probes = self._probes
        # A replaced or compiled `forward` is a new attribute, and so changes their count.
        own = probes.add(Fetch.VARIABLES, at, check=Check.LENGTH)
        if at != ROOT:
            self._watch_outside(module, own, sharding)
        self.facts.append(stock_type(module))
        self.globals_guard.watch_class(type(module), stock_type(module))
        # A user's code is called and never read, so nothing relies on what it keeps.
        is_read = self.names_read.names is not None
        if is_read and module not in closed and (projection := projection_of(module)):
            return self._watch_quantised(module, own, prefix, projection)
        if module in closed or (is_read and why_untrusted(type(module).forward)):
            self.facts.append(STOCK.keys().isdisjoint(type(module).__mro__))
            return
        # torch's own code reads no member that is added later.
        is_leaf = type(module) in _MODELESS and is_read
        self._watch_attributes(module, own, prefix, is_leaf)
        children, *tensor_tables = torch_private.member_tables(module)
        for key, table in zip(torch_private.MEMBER_TABLES[1:], tensor_tables, strict=True):
            if table or not is_leaf:
                tensors = probes.item(own, key, Check.NOTHING if is_leaf else Check.LENGTH)
                for name, x in table.items():
                    self._watch_tensor(x, tensors, prefix, name)
        if children or not is_leaf:
            check = Check.CONTENTS if children and not self._is_replica else Check.LENGTH
            table_of_children = probes.item(own, torch_private.CHILDREN, check)
        for name, child in children.items():
            self.facts.append(name)
            if child is not None and child not in ignored:
                at = probes.item(table_of_children, name, Check.TYPE)
                self._watch(child, at, f"{prefix}{name}.", closed, sharding, ignored)

    def _watch_outside(self, module: nn.Module, own: int, sharding: bool) -> None:
        if not self._is_replica:
            self._modules.add(id(module))
        for key in (*torch_private.FORWARD_HOOKS, *torch_private.BACKWARD_HOOKS):
            empty = Check.LENGTH if key in torch_private.FORWARD_HOOKS else Check.LENGTH_WITH_GRAD
            self._probes.item(own, key, Check.CONTENTS if vars(module)[key] else empty)
        self.facts += why_not_plain(module, sharding=sharding), why_not_plain(module, weights=False)

    def _watch_quantised(
        self, module: nn.Module, own: int, prefix: str, projection: Projection
    ) -> None:
        """Its layout may change, since a plan unpacks the weight on each call."""
        probes, weights = self._probes, torch_private.member_tables(module)[1]
        self.facts.append(projection)
        self._watch_attributes(module, own, prefix, is_leaf=True)
        probes.item(own, "compute_dtype", Check.VALUE)
        table = probes.item(own, torch_private.MEMBER_TABLES[1], Check.LENGTH)
        self._watch_tensor(weights.get("bias"), table, prefix, "bias")
        self._tensor_paths.append(f"{prefix}weight")
        weight = probes.item(table, "weight", Check.TYPE)
        for path in projection.watched:
            at = weight
            for name in path.split("."):
                at = probes.add(Fetch.ATTRIBUTE, at, name)
            probes.add(Fetch.SAME, at, check=Check.VALUE)

    def _watch_attributes(self, module: nn.Module, own: int, prefix: str, is_leaf: bool) -> None:
        names_read = self.names_read
        for name in named(vars(module), names_read.names):
            is_unread = name == STATE or (is_leaf and name == "training")
            if is_unread or torch_private.is_bookkeeping(name):
                continue
            if isinstance(x := vars(module)[name], Tensor):  # as the weights of a replica are
                self._watch_tensor(x, own, prefix, name)
                continue
            may_change = names_read.has_rates and is_rate(name, x)
            self._probes.item(own, name, Check.RATE if may_change else Check.VALUE)
            self.facts.append(name)
            if not (may_change or name in names_read.opaque):
                self.globals_guard.watch_value(x, names_read.names, _DEPTH)

    def _watch_tensor(self, x: Tensor | None, table: int, prefix: str, name: str) -> None:
        at, form = self._probes.item(table, name, Check.TYPE), None
        if x is not None:
            self._tensor_paths.append(prefix + name)
            with contextlib.suppress(*UNCOMPARABLE):  # lazy tensors and some subclasses raise
                form = operator.attrgetter(*_FORM)(x)
        self.facts.append((name, form))
        if x is None or form is None:
            return
        if Probes.knows_form_of(x):
            self._probes.add(Fetch.SAME, at, check=Check.FORM)
        else:
            for part in _FORM:
                self._probes.add(Fetch.ATTRIBUTE, at, part, Check.VALUE)
        if self.names_read.names is not None and is_causal_pattern(x) and not x.requires_grad:
            self.facts.append("causal")
            self._pattern_paths.append(prefix + name)
