"""Races the routes one at a time, and turns their times into a winner for each size."""

import concurrent.futures
import contextlib
import itertools
import math
from collections.abc import Sequence

import torch

from ..backends.tuning import Tuning, Winners, ours_from, winner_at, winners_from
from ..check.workers import Failed, Pool, Worker
from .outcome import Outcome, Sweep
from .route_cases import Case
from .route_jobs import Lap, measure, warm_up
from .target import Target


def _boundary(smaller: int, larger: int) -> int:
    """Between two timed sizes. It is a power of 2, as the engine's classes of size are."""
    return min(1 << math.ceil(math.log2(smaller * larger) / 2), larger)


def winners_of(case: Case, laps: Sequence[Lap]) -> Winners:
    """Each lap speaks for the sizes nearest to it. With no clear winner, the default stays."""
    verdicts: dict[int, str | None]
    if case.ignores_size:
        clear = {lap.winner for lap in laps}
        verdicts = {0: clear.pop() if len(clear) == 1 else None}
    elif case.op == "small":  # calls far from those timed are not about the cost of reaching an op
        verdicts = {0: None, **{lap.size: lap.winner for lap in laps}, 2 * laps[-1].size: None}
    else:
        starts = [0, *(_boundary(a.size, b.size) for a, b in itertools.pairwise(laps))]
        verdicts = {start: lap.winner for start, lap in zip(starts, laps, strict=True)}

    winners: Winners = {}
    for size in sorted({*verdicts, *case.default}):
        verdict = verdicts[max(start for start in verdicts if start <= size)]
        winner = verdict or winner_at(case.default, size)
        if not winners or winner != winner_at(winners, size):
            winners[size] = winner
    return winners_from(ours_from(winners)) if case.has_one_threshold else winners


def _outcome(case: Case, laps: Sequence[Lap]) -> Outcome:
    winners = winners_of(case, laps)
    summary = ", ".join(f"{name} from {size}" if size else name for size, name in winners.items())
    notes = [
        f"{size}: ours {x['ours'] * 1e6:.1f}, torch {x['torch'] * 1e6:.1f} microseconds"
        for size, x, _ in laps
    ]
    gain = max(
        x[winner_at(case.default, size)] / x[winner_at(winners, size)] for size, x, _ in laps
    )
    changed = winners != case.default
    return Outcome(case.name, summary, notes, route=(case, winners), gain=gain if changed else None)


def sweep(cases: list[Case], found: Tuning, target: Target, deadline: float) -> Sweep:
    """`found` has the results so far, and gains each outcome before the next is asked for."""
    with contextlib.ExitStack() as stack:
        timer = Worker(target.setup(deadline, torch.get_num_threads()))
        stack.callback(timer.close)
        count = min(target.compilers, len(cases))
        if count:
            pool = Pool(count, target.setup(deadline))
            stack.callback(pool.close)
        for index, case in enumerate(cases):
            # Warming up runs on the card, and a route's time includes the host's. So a batch of
            # cases compiles side by side, and is timed only once both are idle again.
            if count and index % count == 0:
                batch = cases[index : index + count]
                concurrent.futures.wait(
                    [pool.submit(warm_up, x, found, target.device) for x in batch]
                )
            try:
                yield _outcome(case, timer.call(measure, case, case.default, found, target.device))
            except Failed as error:
                yield Outcome(case.name, str(error), failed=True)
