"""Attention with all of its scores in memory, and the one mask model."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from .dropout import draw_seed, drop_planes

Alignment = Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]


def band_mask(
    queries: int, keys: int, is_causal: bool, window: Window | None, align: Alignment, like: Tensor
) -> Tensor:
    """`[queries, keys]`: True where causality and the window let a query see a key."""
    shift = keys - queries if align == "bottom_right" else 0
    position = torch.arange(queries, device=like.device)[:, None] + shift
    ahead = torch.arange(keys, device=like.device) - position
    left, right = window or (None, None)
    visible = ahead <= 0 if is_causal else torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    return visible


def alibi_bias(slopes: Tensor, queries: int, keys: int, align: Alignment) -> Tensor:
    """`[..., heads, queries, keys]`: each head's slope times minus the distance."""
    shift = keys - queries if align == "bottom_right" else 0
    position = torch.arange(queries, device=slopes.device)[:, None] + shift
    return -slopes[..., None, None] * (torch.arange(keys, device=slopes.device) - position).abs()


def per_score(key_mask: Tensor, rank: int) -> Tensor:
    """Lines `[batch, keys]` up with scores of this rank."""
    *batch, keys = key_mask.shape
    return key_mask.reshape(*batch, *[1] * (rank - key_mask.dim()), keys)


def softmax_or_zeros(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """A row that is all -inf gets zeros, and passes no gradient. Sinks get no column."""
    if sinks is not None:
        column = sinks.to(scores.dtype)[..., None, None].expand(*scores.shape[:-1], 1)
        return softmax_or_zeros(torch.cat([scores, column], dim=-1))[..., :-1]
    empty = (scores == -torch.inf).all(dim=-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(dim=-1).masked_fill(empty, 0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_mask: Tensor | None = None,
    window: Window | None = None,
    align: Alignment = "top_left",
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    first_plane: int = 0,
) -> Tensor:
    """See `tk.functional.attention`. `seed` and `first_plane` pin the dropout mask."""
    dtype = query.dtype
    query, key, value = (
        x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value)
    )
    if enable_gqa:
        key, value = (
            x.repeat_interleave(query.size(-3) // max(x.size(-3), 1), dim=-3) for x in (key, value)
        )

    visible = band_mask(query.size(-2), key.size(-2), is_causal, window, align, query)
    if key_mask is not None:
        visible = visible & per_score(key_mask, query.dim())
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    # A key that no query sees may hold anything, as the unused part of a cache does.
    seen = visible.any(dim=-2).unsqueeze(-1)
    key, value = torch.where(seen, key, 0), torch.where(seen, value, 0)

    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if alibi_slopes is not None:
        slopes = alibi_slopes.to(scores.dtype)
        scores = scores + alibi_bias(slopes, query.size(-2), key.size(-2), align)
    for addend in (attn_mask, bias):
        if addend is not None and addend.dtype != torch.bool:
            scores = scores + addend
    weights = softmax_or_zeros(scores.masked_fill(~visible, -torch.inf), sinks)
    return (drop_planes(weights, dropout_p, seed, first_plane) @ value).to(dtype)


def _of_sequence(x: Tensor, rank: int, index: int) -> Tensor:
    """Of a tensor that broadcasts to this rank, whose first dimension counts the sequences."""
    x = x[(None,) * (rank - x.dim())]
    return x[index if len(x) > 1 else 0]


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: Window | None = None,
    align: Alignment = "top_left",
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """See `tk.functional.packed_attention`: attention on one sequence after another."""
    seed = draw_seed(dropout_p, query.device) if seed is None else seed
    queries, keys = (
        [slice(*ends) for ends in itertools.pairwise(offsets.tolist())] or [slice(0, 0)]
        for offsets in (cu_seqlens_q, cu_seqlens_k)
    )
    outputs = [
        attention(
            query[q].transpose(0, 1),
            key[k].transpose(0, 1),
            value[k].transpose(0, 1),
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
            window=window,
            align=align,
            bias=None
            if bias is None
            else _of_sequence(bias, 4, index)[:, : q.stop - q.start, : k.stop - k.start],
            softcap=softcap,
            alibi_slopes=None if alibi_slopes is None else _of_sequence(alibi_slopes, 2, index),
            sinks=sinks,
            seed=seed,
            first_plane=index * query.size(1),
        ).transpose(0, 1)
        for index, (q, k) in enumerate(zip(queries, keys, strict=True))
    ]
    return torch.cat(outputs)
