import contextlib
import gc
import signal
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from .cases import FIRST
from .turns import Turns
from .workload import EAGER, ReadyRivals

# A round lasts as long as its slowest shard, so short ones waste time. But a run that is cut off
# loses the round that it is in.
ROUND_SECONDS = 45
_PREPARING_SHARE = 0.6  # of the seconds for a first look


class _TooSlow(BaseException):
    """No handler of a kernel's faults may take it for one."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a few rows of each kind")
    first = "a few rows of models against eager alone, with profiles, in about this time"
    parser.addoption("--first", type=float, metavar="SECONDS", help=first)
    parser.addoption("--rows", type=Path, help="a file to add each row to, as a line of JSON")
    parser.addoption("--shard", nargs=2, type=int, help="index and count")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if item.callspec.params["case"].quick]
    if config.getoption("first"):
        items[:] = [item for item in items if item.callspec.params["case"] in FIRST]
    if shard := config.getoption("shard"):
        items[:] = items[shard[0] :: shard[1]]


def _give_up(*_):
    raise _TooSlow


def _prepare(case, first=None):
    """In a first look, a row that compiles for too long would keep the others from being timed."""
    torch.manual_seed(0)
    try:
        if first:
            signal.signal(signal.SIGALRM, _give_up)
            signal.setitimer(signal.ITIMER_REAL, _PREPARING_SHARE * first)
        workload = case.build()
        if first:
            rivals = workload.rivals.items()
            workload.rivals = {k: x for k, x in rivals if k == EAGER or k.startswith("our")}
        return ReadyRivals(workload)
    except _TooSlow:
        return _TooSlow
    finally:
        if first:
            signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        torch.cuda.empty_cache()


class Rounds:
    """Shards compile and warm up side by side for a while. Each then times its rows alone."""

    def __init__(self, cases, turns, first=None):
        self._cases, self._turns, self._first, self._ready = cases, turns, first, {}

    def take(self, case):
        """None if its preparation failed."""
        if case not in self._ready:
            self._turns.begin_preparing()
            end = time.monotonic() + ROUND_SECONDS
            for upcoming in self._cases[self._cases.index(case) :]:
                self._ready[upcoming] = None
                with contextlib.suppress(Exception):  # its own test will try again, and fail
                    self._ready[upcoming] = _prepare(upcoming, self._first)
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
        cases = [item.callspec.params["case"] for item in request.session.items]
        yield Rounds(cases, turns, request.config.getoption("first"))


@pytest.fixture(scope="session")
def progress(request):
    with tqdm(total=len(request.session.items), unit=" rows", disable=None) as bar:
        yield bar


@pytest.fixture
def field(case, rounds, progress, pytestconfig):
    progress.set_description(case.group)
    ready = rounds and rounds.take(case)
    # Other shards may have held the memory.
    absent = getattr(ready, "absent", {}).values()
    if ready is None or any(x.startswith(("out of", "failed")) for x in absent):
        ready = _prepare(case, pytestconfig.getoption("first"))
    assert ready is not _TooSlow, "it was not ready in time"
    yield ready
    progress.update()


@pytest.hookimpl(trylast=True)
def pytest_benchmark_update_json(output_json):
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)  # every sample: too much to keep
        benchmark["params"] = None
