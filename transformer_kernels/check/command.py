"""The options of `transformer-kernels check`, and its run."""

import argparse
import contextlib
import functools
import math
import os
import re
import time
from pathlib import Path

import torch

from ..backends import checked
from ..bench import machine, progress
from . import cases, judge, scenarios, workers
from .accuracy import Grade
from .report import AnyCase, Report

# A case is a few small launches, so this is for the compiler, and a longer one is taken for a hang.
_SECONDS_FOR_A_CASE = 240
_MAX_WORKERS = 16
# For torch and a CUDA context in each worker, on the host and again on the GPU.
_BYTES_FOR_A_WORKER = 2 << 30


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    add("--only", metavar="REGEX", help="the cases whose names match, as in 'attention.*bf16'")
    add("--list", action="store_true", help="name the cases in their order, and run none")
    add("--seconds", type=float, default=math.inf, help="begin no case after this time")
    add("--workers", type=int, help="processes; default: on a GPU as many as there are cores")
    add("--json", type=Path, metavar="FILE", help="also write each result to this file as it comes")


def _chosen(device_type: str, pattern: str | None) -> list[AnyCase]:
    try:
        only = re.compile(pattern or "")
    except re.error as error:
        raise ValueError(f"--only must be a regular expression: {error}") from None
    every: list[AnyCase] = [*cases.for_device(device_type)]
    # They take longest, so they begin as soon as each kernel has had a case.
    every[len(cases.KERNELS) : len(cases.KERNELS)] = scenarios.for_device(device_type)
    chosen = [case for case in every if only.search(case.name)]
    if not chosen:
        raise ValueError(f"no case matches --only {pattern!r}: --list names them")
    return chosen


def _usual_workers(device: torch.device) -> int:
    """On a GPU the time goes to compiling, which takes one core. The CPU kernels take them all."""
    if device.type == "cpu":
        return 1
    available = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    memory = min(torch.cuda.mem_get_info(device)[0], int(available[1]) << 10 if available else 0)
    return max(min(len(os.sched_getaffinity(0)), memory // _BYTES_FOR_A_WORKER, _MAX_WORKERS), 1)


def _settle(setup: checked.Setup, report: Report, is_filtered: bool) -> str:
    """Stores or withdraws the card's pass, and says what became of it."""
    if is_filtered or report.unreached:
        return "Only a complete run with no --only stores a pass for this card, or withdraws one."
    path = checked.path_for(setup)
    try:
        (checked.store_pass if report.ok else checked.withdraw_pass)(setup)
    except OSError as error:
        action = "stored in" if report.ok else "withdrawn from"
        return f"No pass could be {action} {path}: {error.strerror}. TK_CACHE_DIR names the folder."
    if report.ok:
        return f"The pass is in {path}.\nCUDA graphs and dependent launch are now on by default."
    return "This card has no stored pass now."


def run(arguments: argparse.Namespace) -> int:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    chosen = _chosen(device.type, arguments.only)
    if arguments.list:
        print(*(case.name for case in chosen), sep="\n")
        return 0
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, and torch sees no GPU")
    if not arguments.seconds > 0:
        raise ValueError(f"--seconds must be above 0, not {arguments.seconds:g}")
    if arguments.workers is not None and arguments.workers < 1:
        raise ValueError(f"--workers must be 1 or more, not {arguments.workers}")

    setup = None  # it is read first, since a tuner may store other tiles while the cases run
    if device.type == "cuda":
        device = torch.device("cuda", 0)
        setup = checked.setup_of(device.index)
    report, start = Report(device.type, machine.facts(), chosen), time.monotonic()
    if arguments.json:  # a path that cannot be written to fails now, and not after the work
        report.save(arguments.json)
    results = workers.run(
        functools.partial(judge.in_worker, device),
        chosen,
        count=arguments.workers or _usual_workers(device),
        seconds=arguments.seconds,
        patience=_SECONDS_FOR_A_CASE,
    )
    try:
        with progress.bar(len(chosen)) as advance, contextlib.closing(results):
            advance("starting")
            for case, result in results:
                report.grades[case.name] = (
                    Grade(math.inf, result.in_full)
                    if isinstance(result, workers.Failed)
                    else result
                )
                report.seconds = time.monotonic() - start
                advance(f"{len(report.grades)} of {len(chosen)}, {len(report.failed)} failed")
                if arguments.json:
                    report.save(arguments.json)
    except KeyboardInterrupt:
        print(report, "It was interrupted.", sep="\n")
        return 1 if report.failed else 130
    print(report)
    if setup is not None:
        print(_settle(setup, report, is_filtered=arguments.only is not None))
    return 0 if report.ok else 1
