"""A pytest plugin for runs on a GPU, which may be cut short or lose their CUDA context.

It adds each result to the file in TK_LEDGER as it comes. A worker whose context has died exits, and
xdist starts another: one illegal address would otherwise fail all of that worker's later tests.
"""

import collections
import json
import os
import zlib

import pytest

_REASON_CHARACTERS = 3000


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        action="store_true",
        help="only tests that use the device, in an order that is broad wherever it is cut off",
    )


def _broadest_first(items):
    """One case of each test before a second of any, with the files taking turns."""
    # Every worker must find the same order, and the first case in the file is often the plainest.
    items = sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode()))
    items.sort(key=lambda item: item.get_closest_marker("slow") is not None)
    cases_so_far, turns_so_far, places = collections.Counter(), collections.Counter(), {}
    for item in items:
        lap = cases_so_far[item.path, item.originalname]
        places[item] = (lap, turns_so_far[item.path, lap])
        cases_so_far[item.path, item.originalname] += 1
        turns_so_far[item.path, lap] += 1
    return sorted(items, key=places.get)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        items[:] = _broadest_first([x for x in items if {"backend", "device"} & {*x.fixturenames}])


class Ledger:
    """In the main process, which also hears of a worker's crash."""

    def __init__(self, path):
        self._path, self._running, self._failed = path, {}, set()

    def _add(self, **row):
        with open(self._path, "a") as file:
            file.write(json.dumps(row) + "\n")

    def pytest_runtest_logstart(self, nodeid):
        self._running[nodeid] = None

    def pytest_runtest_logreport(self, report):
        # xdist blames a worker's exit on its last test, which has its own failure already.
        if (report.passed and report.when != "call") or report.nodeid in self._failed:
            return
        self._running.pop(report.nodeid, None)
        row = {"test": report.nodeid, "outcome": report.outcome}
        row["seconds"] = round(report.duration, 1)
        if report.failed:
            self._failed.add(report.nodeid)
            row["reason"] = str(report.longrepr)[-_REASON_CHARACTERS:]
        self._add(**row)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self):
        for nodeid in self._running:  # a kernel that hangs shows here
            self._add(test=nodeid, outcome="cut off")


class Watch:
    """In each process that runs tests."""

    def __init__(self, is_worker):
        self._is_worker, self._has_failed = is_worker, False

    def pytest_runtest_logreport(self, report):
        self._has_failed |= report.failed

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        from transformer_kernels.check.workers import has_dead_context

        has_failed, self._has_failed = self._has_failed, False
        if has_failed and has_dead_context():
            if self._is_worker:
                os._exit(1)  # the test's reports have been sent
            pytest.exit("the CUDA context has died", returncode=1)


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    if not is_worker and (path := os.environ.get("TK_LEDGER")):
        config.pluginmanager.register(Ledger(path))
    if is_worker or not config.getoption("numprocesses"):
        config.pluginmanager.register(Watch(is_worker))
