"""The tuner's whole GPU path with no card: real compiles on the stand-in driver, and made-up times.

`target()` stands for the card. Its workers run `_prepare`, so the tuner itself is unchanged.
"""

import contextlib
import functools
import os
from unittest import mock

import torch

from transformer_kernels.bench import timing
from transformer_kernels.tune import answers, route_jobs
from transformer_kernels.tune.target import Target

from . import host_work
from .offline import CALLS

NAME = "Stand-in (sm_90)"
MANY_PROGRAMS = 300
_stack = contextlib.ExitStack()  # open for the life of a worker


class _Card:
    """Knows each tile by its columns and warps, and gives it the fate that the test asks for."""

    def __init__(self, launches, fates):
        self._launches, self._fates, self._is_lost = launches, fates, False

    def _fate(self):
        kernel = self._launches[-1].kernel
        constants = {kernel.src.fn.arg_names[at[0]]: x for at, x in kernel.src.constants.items()}
        return self._fates.get((constants.get("COLS"), kernel.metadata.num_warps))

    def synchronize(self):
        if self._is_lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def agree(self, found, expected, dtype):
        """The kernels do not run, so this is where their faults show."""
        fate = self._fate()
        if fate == "crashes":
            os.abort()
        self._is_lost |= fate == "loses the context"
        self.synchronize()
        return fate != "is wrong"

    def seconds_of(self, function, device):
        fate = self._fate()
        if isinstance(fate, str):
            return 0.001  # so a faulty tile would win, if it got this far
        return fate or 1.0

    def race(self, rivals, device):
        """Our kernels win by having many programs. A rival that launches none is torch's."""
        seconds = {}
        for name, call in rivals.items():
            CALLS.clear()
            call()
            programs = sum(arguments[0] for _, arguments in CALLS)
            seconds[name] = MANY_PROGRAMS / programs if programs else 1.0
        return seconds


def _prepare(fates):
    card = _Card(_stack.enter_context(host_work.gpu_routes()), fates)
    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    for owner, name, stand_in in (
        (torch.cuda, "Stream", object),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "CUDAGraph", lambda: graph),
        (torch.cuda, "is_initialized", lambda: True),
        (torch.cuda, "empty_cache", lambda: None),
        (torch.cuda, "synchronize", card.synchronize),
        (answers, "agree", card.agree),
        (timing, "seconds_of", card.seconds_of),
        (route_jobs, "_race", card.race),
        (route_jobs.contention, "watched", lambda race: (race(), True)),
    ):
        _stack.enter_context(mock.patch.object(owner, name, stand_in))


def target(fates):
    """`fates` maps a tile's columns and warps to its seconds or its fault. Other tiles take 1."""
    return Target(NAME, torch.device("cpu"), 90, 1, functools.partial(_prepare, fates))
