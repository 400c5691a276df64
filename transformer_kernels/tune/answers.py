"""Whether two ways of computing one call give the same answers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Of the error's norm to the answer's: well above the rounding of a forward and backward pass.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 2e-2, torch.float16: 2e-2}
_WORST_TO_TYPICAL = 5


def as_tensors(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """`dtype` is that of the operands. A value that is not finite agrees with nothing."""
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            return False
        if not theirs.numel():
            continue
        exact = theirs.detach().float()
        error, tolerance = ours.detach() - exact, _TOLERANCE[dtype]
        if not (error.norm().isfinite() and error.norm() <= tolerance * exact.norm()):
            return False
        # A few wrong values, as at a tile's edge, would vanish in the norm of a large tensor.
        if error.norm(math.inf) > _WORST_TO_TYPICAL * tolerance * exact.norm(math.inf):
            return False
    return True
