"""Whether the card and the process allow a graph that nobody asked for."""

import sys
import sysconfig
import threading
import traceback
from types import FrameType

import torch

from ....backends import capture, checked

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
# The threads of these load data, compile or wait, though their modules import torch.
_BYSTANDERS = (
    "torch.utils.",
    "torch.multiprocessing.",
    "torch._inductor.",
    "transformer_kernels.check.",
)
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")  # idle now, and perhaps not next


def is_checked_card(device: torch.device) -> bool:
    return capture.supports(device) and checked.is_checked(device.index)


def _may_use_gpu(frame: FrameType) -> bool:
    name, file = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
    if name.startswith(_BYSTANDERS):
        return False
    is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed or "torch" in frame.f_globals or name in _POOLS


def why_not_now() -> str | None:
    """A thread that draws random numbers on the GPU or waits for it during a capture would raise.

    Those of a notebook, a progress bar or a data loader do neither.
    """
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # in a local, it would keep the caller's tensors in a cycle
    for top in tops.values():
        if any(_may_use_gpu(frame) for frame, _ in traceback.walk_stack(top)):
            return "another thread might use the GPU during a capture; cuda_graphs=True allows that"
    return None
