"""The mask model: which keys a query sees, which blocks can be skipped, and the finished scores."""

from typing import NamedTuple

import triton
import triton.language as tl

from .mask_blocks import scan_blocks, uses_keys
from .view import View, extend_span, load, pointers

LOG2E = tl.constexpr(1.4426950408889634)
_SCAN = tl.constexpr(512)  # keys of the padding mask per step of the search for its ends


class Masks(NamedTuple):
    softcap: float | None = None
    alibi_slopes: View | None = None
    bias: View | None = None
    attn_mask: View | None = None
    # Of those two. Where Triton sees a multiple of 16, it loads them 16 bytes wide.
    width: int | None = None
    height: int | None = None  # of a packed batch's bias
    blocks: View | None = None  # the summary of `attn_mask`
    key_mask: View | None = None
    q_starts: View | None = None
    k_starts: View | None = None
    end: None = None  # Triton 3.6 loses a nested stride of 1 unless a None follows it


class Head(NamedTuple):
    """One head of one sequence. Query i stands at key i + shift, and sees i + low to i + high."""

    batch: tl.tensor
    head: tl.tensor
    q_start: tl.tensor
    queries: tl.tensor
    k_start: tl.tensor
    keys: tl.tensor
    first_key: tl.tensor  # the keys before this one and from end_key on are all hidden
    end_key: tl.tensor
    solid: tl.tensor  # no padding and no empty block of the mask lies between the two
    shift: tl.tensor
    low: tl.tensor
    high: tl.tensor


@triton.jit
def _span(starts, batch, length, longest):
    """Wrong offsets are clamped, so that they reach no other memory before their check fails."""
    first = tl.zeros_like(length)
    if starts is not None:
        first = tl.load(starts.data + batch.to(tl.int64) * starts.col_stride)
        end = tl.load(starts.data + (batch + 1).to(tl.int64) * starts.col_stride)
        first = tl.minimum(tl.maximum(first, 0), length)
        length = tl.minimum(tl.maximum(end, first), length) - first
        if longest is not None:
            length = tl.minimum(length, longest)
    return first, length


@triton.jit
def find_head(masks, batch, head, queries, keys, left, right, bottom_right, part=None):
    """With `part`, a range of keys, those outside it count as padding."""
    q_start, queries = _span(masks.q_starts, batch, queries, masks.height)
    k_start, keys = _span(masks.k_starts, batch, keys, masks.width)
    first, end = tl.zeros_like(keys), keys
    if part is not None:
        first, end = part[0], tl.minimum(part[1], keys)
    real = (first, end, end - first)
    if masks.key_mask is not None:
        real = (end, first, tl.zeros_like(keys))
        for start in range(first, end, _SCAN):
            cols = start + tl.arange(0, _SCAN)
            real = extend_span(
                real, cols, load(masks.key_mask, batch, head, 0, cols, cols < end) != 0
            )
    shift = bottom_right * (keys - queries)
    return Head(
        batch, head, q_start, queries, k_start, keys, real[0], real[1],
        real[2] == real[1] - real[0], shift, shift - left, shift + right,
    )  # fmt: skip


@triton.jit
def narrow_to_mask(masks, at, first_row, ROWS: tl.constexpr):
    """The head as a block of queries sees it, and the keys for which its mask is all True."""
    unmasked = (0, 0)
    if masks.blocks is not None:
        first, end, solid, unmasked = scan_blocks(
            masks.blocks, at.batch, at.head, first_row, at.queries, at.keys, ROWS
        )
        at = Head(
            at.batch, at.head, at.q_start, at.queries, at.k_start, at.keys,
            tl.maximum(at.first_key, first), tl.minimum(at.end_key, end), at.solid & solid,
            at.shift, at.low, at.high,
        )  # fmt: skip
    return at, unmasked


@triton.jit
def lies_within(span, first, SIZE: tl.constexpr):
    """As 1 or 0."""
    return tl.where(tl.minimum(first - span[0], span[1] - first - SIZE) >= 0, 1, 0)


@triton.jit
def split_range(first, end, inner_first, inner_end, solid, STEP: tl.constexpr):
    """Covers [first, end) with blocks. Those inside the inner range need no test of their edges.

    Returns where the blocks start, where the inner ones start and end, and the count of the others.
    """
    start = tl.maximum(first, 0) // STEP * STEP
    stop = tl.where(end > tl.maximum(first, 0), tl.cdiv(end, STEP) * STEP, start)
    inner_start = tl.cdiv(tl.minimum(tl.maximum(inner_first, start), stop), STEP) * STEP
    inner_stop = tl.minimum(tl.maximum(inner_end, inner_start), stop) // STEP * STEP
    inner_stop = tl.where(solid, inner_stop, inner_start)
    return start, inner_start, inner_stop, (stop - start - (inner_stop - inner_start)) // STEP


