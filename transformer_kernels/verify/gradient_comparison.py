"""How `verify` judges gradients, whose errors owe far more to luck than those of outputs."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .comparison import Comparison, Size, compare, size_of

# A gradient has been through every layer twice, and sums terms that mostly cancel.
_FLOORS = 4
# One token can decide a whole gradient's error, so among hundreds of gradients a right kernel's is
# sometimes eight times the original's. Each may also err by so many times the original's poor ones.
_LUCK = Size(largest=6, rms=4)
_POOR = 0.9  # the quantile of the original's relative errors


class FlippedKinks(TorchFunctionMode):
    """Gives each input of a ReLU that is within rounding of zero the other side's slope.

    Any right kernel may do so, and one such input moves a gradient by thousands of roundings.
    """

    def __init__(self, floor: float) -> None:
        super().__init__()
        self._floor = floor
        self.flips = False
        self.count = 0  # of the inputs that were so close

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (F.relu, torch.relu, Tensor.relu) and args:
            x = args[0]
            close = (x != 0) & (x.abs() < self._floor * x.square().mean().sqrt())
            self.count += int(close.sum())
            if self.flips:
                out = x * ((x > 0) ^ close)
                return x.copy_(out) if (kwargs or {}).get("inplace") else out
        return func(*args, **(kwargs or {}))


def _poor(shares: Iterable[float]) -> float:
    finite = sorted(filter(math.isfinite, shares)) or [0.0]
    return finite[int(_POOR * (len(finite) - 1))]


def _typical(found: list[tuple[Comparison, Size]]) -> Comparison:
    """The medians of the relative errors and limits, in which luck evens out."""
    figures = {
        name: statistics.median(
            getattr(x, name) / (size.rms if name.startswith("rms") else size.largest)
            for x, size in found
        )
        for name in (field.name for field in dataclasses.fields(Comparison)[1:])
    }
    return Comparison("median gradient, relative", **figures)


def compare_gradients(
    ours: dict[str, Tensor],
    stock: dict[str, Tensor],
    exact: dict[str, Tensor] | None,
    *,
    floor: float,
    slack: dict[str, Size],
) -> tuple[Comparison, ...]:
    """Without `exact`, the original is the yardstick, and its own errors are unknown."""
    # The true gradient of a key's bias is zero, so the parameters of a module share one scale.
    is_widened, exact = exact is not None, exact or stock
    owners = {name: name.rpartition(".")[0] or name for name in stock}
    scales: dict[str, Size] = {}
    for name, owner in owners.items():
        scales[owner] = Size(*map(max, size_of(exact[name]), scales.get(owner, Size())))
    sizes = [scales[owner] for owner in owners.values()]
    found = [
        compare(
            f"gradient of {name}",
            ours.get(name),
            stock[name],
            exact[name],
            floor=_FLOORS * floor,
            size=size,
            slack=slack.get(name, Size()),
        )
        for name, size in zip(stock, sizes, strict=True)
    ]
    used = [(x, size) for x, size in zip(found, sizes, strict=True) if size.rms]
    if not used:
        return tuple(found)
    # With no wider run the original's errors are unknown, so ours show how far luck goes.
    error = "original" if is_widened else "accelerated"
    largest = _LUCK.largest * _poor(getattr(x, error) / size.largest for x, size in used)
    rms = _LUCK.rms * _poor(getattr(x, f"rms_{error}") / size.rms for x, size in used)
    each = (
        dataclasses.replace(
            x, limit=x.limit + largest * size.largest, rms_limit=x.rms_limit + rms * size.rms
        )
        for x, size in zip(found, sizes, strict=True)
    )
    return (_typical(used), *each)
