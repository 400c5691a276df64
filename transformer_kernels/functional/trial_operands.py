"""Random operands of new sizes, which Triton takes for those of a real call.

Triton compiles for whether each address is a multiple of 16 bytes, and for whether each stride is
1, is a multiple of 16, or needs 64 bits.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.quantised import Quantised
from .problems import Samples
from .trial_weights import format_of, random_weight

_ALIGNMENT = 16
_WIDE = 1 << 31


def sizes_for(own: int, *wanted: int, period: int = _ALIGNMENT) -> list[int]:
    """The sizes to try for a dimension, best first. Each is as divisible as the call's own."""
    return [*(size + (own - size) % period for size in wanted), own]


def _strides(x: Tensor, shape: Sequence[int]) -> Sequence[int]:
    """In the order of `x`'s, as small as they can be with the same remainders."""
    strides, extent = list(x.stride()), 1
    if x.shape == tuple(shape):
        return strides
    # A dimension of size 1 may have any stride, but only the true innermost one can keep a 1.
    order = [max(s, 2) if size <= 1 else s for size, s in zip(x.shape, strides, strict=True)]
    for dim in sorted(range(x.dim()), key=lambda dim: (order[dim], -dim)):
        if shape[dim] <= 1 or order[dim] == 0:
            continue
        own = x.stride(dim) if x.shape[dim] > 1 else 0  # as a launcher passes it
        if own != 1:
            least = max(extent, _WIDE if own >= _WIDE else 2)
            strides[dim] = least + (own - least) % _ALIGNMENT
        extent = max(extent, strides[dim] * shape[dim])
    return strides


def _first_element(x: Tensor) -> int:
    address = x.storage_offset() * x.itemsize if x.is_meta else x.data_ptr()
    return address % _ALIGNMENT // x.itemsize


def as_matrix(x: Tensor | None) -> Any:
    """The layout of `[..., features]` once a launcher has merged the leading dimensions."""
    if x is None:
        return None
    layout = torch.empty(0, dtype=x.dtype, device="meta")
    layout = layout.as_strided(x.shape, x.stride(), _first_element(x))
    return layout.reshape(x.shape[:-1].numel(), x.shape[-1])


class Operands:
    """Each method takes a real operand, whose values it never reads, and gives None for None."""

    def __init__(self, device: torch.device) -> None:
        self.samples = Samples(device)

    def holding(self, x: Tensor | None, values: Tensor) -> Any:
        if x is None:
            return None
        shape, strides, first = values.shape, _strides(x, values.shape), _first_element(x)
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.empty(first + reach + 1, dtype=x.dtype, device=self.samples.device)
        made = memory.as_strided(shape, strides, first)
        once = tuple(slice(None if stride else 1) for stride in strides)
        made[once] = values[once].to(made)
        return made

    def normal(self, x: Tensor | None, *shape: int, scale: float = 1.0) -> Any:
        """With no `shape` it keeps its own."""
        if x is None:
            return None
        return self.holding(x, self.samples.normal(torch.float32, *(shape or x.shape), scale=scale))

    def rows(self, x: Tensor | None, count: int, width: int) -> Any:
        return self.normal(as_matrix(x), count, width)

    def _dense(self, x: Tensor | None, values: Any) -> Any:
        """For an operand that must be contiguous, even where the real one has a single element."""
        if x is None:
            return None
        first = _first_element(x)
        return values.new_empty(first + values.numel())[first:].view_as(values).copy_(values)

    def quantised(self, weight: Quantised, units: int, features: int) -> Quantised:
        """Its blocks are the largest that divide both the real ones and these features."""
        block = math.gcd(math.prod(weight.shape) // weight.scales.numel(), features)
        made = random_weight(self.samples, format_of(weight), units, features, block)
        place = self.holding if weight.levels is None else self._dense
        if weight.levels is None and weight.scales.numel() == 1:
            made = made._replace(scales=made.scales.view_as(weight.scales))
        return Quantised(*map(place, weight.tensors, made.tensors))

    def layer(self, weight: Any, bias: Tensor | None, units: int, features: int) -> list[Any]:
        if weight is None:
            return [None, None]
        if isinstance(weight, Quantised):
            return [self.quantised(weight, units, features), self.normal(bias, units)]
        scale = max(features, 1) ** -0.5
        return [self.normal(weight, units, features, scale=scale), self.normal(bias, units)]

    def numbers(self, x: Tensor | None, values: int | list[int]) -> Any:
        return self.holding(x, torch.tensor(values, device=self.samples.device))

    def seed(self, x: Tensor | None) -> Any:
        return None if x is None else self.holding(x, self.samples.seed.expand(x.shape))
