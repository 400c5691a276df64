"""Attention on sequences that lie end to end, with no padding."""

import sys
from collections.abc import Sequence

from torch import Tensor

from ..backends import checks
from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa, self_check, trials
from .attention_gradients import packed_with_kernel, packed_with_reference
from .attention_options import Options, head_size_limit, options_of, refuse_groups, sdpa_is_better


def route_of(tensors: Sequence[Tensor], options: Options) -> routing.Route:
    query, key, value = tensors[:3]
    route = routing.choose("attention", tensors, head_size_limit(query.shape[2], value.shape[2]))
    if route != "either":
        return route
    training = gradients.are_needed(query, key, value)
    # SDPA needs the sequences padded again, so it cannot win by a cheaper call.
    if sdpa_is_better(query, "padded", sys.maxsize, options, training, decoding=False):
        return "torch"
    return self_check.route(trials.packed_attention, query, value, options, training)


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
    softcap: float | None = None,
) -> Tensor:
    """`attention` on `[tokens, heads, dim]`. Sequence i is `cu_seqlens[i]:cu_seqlens[i + 1]`.

    The offsets are int32 and rise from 0 to the token count. `max_seqlen_q` and `max_seqlen_k` are
    at least the longest lengths. On a GPU, checking those values would need a sync: wrong ones are
    clamped, so they give wrong rows but never touch other memory.
    """
    checks.are_tensors(
        query=query, key=key, value=value, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    query, key, value = autocast.narrow(query, key, value)
    tensors = (query, key, value, cu_seqlens_q, cu_seqlens_k)
    if not query.dim() == key.dim() == value.dim() == 3:
        checks.packed_attention(*tensors)
    _, heads, dim = query.shape
    if not enable_gqa and key.shape[1] != heads:
        refuse_groups(heads, "key", key.shape[1])
    options = options_of(dim, scale, is_causal, window, align, dropout_p, softcap)

    route = route_of(tensors, options)
    rest = (max_seqlen_q, max_seqlen_k, options)
    if route == "native":
        return packed_with_kernel(*tensors, draw_seed(dropout_p, query.device), *rest)

    checks.packed_attention(*tensors)
    if route == "reference" or (query.is_cpu and routing.can_read(cu_seqlens_q)):
        checks.offsets("q", cu_seqlens_q, query.shape[0], max_seqlen_q)
        checks.offsets("k", cu_seqlens_k, key.shape[0], max_seqlen_k)
    if route == "torch":
        return sdpa.packed(*tensors, *rest)
    return packed_with_reference(*tensors, None, *rest)
