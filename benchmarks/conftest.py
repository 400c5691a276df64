import contextlib
import gc
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from .turns import Turns
from .workload import ReadyRivals

# A round lasts as long as its slowest shard, so short ones waste time. But a run that is cut off
# loses the round that it is in.
ROUND_SECONDS = 45


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a few rows of each kind")
    parser.addoption("--rows", type=Path, help="a file to add each row to, as a line of JSON")
    parser.addoption("--shard", nargs=2, type=int, help="index and count")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if item.callspec.params["case"].quick]
    if shard := config.getoption("shard"):
        items[:] = items[shard[0] :: shard[1]]


def _prepare(case):
    torch.manual_seed(0)
    try:
        return ReadyRivals(case.build())
    finally:
        gc.collect()
        torch.cuda.empty_cache()


class Rounds:
    """Shards compile and warm up side by side for a while. Each then times its rows alone."""

    def __init__(self, cases, turns):
        self._cases, self._turns, self._ready = cases, turns, {}

    def take(self, case):
        """None if its preparation failed."""
        if case not in self._ready:
            self._turns.begin_preparing()
            end = time.monotonic() + ROUND_SECONDS
            for upcoming in self._cases[self._cases.index(case) :]:
                self._ready[upcoming] = None
                with contextlib.suppress(Exception):  # its own test will try again, and fail
                    self._ready[upcoming] = _prepare(upcoming)
                if time.monotonic() >= end:
                    break
            self._turns.begin_timing()
        return self._ready.pop(case)


@pytest.fixture(scope="session")
def rounds(request):
    if not request.config.getoption("shard"):
        yield None
        return
    with contextlib.closing(Turns(request.config.getoption("rows").parent)) as turns:
        yield Rounds([item.callspec.params["case"] for item in request.session.items], turns)


@pytest.fixture(scope="session")
def progress(request):
    with tqdm(total=len(request.session.items), unit=" rows", disable=None) as bar:
        yield bar


@pytest.fixture
def field(case, rounds, progress):
    progress.set_description(case.group)
    ready = rounds and rounds.take(case)
    # Other shards may have held the memory.
    crowded = ready is None or any(
        x.startswith(("out of", "failed")) for x in ready.absent.values()
    )
    yield _prepare(case) if crowded else ready
    progress.update()


@pytest.hookimpl(trylast=True)
def pytest_benchmark_update_json(output_json):
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)  # every sample: too much to keep
        benchmark["params"] = None
