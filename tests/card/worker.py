"""The other end of plugin.py: a session of pytest on the card, which runs the tests it is sent."""

import os
import sys
from multiprocessing.connection import Connection

import pytest


class _Session:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            sys.exit(report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config, items = session.config, {item.nodeid: item for item in session.items}
        while True:
            try:
                nodeid = self._connection.recv()
            except EOFError:
                os._exit(0)  # taking torch down in order costs a second
            self._reports.clear()
            config.hook.pytest_runtest_protocol(item=items[nodeid], nextitem=None)
            serialise = config.hook.pytest_report_to_serializable
            self._connection.send([serialise(config=config, report=x) for x in self._reports])


if __name__ == "__main__":
    descriptor, *options = sys.argv[1:]
    session = _Session(Connection(int(descriptor)))
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *options], plugins=[session]))
