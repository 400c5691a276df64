"""Whether a graph's first replay gives what the normal run does."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A capture may take other routes, since it can read no mask. This is far above their roundings,
# and far below what a stale input or a race gives.
_ROUNDINGS, _LEAST = 8, 1e-3


def _agrees(ours: Tensor, expected: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        return False
    if not (ours.is_floating_point() and ours.numel()):
        return torch.equal(ours, expected)
    share = max(_ROUNDINGS * torch.finfo(ours.dtype).eps, _LEAST)
    scale = expected.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    return torch.allclose(ours, expected, rtol=0, atol=share * scale, equal_nan=True)


def agree(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return len(ours) == len(expected) and all(map(_agrees, ours, expected))
