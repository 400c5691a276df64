"""A drop-in for `F.scaled_dot_product_attention`, with more kinds of mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Attention
from ..reference.attention import Alignment, Window, alibi_bias
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa
from .attention_gradients import with_kernel, with_reference
from .attention_operands import are_plain_heads, broadcast, slopes_for_op, sort_masks
from .attention_options import Masks, head_size_limit, options_in, options_of, sdpa_is_better
from .mask_copies import kept


def _settle(call: Attention) -> routing.Route:
    batch, heads, queries, _ = call.query.shape
    keys, decoding = call.key.shape[2], routing.flag(queries <= checks.DECODE_QUERIES)
    has_band = call.left >= 0 or call.right >= 0
    banded = has_band and not options_in(call).is_plain_causal(queries, keys)
    if call.bias is not None or call.attn_mask is not None:
        kind = "scored"
    else:
        kind = "padded" if banded or call.key_mask is not None else "dense"
    training = gradients.are_needed(call.query, call.key, call.value, call.bias, call.sinks)
    if sdpa_is_better(call, kind, batch * heads * queries * keys, training, decoding):
        return "torch"
    return "native"


def route_of(call: Attention) -> routing.Route:
    limit = head_size_limit(call.query.shape[3], call.value.shape[3])
    masks = (call.bias, call.alibi_slopes, call.sinks, call.attn_mask, call.key_mask)
    route = routing.choose("attention", (call.query, call.key, call.value, *masks), limit)
    return _settle(call) if route == "either" else route


def _is_small_step(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Of inference, such as decoding from a short cache."""
    if not routing.is_small("attention", key) or key.is_nested or key.shape != value.shape:
        return False
    if not (query.dim() == key.dim() == 4 and key.numel()):
        return False
    if (key.is_cpu and key.dtype != torch.float32) or gradients.are_needed(query, key, value):
        return False
    return 0 < query.numel() * key.shape[2] < routing.small_limit("attention", key)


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
    alibi_slopes: `[heads]` or `[batch, heads]`. A score loses its head's slope times the distance
        between its query and its key, which `align` lines up.
    sinks: `[heads]`. One more score in each of the head's rows, which has no value, and takes no
        scale, softcap or dropout.
    """
    checks.are_tensors(query=query, key=key, value=value)
    plain = (
        attn_mask is key_mask is window is bias is softcap is alibi_slopes is sinks is None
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
    if sinks is not None:
        checks.are_tensors(sinks=sinks)
    query, key, value = autocast.narrow(query, key, value)
    leading = None  # the output's leading shape, if the operands have to be broadcast
    if not are_plain_heads(query.shape, key.shape, value.shape, enable_gqa):
        query, key, value, leading = broadcast(query, key, value, enable_gqa)
    batch, heads, queries, dim = query.shape
    options = options_of(dim, scale, is_causal, window, align, dropout_p, softcap)
    # A trace must hold for other lengths too.
    if query.is_cuda and not (torch.compiler.is_compiling() or routing.is_exporting()):
        options = options.without_idle_edges(queries, key.shape[2])
    scores = (*((batch, heads) if leading is None else leading), queries, key.shape[2])
    masks: Masks = (None, None, None)
    mask_may_change = False
    if attn_mask is not None or key_mask is not None or bias is not None:
        checks.are_tensors_or_none(attn_mask=attn_mask, key_mask=key_mask, bias=bias)
        masks = sort_masks(query, scores, attn_mask, key_mask, bias)
        # SDPA saves a caller's own mask only in its fused kernels, and only if it needs no cast.
        is_fused = not dropout_p and leading is None and dim == value.shape[3]
        is_saved = is_fused and attn_mask is not None and attn_mask.dtype == query.dtype
        learns = gradients.are_needed(query, key, value, sinks)
        mask_may_change = bias is None and not is_saved and learns
    bias, attn_mask, key_mask = masks
    slopes = None if alibi_slopes is None else slopes_for_op(alibi_slopes, query, scores[:-2])
    call = Attention(
        query, key, value, bias, slopes, sinks, attn_mask, None, key_mask, None, *options
    )
    route = route_of(call)
    if slopes is not None and (route != "native" or gradients.are_needed(slopes)):
        penalty = alibi_bias(slopes, queries, key.shape[2], align)
        call = call._replace(bias=penalty if bias is None else bias + penalty, alibi_slopes=None)
        route = route_of(call) if route == "native" else route
    elif slopes is not None:
        call = call._replace(alibi_slopes=slopes.float())

    if route == "native":
        if mask_may_change:
            call = call._replace(attn_mask=kept(attn_mask), key_mask=kept(key_mask))
            call = call._replace(bias=kept(bias)) if call.bias is bias else call
        out = with_kernel(
            call._replace(seed=draw_seed(dropout_p, query.device)) if dropout_p else call
        )
    else:
        checks.shapes(call._replace(dropout_p=0.0))
        out = sdpa.dense(call) if route == "torch" else with_reference(call)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])
