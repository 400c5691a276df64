"""Quantised weights, and the values that they stand for. csrc/args.h describes the formats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .decode import decode_linear

SCALES_IN_GROUP, INTERLEAVED_UNITS = 256, 32
PLACES = ("first", "second", "third")  # of the weights of one call


class Quantised(NamedTuple):
    """The tensors of a weight in `nn.Linear`'s layout, as its library holds them."""

    codes: Tensor  # [units, features] of int8, or [units, features / 2] of uint8
    scales: Tensor
    levels: Tensor | None = None  # what each code of 4 bits stands for
    scale_levels: Tensor | None = None  # the same for scales that are codes themselves
    scale_groups: Tensor | None = None
    scale_offset: Tensor | None = None
    transposed: bool = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:-1]

    @property
    def is_interleaved(self) -> bool:
        return self.levels is not None and self.scales.dim() == 2

    @property
    def shape(self) -> tuple[int, int]:
        units, columns = self.codes.shape
        features = columns if self.levels is None else 2 * columns
        return (features, units) if self.transposed else (units, features)

    @property
    def T(self) -> "Quantised":
        return self._replace(transposed=not self.transposed)


def _nibbles(weight: Quantised) -> Tensor:
    codes, units = weight.codes, len(weight.codes)
    if not weight.is_interleaved:
        return torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1)
    bands = codes.view(units // INTERLEAVED_UNITS, -1, INTERLEAVED_UNITS // 2, 2).transpose(1, 2)
    return torch.cat([bands & 15, bands >> 4], dim=1).reshape(units, -1)


def _block_scales(weight: Quantised) -> Tensor:
    _, scales, _, levels, groups, offset = weight.tensors
    if weight.is_interleaved:
        return scales.T
    if levels is not None:
        scales = levels[scales.int()] * groups.repeat_interleave(SCALES_IN_GROUP)[: len(scales)]
        scales = scales + offset
    return scales.view(len(weight.codes), -1)


def widened(weight: Quantised, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    if weight.levels is None:
        values = weight.codes.to(wide) * weight.scales.to(wide)
    else:
        scales = _block_scales(weight).to(wide)
        blocks = weight.levels.to(wide)[_nibbles(weight).int()].unflatten(1, (scales.shape[1], -1))
        values = (blocks * scales[..., None]).flatten(1)
    return (values.T if weight.transposed else values).to(dtype)


def arguments_at(which: str) -> list[str]:
    """The names under which `quantised_linear` takes the tensors of one weight."""
    return [f"{name}_{which}" for name in ("w", *Quantised._fields[1:-1])]


def weight_of(call: Any, which: str) -> Quantised | Tensor | None:
    """The "first", "second" or "third" of the op `quantised_linear` or `decode_linear`."""
    parts: list[Any] = [getattr(call, name, None) for name in arguments_at(which)]
    return parts[0] if parts[1] is None else Quantised(*parts)


def quantised_linear(call: Any) -> tuple[Tensor, Tensor]:
    """`decode_linear`, with the weights that have scales widened first."""
    dtype = call.input.dtype
    for which in PLACES:
        if isinstance(weight := weight_of(call, which), Quantised):
            bias = getattr(call, f"b_{which}")
            bias = None if bias is None else bias.to(dtype)
            call = call._replace(**{f"w_{which}": widened(weight, dtype), f"b_{which}": bias})
    return decode_linear(call)
