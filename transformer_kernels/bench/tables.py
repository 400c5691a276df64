"""Benchmarks of one model as text: their times, and where the accelerated model's goes."""

import collections
import io
from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .profile import HOST
from .result import ACCELERATED, STOCK, Benchmark, Timing

_KERNELS_SHOWN = 5  # of each owner
_LEAST_SHARE = 0.005


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "first_token_ms": ("first token, ms", _figure),
    "peak_mb": ("peak MB", "{:,.0f}".format),
    "saved_mb": ("saved MB", "{:,.0f}".format),
    "share_of_peak": ("of peak", "{:.0%}".format),
}


def _table(words: Sequence[str], figures: Sequence[str]) -> Table:
    columns = [Column(x, no_wrap=True, max_width=48) for x in words]
    columns += [Column(x, justify="right") for x in figures]
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )


def _times(results: Sequence[Benchmark]) -> Table:
    every: list[Timing] = [x for result in results for x in result.timings.values()]
    shown = {k: x for k, x in _MEASURES.items() if any(getattr(t, k) is not None for t in every)}
    figures = ["ms", "speed-up", f"{results[0].unit}/s", *(title for title, _ in shown.values())]
    table = _table(["batch", "model"], [*figures, "answers"])
    for result in results:
        for name, timing in result.timings.items():
            values: list[tuple[Any, Any]] = [(getattr(timing, k), x[1]) for k, x in shown.items()]
            checked = result.verifications.get(name)
            table.add_row(
                result.batch if name == STOCK else "",
                name,
                _figure(timing.ms),
                f"{result.timings[STOCK].ms / timing.ms:.2f}x",
                _figure(timing.throughput),
                *("" if value is None else text(value) for value, text in values),
                "" if checked is None else "same" if checked.ok else "DIFFER",
            )
    return table


def _shares(results: Sequence[Benchmark]) -> Table:
    profiles = [result.timings[ACCELERATED].profile for result in results]
    table = _table(["share of the accelerated time"], [result.batch for result in results])
    by_kernel: dict[tuple[str, str], list[float]] = collections.defaultdict(
        lambda: [0.0] * len(profiles)
    )
    for index, profile in enumerate(profiles):
        for kernel in profile.kernels:
            by_kernel[kernel.owner, kernel.name][index] = kernel.ms / profile.ms
    for owner in [*sorted({owner for owner, _ in by_kernel}), HOST]:
        table.add_row(owner, *(f"{profile.shares.get(owner, 0):.0%}" for profile in profiles))
        own = [(name, shares) for (x, name), shares in by_kernel.items() if x == owner]
        for name, shares in sorted(own, key=lambda row: -max(row[1]))[:_KERNELS_SHOWN]:
            if max(shares) >= _LEAST_SHARE:
                table.add_row(f"  {name}", *(f"{share:.0%}" for share in shares))
    return table


def report(results: Sequence[Benchmark]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=160, markup=False, color_system=None, force_jupyter=False)
    console.print(_times(results), "", _shares(results))
    # ASCII, so that it prints in any encoding.
    lines = [line.rstrip() for line in text.getvalue().replace("─", "-").splitlines()]
    for result in results:
        lines += [f"\n{result.batch}: {name} failed: {why}" for name, why in result.absent.items()]
        for name, checked in result.verifications.items():
            whose = f" of {name}" * (name != ACCELERATED)
            lines += [f"\n{result.batch}: the answers{whose} DIFFER.\n{checked}"] * (not checked.ok)
    return "\n".join(lines).replace("…", "~")
