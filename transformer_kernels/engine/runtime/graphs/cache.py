"""Captures a graph, tries its first replay, and keeps the latest: of whole calls or of steps."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ....backends.out_of_memory import is_out_of_memory
from ....functional.agreement import agree
from .state import Uncapturable

_NO_MEMORY = "a capture ran out of memory, and will be tried again"
Capture = Callable[[], tuple[Any, list[Tensor]]]  # gives a graph, and its first replay's results


class GraphCache:
    """Memory that was short may be free later, so a capture is tried again after some calls."""

    def __init__(self, limit: int, calls_before_retry: int = 0) -> None:
        self._limit, self._calls_before_retry = limit, calls_before_retry
        self.kept: OrderedDict[Hashable, Any] = OrderedDict()
        # The other calls, each with the reason if it is refused. They push no graph out.
        self.seen: OrderedDict[Hashable, str | None] = OrderedDict()
        self.lock = threading.RLock()
        self._calls_until_retry = 0

    def put(self, table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> Any:
        with self.lock:
            table[key] = value
            table.move_to_end(key)
            if len(table) > self._limit:
                table.popitem(last=False)
        return value

    def attempt(
        self, key: Hashable, capture: Capture, run: Callable[[], Any], results_in: Any
    ) -> tuple[Any, Any]:
        """What the normal `run` returns, and a graph that agrees with it or else the reason."""
        with self.lock:
            graph, replayed = self._captured(key, capture)
        outputs = run()
        if not isinstance(graph, str) and not agree(replayed, results_in(outputs)):
            graph = self.put(self.seen, key, "its replay gave another result")
        return outputs, graph

    def _captured(self, key: Hashable, capture: Capture) -> tuple[Any, list[Tensor]]:
        if refusal := self.seen.get(key):
            return self.put(self.seen, key, refusal), []
        if self._calls_until_retry:
            self._calls_until_retry -= 1
            return _NO_MEMORY, []
        try:
            return capture()
        except Exception as error:  # the normal run raises any that is not the capture's doing
            if is_out_of_memory(error):
                self._calls_until_retry = self._calls_before_retry
                return _NO_MEMORY, []
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            cause = cause if isinstance(error, Uncapturable) else f"its capture failed: {cause}"
            return self.put(self.seen, key, cause), []
