"""One row of the suite: rivals on the same work, each checked before it is timed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_kernels.bench import memory, timing
from transformer_kernels.bench.profile import profile

OURS, OWN_KERNEL, EAGER = "ours", "our own kernel", "eager"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
_KERNELS_KEPT = 25
_VENDOR_OPS = {
    "aten::scaled_dot_product_attention": "attention",
    "aten::layer_norm": "norm",
    "aten::linear": "products",
}


class Unsupported(Exception):
    """The rival cannot do this work."""


class Rival(NamedTuple):
    call: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result  # into the tensors that all rivals give
    repeats: int = 1  # of the work in one call


@dataclasses.dataclass
class Workload:
    rivals: dict[str, Callable[[], Rival]]  # the first to run is the yardstick of the others
    dtype: torch.dtype
    flops: float = 0
    bytes: float = 0
    only_reads: bool = False  # then the peak is that of reading, not of copying
    items: tuple[int, str] | None = None  # such as (4096, "tokens")
    tolerance: float = 1.0  # in units of one op's rounding
    random: bool = False  # then only the sizes of the results can be compared
    unlike: tuple[str, ...] = ()  # rivals that compute something else, and are there for scale
    weighed: tuple[str, ...] | None = None  # whose memory to measure, if not everybody's
    rounds: int = 0  # at least so many, for a close race
    saved: dict[str, Callable[[], int]] = dataclasses.field(default_factory=dict)
    sizes: dict[str, Callable[[], int]] = dataclasses.field(default_factory=dict)  # of weights


class Case(NamedTuple):
    group: str
    work: str
    build: Callable[[], Workload]
    quick: bool = False


def _flat(result: Any) -> Tensor:
    parts = result if isinstance(result, (tuple, list)) else [result]
    return torch.cat([torch.as_tensor(x).detach().flatten().float() for x in parts])


def _why_absent(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "not installed"
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return "out of memory"
    if isinstance(error, Unsupported):
        return "unsupported"
    print(f"{type(error).__name__}: {error}"[:2000])
    return f"failed: {type(error).__name__}"


def vendor_kernels(call: Callable[[], Any]) -> list[str]:
    """Where our routes hand the work to torch. A function mode would make the model step aside."""
    with torch.autograd.profiler.profile() as trace:
        call()
    return sorted({_VENDOR_OPS[x.name] for x in trace.function_events if x.name in _VENDOR_OPS})


class ReadyRivals:
    """A workload's rivals, ready to run. Of the others it keeps the reason."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.entries: dict[str, Rival] = {}
        self.absent: dict[str, str] = {}
        expected = None
        for name, make in workload.rivals.items():
            try:
                entry = make()
                for _ in range(2 if ON_GPU else 0):  # graphs are captured on later calls
                    entry.call()
                result = _flat(entry.read(entry.call()))
            except Exception as error:
                if name in (OURS, OWN_KERNEL) and _why_absent(error) != "out of memory":
                    raise
                self.absent[name] = _why_absent(error)
                continue
            expected = result if expected is None else expected
            if name in workload.unlike or self._agrees(result, expected):
                self.entries[name] = entry
            else:
                self.absent[name] = "wrong answer"

    def _agrees(self, result: Tensor, expected: Tensor) -> bool:
        if result.shape != expected.shape:
            return False
        if self.workload.random:
            return bool(0.5 < result.norm() / expected.norm() < 2)
        limit = self.workload.tolerance * (1e-5 if self.workload.dtype == torch.float32 else 2e-2)
        return bool((result - expected).norm() <= limit * expected.norm())


class Timing:
    """Times a field beside the machine's peak, and makes its row of results."""

    def __init__(self, field: ReadyRivals) -> None:
        self._field, workload = field, field.workload
        calls = {name: entry.call for name, entry in field.entries.items()}
        self._probe = None
        if workload.bytes:
            move, size = timing.bandwidth_probe(DEVICE, workload.only_reads)
            # A shared machine's bandwidth moves within a second, so long work gets as long a probe.
            count = max(round(workload.bytes / size), 1)
            self._probe = (lambda: [move() for _ in range(count)], count * size)
        elif workload.flops:
            self._probe = timing.peak_probe(workload.dtype, DEVICE)
        self._others = [name for name in calls if name != OURS] + ["peak"] * bool(self._probe)
        probes = {"peak": self._probe[0]} if self._probe else {}
        # These have their own threads, which spin for a while on the next rival's cores.
        pause = 0.25 * any(x.startswith(("OpenVINO", "CTranslate2", "llama.cpp")) for x in calls)
        self.race = timing.Race(calls | probes, DEVICE, warm=not ON_GPU, pause=pause)

    def run_others(self) -> None:
        for name in self._others:
            self.race.lap(name)

    def profiles(self) -> dict[str, Any]:
        """Of each rival: the time in which the device was busy, and its costliest kernels."""
        found, seconds = {}, self.race.medians()
        for name, entry in self._field.entries.items():
            seen = profile(entry.call, DEVICE, seconds[name])
            kernels = [[x.name[:160], x.calls, x.ms] for x in seen.kernels[:_KERNELS_KEPT]]
            found[name] = {"busy_ms": seen.busy_ms, "launches": seen.launches, "kernels": kernels}
        return found

    def row(self) -> dict[str, Any]:
        workload, entries, seconds = self._field.workload, self._field.entries, self.race.medians()
        ms = {name: seconds[name] / entry.repeats * 1e3 for name, entry in entries.items()}
        row: dict[str, Any] = {
            "ms": {name: self._field.absent.get(name) or ms[name] for name in workload.rivals}
        }
        if workload.items:
            row["rate"] = [workload.items[0] / ms[OURS] * 1e3, workload.items[1]]
        elif self._probe:
            row["rate"] = [
                (workload.bytes or workload.flops) / ms[OURS] * 1e3,
                "B" if workload.bytes else "FLOP",
            ]
        if self._probe:
            row["peak"] = self._probe[1] / seconds["peak"]
            row["share_of_peak"] = (workload.bytes or workload.flops) / ms[OURS] * 1e3 / row["peak"]
        weighed = [name for name in entries if workload.weighed is None or name in workload.weighed]
        row["peak_mb"] = {k: memory.peak_bytes(entries[k].call, DEVICE) / 1e6 for k in weighed}
        row["saved_mb"] = {name: measure() / 1e6 for name, measure in workload.saved.items()}
        row["weights_mb"] = {k: size() / 1e6 for k, size in workload.sizes.items() if k in entries}
        row["vendor"] = vendor_kernels(entries[OURS].call)
        return {key: value for key, value in row.items() if value}
