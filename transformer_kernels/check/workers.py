"""Runs jobs in other processes, so that a crash, a hang or a dead CUDA context costs one job."""

import collections
import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

# Gives a job's result, and whether its process can take another. It must pickle.
Work = Callable[[Any], tuple[Any, bool]]

_LAST_WORDS = 1500  # characters of a lost worker's output


class Lost(NamedTuple):
    """In place of the result of a job whose process crashed or hung."""

    reason: str


def _serve(work: Work, connection: Connection, log: Path) -> None:
    # What torch and the compilers print would tear the progress bar, and matters after a crash.
    with log.open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one
    with contextlib.suppress(EOFError):
        while True:
            connection.send(work(connection.recv()))


class _Worker:
    def __init__(self, work: Work, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, theirs, log), daemon=True)
        self._log = log
        log.touch()
        self._process.start()
        theirs.close()  # or the worker's death would not end the pipe

    def begin(self, job: Any) -> None:
        self.job, self.began = job, time.monotonic()
        with contextlib.suppress(OSError):  # if it has died, `answer` says so
            self.connection.send(job)

    def answer(self) -> tuple[Any, bool]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return self.lost(f"its process died ({cause})"), False

    def lost(self, reason: str) -> Lost:
        # Python's list of the loaded extensions, which ends a crash's traceback, is long and idle.
        output = self._log.read_text(errors="replace").partition("\nExtension modules:")[0]
        return Lost(f"{reason}\n{output[-_LAST_WORDS:]}".strip())

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def run(
    work: Work, jobs: Sequence[Any], count: int, seconds: float, patience: float
) -> Generator[tuple[Any, Any], None, None]:
    """Yields each job with its result as they come. No job begins after `seconds`.

    `count` processes work at once, and one that spends `patience` seconds on a job is ended.
    """
    waiting, deadline = collections.deque(jobs), time.monotonic() + seconds
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            while True:
                while waiting and len(busy) < count and time.monotonic() < deadline:
                    log = Path(folder, str(len(waiting)))
                    busy.append(idle.pop() if idle else _Worker(work, log))
                    busy[-1].begin(waiting.popleft())
                if not busy:
                    return
                timeout = min(x.began for x in busy) + patience - time.monotonic()
                wait([x.connection for x in busy], max(timeout, 0))
                for worker in list(busy):
                    if worker.connection.poll():
                        result, is_sound = worker.answer()
                    elif time.monotonic() >= worker.began + patience:
                        result, is_sound = worker.lost(f"it did not end in {patience:g} s"), False
                    else:
                        continue
                    busy.remove(worker)
                    if is_sound:
                        idle.append(worker)
                    else:
                        worker.end()
                    yield worker.job, result
        finally:
            for worker in busy + idle:
                worker.end()
