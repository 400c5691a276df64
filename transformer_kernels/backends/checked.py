"""Which cards are known to run graphs and dependent launch rightly, and the files that say so.

No interpreter would show a race in either, so they are on by default only for an architecture that
is shipped as checked, or for a card on which its user has passed `transformer-kernels check`.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from . import cuda, extension, hardware, tuning

# Those with a passing report in benchmarks/results/gpu-check.
CHECKED_ARCHITECTURES: frozenset[int] = frozenset()

FORMAT_VERSION = 1
_PACKAGES = ("transformer-kernels", "triton", "transformers")

Setup = dict[str, str]  # all that a pass is valid for

_verdicts: dict[int, bool] = {}  # by the device's index


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def setup_of(device_index: int) -> Setup:
    tuned = tuning.for_gpu(device_index).tuning
    return {
        "card": hardware.gpu_name(device_index),
        "driver": hardware.gpu_driver(),
        "torch": str(torch.__version__),
        **{name: hardware.package_version(name) for name in _PACKAGES},
        "CUDA C++ kernels": " ".join(extension.CUDA_ARCHITECTURES),
        "tuning": _digest([tuned.tiles, tuned.routes]),
    }


def _folder() -> Path:
    return tuning.folder() / "checks"


def path_for(setup: Setup) -> Path:
    """Each setup has its own file, so environments that share a cache keep their passes."""
    return _folder() / f"{_digest(setup)}.json"


def _document(setup: Setup) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, "passed_on": setup}


def _has_pass(device_index: int) -> bool:
    try:
        if not _folder().is_dir():  # as for most users, whose versions are then never looked up
            return False
        setup = setup_of(device_index)
        return json.loads(path_for(setup).read_bytes()) == _document(setup)
    except (OSError, ValueError, RecursionError):
        return False


def is_checked(device_index: int) -> bool:
    """A process reads the file once, so a pass counts in those that start after it."""
    if device_index not in _verdicts:
        is_shipped = cuda.architecture(device_index) in CHECKED_ARCHITECTURES
        _verdicts[device_index] = is_shipped or _has_pass(device_index)
    return _verdicts[device_index]


@contextlib.contextmanager
def assuming_checked(device_index: int) -> Iterator[None]:
    """For the check itself, which has to try what a pass would turn on."""
    _verdicts[device_index] = True
    try:
        yield
    finally:
        _verdicts.pop(device_index, None)


def store_pass(setup: Setup) -> None:
    _folder().mkdir(parents=True, exist_ok=True)
    # A file that is cut short is no pass, so it need not be written in one step.
    path_for(setup).write_text(json.dumps(_document(setup), indent=1) + "\n")
    _verdicts.clear()


def withdraw_pass(setup: Setup) -> None:
    path_for(setup).unlink(missing_ok=True)
    _verdicts.clear()
