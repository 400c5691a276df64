"""Sends each test that needs the card to a process that has one, and reports it as any other."""

import dataclasses
import functools
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import pytest
import torch

from .. import card
from . import Card, build

_FOLDER = Path(__file__).parent
_obstacle = functools.cache(build.obstacle)


def has_real_gpu() -> bool:
    return card.running is None and torch.cuda.is_available()


def _card_for(item: pytest.Item) -> Card | None:
    """None if the test can run in this process."""
    marks = list(item.iter_markers("card"))
    if not marks or item.get_closest_marker("skip"):
        return None
    wanted = card.running or Card()
    for mark in reversed(marks):
        wanted = dataclasses.replace(wanted, **mark.kwargs)
    return None if wanted == card.running else wanted


class _Worker:
    def __init__(self, chosen: Card, session: pytest.Session) -> None:
        self.card = chosen
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, theirs = Pipe()
        command = [sys.executable, "-m", __package__, f"--sm={chosen.sm}"]
        command += [f"--kernels={chosen.kernels}", "-m", f"{__package__}.worker"]
        command += [str(theirs.fileno()), f"--tb={session.config.getoption('tbstyle')}"]
        command += dict.fromkeys(str(x.path) for x in session.items if _card_for(x) == chosen)
        with theirs:
            self._process = subprocess.Popen(
                command,
                cwd=build.ROOT,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def run(self, item: pytest.Item) -> list[dict[str, Any]]:
        self._connection.send(item.nodeid)
        return self._connection.recv()

    def close(self) -> str:
        """Returns how the process ended."""
        self._connection.close()
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = self._process.wait()
        with self._output:
            self._output.seek(0)
            return f"{self.card} exited with status {status}:\n{self._output.read()[-6000:]}"


class Plugin:
    _worker: _Worker | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "card(sm, kernels): runs on the simulated card")
        config.addinivalue_line("markers", "gpu: runs on a GPU, or else on the simulated card")
        config.addinivalue_line("markers", "not_simulated(reason): the card cannot run it")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        needs_gpu = item.get_closest_marker("gpu") and not has_real_gpu()
        if needs_gpu or item.path.is_relative_to(_FOLDER):
            item.add_marker(pytest.mark.card)
        limit = item.get_closest_marker("not_simulated")
        if item.get_closest_marker("card") and (reason := limit.args[0] if limit else _obstacle()):
            item.add_marker(pytest.mark.skip(reason))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """A process takes seconds to start, so the tests of each card run one after another."""
        items.sort(key=lambda item: [chosen] if (chosen := _card_for(item)) else [])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        chosen = _card_for(item)
        if chosen is None:
            return None
        where = {"nodeid": item.nodeid, "location": item.location}
        item.ihook.pytest_runtest_logstart(**where)
        for report in self._reports(item, chosen):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(**where)
        item.session._setupstate.teardown_exact(nextitem)  # of the last test that ran here
        return True

    def _reports(self, item: pytest.Item, chosen: Card) -> list[pytest.TestReport]:
        if self._worker is None or self._worker.card != chosen:
            self._close()
            self._worker = _Worker(chosen, item.session)
        config = item.config
        try:
            serialised = self._worker.run(item)
        except (EOFError, OSError):
            ending = self._close()
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", ending, "call")]
        return [
            config.hook.pytest_report_from_serializable(config=config, data=x) for x in serialised
        ]

    def _close(self) -> str:
        worker, self._worker = self._worker, None
        return worker.close() if worker else ""

    def pytest_sessionfinish(self) -> None:
        self._close()
