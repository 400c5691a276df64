"""Keeps what was read from one module, for each kind of call, while its guard holds."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from .globals_guard import UNCOMPARABLE

MAX_KINDS = 64  # of call, for each module. Further kinds run its own code.
_MAX_STATES = 4  # that a module may switch between, as when an adapter is turned on and off
_FREE_CHANGES = 2  # in quick succession, after each of which the module is read again at once
_LONG_LIFE = 256  # calls, after which a reading has paid for itself
WHY_NONE = "its settings keep changing, or it has had too many kinds of call"


class _Readings:
    """Those of one kind of call, the latest first. Each has a `guard`."""

    def __init__(self, first: Any) -> None:
        self.kept = [first]
        self.calls = 0  # since the module was last read
        self._changes = 0  # that each came before the last reading had paid for itself
        self._unread: deque[Any] = deque()  # the states that calls have met since

    def has_settled(self, module: nn.Module) -> bool:
        """Reading takes far longer than a call, so a setting on a schedule must not cause one.

        Each quick change doubles how often a state has to be met before it is read.
        """
        changes = 0 if self.calls >= _LONG_LIFE else self._changes
        if changes >= _FREE_CHANGES:
            patience = min(1 << (changes - _FREE_CHANGES), _LONG_LIFE)
            state = self.kept[0].guard.state_of(module)
            self._unread = deque(self._unread, maxlen=_MAX_STATES * patience)
            with contextlib.suppress(*UNCOMPARABLE):
                if self._unread.count(state) < patience:
                    self._unread.append(state)
                    return False
        self.calls, self._changes = 0, changes + 1
        self._unread.clear()
        return True

    def add(self, new: Any) -> None:
        # A guard holds the children that it watches, and must not keep replaced ones alive.
        others = [x for x in self.kept if x.guard.watches_the_modules_of(new.guard)]
        self.kept = [new, *others][:_MAX_STATES]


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
        readings = self._readings.get(key)
        if readings is None:
            if len(self._readings) >= MAX_KINDS:
                return None
            readings = self._readings[key] = _Readings(read(*arguments))
            return readings.kept[0]
        kept = readings.kept
        for found in kept:
            if found.guard.holds(module, unchanged):
                readings.calls += 1
                if found is not kept[0]:
                    readings.kept = [found, *(x for x in kept if x is not found)]
                return found
        if not readings.has_settled(module):
            return None
        readings.add(found := read(*arguments))
        return found
