"""Compiles the candidate tiles side by side, times them one at a time, and keeps the fastest."""

import contextlib
import statistics
from concurrent.futures import Future

from ..backends.triton import tiles
from ..backends.triton.tiles import Tile
from ..check.workers import Failed, Pool, Worker
from .candidates import tiles_for
from .outcome import Outcome, Sweep
from .target import Target
from .tile_jobs import TileEntry, Timed, compile_tile, time_tile

_MARGIN = 1.02  # by which a tile must beat the shipped one
_FINALISTS = 2
_FINAL_ROUNDS = 3


def entries_of(target: Target) -> list[TileEntry]:
    if target.architecture is None:
        return []
    return [
        TileEntry(target.architecture, kernel, case)
        for kernel in tiles.TABLES
        for case in tiles.table_for(kernel, target.architecture)
        if tiles_for(kernel, case)
    ]


def _described(tile: Tile) -> str:
    return " ".join(f"{name}={value}" for name, value in tile.named_fields().items())


def _score(timed: Timed) -> float:
    return statistics.geometric_mean(timed.seconds)


def _final(
    entry: TileEntry, finalists: list[Tile], timer: Worker, target: Target
) -> dict[Tile, float]:
    """They take turns, since the card's clock drifts and the first times lie seconds apart."""
    scores: dict[Tile, list[float]] = {tile: [] for tile in finalists}
    for _ in range(_FINAL_ROUNDS):
        for tile in list(scores):
            try:
                scores[tile].append(_score(timer.call(time_tile, entry, tile, target.device)))
            except Failed:
                if tile == finalists[0]:
                    raise
                del scores[tile]  # it passed once and then failed, as a race in a kernel would
    return {tile: statistics.median(own) for tile, own in scores.items()}


def _choose(
    entry: TileEntry, compiled: dict[Tile, Future[None]], timer: Worker, target: Target
) -> Outcome:
    """The shipped tile is the first of `compiled`."""
    shipped, notes = entry.table[entry.case], []
    times: dict[Tile, Timed] = {}
    for tile, compiling in compiled.items():
        try:
            compiling.result()
            timed = times[tile] = timer.call(time_tile, entry, tile, target.device)
        except Failed as error:
            if tile == shipped:  # the others have nothing to be checked against
                raise Failed(f"the shipped tile failed: {error}") from None
            notes.append(f"{_described(tile)}: {error}")
            continue
        shown = " ".join(f"{x * 1e6:.1f}" for x in timed.seconds)
        notes.append(f"{_described(tile)}: {shown} microseconds, spills {timed.spilled} bytes")

    # A tile that spills here would spill far more with a call's other options, which go untimed.
    sound = [x for x in times if x != shipped and times[x].spilled <= times[shipped].spilled]
    finalists = sorted(sound, key=lambda tile: _score(times[tile]))[:_FINALISTS]
    scores = _final(entry, [shipped, *finalists], timer, target)
    best = min(scores, key=scores.__getitem__)
    gain = scores[shipped] / scores[best]
    if gain < _MARGIN:
        return Outcome(entry.name, _described(shipped), notes, tile=(entry, shipped))
    return Outcome(entry.name, _described(best), notes, tile=(entry, best), gain=gain)


def sweep(entries: list[TileEntry], target: Target, deadline: float) -> Sweep:
    with (
        contextlib.closing(Pool(target.compilers, target.setup(deadline))) as pool,
        contextlib.closing(Worker(target.setup(deadline))) as timer,
    ):
        compiled = {}
        for entry in entries:
            tried = dict.fromkeys([entry.table[entry.case], *tiles_for(entry.kernel, entry.case)])
            compiled[entry] = {tile: pool.submit(compile_tile, entry, tile) for tile in tried}
        for entry in entries:
            try:
                yield _choose(entry, compiled[entry], timer, target)
            except Failed as error:
                for compiling in compiled[entry].values():
                    compiling.cancel()
                yield Outcome(entry.name, str(error), failed=True)
