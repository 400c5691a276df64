"""Brings attention's operands and masks, as SDPA takes them, into the op's four dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends import checks
from ..reference.attention import per_score
from .attention_options import Masks, refuse_groups


def _fold(x: Any, batch: tuple[int, ...]) -> Any:
    """Makes `[..., heads, rows, cols]` four-dimensional. What broadcasts whole is not copied."""
    if x is None or (x.dim() == 4 and len(batch) == 1):
        return x
    inner = (1, 1, 1, *x.shape)[-3:]
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *inner)
    return x.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def are_plain_heads(query: torch.Size, key: torch.Size, value: torch.Size, grouped: bool) -> bool:
    """Whether the shapes are four-dimensional and need no broadcasting."""
    if not (len(query) == len(key) == len(value) == 4 and query[0] == key[0] == value[0]):
        return False
    heads, key_heads = query[1], key[1]
    in_groups = grouped and 0 < key_heads < heads and heads % key_heads == 0
    return key_heads == value[1] and (heads == key_heads or in_groups)


def broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Broadcasts as SDPA does. Returns 4-D operands, and the output's leading shape."""
    named = {"query": query, "key": key, "value": value}
    for name, x in named.items():
        if x.dim() < 2:
            raise ValueError(f"{name} must be [..., length, dim], not {list(x.shape)}")
    rank = max(x.dim() for x in named.values()) - 2
    shapes = {name: (1,) * (max(rank, 1) + 2 - x.dim()) + x.shape[:-2] for name, x in named.items()}
    *batch, heads = (
        0 if 0 in sizes else max(sizes) for sizes in zip(*shapes.values(), strict=True)
    )
    for name, shape in shapes.items():
        if any(have != want and have != 1 for have, want in zip(shape, batch, strict=False)):
            given = ", ".join(f"{name} {list(x.shape)}" for name, x in named.items())
            raise ValueError(f"the batch dimensions do not broadcast: {given}")
        count = shape[-1]
        grouped = enable_gqa and name != "query" and count > 0 and heads % count == 0
        if count not in (1, heads) and not grouped:
            other = name if name != "query" else "key"
            refuse_groups(shapes["query"][-1], other, shapes[other][-1])

    query, key, value = (
        _fold(x, tuple(batch)).expand(math.prod(batch), -1, -1, -1) for x in named.values()
    )
    if key.shape[1] != value.shape[1]:
        key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    return query.expand(-1, heads, -1, -1), key, value, (*batch, heads) if rank else ()


def _is_padding(mask: Any, query: Tensor, scores: tuple[int, ...]) -> bool:
    """The commonest mask, which needs no sorting."""
    one_row = len(scores) == 4 and mask.shape == (scores[0], 1, 1, scores[3])
    return one_row and mask.dtype == torch.bool and mask.device == query.device


def sort_masks(
    query: Tensor,
    scores: tuple[int, ...],
    attn_mask: Tensor | None,
    key_mask: Tensor | None,
    bias: Tensor | None,
) -> Masks:
    """Sorts the user's masks by kind, each four-dimensional."""
    if bias is None and key_mask is None and _is_padding(attn_mask, query, scores):
        return None, None, attn_mask
    checks.operand("bias", bias, query)
    checks.broadcasts("bias", bias, scores)
    if key_mask is not None:
        checks.operand("key_mask", key_mask, query, torch.bool)
        if not 0 < key_mask.dim() < len(scores) or key_mask.shape[-1] != scores[-1]:
            raise ValueError(
                f"key_mask must be [batch, {scores[-1]} keys], not {list(key_mask.shape)}"
            )
        key_mask = per_score(key_mask, len(scores))
        checks.broadcasts("key_mask", key_mask, scores)
    if attn_mask is not None:
        checks.operand(
            "attn_mask", attn_mask, query, torch.bool if attn_mask.dtype == torch.bool else None
        )
        checks.broadcasts("attn_mask", attn_mask, scores)
        if attn_mask.dtype != torch.bool:
            bias, attn_mask = attn_mask if bias is None else attn_mask + bias, None
    bias, attn_mask, key_mask = (_fold(x, scores[:-3]) for x in (bias, attn_mask, key_mask))
    if attn_mask is not None and attn_mask.shape[2] == 1:
        attn_mask, key_mask = None, attn_mask if key_mask is None else attn_mask & key_mask
    return bias, attn_mask, key_mask


def slopes_for_op(slopes: Tensor, query: Tensor, leading: tuple[int, ...]) -> Tensor:
    """`[batch or 1, heads or 1]`, from slopes that broadcast to the scores' leading dimensions."""
    checks.are_tensors(alibi_slopes=slopes)
    checks.operand("alibi_slopes", slopes, query)
    checks.broadcasts("alibi_slopes", slopes, leading)
    return _fold(slopes[..., None, None], leading[:-1])[:, :, 0, 0]
