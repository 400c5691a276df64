"""Autocast does not know our ops, so they follow the rules of the torch ops that they replace."""

from typing import Any

import torch
from torch import Tensor


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast narrows products on this tensor's device to, if it is on."""
    device = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    if device is None or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def is_on(x: Tensor) -> bool:
    return autocast_dtype(x) is not None


def narrow(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, in the dtype that autocast would run it in."""
    dtype = autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    return tuple(
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors
    )
