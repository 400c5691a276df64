"""Takes a child's changes to the model back for a while.

When a child changes what comes after it, the model's own code has to run again from the start of
the layer or the step. Up to that child it must meet the model as it was.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ...backends.torch_private import member_tables
from .globals_guard import UNCOMPARABLE
from .guard import Guard
from .probes import Check, Fetch

# A subclass may hand out other items than it holds, as transformers' table of activations does.
_CONTAINERS = (dict, OrderedDict, list, set)
Table = dict[Any, Any]


def fill(container: Any, contents: Any) -> None:
    """Gives a dict, a list or a set other contents, for all who hold it."""
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _differs(x: Any, old: Any) -> bool:
    with contextlib.suppress(*UNCOMPARABLE):
        return bool(x is not old and x != old)
    return True


def _is_same(x: Any, old: Any) -> bool:
    return x is old or (type(x) is type(old) and type(x) in (int, float, str) and x == old)


class SavedTables:
    """What some dicts hold."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables = [(x, x.copy()) for x in tables]

    def changed(self) -> list[tuple[Table, Table]]:
        """Each with what it held."""
        return [
            (table, old)
            for table, old in self._tables
            if table.keys() != old.keys() or not all(map(_is_same, table.values(), old.values()))
        ]

    def restore(self) -> None:
        for table, old in self.changed():
            fill(table, old)


class SavedModel(SavedTables):
    """What no guard holds: a model's attributes and tensors, and the memory of each tensor."""

    def __init__(self, model: nn.Module, tensors: Iterable[Tensor]) -> None:
        super().__init__(x for part in model.modules() for x in (vars(part), *member_tables(part)))
        self.memories = [(x, x.detach()) for x in tensors]


class Rewind(contextlib.ExitStack):
    """`close` makes the changes again."""

    def __init__(self, guard: Guard, root: nn.Module, saved: SavedModel | None = None) -> None:
        super().__init__()
        self._refilled: set[int] = set()
        for table, old in saved.changed() if saved else ():
            self._refill(table, old)
        for probe in guard.walk(root):
            self._restore(*probe)
        for weight, memory in saved.memories if saved else ():
            if weight.data_ptr() != memory.data_ptr():
                self.callback(setattr, weight, "data", weight.data)
                weight.data = memory
        # Merging writes to the weights, which cannot be taken back, and changes no result.
        if any(id(vars(x).get("merged_adapters")) in self._refilled for x in root.modules()):
            self.close()

    def _refill(self, container: Any, old: Any) -> None:
        self._refilled.add(id(container))
        self.callback(fill, container, container.copy())
        fill(container, old)

    def _restore(self, fetch: Fetch, owner: Any, key: Any, check: Check, x: Any, old: Any) -> None:
        is_entry = (check, fetch) == (Check.VALUE, Fetch.ITEM) and type(owner) is dict
        if check in (Check.LENGTH, Check.LENGTH_WITH_GRAD) and x and old == 0:
            check, old = Check.CONTENTS, {}
        if check == Check.CONTENTS and type(x) in _CONTAINERS and _differs(x, old):
            self._refill(x, old)
        elif is_entry and _differs(x, old):
            self.callback(*((owner.__setitem__, key, x) if key in owner else (owner.pop, key)))
            owner[key] = old
