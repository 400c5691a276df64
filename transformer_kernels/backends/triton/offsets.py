"""Checks a packed batch's offsets on the device, which needs no sync.

It is a kernel of its own, since an assertion is a call, which serialises Hopper's tensor cores.
"""

import triton
import triton.language as tl

from ..arguments import PackedAttention
from .replay import ASSERTING, launch
from .view import load, view_of

_STEP = tl.constexpr(256)


@triton.jit
def _are_right(starts, sequences, tokens, longest):
    zero = tl.zeros_like(sequences)
    right = load(starts, 0, 0, 0, zero, zero == 0) == 0
    right &= load(starts, 0, 0, 0, sequences, zero == 0) == tokens
    for first in range(0, sequences, _STEP):
        places = first + tl.arange(0, _STEP)
        ends = load(starts, 0, 0, 0, places + 1, places < sequences).to(tl.int64)
        lengths = ends - load(starts, 0, 0, 0, places, places < sequences).to(tl.int64)
        right &= (tl.min(lengths) >= 0) & (tl.max(lengths) <= longest)
    return right


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "longest_query", "longest_key"])
def check_offsets_kernel(q_starts, k_starts, sequences, queries, keys, longest_query, longest_key):
    tl.device_assert(
        _are_right(q_starts, sequences, queries, longest_query),
        "cu_seqlens_q must rise from 0 to the token count, in steps of at most max_seqlen_q",
    )
    tl.device_assert(
        _are_right(k_starts, sequences, keys, longest_key),
        "cu_seqlens_k must rise from 0 to the token count, in steps of at most max_seqlen_k",
    )


def check_offsets(call: PackedAttention) -> None:
    queries, keys = len(call.query), len(call.key)
    launch(
        check_offsets_kernel,
        1,
        q_starts=view_of(call.cu_seqlens_q),
        k_starts=view_of(call.cu_seqlens_k),
        sequences=len(call.cu_seqlens_q) - 1,
        queries=queries,
        keys=keys,
        longest_query=min(call.max_seqlen_q, queries),
        longest_key=min(call.max_seqlen_k, keys),
        num_warps=1,
        **ASSERTING,
    )
