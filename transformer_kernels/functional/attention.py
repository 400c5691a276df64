"""A drop-in for `F.scaled_dot_product_attention`, with more kinds of mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa, self_check, trials
from .attention_gradients import with_kernel, with_reference
from .attention_operands import are_plain_heads, broadcast, sort_masks
from .attention_options import Masks, Options, head_size_limit, options_of, sdpa_is_better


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
    return self_check.route(trials.attention, query, value, masks, options, training, decoding)


def route_of(
    query: Tensor, key: Tensor, value: Tensor, masks: Masks, options: Options
) -> routing.Route:
    limit = head_size_limit(query.shape[3], value.shape[3])
    route = routing.choose("attention", (query, key, value, *masks), limit)
    return _settle(query, key, value, masks, options) if route == "either" else route


def _is_small_step(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Of inference, such as decoding from a short cache."""
    if not routing.is_small("attention", key) or key.is_nested or key.shape != value.shape:
        return False
    if not (query.dim() == key.dim() == 4 and key.numel()):
        return False
    if (key.is_cpu and key.dtype != torch.float32) or gradients.are_needed(query, key, value):
        return False
    return 0 < query.numel() * key.shape[2] < routing.SMALL["attention"][not key.is_cpu]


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
    softcap: each scaled score s becomes `softcap * tanh(s / softcap)`, before the bias is added.
    """
    checks.are_tensors(query=query, key=key, value=value)
    plain = (
        attn_mask is key_mask is window is bias is softcap is None
        and dropout_p == 0
        and not is_causal
    )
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
    if not are_plain_heads(query.shape, key.shape, value.shape, enable_gqa):
        query, key, value, leading = broadcast(query, key, value, enable_gqa)
    batch, heads, queries, dim = query.shape
    options = options_of(dim, scale, is_causal, window, align, dropout_p, softcap)
    masks: Masks = (None, None, None)
    if attn_mask is not None or key_mask is not None or bias is not None:
        checks.are_tensors_or_none(attn_mask=attn_mask, key_mask=key_mask, bias=bias)
        scores = (*((batch, heads) if leading is None else leading), queries, key.shape[2])
        masks = sort_masks(query, scores, attn_mask, key_mask, bias)

    route = route_of(query, key, value, masks, options)
    if route == "native":
        seed = draw_seed(dropout_p, query.device) if dropout_p else None
        out = with_kernel(query, key, value, *masks, seed, options)
    else:
        checks.heads(query, key, value, 4)
        if route == "torch":
            out = sdpa.dense(query, key, value, masks, options)
        else:
            out = with_reference(query, key, value, *masks, None, options)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])
