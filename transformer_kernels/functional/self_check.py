"""On a GPU that `make gpu-check` has not passed on, "auto" tries each kernel first."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..backends import cuda
from ..backends.torch_private import constant_when_compiling
from . import routing

# Those with a passing report in benchmarks/results/gpu-check.
CHECKED_ARCHITECTURES: frozenset[int] = frozenset()

# Far above rounding, TF32's included, and far below what a broken kernel gives.
_TOLERANCE = 0.03


Outcome = tuple[Sequence[Tensor], Sequence[Tensor]]  # our results, and the reference's


class Samples:
    """Random inputs that leave torch's generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)
        self.seed = torch.tensor([0x1234_5678_9ABC], device=device)

    def normal(self, dtype: torch.dtype | None, *shape: int, scale: float = 1.0) -> Any:
        """None for an operand that the variant does not have."""
        if dtype is None:
            return None
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self.device, dtype)

    def mask(self, present: bool, *shape: int) -> Tensor | None:
        return self.normal(torch.float32, *shape) < 1 if present else None

    def compare(
        self,
        ours: Callable,
        reference: Callable,
        training: bool,
        operands: Sequence[Any],
        *rest: Any,
    ) -> Outcome:
        """Calls both with `(*operands, *rest)`. In training the operands' gradients count too."""
        leaves = [x.requires_grad_() for x in operands if x is not None and training]
        outs = [function(*operands, *rest) for function in (ours, reference)]
        grad = self.normal(outs[0].dtype, *outs[0].shape)
        first, second = (
            [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())] for out in outs
        )
        return first, second


Trial = Callable[..., Outcome]  # runs one variant of a kernel on samples
Variant = tuple[Any, ...]  # a trial, then the plain values that decide which kernel a call launches

_verdicts: dict[tuple[Any, ...], bool] = {}


def _fault(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> str | None:
    try:
        # The caller may be autograd's own thread for this device, rerunning a checkpoint.
        with torch.autograd.set_multithreading_enabled(False):
            outcome = trial(Samples(device), *variant)
        for ours, expected in zip(*outcome, strict=True):
            error = (ours.float() - expected.float()).abs().max() / expected.float().abs().max()
            if not error <= _TOLERANCE:
                return f"its relative error was {error:.2g}"
    except Exception as error:  # a compiler or driver fault of any kind
        return f"it raised {error!r}"
    return None


def verdict(trial: Trial, device: torch.device, variant: tuple[Any, ...]) -> bool:
    key = (trial, device, variant)
    if key not in _verdicts:
        # A new thread is free of the caller's autocast, inference mode and saved-tensor hooks.
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(_fault, trial, device, variant).result()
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
