"""The stream that reference/dropout.py defines, a block at a time."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...reference.dropout import ROUNDS, threshold_and_scale

_ROUNDS = tl.constexpr(ROUNDS)


class Dropout(NamedTuple):
    seed: Tensor
    threshold: float  # Triton would compile anew for some integers
    scale: float


@functools.lru_cache(maxsize=64)
def numbers_of(p: float) -> tuple[float, float]:
    """The threshold and the scale."""
    threshold, scale = threshold_and_scale(p)
    return float(threshold), scale


def dropout_of(p: float, seed: Tensor | None) -> Dropout | None:
    threshold, scale = numbers_of(p)
    return Dropout(seed, threshold, scale) if seed is not None and threshold else None


@triton.jit
def _philox(seed, c0, c1, c2, c3):
    """`tl.philox` multiplies twice for the two halves of each product."""
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        first, second = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c1 = (second >> 32).to(tl.uint32) ^ c1 ^ key0, second.to(tl.uint32)
        c2, c3 = (first >> 32).to(tl.uint32) ^ c3 ^ key1, first.to(tl.uint32)
        key0 = tl.add(key0, 0x9E3779B9, sanitize_overflow=False)
        key1 = tl.add(key1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def keep_mask(dropout, flat_head, rows, first_col, COLS: tl.constexpr):
    """`[rows, COLS]`, True where an element stays. `first_col` and `COLS` are multiples of 32."""
    calls = first_col // 8 + tl.arange(0, COLS // 8)
    zero = tl.zeros([rows.shape[0], COLS // 8], tl.uint32)
    row = rows.to(tl.int64)[:, None]
    w0, w1, w2, w3 = _philox(
        tl.load(dropout.seed),
        zero + calls[None, :].to(tl.uint32),
        zero + row.to(tl.uint32),
        zero + tl.cast(flat_head, tl.uint32),
        zero + (row >> 32).to(tl.uint32),
    )
    # Columns as (group, word, call, half). These choices leave each draw in the thread that needs
    # it, and cost nothing. With `tl.join` the words would pass through shared memory.
    shape: tl.constexpr = (rows.shape[0], COLS // 32, 1, 4, 1)
    word, half = tl.arange(0, 4)[:, None, None], tl.arange(0, 2)
    even = tl.where(word == 0, tl.reshape(w0, shape), tl.reshape(w2, shape))
    odd = tl.where(word == 1, tl.reshape(w1, shape), tl.reshape(w3, shape))
    words = tl.where(word % 2 == 0, even, odd)
    # The largest word whose upper half is dropped. That half then needs no shift.
    dropped = ((tl.cast(dropout.threshold, tl.uint32) - 1) << 16) | 0xFFFF
    return tl.reshape(tl.where(half == 0, words << 16, words) > dropped, [rows.shape[0], COLS])


@triton.jit
def drop(block, dropout, flat_head, rows, first_col):
    """Multiplies, as torch does, so that dropping a NaN does not hide it."""
    if dropout is not None:
        keep = keep_mask(dropout, flat_head, rows, first_col, block.shape[1])
        block *= tl.where(keep, dropout.scale, 0.0)
    return block
