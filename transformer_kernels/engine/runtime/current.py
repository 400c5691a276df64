"""What reaches a layer from its model, past the model's own code, which hands nothing on."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple


class OutputsUsed(NamedTuple):
    """From a caller that drops some of what a model returns. Modules are given by their ids."""

    root: int  # the cache that this model returns is read only at real tokens
    body: int = 0  # the results of this one are read only at real tokens, and at `reads`
    reads: str = "real tokens"
    labels: dict[str, Any] | None = None  # that `reads` goes by, if only the caller has them


class Current(threading.local):
    def __init__(self) -> None:
        # Not defaults of the class: after a graph break, torch 2.11's Dynamo would read those.
        self.call: Any = None  # the `LayerRunner` of the model that is running
        self.outputs_used: OutputsUsed | None = None
        self.child_log: Any = None  # a `ChildLog`, in a step of generation that may run twice


current = Current()


@contextlib.contextmanager
def using_outputs(outputs_used: OutputsUsed | None) -> Iterator[None]:
    before, current.outputs_used = current.outputs_used, outputs_used
    try:
        yield
    finally:
        current.outputs_used = before
