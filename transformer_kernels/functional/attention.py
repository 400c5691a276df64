"""A drop-in for `F.scaled_dot_product_attention`, with more kinds of mask."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..reference.attention import Alignment, Window, per_score
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa, self_check
from .attention_gradients import attention_forward, with_reference
from .attention_options import (
    Masks,
    Options,
    head_size_limit,
    options_of,
    refuse_groups,
    sdpa_is_better,
)

_SMALL = (1 << 18, 1 << 18)


def _fold(x: Any, batch: tuple[int, ...]) -> Any:
    """Makes `[..., heads, rows, cols]` four-dimensional. What broadcasts whole is not copied."""
    if x is None or (x.dim() == 4 and len(batch) == 1):
        return x
    inner = (1, 1, 1, *x.shape)[-3:]
    if math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *inner)
    return x.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _are_plain_heads(query: torch.Size, key: torch.Size, value: torch.Size, grouped: bool) -> bool:
    """Whether the shapes are four-dimensional and need no broadcasting."""
    if not (len(query) == len(key) == len(value) == 4 and query[0] == key[0] == value[0]):
        return False
    heads, key_heads = query[1], key[1]
    in_groups = grouped and 0 < key_heads < heads and heads % key_heads == 0
    return key_heads == value[1] and (heads == key_heads or in_groups)


def _broadcast(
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
    return query.expand(-1, heads, -1, -1), key, value, (*batch, heads)[: rank and None]


def _is_padding(mask: Any, query: Tensor, scores: tuple[int, ...]) -> bool:
    """The commonest mask, which needs no sorting."""
    one_row = len(scores) == 4 and mask.shape == (scores[0], 1, 1, scores[3])
    return one_row and mask.dtype == torch.bool and mask.device == query.device


def _sort_masks(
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


def _with_kernel(*args: Any) -> Tensor:
    """Takes the op's seven tensors, then the Options."""
    query, key, value, bias, attn_mask, key_mask, seed, options = args
    if attn_mask is not None and attn_mask.shape[2] > 0:
        # Keys that no query sees are padding: the kernels skip them and never read their garbage.
        seen = attn_mask.view(torch.uint8).amax(dim=2, keepdim=True) != 0
        key_mask = seen if key_mask is None else seen & key_mask
    return attention_forward(query, key, value, bias, attn_mask, key_mask, seed, *options)[0]


def _trial(
    samples: self_check.Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    bias_dtype: torch.dtype | None,
    has_mask: bool,
    has_key_mask: bool,
    dropout: bool,
    training: bool,
    decoding: bool,
) -> self_check.Outcome:
    queries, keys = (3, 544) if decoding else (160, 288)
    query, key = samples.normal(dtype, 2, 2, queries, dim), samples.normal(dtype, 2, 1, keys, dim)
    value = samples.normal(dtype, 2, 1, keys, value_dim)
    key_mask = None
    if has_key_mask:
        # One sequence has holes, and the other takes the loop that tests no edges.
        key_mask = samples.mask(True, 2, 1, 1, keys)
        key_mask[1] = torch.arange(keys, device=samples.device) < 270  # type: ignore[index]
    bias, attn_mask = (
        samples.normal(bias_dtype, 1, 2, queries, keys),
        samples.mask(has_mask, 1, 1, queries, keys),
    )
    options = Options(dim**-0.5, -1, 0, True, 0.25 * dropout)
    operands = (query, key, value, bias)
    return samples.compare(
        _with_kernel, with_reference, training, operands, attn_mask, key_mask, samples.seed, options
    )


def _settle(
    query: Tensor, key: Tensor, value: Tensor, masks: Masks, options: Options
) -> routing.Route:
    bias, attn_mask, key_mask = masks
    batch, heads, queries, _ = query.shape
    keys, decoding = key.shape[2], routing.flag(queries <= checks.DECODE_QUERIES)
    banded = (options.left >= 0 or options.right >= 0) and not options.is_plain_causal(
        queries, keys
    )
    if bias is not None or attn_mask is not None:
        kind = "scored"
    else:
        kind = "padded" if banded or key_mask is not None else "dense"
    training = gradients.are_needed(query, key, value, bias)
    if sdpa_is_better(query, kind, batch * heads * queries * keys, options, training, decoding):
        return "torch"
    if not self_check.is_needed(query):
        return "native"
    sizes = [self_check.size_class(x.shape[3], checks.MAX_HEAD_SIZE) for x in (query, value)]
    flags = (
        attn_mask is not None,
        key_mask is not None,
        routing.flag(options.dropout_p > 0),
        training,
        decoding,
    )
    return self_check.route_after(
        _trial, query, query.dtype, *sizes, self_check.dtype_of(bias), *flags
    )


def _is_small_step(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Of inference, such as decoding from a short cache."""
    if not routing.is_small(key, _SMALL) or key.is_nested or key.shape != value.shape:
        return False
    if not (query.dim() == key.dim() == 4 and key.numel()) or (
        key.is_cpu and key.dtype != torch.float32
    ):
        return False
    return 0 < query.numel() * key.shape[2] < _SMALL[0] and not gradients.are_needed(
        query, key, value
    )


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
) -> Tensor:
    """`softmax(query @ key.mT * scale + bias) @ value` on `[batch, heads, length, dim]`.

    The arguments up to `enable_gqa` are those of `F.scaled_dot_product_attention`. A query sees a
    key only if every mask allows it, and a query that sees no key gives zeros.

    key_mask: `[batch, keys]`, True for real keys and False for padding.
    window: `(left, right)`. Query i sees keys i - left to i + right. None is no limit.
    align: which corner `is_causal` and `window` start from when the lengths differ.

        top_left   1 0 0 0      bottom_right   1 1 1 0
                   1 1 0 0      (a KV cache)   1 1 1 1

    bias: added to the scaled scores. It broadcasts to `[batch, heads, queries, keys]`.
    """
    plain = attn_mask is key_mask is window is bias is None and dropout_p == 0 and not is_causal
    if plain and align == "top_left" and _is_small_step(query, key, value):
        # Anything that torch refuses gets our own checks.
        try:
            return F.scaled_dot_product_attention(
                query, key, value, scale=scale, enable_gqa=enable_gqa
            )
        except RuntimeError:
            pass
    query, key, value = autocast.narrow(query, key, value)
    leading = None  # the output's leading shape, if the operands have to be broadcast
    if not _are_plain_heads(query.shape, key.shape, value.shape, enable_gqa):
        query, key, value, leading = _broadcast(query, key, value, enable_gqa)
    batch, heads, queries, dim = query.shape
    options = options_of(dim, scale, is_causal, window, align, dropout_p)
    masks: Masks = (None, None, None)
    if attn_mask is not None or key_mask is not None or bias is not None:
        scores = (*((batch, heads) if leading is None else leading), queries, key.shape[2])
        masks = _sort_masks(query, scores, attn_mask, key_mask, bias)

    limit = head_size_limit(dim, value.shape[3])
    route = routing.choose("attention", (query, key, value, *masks), limit)
    if route == "either":
        route = _settle(query, key, value, masks, options)
    if route == "native":
        seed = draw_seed(dropout_p, query.device) if dropout_p else None
        out = _with_kernel(query, key, value, *masks, seed, options)
    else:
        checks.heads(query, key, value, 4)
        if route == "torch":
            out = sdpa.dense(query, key, value, masks, options)
        else:
            out = with_reference(query, key, value, *masks, None, options)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])
