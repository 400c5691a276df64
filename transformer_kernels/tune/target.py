"""The hardware that a run tunes."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends import cuda, extension, hardware, tuning
from ..check.workers import Setup
from ..functional import routing

# What one compiling process may take: of the host, and of the card for its context and operands.
_WORKER_BYTES = 2 << 30
_MAX_WORKERS = 16


class Target(NamedTuple):
    name: str
    device: torch.device  # where the operands lie
    architecture: int | None  # None for a CPU
    compilers: int  # the processes that compile while one more times
    prepare: Callable[[], object] | None = None  # runs first in each of them

    @property
    def device_type(self) -> str:
        return "cpu" if self.architecture is None else "cuda"

    def setup(self, deadline: float, threads: int = 1) -> Setup:
        """The workers run on the library's shipped tables, whatever has been tuned before."""
        environment = {tuning.FOLDER_VARIABLE: os.devnull, "OMP_NUM_THREADS": str(threads)}
        return Setup(deadline, prepare=self.prepare, environment=environment)


def _gpu() -> Target:
    if obstacle := routing.why_no_triton_on(0):
        raise ValueError(f"this GPU cannot be tuned: {obstacle}")
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # The other half of each memory is for the process that times, whose operands are large.
    room = min(host_bytes, torch.cuda.get_device_properties(0).total_memory) // 2
    compilers = min(len(os.sched_getaffinity(0)) - 1, room // _WORKER_BYTES, _MAX_WORKERS)
    return Target(
        name=hardware.gpu_name(0),
        device=torch.device("cuda", 0),
        architecture=cuda.architecture(0),
        compilers=max(compilers, 1),
    )


def find(device_type: str | None) -> Target:
    """The first GPU if there is one, unless "cpu" is asked for."""
    if device_type != "cpu" and torch.cuda.is_available():
        return _gpu()
    if device_type == "cuda":
        raise ValueError("--device cuda was given, and torch sees no GPU")
    if extension.CPU_ISA is None:
        raise ValueError("this processor cannot be tuned: the kernels need AVX2 or NEON")
    return Target(hardware.cpu_name(), torch.device("cpu"), None, 0)
