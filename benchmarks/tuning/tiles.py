"""Compiles every candidate tile, prunes by what the compiler made of it, and times the rest."""

import functools
import multiprocessing.pool
import statistics
import time
from typing import NamedTuple

import torch

from tests.support.offline import compiling_for, disassemble
from transformer_kernels.backends.cuda import launch_triton
from transformer_kernels.backends.triton import replay, tiles
from transformer_kernels.bench import timing

from .candidates import Launch, Operands, tiles_for

_WORST_COST = 2.5  # times the best candidate's


class Compiled(NamedTuple):
    kernel: str
    case: str
    tile: tiles.Tile
    fault: str | None = None
    registers: int = 0
    spilled: int = 0
    cost: float = 0.0  # the inner loop's instructions for each element of its tile


def _use(architecture: int, kernel: str, case: str, tile: tiles.Tile) -> None:
    tiles.TABLES[kernel][architecture][case] = tile
    replay.forget()


def compile_one(architecture: int, job: tuple[str, str, tiles.Tile]) -> Compiled:
    kernel, case, tile = job
    before = tiles.TABLES[kernel][architecture][case]
    _use(architecture, *job)
    try:
        with compiling_for(architecture) as launches:
            for op, arguments in Operands(case, torch.device("cpu")).launches(kernel, case):
                launch_triton(op, *arguments)
    except Exception as error:  # too much shared memory, or one of the compiler's own limits
        return Compiled(*job, fault=type(error).__name__)
    finally:
        _use(architecture, kernel, case, before)
    own = {x.kernel.hash: x.kernel for x in launches if x.kernel.name.startswith(kernel)}
    listings = [disassemble(compiled) for compiled in own.values()]
    hot = [loop for loop in listings[0].loops if any("MMA" in x or "FFMA" in x for x in loop)]
    elements = tile.rows * tile.cols * max(tile.depth // 64, 1)
    cost = hot[0].total() * 32 * tile.warps / elements if hot else 0.0
    registers, spilled = (
        max(getattr(x, key) for x in listings) for key in ("registers", "stack_bytes")
    )
    return Compiled(*job, None, registers, spilled, cost)


def _microseconds(launches: list[Launch], expected: list[torch.Tensor]) -> list[float] | None:
    """Of the GPU alone. None if a result differs from that of the first tile."""
    times = []
    for index, (op, arguments) in enumerate(launches):
        fresh = list(arguments)
        if op == "cross_entropy_rows":  # which overwrites the logits
            logits = fresh[0]
            fresh[0] = logits.new_empty_strided(logits.shape, logits.stride()).copy_(logits)
        results = launch_triton(op, *fresh)
        result = torch.cat(
            [
                x.flatten()[::97].float()
                for x in (results if isinstance(results, tuple) else [results])
            ]
        )
        expected += [result] * (index == len(expected))
        if not (result - expected[index]).norm() <= 0.02 * expected[index].norm():
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream()):
            graph.capture_begin()
            try:
                for _ in range(8):
                    launch_triton(op, *fresh)
            finally:
                graph.capture_end()
        laps = [timing.seconds_of(graph.replay, result.device) for _ in range(4)]
        times.append(min(laps) / 8 * 1e6)
    return times


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def choose(architecture: int, found: list[Compiled], spills: int, on_gpu: bool) -> None:
    kernel, case = found[0][:2]
    chosen, best = tiles.TABLES[kernel][architecture][case], float("inf")
    sound = [x for x in found if not x.fault and x.spilled <= spills]
    # The others are bound by memory or latency, or have their epilogue inside the loop.
    counted = not kernel.startswith(("decode", "tma", "matvec")) and "short" not in case
    least = min((x.cost for x in sound), default=0)
    launches = Operands(case, torch.device("cuda")).launches(kernel, case) if on_gpu else []
    expected: list[torch.Tensor] = []
    print(f"{kernel}, {case}: tile, registers, spilled bytes, instructions, microseconds")
    for x in found:
        verdict = x.fault or ("spills" if x not in sound else "")
        if not verdict and counted and x.cost > _WORST_COST * least:
            verdict = "too many instructions"
        if not verdict and on_gpu:
            _use(architecture, *x[:3])
            try:
                times = _microseconds(launches, expected)
                verdict = "WRONG RESULT" if times is None else " ".join(f"{t:7.1f}" for t in times)
            except Exception as error:
                times, verdict = None, repr(error)[:200]
            if times and not x.spilled and statistics.geometric_mean(times) < best:
                chosen, best = x.tile, statistics.geometric_mean(times)
        print(f"  {[*map(int, x.tile)]!s:40}{x.registers:4}{x.spilled:5}{x.cost:6.1f}  {verdict}")
    _use(architecture, kernel, case, chosen)
    print(f"  {'chose' if on_gpu else 'kept'} {[*map(int, chosen)]}", flush=True)
    torch.cuda.empty_cache()


def sweep(
    pool: multiprocessing.pool.Pool,
    architecture: int,
    entries: list[tuple[str, str]],
    deadline: float,
    spills: int,
) -> None:
    """Entries that the time does not reach keep their tiles."""
    on_gpu = torch.cuda.is_available()
    jobs = {}
    for kernel, case in entries:
        current = tiles.TABLES[kernel][architecture][case]
        if others := tiles_for(kernel, case):
            jobs[kernel, case] = [
                (kernel, case, tile) for tile in dict.fromkeys([current, *others])
            ]
    results = pool.imap(
        functools.partial(compile_one, architecture), [x for own in jobs.values() for x in own]
    )
    for own in jobs.values():
        if time.monotonic() > deadline:
            print("Out of time.")
            break
        choose(architecture, [next(results) for _ in own], spills, on_gpu)
        if on_gpu:
            tiles.save()
