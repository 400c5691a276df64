"""What a worker does with one tile: compile it, or check and time it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.triton import tiles
from ..bench import timing
from . import answers
from .launches import Launch, dtype_of, launches_for

_CALLS_IN_A_GRAPH = 8
_LAPS = 5


class TileEntry(NamedTuple):
    """A place in the tile tables."""

    architecture: int
    kernel: str
    case: str

    @property
    def name(self) -> str:
        return f"{self.kernel} {self.case}"

    @property
    def table(self) -> dict[str, tiles.Tile]:
        return tiles.table_for(self.kernel, self.architecture)


class Timed(NamedTuple):
    seconds: list[float]  # for each launch
    spilled: int  # bytes for each thread


@contextlib.contextmanager
def _trying(entry: TileEntry, tile: tiles.Tile, only_compiles: bool = False) -> Iterator[list]:
    """Yields the kernels that are launched."""
    from ..backends.triton import replay  # which imports Triton, and a CPU's user may have none

    shipped, entry.table[entry.case] = entry.table[entry.case], tile
    try:
        with replay.watching(only_compiles) as kernels:
            yield kernels
    finally:
        entry.table[entry.case] = shipped


def compile_tile(entry: TileEntry, tile: tiles.Tile) -> None:
    """Fills Triton's cache. It launches nothing, so it does not disturb the worker that times."""
    with _trying(entry, tile, only_compiles=True):
        for launch in launches_for(entry.kernel, entry.case, torch.device("cpu")):
            launch.run()


def _with_own_logits(launch: Launch) -> Launch:
    """The loss's kernel overwrites its logits with their gradient."""
    if launch.op != "cross_entropy_rows":
        return launch
    logits = launch.call.logits
    copy = logits.new_empty_strided(logits.shape, logits.stride()).copy_(logits)
    return Launch(launch.op, launch.call._replace(logits=copy))


def _results(launch: Launch) -> list[Tensor]:
    results = answers.as_tensors(launch.run())
    return [*results, launch.call.logits] if launch.op == "cross_entropy_rows" else results


class _Bench:
    """The operands of the entry under test, and the shipped tile's answers for them."""

    def __init__(self) -> None:
        self.entry: TileEntry | None = None
        self.launches: list[Launch] = []
        self.expected: list[list[Tensor]] = []

    def turn_to(self, entry: TileEntry, device: torch.device) -> None:
        if entry == self.entry:
            return
        self.entry, self.launches, self.expected = None, [], []  # which frees the last operands
        with _trying(entry, entry.table[entry.case]):
            self.launches = launches_for(entry.kernel, entry.case, device)
            self.expected = [_results(_with_own_logits(x)) for x in self.launches]
        self.entry = entry


_bench = _Bench()


@functools.cache
def _stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default stream."""
    return torch.cuda.Stream()


def _seconds(launch: Launch, device: torch.device) -> float:
    """Of the GPU alone: a graph leaves out the host, whose cores are busy compiling."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(_CALLS_IN_A_GRAPH):
            launch.run()
    finally:
        graph.capture_end()
    return min(timing.seconds_of(graph.replay, device) for _ in range(_LAPS)) / _CALLS_IN_A_GRAPH


def time_tile(entry: TileEntry, tile: tiles.Tile, device: torch.device) -> Timed:
    seconds = []
    # The first, eager run of a launch is on the graph's stream too, so cuBLAS gets its workspace
    # for that stream outside any capture.
    with torch.cuda.stream(_stream()):
        _bench.turn_to(entry, device)
        with _trying(entry, tile) as kernels:
            for launch, expected in zip(_bench.launches, _bench.expected, strict=True):
                launch = _with_own_logits(launch)
                if not answers.agree(_results(launch), expected, dtype_of(entry.case)):
                    raise ArithmeticError("its answers differ from those of the shipped tile")
                torch.cuda.empty_cache()  # a capture cannot free the last graph's memory
                seconds.append(_seconds(launch, device))
    own = ("linear", "qkv") if entry.kernel == "linear" else entry.kernel
    spilled_words = max(kernel.n_spills for kernel in kernels if kernel.name.startswith(own))
    return Timed(seconds, 4 * spilled_words)
