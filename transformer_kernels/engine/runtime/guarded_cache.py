"""Keeps what was read from one module, for each kind of call, while its guard holds."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from ...backends.torch_private import tree_map_only
from .globals_guard import UNCOMPARABLE

MAX_KINDS = 64  # of call, for each module. Further kinds run its own code.
_MAX_STATES = 4  # that a module may switch between, as when an adapter is turned on and off
_FREE_CHANGES = 8  # in quick succession, after each of which the module is read again at once
_LONG_LIFE = 256  # calls, after which a reading has paid for itself
WHY_NONE = "its settings keep changing, or it has had too many kinds of call"


class _Readings:
    """Those of one kind of call, the latest first. Each has a `guard`."""

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self.calls = 0  # since the module was last read
        self._changes = 0  # that each came before the last reading had paid for itself
        self._state: Any = None  # that the module was last read in
        # The latest states that calls have met since, each with how often.
        self._unread: deque[list[Any]] = deque(maxlen=_MAX_STATES)

    def has_settled(self, module: nn.Module) -> bool:
        """Reading takes far longer than a call, so a setting on a schedule must not cause one.

        After a few quick changes, or one of nothing but numbers, a new state has to be met several
        times before it is read. Each further quick change doubles how often.
        """
        changes = 0 if self.calls >= _LONG_LIFE else self._changes
        with contextlib.suppress(*UNCOMPARABLE):
            state = self.kept[0].guard.state_of(module)
            if changes >= _FREE_CHANGES:
                patience = min(2 << (changes - _FREE_CHANGES), _LONG_LIFE)
                if self._count(state) <= patience:
                    return False
            elif _without_numbers(state) == _without_numbers(self._state):
                changes = _FREE_CHANGES - 1
        self._changes = changes + 1
        return True

    def _count(self, state: Any) -> int:
        if (met := next((x for x in [*self._unread] if x[0] == state), None)) is None:
            self._unread.append(met := [state, 0])
        met[1] += 1
        return met[1]

    def add(self, module: nn.Module, new: Any) -> None:
        # A guard holds the children that it watches, and must not keep replaced ones alive.
        others = [x for x in self.kept if x.guard.watches_the_modules_of(new.guard)]
        self.kept, self._state = [new, *others][:_MAX_STATES], new.guard.state_of(module)
        self.calls = 0
        self._unread.clear()


def _without_numbers(state: Any) -> Any:
    return tree_map_only(float, type, state)


class GuardedCache:
    def __init__(self) -> None:
        self._readings: dict[Hashable, _Readings] = {}

    def __iter__(self) -> Iterator[Any]:
        return iter([x for readings in [*self._readings.values()] for x in readings.kept])

    def get(
        self,
        module: nn.Module,
        key: Hashable,
        read: Callable[..., Any],
        *arguments: Any,
        unchanged: set[Any] | None = None,
    ) -> Any:
        """What `read(*arguments)` gave for the module as it is now, or None: see `WHY_NONE`."""
        if (readings := self._readings.get(key)) is None:
            if len(self._readings) >= MAX_KINDS:
                return None
            readings = self._readings[key] = _Readings()
        kept = readings.kept
        for found in kept:
            if found.guard.holds(module, unchanged):
                readings.calls += 1
                if found is not kept[0]:
                    readings.kept = [found, *(x for x in kept if x is not found)]
                return found
        if kept and not readings.has_settled(module):
            return None
        readings.add(module, found := read(*arguments))
        return found
