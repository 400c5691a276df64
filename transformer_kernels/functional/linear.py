"""A plain projection. On AMD processors torch's own is far from the peak."""

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks, ops
from . import autocast, routing


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a two-dimensional weight of any strides, which is read where it lies."""
    if input.is_cuda or input.is_nested:  # cuBLAS is our kernel for a plain product
        return F.linear(input, weight, bias)
    input, weight, bias = tensors = autocast.narrow(input, weight, bias)
    if routing.choose("linear", tensors, routing.Work(input.dtype)) == "native":
        return ops.linear_forward.default(input, weight, bias)
    checks.layer(("weight", "bias"), weight, bias, input, checks.features(input))
    return F.linear(input, weight, bias)
