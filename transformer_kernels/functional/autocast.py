"""Autocast does not know our ops, so they follow the rules of the torch ops that they replace."""

from typing import Any

import torch
from torch import Tensor


def is_on(x: Tensor) -> bool:
    return (
        torch.is_autocast_enabled("cpu") if x.is_cpu else x.is_cuda and torch.is_autocast_enabled()
    )


def narrow(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, in the dtype that autocast would run it in."""
    if not is_on(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors
    )
