"""The part of `torch.cuda` that a CPU-only build leaves out."""

import contextlib
import ctypes
import functools
import importlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from . import native

MEMORY = 80 << 30
MULTIPROCESSORS = 132
# The most that one block may ask for, from NVIDIA's table of compute capabilities.
_SHARED_KIB = {75: 64, 80: 163, 90: 227, 100: 227, 103: 227}
_USUAL_SHARED_KIB = 99

_card = native.library()
_pools = itertools.count(1)
DEVICES = _card.count_devices()


def _index(device: Any = None) -> int:
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return _card.get_device() if device is None else device


def _synchronize(device: Any = None) -> None:
    native.raise_if(_card.synchronize(_index(device), b"synchronize"))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    """Work is done as soon as it is queued, so there is never any to wait for."""

    __init__ = record = wait = _nothing

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        native.raise_if(_card.synchronize(_index(), b"event"))


class Stream:
    wait_stream = wait_event = _nothing

    def __init__(self, device: Any = None, priority: int = 0, *, number: int | None = None) -> None:
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = _card.make_stream() if number is None else number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.device, self.cuda_stream))

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        _synchronize(self.device)


@contextlib.contextmanager
def _on_stream(stream: Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    index = stream.device.index
    before = _card.get_stream(index)
    _card.set_stream(index, stream.cuda_stream)
    try:
        with torch.cuda.device(index):
            yield
    finally:
        _card.set_stream(index, before)


def _new_pool() -> tuple[int, int]:
    return 0, next(_pools)


class CUDAGraph:
    _handle: ctypes.c_void_p | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if not _card.get_stream(_index()):
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._pool = pool or _new_pool()
        self._handle = ctypes.c_void_p(_card.begin_capture(self._pool[1]))

    def capture_end(self) -> None:
        native.raise_if(_card.end_capture(self._handle))

    def replay(self) -> None:
        assert self._handle is not None, "the graph was never captured"
        if error := _card.replay(self._handle):
            # A real card would go on with garbage, so no handler of RuntimeError may hide this.
            raise SystemError(error.decode())

    def pool(self) -> tuple[int, int]:
        return self._pool

    def reset(self, free: Any = _card.free_graph) -> None:
        free(self._handle)  # an argument, since the module's names are gone when Python exits
        self._handle = None

    __del__ = reset


@contextlib.contextmanager
def _graph(
    graph: CUDAGraph, pool: Any = None, stream: Stream | None = None, **options: Any
) -> Iterator[None]:
    with _on_stream(stream or Stream()):
        graph.capture_begin(pool, **options)
        try:
            yield
        finally:
            graph.capture_end()


def _devices(sm: int) -> dict[str, Any]:
    """torch's own functions stay where they can, since the engine takes ours for a user's code."""
    major, minor = divmod(sm, 10)
    properties = SimpleNamespace(
        name="Simulated card",
        major=major,
        minor=minor,
        multi_processor_count=MULTIPROCESSORS,
        total_memory=MEMORY,
        memory_clock_rate=2_619_000,  # kHz. transformers chooses how to run experts by these two
        memory_bus_width=5120,
        uuid="0",
    )
    return {
        "_initialized": True,
        "_cached_device_count": DEVICES,
        "_get_device_properties": ([properties] * DEVICES).__getitem__,
        # Dynamo needs two different objects.
        "_exchange_device": functools.partial(_card.exchange_device),
        "_maybe_exchange_device": functools.partial(_card.exchange_device),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or sm >= 80,
        "default_generators": (torch.default_generator,) * DEVICES,  # the CPU's kernels draw
    }


_STREAMS = {
    "Stream": Stream,
    "Event": Event,
    "stream": _on_stream,
    "current_stream": lambda device=None: Stream(device, number=_card.get_stream(_index(device))),
    "default_stream": lambda device=None: Stream(device, number=0),
    "synchronize": _synchronize,
    "CUDAGraph": CUDAGraph,
    "graph": _graph,
    "graph_pool_handle": _new_pool,
}
_MEMORY = {
    "memory_allocated": lambda device=None: _card.allocated_bytes(_index(device)),
    "max_memory_allocated": lambda device=None: _card.peak_bytes(_index(device)),
    "memory_reserved": lambda device=None: _card.reserved_bytes(_index(device)),
    "reset_peak_memory_stats": lambda device=None: _card.reset_peak(_index(device)),
    "mem_get_info": lambda device=None: (MEMORY - _card.reserved_bytes(_index(device)), MEMORY),
    "empty_cache": _nothing,
}
_BINDINGS = {
    "_cuda_getDeviceCount": _card.count_devices,
    "_cuda_getDevice": _card.get_device,
    "_cuda_setDevice": _card.set_device,
    "_cuda_getCurrentRawStream": _card.get_stream,
    "_cuda_isCurrentStreamCapturing": _card.is_capturing,
    "_cuda_getDriverVersion": lambda: 13000,
    "_cuda_set_sync_debug_mode": lambda mode: _card.forbid_waits(mode == 2),
    "_cuda_endAllocateToPool": _nothing,
    "_cuda_releasePool": _nothing,
    "_broadcast_coalesced": lambda tensors, devices, buffer_size: [
        [x.detach().to(torch.device("cuda", index)) for x in tensors] for index in devices
    ],
}


def _allow_storages() -> None:
    """For deepcopy and loading. A CPU-only build constructs a card's storage only in a tensor."""
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def copied(storage: torch.UntypedStorage, device: Any) -> torch.UntypedStorage:
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return flat.to(device, copy=True).untyped_storage()

    def clone_anywhere(storage: torch.UntypedStorage) -> Any:
        return copied(storage, storage.device) if storage.is_cuda else clone(storage)

    def to_anywhere(storage: torch.UntypedStorage, *, device: Any, **options: Any) -> Any:
        arrives = torch.device(device).type == "cuda" and storage.device != torch.device(device)
        return copied(storage, device) if arrives else to(storage, device=device, **options)

    mock.patch.multiple(torch.UntypedStorage, clone=clone_anywhere, to=to_anywhere).start()


def install(sm: int, driver: ctypes.CDLL) -> None:
    # Dynamo lists torch's functions on import, and must find the real ones.
    importlib.import_module("torch._dynamo")
    for name, value in (_devices(sm) | _STREAMS | _MEMORY).items():
        setattr(torch.cuda, name, value)
    for name, value in _BINDINGS.items():
        setattr(torch._C, name, value)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = _card.is_capturing
    _allow_storages()
    for name, number in {
        "card_architecture": sm,
        "card_shared_memory": _SHARED_KIB.get(sm, _USUAL_SHARED_KIB) << 10,
        "card_multiprocessors": MULTIPROCESSORS,
    }.items():
        ctypes.c_int.in_dll(driver, name).value = number
