"""What a worker does with one route: race our kernel against torch's, size by size."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends import tuning
from ..backends.triton import tiles
from ..bench import timing
from ..functional import cpu_routes, routing
from . import answers, contention
from .route_cases import Case, sizes_of
from .route_work import Work, dtype_of, work_for

# How many times as fast a rival must be to change a default. A CPU's times are the noisier.
_CPU_MARGIN, _GPU_MARGIN = 1.10, 1.05
_RACE_SECONDS = 0.1
_MOST_RACES = 8
# Without 16-bit instructions torch may take minutes, so a rout of a long call ends the case.
_ROUT, _LONG_SECONDS = 5.0, 0.05

RIVALS = ("ours", "torch")


class Lap(NamedTuple):
    size: int
    seconds: dict[str, float]  # of each rival
    winner: str | None  # if one is clearly faster


def _use_tiles(architecture: int, found: tuning.Tuning) -> None:
    from ..backends.triton import replay  # which imports Triton, and a CPU's user may have none

    for kernel, cases in found.tiles.items():
        tiles.table_for(kernel, architecture).update(cases)
    replay.forget()


def _rival(case: Case, winner: str, found: tuning.Tuning, work: Work) -> Callable[[], Any]:
    """The work with this case given to `winner`, and the other cases routed as found so far."""
    if case.architecture is None:
        # An earlier run's limits for small calls could send both rivals to torch.
        measured = {op: cases for op, cases in found.routes.items() if op != "small"}
        measured[case.op] = {case.case: {0: winner}}
        routes = cpu_routes.CpuRoutes(routing.GUESSED_CPU_ROUTES, measured)

        def on_cpu() -> Any:
            routing.CPU_ROUTES = routes
            return work.call()

        return on_cpu
    table = routing.ROUTES.setdefault(str(case.architecture), {}).setdefault(case.op, {})
    least = 0 if winner == "ours" else None

    def on_gpu() -> Any:
        table[case.case] = least
        return work.call()

    return on_gpu


def _checked_rivals(case: Case, found: tuning.Tuning, work: Work) -> timing.Rivals:
    rivals = {name: _rival(case, name, found, work) for name in RIVALS}
    with warnings.catch_warnings():
        # A kernel that fails the GPU's self-check only warns, and torch would then race itself.
        warnings.filterwarnings("error", "transformer_kernels", RuntimeWarning)
        ours, theirs = (answers.as_tensors(rivals[name]()) for name in RIVALS)
    if not answers.agree(ours, theirs, dtype_of(case)):
        raise ArithmeticError(f"our answers differ from torch's at size {work.size}")
    return rivals


def warm_up(case: Case, found: tuning.Tuning, device: torch.device) -> None:
    """Fills Triton's cache. Larger sizes take the same kernels as these, and far more memory."""
    assert case.architecture is not None
    _use_tiles(case.architecture, found)
    try:
        for size in sizes_of(case)[:2]:
            _checked_rivals(case, found, work_for(case, size, device))
    finally:
        torch.cuda.empty_cache()


def _winner(seconds: dict[str, float], margin: float) -> str | None:
    faster, slower = sorted(RIVALS, key=seconds.__getitem__)
    return faster if seconds[slower] >= margin * seconds[faster] else None


def _is_rout(seconds: dict[str, float]) -> bool:
    return max(seconds.values()) >= _LONG_SECONDS and _winner(seconds, _ROUT) is not None


def _race(rivals: timing.Rivals, device: torch.device) -> dict[str, float]:
    once = {name: timing.seconds_of(call, device) for name, call in rivals.items()}
    return once if _is_rout(once) else timing.race(rivals, device, _RACE_SECONDS)


def decide(race: Callable[[], dict[str, float]], size: int, default: str, margin: float) -> Lap:
    """A default gives way only to a rival that wins two undisturbed races by the margin."""
    wins = 0
    for _ in range(_MOST_RACES):
        seconds, is_calm = contention.watched(race)
        winner = _winner(seconds, margin)
        if winner == default:
            return Lap(size, seconds, None if wins else winner)
        if is_calm:
            wins += winner is not None
            if winner is None or wins == 2:
                return Lap(size, seconds, winner)
    raise TimeoutError("the cores were too busy: stop other programs, or lower OMP_NUM_THREADS")


def measure(
    case: Case, default: tuning.Winners, found: tuning.Tuning, device: torch.device
) -> list[Lap]:
    """The caller knows the default, since this process's tables are changed by each race."""
    if case.architecture is not None:
        _use_tiles(case.architecture, found)
    margin = _CPU_MARGIN if case.architecture is None else _GPU_MARGIN
    laps = []
    for size in sizes_of(case):
        work = work_for(case, size, device)
        race = functools.partial(_race, _checked_rivals(case, found, work), device)
        laps.append(decide(race, work.size, tuning.winner_at(default, work.size), margin))
        del work, race  # before the next size's operands are made
        if _is_rout(laps[-1].seconds):
            break
    torch.cuda.empty_cache()
    return laps
