"""On a GPU that `make gpu-check` has not passed on, "auto" tries each kernel first."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import cuda
from ..backends.out_of_memory import is_out_of_memory
from ..backends.torch_private import constant_when_compiling
from . import routing
from .agreement import agree
from .problems import Samples, Trial, Variant, copy_of
from .threads import in_own_thread

# Those with a passing report in benchmarks/results/gpu-check.
CHECKED_ARCHITECTURES: frozenset[int] = frozenset()

# Far above rounding, TF32's included, and far below what a broken kernel gives.
_TOLERANCE = 0.03

_verdicts: dict[tuple[Any, ...], bool] = {}


def _fault(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> str | None:
    try:
        # The caller may be autograd's own thread for this device, rerunning a checkpoint.
        with torch.autograd.set_multithreading_enabled(False):
            for problem in trial(Samples(device), *variant):
                ours = problem.solve(copy_of(problem.call))
                for name, expected in problem.solve(copy_of(problem.call), reference).items():
                    if not agree([ours[name].float()], [expected.float()], _TOLERANCE):
                        return f"the relative error of its {name} was over {_TOLERANCE}"
    except Exception as error:  # a compiler or driver fault of any kind
        if is_out_of_memory(error):  # no fault of the kernel's, so it must leave no verdict
            raise
        return f"it raised {error!r}"
    return None


def verdict(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> bool:
    key = (trial, device, variant)
    if key not in _verdicts:
        fault = in_own_thread(lambda: _fault(trial, device, variant))
        _verdicts[key] = fault is None
        if fault:
            warnings.warn(
                f"transformer_kernels: a kernel failed its check, {trial.__name__}, on {device} "
                f"for {variant}: {fault}. Such calls will use torch's ops.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _verdicts[key]


@constant_when_compiling
def _passes(trial: Trial, device: torch.device, *variant: Any) -> bool:
    if (trial, device, variant) not in _verdicts and torch.cuda.is_current_stream_capturing():
        return False
    return verdict(trial, device, variant)


@constant_when_compiling
def _is_checked(device_index: int) -> bool:
    return cuda.architecture(device_index) in CHECKED_ARCHITECTURES


def is_needed(input: Tensor) -> bool:
    return input.is_cuda and not _is_checked(input.get_device())


def route(variant_of: Callable[..., Variant], input: Tensor, *call: Any) -> routing.Route:
    """For a call that is better on our kernel. `variant_of` is its op's function in `trials`."""
    if not is_needed(input):
        return "native"
    trial, *variant = variant_of(input, *call)
    return "native" if _passes(trial, input.device, *variant) else "torch"
