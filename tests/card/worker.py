"""The other end of plugin.py: a session of pytest on the card, which runs the tests it is sent."""

import os
import sys
from multiprocessing.connection import Connection
from typing import Any

import pytest


class _Session:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._items: dict[str, Any] = {}
        self._reports: list[pytest.TestReport] = []

    def pytest_collection(self) -> bool:
        return True  # a file is collected when its first test arrives

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            sys.exit(report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config = session.config
        while True:
            try:
                nodeid = self._connection.recv()
            except EOFError:
                os._exit(0)  # taking torch down in order costs a second
            if nodeid not in self._items:
                found = session.perform_collect([nodeid.partition("::")[0]])
                self._items |= {item.nodeid: item for item in found}
            self._reports.clear()
            config.hook.pytest_runtest_protocol(item=self._items[nodeid], nextitem=None)
            serialise = config.hook.pytest_report_to_serializable
            self._connection.send([serialise(config=config, report=x) for x in self._reports])


if __name__ == "__main__":
    descriptor, *options = sys.argv[1:]
    session = _Session(Connection(int(descriptor)))
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *options], plugins=[session]))
