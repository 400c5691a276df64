"""Runs a trial apart from the state of the thread that asked for it."""

from collections.abc import Callable
from threading import Thread
from typing import Any


def in_own_thread(work: Callable[[], Any]) -> Any:
    """A new thread is free of the caller's modes, autocast, profiler and saved-tensor hooks.

    A `ThreadPoolExecutor` would refuse the work once the main thread has returned, which it has in
    a server that leaves its requests to other threads.
    """
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)

    thread = Thread(target=run)
    thread.start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome.pop()
    return outcome[0]
