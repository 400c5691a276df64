"""Benchmarks of one model as a figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .result import ACCELERATED, BACKEND, COMPILE, STOCK, Benchmark

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError('a plot needs matplotlib: pip install ".[plot]"') from error

_COLOURS = {STOCK: "silver", ACCELERATED: "tab:blue", COMPILE: "tab:orange", BACKEND: "tab:cyan"}
_KERNELS_SHOWN = 7


def check_format(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"a plot's file must end in one of .{', .'.join(formats)}, unlike {path}")


def _rivals(time: Any, memory: Any, result: Benchmark) -> None:
    names, timings = list(result.timings), list(result.timings.values())
    colours = [_COLOURS[name] for name in names]
    bars = time.barh(names, [x.ms for x in timings], color=colours)
    time.bar_label(bars, [f"{timings[0].ms / x.ms:.2f}x" for x in timings], padding=3)
    time.set(xlabel="ms for a call", ylabel=result.batch + ("" if result.ok else "\nDIFFERS"))
    bars = memory.barh(names, [x.peak_mb for x in timings], color=colours)
    memory.bar_label(bars, fmt="{:,.0f}", padding=3)
    memory.set(xlabel="peak MB", yticks=[])


def _kernels(axes: Any, result: Benchmark) -> None:
    profile = result.timings[ACCELERATED].profile
    shown = profile.kernels[:_KERNELS_SHOWN]
    shares = [kernel.ms / profile.ms for kernel in shown]
    names = [*(kernel.name[:32] for kernel in shown), "all else"]
    axes.barh(range(len(names)), [*shares, 1 - sum(shares)], tick_label=names)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="share of the accelerated time")


def draw(results: Sequence[Benchmark], path: Path | None) -> Any:
    figure = Figure(figsize=(12, 0.5 + 2.2 * len(results)), layout="constrained")
    figure.suptitle(f"{results[0].title}, {results[0].hardware}")
    for row, result in zip(figure.subplots(len(results), 3, squeeze=False), results, strict=True):
        _rivals(row[0], row[1], result)
        _kernels(row[2], result)
        for axes in row:
            axes.invert_yaxis()
            axes.margins(x=0.18)
    if path is not None:
        check_format(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return figure
