"""A plain projection. On AMD processors torch's own is far from the peak."""

import math

import torch.nn.functional as F
from torch import Tensor

from ..backends import ops
from . import autocast, routing


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a two-dimensional weight of any strides, which is read where it lies."""
    work = None if input.is_nested else routing.Work(input.dtype, math.prod(input.shape[:-1]), 0)
    if routing.choose("linear", (input, weight, bias), work) != "native":
        return F.linear(input, weight, bias)
    return ops.linear_forward.default(*autocast.narrow(input, weight, bias))
