"""One test, in loops that run in C, that nothing has changed which some code may have read."""

import contextlib
import operator
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ..libraries import why_untrusted
from ..plain import is_dense, why_not_plain
from ..state import STATE, STOCK, stock_type
from .globals_guard import UNCOMPARABLE, GlobalsGuard, named

_DEPTH = 3  # how far containers and Python modules are followed, as in `torch.nn.functional.relu`
_MODELESS = (nn.Linear, nn.LayerNorm, nn.Embedding)  # the same in training and in eval mode
_form_of = operator.attrgetter("dtype", "shape", "layout")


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
    those in `ignored` nothing.
    """

    def __init__(
        self,
        root: nn.Module,
        names_read: NamesRead,
        closed: Container[nn.Module] = (),
        sharding: bool = True,
        ignored: Container[nn.Module] = (),
    ) -> None:
        self.names_read = names_read
        self.facts: list[Any] = [any(torch_private.GLOBAL_HOOK_TABLES)]
        self.globals_guard = GlobalsGuard(names_read.names, self.facts)
        self._own_names: list[str] = []  # the root's attributes
        self._modules: list[nn.Module] = []
        self._sized: list[Any] = []
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._own_rates: list[str] = []
        self._rate_tables: list[dict[str, Any]] = []
        self._rate_keys: list[str] = []
        self._tensor_tables: list[dict[str, Any]] = []
        self._tensor_keys: list[str] = []
        self._has_form: list[bool] = []  # lazy tensors and some subclasses raise if asked for it
        self.patterns: list[tuple[dict[str, Any], str]] = []  # the buffers that are causal masks
        self._whole: list[Any] = []
        self._empty: list[Any] = []
        self._no_backward_hooks: list[Any] = []
        self._watch(root, closed, sharding, ignored, is_root=True)
        for scope, names in names_read.scopes:
            self.globals_guard.watch_entries(scope, names, _DEPTH)
        self.globals_guard = self.globals_guard.close()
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
            *map(_form_of, compress(tensors, self._has_form)),
        ]
        rates: list[Any] = [*map(own.get, self._own_rates)]
        rates += map(dict.get, self._rate_tables, self._rate_keys)
        if rates:
            state.append(min(rates) > 0 and max(rates) < 1)
        for table, key in self.patterns:
            state += id(table[key]), torch_private.version_of(table[key])
        return state

    def state_of(self, root: nn.Module) -> list[Any]:
        """Equal for two moments between which nothing that it watches has changed."""
        sizes = [*map(len, self._empty), *map(len, self._no_backward_hooks)]
        return [
            self._read(root),
            [x.copy() for x in self._whole],
            sizes,
            self.globals_guard.state(),
        ]

    def watches_the_modules_of(self, other: "Guard") -> bool:
        return {*self._modules} <= {*other._modules}

    def holds(self, root: nn.Module, unchanged: set[Any] | None = None) -> bool:
        """`unchanged` has what was found to hold since a user's code last ran, and is added to."""
        unchanged = set() if unchanged is None else unchanged
        if self in unchanged:
            return True
        if self.globals_guard not in unchanged and not self.globals_guard.holds():
            return False
        if any(self._empty) or (torch.is_grad_enabled() and any(self._no_backward_hooks)):
            return False
        try:
            if self._whole != self._copies or self._read(root) != self._state:
                return False
        except UNCOMPARABLE:
            return False
        unchanged.update((self, self.globals_guard))
        return True

    def _watch(
        self,
        module: nn.Module,
        closed: Container[nn.Module],
        sharding: bool,
        ignored: Container[nn.Module],
        is_root: bool = False,
    ) -> None:
        names_read = self.names_read
        if not is_root:
            self._watch_outside(module, sharding)
        self.facts.append(stock_type(module))
        self.globals_guard.watch_class(type(module), stock_type(module))
        # A user's code is called and never read, so nothing relies on what it keeps.
        if module in closed or (
            names_read.names is not None and why_untrusted(type(module).forward)
        ):
            self.facts.append(STOCK.keys().isdisjoint(type(module).__mro__))
            return
        self._watch_inside(module, names_read, is_root)
        for name, child in torch_private.member_tables(module)[0].items():
            self.facts.append(name)
            if child is not None and child not in ignored:
                self._watch(child, closed, sharding, ignored)

    def _watch_outside(self, module: nn.Module, sharding: bool) -> None:
        """A replaced or compiled `forward` is a new attribute, and so changes their count."""
        self._modules.append(module)
        self._sized.append(vars(module))
        for index, table in enumerate(torch_private.own_hook_tables(module)):
            unused = self._empty if index < 2 else self._no_backward_hooks
            (self._whole if table else unused).append(table)
        self.facts += why_not_plain(module, sharding=sharding), why_not_plain(module, weights=False)

    def _watch_inside(self, module: nn.Module, names_read: NamesRead, is_root: bool) -> None:
        own, is_leaf = vars(module), type(module) in _MODELESS and names_read.names is not None
        for name in named(own, names_read.names):
            if (
                name == STATE
                or torch_private.is_bookkeeping(name)
                or (is_leaf and name == "training")
            ):
                continue
            if isinstance(own[name], Tensor):  # as the weights of DataParallel's replicas are
                self._watch_tensor(own, name, names_read)
                continue
            may_change = names_read.has_rates and is_rate(name, own[name])
            if is_root:
                (self._own_rates if may_change else self._own_names).append(name)
            else:
                (self._rate_tables if may_change else self._tables).append(own)
                (self._rate_keys if may_change else self._keys).append(name)
            self.facts.append(name)
            if not (may_change or name in names_read.opaque):
                self.globals_guard.watch_value(own[name], names_read.names, _DEPTH)
        children, *tensor_tables = torch_private.member_tables(module)
        for table in tensor_tables:
            for name in table:
                self._watch_tensor(table, name, names_read)
        if not is_leaf:  # torch's own code reads no member that is added later
            (self._whole if children else self._empty).append(children)
            for table in tensor_tables:
                (self._sized if table else self._empty).append(table)

    def _watch_tensor(self, table: dict[str, Any], name: str, names_read: NamesRead) -> None:
        x = table[name]
        if x is None:
            self._tables.append(table)
            self._keys.append(name)
            self.facts.append((name, None))
            return
        self._tensor_tables.append(table)
        self._tensor_keys.append(name)
        form = None
        with contextlib.suppress(*UNCOMPARABLE):
            form = _form_of(x)
        self._has_form.append(form is not None)
        self.facts.append((name, form))
        if names_read.names is not None and is_causal_pattern(x) and not x.requires_grad:
            self.facts.append("causal")
            self.patterns.append((table, name))
