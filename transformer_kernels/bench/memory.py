"""How much memory a piece of work takes."""

import contextlib
import ctypes
import re
import resource
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor


def _bytes_in(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())[0]) * 1024


def _process_bytes(field: str) -> int:
    return _bytes_in("/proc/self/status", field)


@contextlib.contextmanager
def within_what_is_free() -> Iterator[None]:
    """Makes an allocation fail where Linux would grant it, and later kill the process unheard."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = _process_bytes("VmData") + _bytes_in("/proc/meminfo", "MemAvailable")
    lowest = min(x for x in (most, *before) if x != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_DATA, (lowest, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that was in use during the work, beyond what was before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # Resident memory also counts the kernels' own buffers, which torch does not see.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _process_bytes("VmRSS")
    work()
    return _process_bytes("VmHWM") - before


def saved_bytes(forward: Callable[[], object], besides: Iterable[Tensor]) -> int:
    """What autograd keeps for the backward pass, apart from the given tensors."""
    storages = {}

    def note(x: Tensor) -> Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        forward()
    known = {x.untyped_storage().data_ptr() for x in besides}
    return sum(size for address, size in storages.items() if address not in known)
