"""Times rivals in one run, and measures the processor's peak beside them."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from ..backends import extension, ops

Rivals = Mapping[str, Callable[[], object]]

_LAP_SECONDS = 0.005  # a shorter call is repeated, so that waiting for the device does not count


def seconds_of(function: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait(device)
    return (time.perf_counter() - start) / calls


class Race:
    """The rivals take turns, so a drift in the machine's speed touches all alike."""

    def __init__(
        self, rivals: Rivals, device: torch.device, warm: bool = False, pause: float = 0.0
    ) -> None:
        """`pause` is in seconds, before each lap."""
        self._rivals, self._device, self._pause = rivals, device, pause
        self._samples: dict[str, list[float]] = {name: [] for name in rivals}
        self._calls = dict.fromkeys(rivals, 1)
        self._round_seconds = 0.0
        for name in rivals:
            # Graphs are captured, and layers recorded, on the second or third call.
            once = self.lap(name)
            for _ in range(0 if once > (4 * _LAP_SECONDS if warm else 1) else 3):
                once = self.lap(name)
            self._calls[name] = max(int(_LAP_SECONDS / once), 1)
            self._round_seconds += once * self._calls[name]
            if not (warm and once > _LAP_SECONDS):
                self._samples[name].clear()

    def rounds_in(self, seconds: float, fewest: int = 5) -> int:
        """Besides those that are done. Three in all are enough where a round is long."""
        done = min(map(len, self._samples.values()))
        least = (3 if self._round_seconds > 2 else fewest) - done
        return max(int(seconds / self._round_seconds), least)

    def lap(self, name: str) -> float:
        time.sleep(self._pause)
        self._samples[name].append(seconds_of(self._rivals[name], self._device, self._calls[name]))
        return self._samples[name][-1]

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self._samples.items()}


def race(
    rivals: Rivals, device: torch.device, seconds: float, warm: bool = False, fewest: int = 5
) -> dict[str, float]:
    """Each rival's median seconds for one call."""
    contest = Race(rivals, device, warm)
    for _ in range(contest.rounds_in(seconds, fewest)):
        for name in rivals:
            contest.lap(name)
    return contest.medians()


@functools.cache
def bandwidth_probe(device: torch.device, only_reads: bool) -> tuple[Callable[[], object], float]:
    """A rival that reads or copies far more than any cache holds, and the bytes that it moves."""
    both = torch.rand(2, 1 << 26, device=device)
    source, target = both
    return (both.sum if only_reads else lambda: target.copy_(source)), both.nbytes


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
        # About 30 ms: a much shorter loop would mostly time the waking of the threads.
        return ops.burn_cpu(dtype == torch.bfloat16, 16_000_000)

    return burn, burn()
