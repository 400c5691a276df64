"""Finds the arguments that have a say in which of a stack's positions its model reads.

One sample shows which positions are read for that sample. It stands for other calls only if nothing
but these arguments could have moved them.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ..engine.capture.recorder import leaves_of, reaches_past_the_end

LENGTH = "the length"  # has a say too, if a slice would do more to a longer input
PICKED_BY = "picked by "  # before the name of an argument that gives one index for each sequence
_TO_PYTHON = ("item", "tolist", "__index__", "__int__", "numpy")


class Choices:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._by_body: dict[str, set[str]] = defaultdict(set)
        self._read_by_python: set[str] = set()
        # For each tensor: itself, the arguments that it comes from, and whose tokens it still has.
        self._origins: dict[int, tuple[Tensor, frozenset[str], frozenset[str]]] = {}
        for name, given in arguments.items():
            self._note(given, frozenset([name]), frozenset())

    def of(self, body: str) -> set[str]:
        return self._by_body[body] | self._read_by_python

    def on_layer(self, body: str, result: Tensor) -> None:
        self._note(result, frozenset(), frozenset([body]))

    def on_call(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        known = [self._origins[id(x)] for x in leaves_of((args, kwargs)) if id(x) in self._origins]
        arguments = frozenset().union(*(origin[1] for origin in known))
        bodies = frozenset().union(*(origin[2] for origin in known))
        if name in _TO_PYTHON:
            self._read_by_python |= arguments
        if not any(isinstance(x, Tensor) for x in leaves_of(result)) and name != "__setitem__":
            return
        choosers, picks = set(arguments), False
        if name == "__getitem__" and bodies:
            picks = _picks_one_token(args[1], result)
            choosers = {PICKED_BY * picks + x for x in arguments}
            steps = [x.step for x in _parts_of(args[1]) if isinstance(x, slice)]
            if not result.numel() or any(steps) or reaches_past_the_end(*args):
                choosers.add(LENGTH)
        for body in bodies:
            self._by_body[body] |= choosers
        self._note(
            args[0] if name == "__setitem__" else result,
            arguments,
            frozenset() if picks else bodies,
        )

    def _note(self, x: Any, arguments: frozenset[str], bodies: frozenset[str]) -> None:
        for leaf in leaves_of(x):
            if isinstance(leaf, Tensor):
                self._origins[id(leaf)] = leaf, arguments, bodies


def _parts_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _picks_one_token(index: Any, result: Tensor) -> bool:
    """As `hidden[:, 0]` and `logits[rows, last]` do."""
    parts = _parts_of(index)
    if len(parts) < 2 or parts[0] is Ellipsis or result.dim() != 2:
        return False
    return type(parts[1]) is int or (
        isinstance(parts[1], Tensor) and parts[1].shape == result.shape[:1]
    )
