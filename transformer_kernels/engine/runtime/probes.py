"""Look-ups that start at a module, as a list that a loop in C runs: csrc/python/probes.cpp."""

import enum
import functools
from array import array
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...backends import torch_private
from ...backends.extension import direct

ROOT = 0


class Fetch(enum.IntEnum):
    KEY, SAME, ITEM, ATTRIBUTE, VARIABLES = range(5)


class Check(enum.IntEnum):
    """What is kept of an object. A form is a dense tensor's dtype and shape."""

    NOTHING, VALUE, TYPE, LENGTH, LENGTH_WITH_GRAD, CONTENTS, FORM, RATE = range(8)


class Probes:
    """Each probe gives a number, by which later ones fetch from its object.

    They hold no module, so the same probes serve every replica of one.
    """

    def __init__(self) -> None:
        self._numbers = array("i")
        self._keys: list[Any] = []
        self._variables: dict[str, int] = {}  # of modules, by path

    def add(self, fetch: Fetch, source: int, key: Any = None, check: Check = Check.NOTHING) -> int:
        self._numbers.extend((fetch, source, check))
        self._keys.append(key)
        return len(self._keys)

    def item(self, table: int, key: str, check: Check = Check.NOTHING) -> int:
        return self.add(Fetch.ITEM, table, key, check)

    def _variables_at(self, path: str) -> int:
        if path not in self._variables:
            parent, _, name = path.rpartition(".")
            children = path and self.item(self._variables_at(parent), torch_private.CHILDREN)
            module = self.item(children, name) if children else ROOT
            self._variables[path] = self.add(Fetch.VARIABLES, module)
        return self._variables[path]

    def close(self) -> "Probes":
        """Makes `read` and `match`, which are those of `_ops.pyi` for these probes."""
        probes = self._numbers.tobytes(), tuple(self._keys)
        self.read = functools.partial(direct.read_probes, *probes)
        self.match = functools.partial(direct.probes_match, *probes)
        return self

    @classmethod
    def of_members(cls, root: nn.Module, paths: list[str]) -> "Probes":
        """They read the children, weights or attributes at these paths."""
        probes, tables = cls(), {}
        for path in paths:
            parent, _, name = path.rpartition(".")
            own, table = vars(root.get_submodule(parent)), probes._variables_at(parent)
            if kind := next((x for x in torch_private.MEMBER_TABLES if name in own[x]), None):
                if (parent, kind) not in tables:
                    tables[parent, kind] = probes.item(table, kind)
                table = tables[parent, kind]
            probes.item(table, name, Check.VALUE)
        return probes.close()

    @staticmethod
    def knows_form_of(x: Any) -> bool:
        """C++ cannot look at a subclass, or at a tensor that is sparse or has no memory."""
        return _FORM.read(x) != [None]

    def walk(self, root: Any, expected: list[Any]) -> Iterator[tuple[Any, ...]]:
        """For each check: its fetch, owner, key, kind and object, and what was expected of that.

        The caller may edit each object before the next is fetched.
        """
        objects, olds = [root], iter(expected)
        for at, key in enumerate(self._keys):
            fetch, source, check = self._numbers[3 * at : 3 * at + 3]
            x = owner = key if fetch == Fetch.KEY else objects[source]
            if fetch == Fetch.ITEM:
                x = (owner or {}).get(key)
            elif fetch in (Fetch.ATTRIBUTE, Fetch.VARIABLES):
                x = getattr(owner, key or "__dict__", None)
            objects.append(x)
            if check:
                yield fetch, owner, key, check, x, next(olds)


_FORM = Probes()
_FORM.add(Fetch.SAME, ROOT, check=Check.FORM)
_FORM.close()
