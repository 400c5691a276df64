"""Some heads of one token as rotary embedding takes them apart, in float32.

The parts are the first feature of each pair, the second, and the features that are not turned.
"""

import triton
import triton.language as tl

from .view import load, store


@triton.jit
def load_parts(
    view, batch, token, rows, inside, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = load(view, batch, token, rows, cols, inside & (cols < 2 * HALF))
        first, second = tl.split(tl.reshape(both, [both.shape[0], PAIRS, 2]))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        first = load(view, batch, token, rows, cols, inside & (cols < HALF))
        second = load(view, batch, token, rows, cols + HALF, inside & (cols < HALF))
    rest = tl.zeros([rows.shape[0], REST], tl.float32)
    if DIM > 2 * HALF:
        others = 2 * HALF + tl.arange(0, REST)[None, :]
        rest = load(view, batch, token, rows, others, inside & (others < DIM)).to(tl.float32)
    return first.to(tl.float32), second.to(tl.float32), rest


@triton.jit
def store_parts(
    view, batch, token, rows, inside, parts, DIM: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    first, second, rest = parts
    PAIRS: tl.constexpr = first.shape[1]
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.reshape(tl.join(first, second), [first.shape[0], 2 * PAIRS])
        store(view, batch, token, rows, cols, inside & (cols < 2 * HALF), both)
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        store(view, batch, token, rows, cols, inside & (cols < HALF), first)
        store(view, batch, token, rows, cols + HALF, inside & (cols < HALF), second)
    if DIM > 2 * HALF:
        others = 2 * HALF + tl.arange(0, rest.shape[1])[None, :]
        store(view, batch, token, rows, others, inside & (others < DIM), rest)


@triton.jit
def load_row(
    view, batch, token, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """A weight or a table's entries, which all heads share."""
    row = tl.zeros([1, 1], tl.int32)
    return load_parts(view, batch, token, row, row == 0, DIM, HALF, PAIRS, REST, INTERLEAVED)


@triton.jit
def times(x, y):
    return x[0] * y[0], x[1] * y[1], x[2] * y[2]


@triton.jit
def scaled(x, factor):
    return x[0] * factor, x[1] * factor, x[2] * factor


@triton.jit
def plus(x, y):
    return x[0] + y[0], x[1] + y[1], x[2] + y[2]


@triton.jit
def mean_of(x, DIM: tl.constexpr, HALF: tl.constexpr):
    """Of each head."""
    total = tl.sum(x[0] + x[1], axis=1, keep_dims=True)
    if DIM > 2 * HALF:
        total += tl.sum(x[2], axis=1, keep_dims=True)
    return total / DIM
