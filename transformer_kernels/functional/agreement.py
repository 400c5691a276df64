"""The coarse judge of a shortcut that is tried at run time: a kernel, a graph or a traced step."""

from collections.abc import Sequence

import torch
from torch import Tensor


def tolerance_for(dtype: torch.dtype) -> float:
    """Far above the roundings of another route, and far below what a stale input gives."""
    return max(8 * torch.finfo(dtype).eps, 1e-3)


def agree(ours: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 0.0) -> bool:
    """The tolerance is a share of each result's largest value. By default its dtype sets it."""

    def is_close(x: Tensor, y: Tensor) -> bool:
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        if not (x.is_floating_point() and x.numel()):
            return torch.equal(x, y)
        scale = y.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
        allowed = (tolerance or tolerance_for(x.dtype)) * scale
        return torch.allclose(x, y, rtol=0, atol=allowed, equal_nan=True)

    return len(ours) == len(expected) and all(map(is_close, ours, expected))
