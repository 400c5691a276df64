"""Notices when other programs take the cores, which can make either rival look far slower."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_MOST_WAITING = 0.05  # of the time that passed


def _waits() -> dict[Path, int]:
    """The nanoseconds for which each of our threads has been ready to run and had no core."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has just ended
            waits[path] = int(path.read_text().split()[1])
    return waits


def watched(function: Callable[[], Result]) -> tuple[Result, bool]:
    """Its result, and whether it had the cores to itself."""
    before, start = _waits(), time.perf_counter_ns()
    result = function()
    elapsed = time.perf_counter_ns() - start
    longest = max((wait - before.get(path, 0) for path, wait in _waits().items()), default=0)
    return result, longest <= _MOST_WAITING * elapsed
