"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from .norm import normalise


def turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair of features (a, b) becomes (-b, a). Pairs are neighbours, or half a row apart."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` broadcast to the first features of `x`. The others stay as they are."""
    width = cos.shape[-1]
    first = x if width == x.shape[-1] else x[..., :width]
    out = (first * cos + turned(first, interleaved) * sin).to(x.dtype)
    return out if first is x else torch.cat([out, x[..., width:]], dim=-1)


def normalised(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_first: bool
) -> Tensor:
    """RMSNorm over each head if there is a weight, and then in float32 or wider."""
    if weight is None:
        return x
    wide = torch.promote_types(x.dtype, torch.float32)
    normal = normalise(x if round_first else x.to(wide), 1, None, None, eps, rms=True)
    return normal.to(wide) * (weight.to(wide) + weight_offset)


def rotary(
    query: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    key: Tensor | None = None,
    interleaved: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `tk.functional.rotary`."""

    def turn(x: Tensor, weight: Tensor | None) -> Tensor:
        wide = normalised(x, weight, eps, weight_offset, round_first)
        return rotate(wide, cos.unsqueeze(-3), sin.unsqueeze(-3), interleaved).to(x.dtype)

    query = turn(query, query_weight)
    return query if key is None else (query, turn(key, key_weight))


def write_to_cache(
    key: Tensor, value: Tensor, cached_keys: Tensor, cached_values: Tensor, start: Tensor
) -> None:
    slots = torch.arange(key.shape[2], device=key.device) + start
    cached_keys.index_copy_(2, slots, key)
    cached_values.index_copy_(2, slots, value)


def rotary_into_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    cached_keys: Tensor,
    cached_values: Tensor,
    start: Tensor,
    **options: Any,
) -> Tensor:
    """See `tk.functional.rotary_into_cache`."""
    query, key = rotary(query, cos, sin, key=key, **options)
    write_to_cache(key, value, cached_keys, cached_values, start)
    return query
