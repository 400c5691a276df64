"""The stream that reference/dropout.py defines, a block at a time."""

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


def dropout_of(p: float, seed: Tensor | None) -> Dropout | None:
    threshold, scale = threshold_and_scale(p)
    return Dropout(seed, float(threshold), scale) if seed is not None and threshold else None


@triton.jit
def keep_mask(dropout, plane, rows, first_col, COLS: tl.constexpr):
    """`[rows, COLS]`, True where an element stays. `first_col` and `COLS` are multiples of 32."""
    calls = first_col // 8 + tl.arange(0, COLS // 8)
    zero = tl.zeros([rows.shape[0], COLS // 8], tl.uint32)
    row = rows.to(tl.int64)[:, None]
    w0, w1, w2, w3 = tl.philox(
        tl.load(dropout.seed),
        zero + calls[None, :].to(tl.uint32),
        zero + row.to(tl.uint32),
        zero + tl.cast(plane, tl.uint32),
        zero + (row >> 32).to(tl.uint32),
        _ROUNDS,
    )
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    threshold = tl.cast(dropout.threshold, tl.uint32)
    keep = tl.join((words & 0xFFFF) >= threshold, (words >> 16) >= threshold)
    # From (call, word, half) to column order, which leaves each draw in the thread that needs it.
    keep = tl.reshape(keep, [rows.shape[0], COLS // 32, 4, 4, 2])
    return tl.reshape(tl.permute(keep, [0, 1, 3, 2, 4]), [rows.shape[0], COLS])


@triton.jit
def drop(block, dropout, plane, rows, first_col):
    """Multiplies, as torch does, so that dropping a NaN does not hide it."""
    if dropout is not None:
        keep = keep_mask(dropout, plane, rows, first_col, block.shape[1])
        block *= tl.where(keep, dropout.scale, 0.0)
    return block
