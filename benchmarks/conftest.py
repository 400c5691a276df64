import contextlib
import fcntl
import gc
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from .contest import Field


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a few rows of each kind")
    parser.addoption("--rows", type=Path, help="a file to add each row to, as a line of JSON")
    parser.addoption("--shard", nargs=3, type=int, help="index, count and a shared lock's fd")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if item.callspec.params["case"].quick]
    if shard := config.getoption("shard"):
        items[:] = items[shard[0] :: shard[1]]


def _prepare(case):
    torch.manual_seed(0)
    try:
        return Field(case.build())
    finally:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def prepared(request):
    """Shards compile and warm up side by side. Each then times alone, holding the lock."""
    fields = {}
    if shard := request.config.getoption("shard"):
        for item in request.session.items:
            case = item.callspec.params["case"]
            with contextlib.suppress(Exception):  # its own test will try again, and fail
                fields[case] = _prepare(case)
        fcntl.flock(shard[2], fcntl.LOCK_UN)
        fcntl.flock(shard[2], fcntl.LOCK_EX)
    return fields


@pytest.fixture(scope="session")
def progress(request):
    with tqdm(total=len(request.session.items), unit=" rows", disable=None) as bar:
        yield bar


@pytest.fixture
def field(case, prepared, progress):
    progress.set_description(case.group)
    ready = prepared.pop(case, None)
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
