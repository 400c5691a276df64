"""Attention on sequences that lie end to end, with no padding."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..backends import checks
from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed
from . import autocast, gradients, routing, sdpa, self_check
from .attention_gradients import packed_attention_forward, packed_with_reference
from .attention_options import Options, head_size_limit, options_of, refuse_groups, sdpa_is_better


def _with_kernel(*args: Any) -> Tensor:
    """Takes the op's six tensors and two lengths, then the Options."""
    return packed_attention_forward(*args[:-1], *args[-1])[0]


def _trial(
    samples: self_check.Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    dropout: bool,
    training: bool,
) -> self_check.Outcome:
    starts = torch.tensor([0, 7, 7, 300], dtype=torch.int32, device=samples.device)
    operands = [samples.normal(dtype, 300, 2, size) for size in (dim, dim, value_dim)]
    rest = (
        starts,
        starts,
        samples.seed,
        293,
        293,
        Options(dim**-0.5, -1, -1, False, 0.25 * dropout),
    )
    return samples.compare(_with_kernel, packed_with_reference, training, operands, *rest)


def _settle(query: Tensor, key: Tensor, value: Tensor, options: Options) -> routing.Route:
    training = gradients.are_needed(query, key, value)
    # SDPA needs the sequences padded again, so it cannot win by a cheaper call.
    if sdpa_is_better(query, "padded", sys.maxsize, options, training, decoding=False):
        return "torch"
    if not self_check.is_needed(query):
        return "native"
    sizes = [self_check.size_class(x.shape[2], checks.MAX_HEAD_SIZE) for x in (query, value)]
    dropout = routing.flag(options.dropout_p > 0)
    return self_check.route_after(_trial, query, query.dtype, *sizes, dropout, training)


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
) -> Tensor:
    """`attention` on `[tokens, heads, dim]`. Sequence i is `cu_seqlens[i]:cu_seqlens[i + 1]`.

    The offsets are int32 and rise from 0 to the token count. `max_seqlen_q` and `max_seqlen_k` are
    at least the longest lengths. On a GPU, checking those values would need a sync: wrong ones are
    clamped, so they give wrong rows but never touch other memory.
    """
    query, key, value = autocast.narrow(query, key, value)
    tensors = (query, key, value, cu_seqlens_q, cu_seqlens_k)
    if not query.dim() == key.dim() == value.dim() == 3:
        checks.packed_attention(*tensors)
    _, heads, dim = query.shape
    if not enable_gqa and key.shape[1] != heads:
        refuse_groups(heads, "key", key.shape[1])
    options = options_of(dim, scale, is_causal, window, align, dropout_p)

    route = routing.choose("attention", tensors, head_size_limit(dim, value.shape[2]))
    if route == "either":
        route = _settle(query, key, value, options)
    rest = (max_seqlen_q, max_seqlen_k, options)
    if route == "native":
        return _with_kernel(*tensors, draw_seed(dropout_p, query.device), *rest)

    checks.packed_attention(*tensors)
    if route == "reference" or (query.is_cpu and routing.can_read(cu_seqlens_q)):
        checks.offsets("q", cu_seqlens_q, query.shape[0], max_seqlen_q)
        checks.offsets("k", cu_seqlens_k, key.shape[0], max_seqlen_k)
    if route == "torch":
        return sdpa.packed(*tensors, *rest)
    return packed_with_reference(*tensors, None, *rest)
