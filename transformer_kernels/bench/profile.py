"""Where the time of one call goes, by kernel."""

import collections
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import DeviceType

from ..backends import cuda, extension
from . import timing

OURS, TORCHS, COMPILED, HOST = "our kernels", "torch's kernels", "compiled kernels", "the host"
_LEAST_SECONDS, _MOST_REPEATS = 0.05, 10  # a short call is repeated, since its first is a cold one


@dataclass(frozen=True)
class Kernel:
    name: str
    owner: str
    calls: int
    ms: float


@dataclass(frozen=True)
class Profile:
    """On a GPU these are the device's own kernels and times. On a CPU they are the ops."""

    ms: float  # of the whole call
    kernels: tuple[Kernel, ...]  # the costliest first

    @property
    def busy_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def launches(self) -> int:
        return sum(kernel.calls for kernel in self.kernels)

    @property
    def shares(self) -> dict[str, float]:
        """By owner. The host's is the time in which no kernel ran, which is mostly Python's."""
        shares: dict[str, float] = collections.defaultdict(float)
        for kernel in self.kernels:
            shares[kernel.owner] += kernel.ms / self.ms
        return {**shares, HOST: max(1 - self.busy_ms / self.ms, 0.0)}


def _op(event: Any) -> tuple[str, str] | None:
    """The name and owner of the op that an event of the CPU is, or None for autograd's own."""
    namespace, _, name = event.name.partition("::")
    if namespace == extension.NAMESPACE:
        return name, OURS
    if event.name == "tk_tapes::replay":  # all the kernels of a step of generation
        return "decoding step", OURS
    if namespace in ("aten", "mkl", "mkldnn"):
        return name, TORCHS
    return ("generated code", COMPILED) if "CompiledFxGraph" in event.name else None


def _ops(events: Any) -> list[tuple[str, str, int, float]]:
    """An op of torch's is charged with the ops that it calls, so `linear` is not `addmm`."""
    found = []
    for event in events:
        if op := _op(event):
            outer, parent = op, event.cpu_parent
            while op[1] == TORCHS and parent and (above := _op(parent)) and above[1] == TORCHS:
                outer, parent = above, parent.cpu_parent
            is_outermost = outer is op
            found.append((*outer, int(is_outermost), event.self_cpu_time_total))
    return found


def _owner_on_gpu(name: str) -> str:
    """By name, since a replayed graph's kernels come from no op."""
    package = f"{cuda.__package__}.triton."
    launchers = [module for path, module in list(sys.modules.items()) if path.startswith(package)]
    if "tk::cuda::" in name or any(name in vars(module) for module in launchers):
        return OURS
    return COMPILED if name.startswith("triton_") else TORCHS


def _device_kernels(events: Any) -> list[tuple[str, str, int, float]]:
    ran = [x for x in events if x.device_type == DeviceType.CUDA and not x.is_user_annotation]
    owners = {name: _owner_on_gpu(name) for name in {x.name for x in ran}}
    return [(x.name, owners[x.name], 1, x.time_range.elapsed_us()) for x in ran]


def profile(call: Callable[[], object], device: torch.device, seconds: float) -> Profile:
    """`seconds` is the call's usual time. The profiler slows the host, so its own is no guide."""
    on_gpu = device.type == "cuda"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    repeats = min(max(int(_LEAST_SECONDS / seconds), 1), _MOST_REPEATS)
    profiler = torch.autograd.profiler.profile(
        use_device="cuda" if on_gpu else None, use_kineto=True
    )
    with profiler:
        watched = timing.seconds_of(call, device, repeats)
    calls: collections.Counter[tuple[str, str]] = collections.Counter()
    ms: dict[tuple[str, str], float] = collections.defaultdict(float)
    read = _device_kernels if on_gpu else _ops
    for name, owner, count, microseconds in read(profiler.function_events):
        calls[name, owner] += count
        ms[name, owner] += microseconds / repeats / 1e3
    costliest = sorted(ms, key=lambda key: -ms[key])
    kernels = tuple(Kernel(*key, round(calls[key] / repeats), ms[key]) for key in costliest)
    return Profile(max(min(seconds, watched) * 1e3, sum(ms.values())), kernels)
