"""Lets processes prepare work side by side, and time it alone, round after round.

The locks are on files, so one that a process holds when it dies is freed.
"""

import fcntl
from pathlib import Path


class Turns:
    """One for each process, all on the same folder."""

    def __init__(self, folder: Path) -> None:
        self._machine = (folder / "machine.lock").open("a")
        self._queue = (folder / "queue.lock").open("a")  # shared by all who wait to time

    def begin_preparing(self) -> None:
        """Waits until all who are ready have timed: else they would wait for this process again."""
        fcntl.flock(self._machine, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._machine, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def begin_timing(self) -> None:
        """Waits until no other process prepares or times."""
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._machine, fcntl.LOCK_UN)
        fcntl.flock(self._machine, fcntl.LOCK_EX)

    def close(self) -> None:
        self._machine.close()
        self._queue.close()
