"""The tile for a launch: the one tuned for the user's card, or else the shipped one."""

import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .. import cuda, tuning
from ..out_of_memory import is_out_of_memory
from . import tiles

Result = TypeVar("Result")


class _Taken(threading.local):
    """The tuned tiles that the running launcher has looked up, by their file, kernel and case."""

    def __init__(self) -> None:
        self.entries: list[tuple[tuning.Stored, str, str]] = []


_taken = _Taken()
_failed: set[tuple[str, str, str]] = set()  # by hardware, kernel and case


def look_up(kernel: str, input: Tensor, case: str) -> tiles.Tile:
    device_index = input.get_device()
    case = f"{'fp32' if input.dtype == torch.float32 else '16bit'} {case}"
    stored = tuning.for_gpu(device_index)
    tuned = stored.tuning.tiles.get(kernel, {}).get(case)
    if tuned is None or (stored.tuning.hardware, kernel, case) in _failed:
        return tiles.table_for(kernel, cuda.architecture(device_index))[case]
    _taken.entries.append((stored, kernel, case))
    return tuned


def with_fallback(launcher: Callable[[], Result]) -> Result:
    """Runs the launcher again on the shipped tiles if it fails on tuned ones.

    A tuned tile may stop compiling or fitting with another Triton, another release of the kernel,
    or options that the tuner did not try. Such a failure comes before the kernel starts.
    """
    _taken.entries = []
    try:
        return launcher()
    except Exception as error:
        suspects, cause = _taken.entries, f"{type(error).__name__}: {error}"
        if not suspects or is_out_of_memory(error):
            raise
    keys = {(stored.tuning.hardware, kernel, case) for stored, kernel, case in suspects}
    _failed.update(keys)
    try:
        result = launcher()
    except Exception:
        _failed.difference_update(keys)  # the call itself is at fault
        raise
    names = ", ".join(sorted(f"{kernel} {case}" for _, kernel, case in keys))
    message = (
        f"transformer_kernels goes back to its own tiles for {names}: a launch with those in "
        f"{suspects[0][0].path} failed ({cause:.300}). Run `transformer-kernels tune` again."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return result