@triton.jit
def edge_block(index, start, inner_start, inner_stop, STEP: tl.constexpr):
    """Where one of the blocks around the inner range starts."""
    at = start + index * STEP
    return tl.multiple_of(tl.where(at < inner_start, at, at + inner_stop - inner_start), STEP)


@triton.jit
def key_blocks(at, first_row, ROWS: tl.constexpr, STEP: tl.constexpr):
    """`split_range` over the keys that a block of queries sees."""
    last_row = tl.minimum(first_row + ROWS, at.queries) - 1
    return split_range(
        tl.maximum(at.first_key, first_row + at.low),
        tl.minimum(at.end_key, last_row + at.high + 1),
        tl.maximum(at.first_key, last_row + at.low),
        tl.minimum(at.end_key, first_row + at.high + 1),
        at.solid,
        STEP,
    )


@triton.jit
def seen_keys(masks, at, cols, first_row, end_row):
    """The real keys that some query of the range sees. The others may hold garbage."""
    first = tl.maximum(at.first_key, first_row + at.low)
    end = tl.minimum(at.end_key, tl.minimum(end_row, at.queries) + at.high)
    seen = (cols >= first) & (cols < end)
    if masks.key_mask is not None:
        seen = load(masks.key_mask, at.batch, at.head, 0, cols, seen) != 0
    return seen


@triton.jit
def keys_of_tile(masks, at, cols, first_row, ROWS: tl.constexpr):
    """`seen_keys` for one block of queries, less those in empty blocks of the mask."""
    seen = seen_keys(masks, at, cols, first_row, first_row + ROWS)
    if masks.blocks is not None:
        seen = uses_keys(masks.blocks, at.batch, at.head, first_row, at.queries, cols, seen, ROWS)
    return seen


@triton.jit
def tanh(x):
    """Near zero the formula with an exponential would cancel, so there it takes the series."""
    square = x * x
    series = ((-929569 / 638512875 * square + 21844 / 6081075) * square - 1382 / 155925) * square
    series = (((series + 62 / 2835) * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    far = 1 - 2 / (1 + tl.exp2(tl.abs(x) * (2 * LOG2E)))
    return tl.where(tl.abs(x) < 0.5, x * (series * square + 1), tl.where(x < 0, -far, far))


@triton.jit
def finish_scores(
    products, masks, at, rows, cols, seen, is_unmasked, scale, EDGE: tl.constexpr,
    FOLD: tl.constexpr,
):  # fmt: skip
    """`rows`, `cols` and `seen` broadcast to the block, which may be transposed.

    With FOLD the scale is left to the exponent. Without, a bias is added in natural units, where
    the lowest float does not overflow. With `is_unmasked` the boolean mask is not read.
    """
    if masks.softcap is None:
        scores = products if FOLD else products * scale
    else:
        scores = masks.softcap * tanh(products * (scale / masks.softcap))
    if masks.alibi_slopes is not None:
        slope = tl.load(pointers(masks.alibi_slopes, 0, 0, at.batch, at.head))
        scores -= slope * tl.abs((rows + at.shift).to(tl.float32) - cols.to(tl.float32))
    if masks.width is not None:
        inside = (rows < at.queries) & (cols < masks.width)
        if masks.bias is not None:
            scores += load(masks.bias, at.batch, at.head, rows, cols, inside).to(tl.float32)
        if masks.attn_mask is not None:
            is_read = (rows < at.queries) & (cols < masks.width * (1 - is_unmasked))
            allowed = load(masks.attn_mask, at.batch, at.head, rows, cols, is_read)
            scores = tl.where(allowed >= 1 - is_unmasked, scores, float("-inf"))
    if EDGE:
        # One unsigned comparison tests both edges. A thread holds few of the block's rows and many
        # of its columns, so the bounds are worked out for the rows.
        if rows.shape[0] == 1:
            count = tl.where(seen, at.high - at.low + 1, 0)
            visible = (rows - (cols - at.high)).to(tl.uint32) < count.to(tl.uint32)
        else:
            first = tl.maximum(rows + at.low, at.first_key)
            count = tl.maximum(tl.minimum(rows + at.high + 1, at.end_key) - first, 0)
            visible = (cols - first).to(tl.uint32) < count.to(tl.uint32)
            if masks.key_mask is not None:
                visible &= seen
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def view_of_stats(data, q_starts, heads, queries):
    """A view of a dense `[batch, head, 2, query]` tensor.

    Were its strides arguments, Triton would compile again as they became multiples of 16.
    """
    length = tl.cast(queries, tl.int64)
    batch_stride = length * 2 * (heads if q_starts is None else 0)
    return View(data, batch_stride, length * 2, length, 1)
