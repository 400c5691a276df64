"""Runs part of a test in a forked process, where a crash or a hang fails that test alone."""

import mmap
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path

import pytest
import torch

_NOTE_BYTES = 1 << 14
_SPARE_BYTES = 1 << 29  # so that a huge output fails at once on any machine


def _limit_memory():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _SPARE_BYTES, hard))


def in_child(work, seconds=5):
    """Calls `work(step)`. `step(text)` says what comes next, which gets so much processor time."""
    with mmap.mmap(-1, _NOTE_BYTES) as note:

        def leave(text):
            note[:] = text.encode()[-_NOTE_BYTES:].ljust(_NOTE_BYTES)

        def step(text):
            leave(text)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.alarm(60 * seconds)  # for a deadlock, which takes no processor time

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            status = 1
            try:
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
                step("the start")
                _limit_memory()
                work(step)
                status = 0
            except BaseException:
                leave(f"{note[:].decode().strip()}\n{traceback.format_exc()}")
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status:
            cause = signal.strsignal(-status) if status < 0 else "Failed"
            pytest.fail(f"{cause} at {note[:].decode(errors='replace').strip()}", pytrace=False)
