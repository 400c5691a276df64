"""Attention on sequences that lie end to end, with no padding."""

import sys

from torch import Tensor

from ..backends import checks
from ..backends.arguments import PackedAttention
from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa
from .attention_gradients import with_kernel, with_reference
from .attention_operands import slopes_for_op
from .attention_options import head_size_limit, options_of, refuse_groups, sdpa_is_better


def route_of(call: PackedAttention) -> routing.Route:
    heads = (call.query, call.key, call.value)
    tensors = (
        *heads,
        call.bias,
        call.alibi_slopes,
        call.sinks,
        call.cu_seqlens_q,
        call.cu_seqlens_k,
    )
    limit = head_size_limit(call.query.shape[2], call.value.shape[2])
    route = routing.choose("attention", tensors, limit)
    if route != "either":
        return route
    training = gradients.are_needed(*heads, call.bias)
    # SDPA needs the sequences padded again, so it cannot win by a cheaper call.
    kind = "padded" if call.bias is None else "scored"
    if sdpa_is_better(call, kind, sys.maxsize, training, decoding=False):
        return "torch"
    return "native"


def _with_slopes_as_bias(call: PackedAttention) -> PackedAttention:
    penalty = sdpa.packed_alibi(call)
    bias = penalty if call.bias is None else call.bias + penalty
    return call._replace(bias=bias, alibi_slopes=None)


def run(call: PackedAttention) -> Tensor:
    """It draws the seed."""
    route, query, slopes = route_of(call), call.query, call.alibi_slopes
    if route == "native" and not gradients.are_needed(slopes):
        slopes = None if slopes is None else slopes.float()
        return with_kernel(
            call._replace(alibi_slopes=slopes, seed=draw_seed(call.dropout_p, query.device))
        )

    checks.shapes(call._replace(dropout_p=0.0, alibi_slopes=None))
    if slopes is not None:
        return run(_with_slopes_as_bias(call))
    reads = route == "reference" or (query.is_cpu and routing.can_read(call.cu_seqlens_q))
    if reads or (query.is_cuda and not call.trusts_offsets):
        check = checks.offsets if reads else checks.offsets_on_device
        check("q", call.cu_seqlens_q, query.shape[0], call.max_seqlen_q)
        check("k", call.cu_seqlens_k, call.key.shape[0], call.max_seqlen_k)
    return sdpa.packed(call) if route == "torch" else with_reference(call)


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
) -> Tensor:
    """`attention` on `[tokens, heads, dim]`. Sequence i is `cu_seqlens[i]:cu_seqlens[i + 1]`.

    The offsets are int32 and rise from 0 to the token count. `max_seqlen_q` and `max_seqlen_k` are
    at least the longest lengths. On a GPU, wrong ones fail an assertion on the device.

    `bias` is by position within the sequence. It broadcasts to
    `[sequences, heads, max_seqlen_q, max_seqlen_k]`.
    """
    checks.are_tensors(
        query=query, key=key, value=value, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    query, key, value = autocast.narrow(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.dim() != 3:
            checks.operand(name, x, query, rank=3)
    _, heads, dim = query.shape
    if not enable_gqa and key.shape[1] != heads:
        refuse_groups(heads, "key", key.shape[1])
    options = options_of(dim, scale, is_causal, window, align, dropout_p, softcap)
    if bias is not None:
        checks.are_tensors(bias=bias)
        bias = bias[(None,) * (4 - bias.dim())]
    if alibi_slopes is not None:
        alibi_slopes = slopes_for_op(alibi_slopes, query, (cu_seqlens_q.numel() - 1, heads))
    if sinks is not None:
        checks.are_tensors(sinks=sinks)
    offsets = (cu_seqlens_q, cu_seqlens_k, None, max_seqlen_q, max_seqlen_k, False)
    return run(PackedAttention(query, key, value, bias, alibi_slopes, sinks, *offsets, *options))
