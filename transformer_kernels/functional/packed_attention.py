"""Attention on sequences that lie end to end, with no padding."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import checks, ops
from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed
from . import autocast, routing, self_check
from .attention import with_torch
from .attention_options import Options, head_size_limit, options_of, refuse_groups


def _trial(
    samples: self_check.Samples, dtype: torch.dtype, dim: int, value_dim: int, dropout: bool
) -> tuple[list[Tensor], list[Tensor]]:
    starts = torch.tensor([0, 7, 7, 300], dtype=torch.int32, device=samples.device)
    query, key, value = (samples.normal(dtype, 300, 2, size) for size in (dim, dim, value_dim))
    tensors: Any = (query, key, value, starts, starts)
    options = Options(dim**-0.5, -1, -1, False, 0.25 * dropout)
    ours, _ = ops.packed_attention_forward(*tensors, samples.seed, 293, 293, *options)
    keywords = options.as_keywords()
    return [ours], [reference.packed_attention(*tensors, 293, 293, seed=samples.seed, **keywords)]


def _with_torch(
    query: Tensor, key: Tensor, value: Tensor, starts_q: Tensor, starts_k: Tensor, options: Options
) -> Tensor:
    """SDPA on one sequence after another."""
    q, k, v = (
        x.transpose(0, 1)[None].split(
            [end - start for start, end in itertools.pairwise(starts.tolist())] or [0], dim=2
        )
        for x, starts in ((query, starts_q), (key, starts_k), (value, starts_k))
    )
    outputs = [with_torch(*x, (None, None, None), options) for x in zip(q, k, v, strict=True)]
    return torch.cat([out[0].transpose(0, 1) for out in outputs])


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
    checks.packed_attention(*tensors)
    if not enable_gqa and key.shape[1] != query.shape[1]:
        refuse_groups(query.shape[1], "key", key.shape[1])
    options = options_of(query, scale, is_causal, window, align, dropout_p)

    route = routing.choose("attention", tensors, None, head_size_limit(query, value))
    if self_check.is_needed(route, query):
        sizes = [self_check.size_class(x.shape[2], checks.MAX_HEAD_SIZE) for x in (query, value)]
        route = self_check.route_after(_trial, query, query.dtype, *sizes, dropout_p > 0)
    if route == "native":
        seed = draw_seed(dropout_p, query.device)
        return ops.packed_attention_forward.default(
            *tensors, seed, max_seqlen_q, max_seqlen_k, *options
        )[0]

    checks.offsets("q", cu_seqlens_q, query.shape[0], max_seqlen_q)
    checks.offsets("k", cu_seqlens_k, key.shape[0], max_seqlen_k)
    if route == "torch":
        return _with_torch(*tensors, options)
    return reference.packed_attention(*tensors, max_seqlen_q, max_seqlen_k, **options.as_keywords())
