"""A stand-in CUDA driver: Triton's real launcher compiles for a chosen GPU and runs nothing."""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from transformer_kernels.backends import cuda
from transformer_kernels.backends.triton import replay

# The most that one block may ask for, from NVIDIA's table of compute capabilities.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10}
CALLS = deque(maxlen=16)  # the last that Triton made of its launchers


class _Driver:
    def __init__(self, architecture):
        self.architecture = architecture
        shared = SHARED_MEMORY.get(architecture, min(SHARED_MEMORY.values()))
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *args: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton caches kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    def launcher_cls(self, source, metadata):
        return lambda *args: CALLS.append((metadata.name, args))


@dataclass
class Launch:
    kernel: object
    grid: tuple


@contextlib.contextmanager
def compiling_for(architecture, replays=False):
    """Yields the list of launches. A kernel that needs too much shared memory raises."""
    launches = []
    run = JITFunction.run

    def record(function, *args, grid, **kwargs):
        launches.append(Launch(run(function, *args, grid=grid, **kwargs), grid))
        return launches[-1].kernel if replays else None

    with (
        mock.patch.object(driver, "_active", _Driver(architecture)),
        mock.patch.object(cuda, "architecture", lambda index: architecture),
        mock.patch.object(cuda, "multiprocessors", lambda index: 132),
        mock.patch.object(replay, "_plans", {}),
        mock.patch.object(JITFunction, "run", record),
    ):
        yield launches


@dataclass
class Listing:
    registers: int
    stack_bytes: int
    instructions: Counter
    loops: list  # the instructions in each loop, first loop first

    def count(self, pattern):
        return sum(n for name, n in self.instructions.items() if re.match(pattern, name))


def cuobjdump(*args):
    tool = triton.knobs.nvidia.cuobjdump.path
    return subprocess.run([tool, *args], check=True, capture_output=True, text=True).stdout


def parse_listing(usage, sass):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", sass)
    names, at = (
        [name for _, name, _ in lines],
        {int(line[0], 16): i for i, line in enumerate(lines)},
    )
    jumps = [
        (at[int(target[1], 16)], index)
        for index, (_, name, operands) in enumerate(lines)
        if name.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    loops = [Counter(names[start : end + 1]) for start, end in jumps if start < end]
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Listing(int(registers), int(stack), Counter(names), loops)


def disassemble(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        text = cuobjdump("-res-usage", "-sass", cubin.name)
    return parse_listing(text, text)
