"""The options of `transformer-kernels tune`, and its run."""

import argparse
import contextlib
import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from ..check.workers import OutOfTime
from . import route_cases, route_sweep, target, tile_sweep
from .results import Results, ship
from .route_cases import Case
from .tile_jobs import TileEntry

Item = TypeVar("Item", TileEntry, Case)

_ROUTES_SHARE = 0.3  # of the budget, which the tiles leave to them
_RARE_ON_A_GPU = ["fp32", "d512", "d256", "d128"]  # words of a case, the rarest first
_RARE_ON_A_CPU = ["fp16", "bf16"]


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=_seconds, default=300.0, help="the time budget (default: 300)")
    add("--only", type=_pattern, default="", metavar="REGEX", help="tune the cases that it matches")
    add("--list", action="store_true", help="print the cases in their order, and tune nothing")
    add("--device", choices=["cpu", "cuda"], help="default: the first GPU if there is one")
    add("--output", type=Path, metavar="FILE", help="add to this file, and not to the cache's")
    add("--verbose", action="store_true", help="show the times of every tile and size")
    add("--ship", action="store_true", help="for maintainers: also write the package's GPU tables")


def _in_order(
    items: Sequence[Item], only: re.Pattern[str], stored: set[str], rare: list[str]
) -> list[Item]:
    """The commonest first, in case the time runs out. Those of an earlier run come last."""
    chosen = [item for item in items if only.search(item.name)]
    return sorted(chosen, key=lambda x: [x.name in stored, *(word in x.case for word in rare)])


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a case failed, and 130 if the run was interrupted."""
    from .report import Report  # which imports rich

    start, hardware = time.monotonic(), target.find(arguments.device)
    if arguments.ship and hardware.architecture is None:
        raise ValueError("--ship needs a GPU: the package holds no tables for processors")
    results = Results(hardware, arguments.output)
    stored = results.names()
    rare = _RARE_ON_A_CPU if hardware.architecture is None else _RARE_ON_A_GPU
    entries = _in_order(tile_sweep.entries_of(hardware), arguments.only, stored, rare)
    cases = _in_order(route_cases.cases_of(hardware.architecture), arguments.only, stored, rare)
    names = [*(x.name for x in entries), *(x.name for x in cases)]
    if not names:
        raise ValueError(f"--only {arguments.only.pattern!r} matches no case: --list shows them")
    if arguments.list:
        print(*names, sep="\n")
        return 0

    results.make_folder()
    sweeps = []
    if entries:
        for_tiles = arguments.seconds * (1 - _ROUTES_SHARE if cases else 1)
        sweeps.append(tile_sweep.sweep(entries, hardware, start + for_tiles))
    if cases:
        sweeps.append(route_sweep.sweep(cases, results.found, hardware, start + arguments.seconds))

    report, interrupted = Report(len(names), arguments.verbose), False
    report.say(f"Tuning {hardware.name}, for up to {arguments.seconds:g} s")
    try:
        for sweep in sweeps:
            # Closing a sweep ends its workers.
            with report.bar, contextlib.closing(sweep), contextlib.suppress(OutOfTime):
                for outcome in sweep:
                    if not outcome.failed:
                        results.add(outcome)
                    report.add(outcome)
    except KeyboardInterrupt:
        interrupted = True
    report.finish(results.path)
    if arguments.ship and hardware.architecture is not None:
        ship(results.found, hardware.architecture)
        report.say(f"Wrote the package's tiles and routes for sm_{hardware.architecture}.")
    return 130 if interrupted else int(any(x.failed for x in report.outcomes))
