"""Tunes the tiles and routes for this GPU, and writes tiles.json and routes.json.

With no GPU it compiles the candidates for --architecture and shows which survive the pruning.
"""

import argparse
import copy
import multiprocessing
import os
import re
import time

import torch

from tests.support.offline import SHARED_MEMORY
from transformer_kernels.backends import cuda
from transformer_kernels.backends.triton import tiles as tables

from . import routes, tiles

_ROUTE_SECONDS = 90


def _priority(entry: tuple[str, str]) -> tuple[bool, ...]:
    """The commonest cases first, in case the time runs out."""
    return tuple(word in entry[1] for word in ("fp32", "d256", "d128"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=600, help="the time budget")
    add("--only", default="", help='a regular expression, such as "decode 16bit" or "^route"')
    add("--architecture", type=int, choices=SHARED_MEMORY, default=90, help="if there is no GPU")
    add(
        "--spills",
        type=int,
        default=0,
        help="also show the times of tiles that spill so many bytes",
    )
    arguments = parser.parse_args()
    deadline, on_gpu = time.monotonic() + arguments.seconds, torch.cuda.is_available()
    architecture = cuda.architecture(0) if on_gpu else arguments.architecture
    if architecture not in tables.TABLES["decode"]:
        for by_architecture in tables.TABLES.values():
            if tables.SMALLEST in by_architecture:
                by_architecture[architecture] = copy.copy(by_architecture[tables.SMALLEST])
        tables.save()

    entries = [
        (kernel, case)
        for kernel, table in tables.TABLES.items()
        for case in table.get(architecture, ())
    ]
    entries = [x for x in sorted(entries, key=_priority) if re.search(arguments.only, " ".join(x))]
    cases = [
        x for x in routes.CASES if on_gpu and re.search(arguments.only, " ".join(("route", *x)))
    ]
    workers = max(len(os.sched_getaffinity(0)) - on_gpu, 1)
    os.environ["OMP_NUM_THREADS"] = "1"
    new_pool = lambda: multiprocessing.get_context("spawn").Pool(workers)  # noqa: E731
    if entries:
        with new_pool() as pool:
            tiles.sweep(
                pool,
                architecture,
                entries,
                deadline - _ROUTE_SECONDS * bool(cases),
                arguments.spills,
            )
    if cases:
        with new_pool() as pool:  # which reads the new tiles
            routes.sweep(pool, workers, architecture, cases)


if __name__ == "__main__":
    main()
