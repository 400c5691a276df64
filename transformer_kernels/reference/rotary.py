"""Rotary position embedding."""

import torch
from torch import Tensor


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


def rotary(
    query: Tensor, cos: Tensor, sin: Tensor, *, key: Tensor | None = None, interleaved: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """See `tk.functional.rotary`."""
    tables = (cos.unsqueeze(-3), sin.unsqueeze(-3), interleaved)
    return rotate(query, *tables) if key is None else (rotate(query, *tables), rotate(key, *tables))
