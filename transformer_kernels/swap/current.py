"""What the running call of a model tells the code inside it."""

import contextlib
import threading
from collections.abc import Container, Iterator
from typing import Any, NamedTuple


class Permit(NamedTuple):
    """From a caller that drops some of what a model returns. Modules are given by their ids."""

    root: int  # the cache that this model returns is read only at real tokens
    body: int = 0  # the results of this one are read only at real tokens, and at `reads`
    reads: str = "real tokens"


class Current(threading.local):
    def __init__(self) -> None:
        # Not defaults of the class: after a graph break, torch 2.11's Dynamo would read those.
        self.call: Any = None
        self.trace: Any = None  # of a step of generation, while that is being made
        self.permit: Permit | None = None
        # While no code of a user's can have run: the guards that were found to hold.
        self.unchanged: set[Any] | None = None
        self.head_owners: Container[int] = ()  # ids of the modules around logits that are withheld
        self.row_mask: Any = None  # stands for a row of padding that the model made itself


current = Current()


@contextlib.contextmanager
def permitting(permit: Permit | None) -> Iterator[None]:
    before, current.permit = current.permit, permit
    try:
        yield
    finally:
        current.permit = before
