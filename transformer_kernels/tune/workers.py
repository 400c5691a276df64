"""Processes that do the tuner's work, so that a crash or a hang costs one job and not the run."""

import contextlib
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from ..backends import tuning

Result = TypeVar("Result")

PATIENCE = 120.0  # seconds for one job, the start of its process included

# The worker imports what its parent would, whatever the working folder holds.
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
)


class Failed(Exception):
    """A job raised an error, hung or killed its process."""


class OutOfTime(Exception):
    """The budget is spent."""


def _end_with_parent() -> None:
    """Nothing is written to standard input, which closes even if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)  # the worker's own group, which has its compilers too


def _context_is_lost() -> bool:
    """After an illegal address, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve(descriptor: int) -> None:
    """Answers each job with its result, its fault, and whether this process can go on."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    prepare = connection.recv()
    prepare()
    answer: tuple[Any, str | None, bool]
    while True:
        function, arguments = connection.recv()
        try:
            answer = function(*arguments), None, True
        except Exception as error:
            fault = f"{type(error).__name__}: {' '.join(str(error).split())}"
            answer = None, f"{fault:.200}", not _context_is_lost()
        connection.send(answer)


class Worker:
    """One process, which is replaced when it dies. It runs on the library's shipped tables."""

    def __init__(self, prepare: Callable[[], object], deadline: float, threads: int) -> None:
        """`prepare` runs first in each process. `deadline` is a time of `time.monotonic`."""
        self._prepare, self._deadline = prepare, deadline
        self._environment = os.environ | {
            tuning.FOLDER_VARIABLE: os.devnull,
            "OMP_NUM_THREADS": str(threads),
        }
        self._lock = threading.Lock()  # another thread may kill the process, to end the run
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection.send(self._prepare)

    def _kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _discard(self) -> str:
        """Ends the process, and returns its exit status and the last line that it printed."""
        with self._lock:
            self._kill()
            status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        assert self._process.stdin is not None
        for file in (self._connection, self._log, self._process.stdin):
            file.close()
        return f"status {status}: {last_words:.200}" if last_words else f"status {status}"

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self._lock:
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise OutOfTime
            if self._connection.closed:
                self._start()
        try:
            self._connection.send((function, arguments))
            answer = self._connection.recv() if self._connection.poll(min(left, PATIENCE)) else None
        except (EOFError, OSError):
            raise Failed(f"its process died ({self._discard()})") from None
        if answer is None:
            self._discard()
            raise OutOfTime if left <= PATIENCE else Failed(f"it hung for {PATIENCE:.0f} s")
        result, fault, goes_on = answer
        if not goes_on:
            self._discard()
        if fault:
            raise Failed(fault)
        return result

    def interrupt(self) -> None:
        """Makes the job under way fail, and every later one."""
        with self._lock:
            self._deadline = float("-inf")
            self._kill()

    def close(self) -> None:
        if not self._connection.closed:
            self._discard()


class Pool:
    """Workers with a thread each, which take the jobs in the order in which they were given."""

    def __init__(self, size: int, prepare: Callable[[], object], deadline: float) -> None:
        self._workers = [Worker(prepare, deadline, threads=1) for _ in range(size)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        worker = self._idle.get()
        try:
            return worker.call(function, *arguments)
        finally:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._threads.submit(self._call, function, *arguments)

    def close(self) -> None:
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
