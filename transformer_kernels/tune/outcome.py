"""What became of one case."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from ..backends.triton.tiles import Tile
from ..backends.tuning import Winners
from .route_cases import Case
from .tile_jobs import TileEntry


class Outcome(NamedTuple):
    name: str
    summary: str  # what was chosen, or why the case failed
    notes: Sequence[str] = ()  # each candidate's or each size's times
    tile: tuple[TileEntry, Tile] | None = None
    route: tuple[Case, Winners] | None = None
    gain: float | None = None  # over the default, at best. None if the default stays.
    failed: bool = False


Sweep = Generator[Outcome, None, None]  # it raises `OutOfTime` at its deadline
