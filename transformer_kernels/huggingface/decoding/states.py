"""Takes back what a step does to the parts of a cache that are no keys in a ring.

A ring's slot can be written twice. A recurrent state that has advanced twice is wrong for good.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import copy_each
from ...engine.runtime.rewind import SavedTables, Table


def tables_of(layers: Iterable[Any]) -> list[Table]:
    """The attributes of these layers of a cache, and the dicts among those."""
    own: list[Any] = [*map(vars, layers)]
    return own + [x for table in own for x in table.values() if isinstance(x, dict)]


def states_in(tables: Iterable[Table]) -> Iterator[tuple[Table, Any]]:
    """Where the tensors lie that a step may write to. Keys and values are replaced instead."""
    for table in tables:
        for name, x in table.items():
            if isinstance(x, Tensor) and name not in ("keys", "values") and str(name)[0] != "_":
                yield table, name


def states_of(layers: Iterable[Any]) -> list[Tensor]:
    return [table[name] for table, name in states_in(tables_of(layers))]


def replace_states(layers: Iterable[Any], tensors: Iterable[Tensor]) -> None:
    for (table, name), x in zip([*states_in(tables_of(layers))], tensors, strict=True):
        table[name] = x


class SavedStates(SavedTables):
    """What some dicts hold, and also the contents of their states."""

    def __init__(self, tables: list[Table]) -> None:
        super().__init__(tables)
        self._states = [table[name] for table, name in states_in(tables)]
        self.values = [x.clone() for x in self._states]

    def have_changed(self) -> bool:
        return bool(self.changed()) or not all(map(torch.equal, self._states, self.values))

    def restore(self) -> None:
        """Each tensor stays at its address, which a tape or a graph may hold."""
        super().restore()
        if self._states:
            copy_each(self._states, self.values)
