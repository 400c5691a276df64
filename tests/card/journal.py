"""What the card was asked to do, and what that cost the host."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from . import native


class Entry(NamedTuple):
    # "op" is a kernel of torch's or of ours, "triton" a launch by Triton's own launcher, "replay"
    # a graph's, "transfer" a copy to or from the host, and "sync" a wait for the card.
    kind: str
    name: str
    device: int
    size: int  # the bytes of an op's operands and results, or the programs of Triton's launch
    captured: bool


class Journal(list[Entry]):
    def names(self, *kinds: str) -> list[str]:
        return [entry.name for entry in self if entry.kind in kinds]


@contextlib.contextmanager
def recording() -> Iterator[Journal]:
    """The journal is filled in when the block ends. It covers every thread."""
    entries = Journal()
    native.library().open_journal()
    try:
        yield entries
    finally:
        for line in native.library().close_journal().decode().splitlines():
            kind, name, device, size, captured = line.split("\t")
            entries.append(Entry(kind, name, int(device), int(size), captured == "1"))


def host_seconds() -> float:
    """The process's time, less that of the kernels which stand for the card's."""
    return time.process_time() - native.library().busy_time() * 1e-9
