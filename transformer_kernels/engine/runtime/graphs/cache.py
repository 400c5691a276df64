"""Captures a graph, tries its first replay, and keeps the latest: of whole calls or of steps."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ....backends import capture
from ....backends.out_of_memory import is_out_of_memory
from ....functional.agreement import agree
from .process import why_not_now
from .state import Uncapturable

_NO_MEMORY = "a capture ran out of memory, and will be tried again"
Capture = Callable[[], tuple[Any, list[Tensor]]]  # gives a graph, and its first replay's results

MEMORY_SHARE = 0.02  # of a card, for all that "auto" keeps between calls in one process
TOO_LARGE = f"it would keep over {MEMORY_SHARE:.0%} of the card's memory"
_automatic: weakref.WeakSet["GraphCache"] = weakref.WeakSet()


def _nbytes_of(graphs: list[Any]) -> int:
    """Each has the `nbytes` of its buffers, and a `recorder` whose pool others may share."""
    return sum(x.nbytes for x in (*graphs, *{x.recorder for x in graphs}))


class GraphCache:
    """Memory that was short may be free later, so a capture is tried again after some calls.

    An automatic one, which nobody asked for, keeps to `MEMORY_SHARE` and disturbs no other thread.
    """

    def __init__(
        self,
        limit: int,
        device: torch.device,
        is_automatic: bool = False,
        calls_before_retry: int = 0,
    ) -> None:
        self.device, self.is_automatic = device, is_automatic
        self._limit, self._calls_before_retry = limit, calls_before_retry
        self.kept: OrderedDict[Hashable, Any] = OrderedDict()
        # The other calls, each with the reason if it is refused. They push no graph out.
        self.seen: OrderedDict[Hashable, str | None] = OrderedDict()
        self.lock = threading.RLock()
        self._calls_until_retry = 0
        if is_automatic:
            _automatic.add(self)

    def put(self, table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> Any:
        with self.lock:
            table[key] = value
            table.move_to_end(key)
            if len(table) > self._limit:
                table.popitem(last=False)
        return value

    def recent(self, key: Hashable) -> Any:
        """The graph that is kept for this key, if any. It will be the last to be pushed out."""
        graph = self.kept.get(key)
        return graph and self.put(self.kept, key, graph)

    def allowance(self) -> float:
        """The bytes that it may keep, beside what other models do."""
        if not self.is_automatic:
            return float("inf")
        others = [x for x in [*_automatic] if x is not self and x.device == self.device]
        total = torch.cuda.get_device_properties(self.device).total_memory
        return MEMORY_SHARE * total - _nbytes_of([y for x in others for y in [*x.kept.values()]])

    def keep(self, key: Hashable, graph: Any) -> bool:
        """Whether it fits. Older ones make room, though a shared pool shrinks only when all go."""
        with self.lock:
            self.seen.pop(key, None)
            if not self.is_automatic:
                self.put(self.kept, key, graph)
                return True
            allowance = self.allowance()
            if fits := _nbytes_of([graph]) <= allowance:
                self.put(self.kept, key, graph)
            while self.kept and _nbytes_of([*self.kept.values()]) > allowance:
                self.kept.popitem(last=False)
            unkept = capture.abandoned[self.device] + (0 if fits else graph.recorder.nbytes)
            if _nbytes_of([*self.kept.values()]) + unkept > allowance:
                capture.free_abandoned()
        return fits

    def clear(self) -> None:
        with self.lock:
            self.kept.clear()
            self.seen.clear()

    def attempt(
        self,
        key: Hashable,
        make: Capture,
        run: Callable[[], Any],
        results_in: Callable[[Any], list[Tensor]],
        is_same: Callable[[list[Tensor], list[Tensor]], bool] = agree,
    ) -> tuple[Any, Any]:
        """What the normal `run` returns, and a graph that agrees with it or else the reason."""
        with self.lock:
            graph, replayed = self._captured(key, make)
        outputs = run()
        if not isinstance(graph, str) and not is_same(replayed, results_in(outputs)):
            graph = self.put(self.seen, key, "its replay gave another result")
        return outputs, graph

    def _captured(self, key: Hashable, make: Capture) -> tuple[Any, list[Tensor]]:
        if refusal := self.seen.get(key):
            return self.put(self.seen, key, refusal), []
        if self.is_automatic and (reason := why_not_now()):
            return reason, []
        if self._calls_until_retry:
            self._calls_until_retry -= 1
            return _NO_MEMORY, []
        try:
            return make()
        except Exception as error:  # the normal run raises any that is not the capture's doing
            if is_out_of_memory(error):
                self._calls_until_retry = self._calls_before_retry
                return _NO_MEMORY, []
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            cause = cause if isinstance(error, Uncapturable) else f"its capture failed: {cause}"
            return self.put(self.seen, key, cause), []
