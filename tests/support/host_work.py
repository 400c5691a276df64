"""What a call costs the host: Python frames, launches, waits for the device and bytes moved."""

import gc
import re
import sys
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from ..card import journal
from .models import Kernels, UnseenMode

_TESTS = str(Path(__file__).parents[1])
# These wrap the CUDA driver. benchmarks/host_on_card.py has them in its times.
_DRIVER = re.compile(r"/triton/(backends/nvidia/driver|runtime/_allocation)\.py|/torch/cuda/")


def frames(call):
    """Of Python, less the tests' own and the driver's."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        file = frame.f_code.co_filename
        count += event == "call" and not (file.startswith(_TESTS) or _DRIVER.search(file))

    gc.disable()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return count


def _bytes(values):
    """What broadcasts is read once."""
    tensors = {id(x): x for x in tree_leaves(values) if isinstance(x, torch.Tensor)}.values()
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def _bytes_moved(call):
    """The driver is given only addresses, so the launchers run in full and show their tensors."""
    from transformer_kernels.backends.triton import replay

    with (
        torch.autograd.set_multithreading_enabled(False),  # the listener hears only this thread
        Kernels(),  # under a dispatch mode, every op is called
        replay.listening() as launches,
        journal.recording() as entries,
    ):
        call()
    of_ops = sum(entry.size for entry in entries if entry.kind == "op")
    return of_ops + sum(_bytes(arguments) for _, _, arguments in launches)


@dataclass(frozen=True)
class Counts:
    frames: float
    launches: float
    syncs: float
    bytes: float


def counts(call):
    """On the simulated card, of a call for which nothing is recorded or compiled any more."""
    for _ in range(3):
        call()
    count = frames(call)
    with journal.recording() as entries:
        call()
    launches = entries.names("op", "triton")
    # The CUDA C++ norm's backward pass is two kernels, of which the second adds partial sums.
    launches += ["sum"] * launches.count("transformer_kernels::add_norm_backward")
    return Counts(count, len(launches), len(entries.names("sync")), _bytes_moved(call))


def for_each_layer(few, many, more_layers):
    """What the model around the layers costs drops out of the difference."""
    pairs = zip(astuple(few), astuple(many), strict=True)
    return Counts(*((b - a) / more_layers for a, b in pairs))


class Largest(UnseenMode):
    """The most elements that any op has returned."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result
