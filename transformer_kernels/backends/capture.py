"""Captures CUDA graphs with torch's own API."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .torch_private import leave_graph_pool

_one_at_a_time = threading.Lock()  # torch's random generators know of one capture


def supports(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def is_under_way() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class GraphRecorder:
    """Its graphs share one pool of memory, and so must take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._turn_ended = torch.cuda.Event()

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
        with _one_at_a_time, torch.cuda.stream(self._stream), uncached:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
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
