"""Times rivals in one run, and measures the processor's peak beside them."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from ..backends import extension, ops


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    wait(device)
    start = time.perf_counter()
    function()
    wait(device)
    return time.perf_counter() - start


def race(
    rivals: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Each rival's median seconds. They take turns, so a drift in speed touches all alike."""
    for function in rivals.values():
        if _seconds(function, device) < 1:
            _seconds(function, device)
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    deadline = time.perf_counter() + seconds
    while min(map(len, samples.values())) < 5 or time.perf_counter() < deadline:
        for name, function in rivals.items():
            samples[name].append(_seconds(function, device))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_probe(
    dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], object], float] | None:
    """A rival that does nothing but arithmetic, and its count of operations."""
    if device.type == "cuda":
        square = torch.randn(4096, 4096, device=device, dtype=dtype)
        return (lambda: square @ square), 2.0 * 4096**3
    if extension.CPU_ISA is None:
        return None

    def burn() -> float:
        return ops.burn_cpu(dtype == torch.bfloat16, 1_000_000)

    return burn, burn()
