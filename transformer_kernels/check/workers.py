"""Runs jobs in other processes, so that a crash, a hang or a dead CUDA context costs one job."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")

_LAST_WORDS = 1500  # characters of a lost worker's output

# The worker imports what its parent would, whatever the working folder holds.
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
)


class Failed(Exception):
    """A job raised an error, hung or killed its process. Its message is one line."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.in_full = f"{message}\n{output}".strip()


class OutOfTime(Exception):
    """The budget is spent."""


def _end_with_parent() -> None:
    """Nothing is written to standard input, which closes even if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)  # the worker's own group, which has its compilers too


def has_dead_context() -> bool:
    """After an illegal address or a failed assertion, every CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve(descriptor: int) -> None:
    """Answers each job with its result, its fault, and whether this process can go on."""
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    if prepare := connection.recv():
        prepare()
    while True:
        function, arguments = connection.recv()
        try:
            result, fault = function(*arguments), None
        except Exception as error:
            result, fault = None, f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        connection.send((result, fault, not has_dead_context()))


class Setup(NamedTuple):
    deadline: float = math.inf  # a time of `time.monotonic`, at which a job under way is ended
    patience: float = 120.0  # seconds for one job, the start of its process included
    prepare: Callable[[], object] | None = None  # runs first in each process
    environment: Mapping[str, str] | None = None  # besides the parent's


class Worker:
    """One process, which is replaced when it dies."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._deadline = setup, setup.deadline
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
                env={**os.environ, **(self._setup.environment or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection.send(self._setup.prepare)

    def _kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _discard(self) -> tuple[int, str]:
        """Ends the process, and returns its exit status and the last that it printed."""
        with self._lock:
            self._kill()
            status = self._process.wait()
        self._log.seek(0)
        # Python's list of the loaded extensions, which ends a crash's traceback, is long and idle.
        output = self._log.read().decode(errors="replace").partition("\nExtension modules:")[0]
        assert self._process.stdin is not None
        for file in (self._connection, self._log, self._process.stdin):
            file.close()
        return status, output[-_LAST_WORDS:].strip()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self._lock:
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise OutOfTime
            if self._connection.closed:
                self._start()
        patience = self._setup.patience
        try:
            self._connection.send((function, arguments))
            answer = self._connection.recv() if self._connection.poll(min(left, patience)) else None
        except (EOFError, OSError):
            status, output = self._discard()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            last_line = output.rpartition("\n")[2] if status > 0 else ""
            raise Failed(f"its process died ({cause}) {last_line:.200}".strip(), output) from None
        if answer is None:
            _, output = self._discard()
            raise OutOfTime if left <= patience else Failed(f"it hung for {patience:g} s", output)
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

    def __init__(self, size: int, setup: Setup) -> None:
        self._workers = [Worker(setup) for _ in range(size)]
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


def run(
    work: Callable[[Any], Result], jobs: Sequence[Any], count: int, seconds: float, patience: float
) -> Generator[tuple[Any, Result | Failed], None, None]:
    """Yields each job with its result as they come. No job begins after `seconds`."""
    with contextlib.closing(Pool(min(count, len(jobs)), Setup(patience=patience))) as pool:
        futures = {pool.submit(work, job): job for job in jobs}
        alarm = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _cancel, [futures])
        alarm.start()
        try:
            for future in as_completed(futures):
                if not future.cancelled():
                    error = future.exception()
                    yield futures[future], error if isinstance(error, Failed) else future.result()
        finally:
            alarm.cancel()


def _cancel(futures: Iterable[Future[Any]]) -> None:
    """Those under way go on."""
    for future in futures:
        future.cancel()
