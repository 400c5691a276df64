"""The tuner's whole GPU path on the simulated card: real compiles and launches, made-up times.

Its workers run `_prepare`, so the tuner itself is unchanged.
"""

import contextlib
import functools
import os
from unittest import mock

import torch

from transformer_kernels.bench import timing
from transformer_kernels.tune import answers, route_jobs
from transformer_kernels.tune.target import Target

from ..card import journal, kernels, native

NAME = "Stand-in (sm_90)"
MANY_PROGRAMS = 300
_stack = contextlib.ExitStack()  # open for the life of a worker


class _Card:
    """Knows each tile by its columns and warps, and gives it the fate that the test asks for."""

    def __init__(self, fates):
        self._fates, self._last_kernel, self._is_lost = fates, None, False

    def noting(self, run):
        def launch(*args, **options):
            self._last_kernel = run(*args, **options)
            return self._last_kernel

        return launch

    def _fate(self):
        kernel = self._last_kernel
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
            with journal.recording() as entries:
                call()
            programs = sum(entry.size for entry in entries if entry.kind == "triton")
            seconds[name] = MANY_PROGRAMS / programs if programs else 1.0
        return seconds


def _prepare(fates):
    from triton.runtime.jit import JITFunction

    card = _Card(fates)
    native.library().set_poison(False)  # operands of a real size stay unwritten where they can
    _stack.enter_context(kernels.launches_only())
    for owner, name, stand_in in (
        (JITFunction, "run", card.noting(JITFunction.run)),
        (torch.cuda, "synchronize", card.synchronize),
        (answers, "agree", card.agree),
        (timing, "seconds_of", card.seconds_of),
        (route_jobs, "_race", card.race),
        (route_jobs.contention, "watched", lambda race: (race(), True)),
    ):
        _stack.enter_context(mock.patch.object(owner, name, stand_in))


def target(fates):
    """`fates` maps a tile's columns and warps to its seconds or its fault. Other tiles take 1."""
    return Target(NAME, torch.device("cuda", 0), 90, 1, functools.partial(_prepare, fates))
