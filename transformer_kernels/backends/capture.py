"""Captures CUDA graphs with torch's own API."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .torch_private import leave_graph_pool

_one_at_a_time = threading.Lock()  # torch's random generators know of one capture
# cuBLAS keeps a workspace for each stream that it has met, so ours are used again.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
# Bytes in the pools of graphs that are gone. Torch frees those only when its cache is emptied.
abandoned: Counter[torch.device] = Counter()


class _Rehearsal(threading.local):
    is_on = False


_rehearsal = _Rehearsal()


def supports(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def is_under_way() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def hides_values() -> bool:
    """In a capture, and so in its rehearsal too, no route may depend on a tensor's values."""
    return _rehearsal.is_on or is_under_way()


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Work runs for real on the routes of a capture, which then meets no kernel that is new."""
    before, _rehearsal.is_on = _rehearsal.is_on, True
    try:
        yield
    finally:
        _rehearsal.is_on = before


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A finaliser would run in the middle of the work, and that of a graph spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def free_abandoned() -> None:
    if abandoned and not is_under_way():
        with _one_at_a_time:
            abandoned.clear()
            torch.cuda.empty_cache()


class GraphRecorder:
    """Its graphs share one pool of memory, and so must take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes = device, 0  # of its pool
        with _one_at_a_time:
            spares = _spare_streams[device]
            self._stream = spares.pop() if spares else torch.cuda.Stream(device)
        weakref.finalize(self, spares.append, self._stream)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._turn_ended = torch.cuda.Event()

    def _note_growth(self, nbytes: int) -> None:
        if nbytes > 0:
            self.nbytes += nbytes
            weakref.finalize(self, abandoned.update, {self.device: nbytes})

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The last turn may have been on another stream."""
        stream = torch.cuda.current_stream(self.device)
        self._turn_ended.wait(stream)
        yield
        self._turn_ended.record(stream)

    def capture(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Runs none of the work's kernels. `torch.cuda.graph` would first empty torch's cache."""
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        # A weight that autocast has cast and kept is freed when the user's block ends.
        uncached = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with _one_at_a_time, torch.cuda.stream(self._stream), uncached, without_collection():
            reserved = torch.cuda.memory_reserved(self.device)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                self._note_growth(torch.cuda.memory_reserved(self.device) - reserved)
                self._end(graph, pool)
        self._graphs.add(graph)
        return graph, result

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
            except RuntimeError as error:
                # After a sync, torch leaves its allocator and its generators set for capturing.
                leave_graph_pool(self.device.index, pool)
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
                raise (error.__context__ or error) from None
