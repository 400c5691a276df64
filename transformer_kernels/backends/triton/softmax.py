"""The online softmax over a head's keys, which the forward and the decode kernels share."""

import triton
import triton.language as tl

from .dropout import keep_mask
from .scores import LOG2E, edge_block, finish_scores, key_blocks, keys_of_tile, lies_within
from .view import load_rows, load_vector, store


@triton.jit
def _fold_block(
    state, q, key, value, masks, dropout, at, key_head, flat_head, rows, first_col, seen, unmasked,
    scale, EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Folds one block of keys into a running softmax."""
    acc, row_max, row_sum = state
    cols, first = first_col + tl.arange(0, seen.shape[0]), at.k_start + first_col
    k = load_rows(key, at.batch, key_head, first, seen, DIM, q.shape[1])
    products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = finish_scores(
        products, masks, at, rows[:, None], cols[None, :], seen[None, :],
        lies_within(unmasked, first_col, seen.shape[0]), scale, EDGE, FOLD,
    )  # fmt: skip

    unit = scale * LOG2E if FOLD else LOG2E
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    # A row that has seen no key yet has a maximum of -inf, and -inf - -inf is NaN.
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    if FOLD and not EDGE and q.dtype != tl.float32:
        # One multiply-add a score. The rounding of a huge offset would overflow the weights, and
        # such a row is one-hot in any unit.
        row_unit = tl.where(tl.abs(shift * unit) < 1 << 24, unit, 1.0)
        weights = tl.exp2(scores * row_unit[:, None] - (shift * row_unit)[:, None])
    else:
        weights = tl.exp2((scores - shift[:, None]) * unit)
    decay = tl.exp2((row_max - shift) * unit)
    row_sum = row_sum * decay + tl.sum(weights, axis=1)
    if dropout is not None:
        # With a literal zero the choice would be made after the cast, on halves of registers.
        keep = keep_mask(dropout, flat_head, rows, first_col, seen.shape[0])
        weights = tl.where(keep, weights, dropout.scale * 0.0)

    v = load_rows(value, at.batch, key_head, first, seen, VALUE_DIM, acc.shape[1])
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION)
    return acc, new_max, row_sum


@triton.jit
def fold_keys(
    q, key, value, masks, dropout, at, scored, key_head, flat_head, rows, first_row, unmasked,
    scale, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, COLS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The weighted sum of the values, with each row's maximum score and sum of weights.

    `scored` is `at`, or the same with a head for each row.
    """
    ROWS: tl.constexpr = q.shape[0]
    state = (
        tl.zeros([ROWS, VALUE_BLOCK], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    start, inner_start, inner_stop, edges = key_blocks(at, first_row, ROWS, COLS)
    # With a mask's summary, the way round an empty loop would write the sums' registers before
    # the wait for the last product, and ptxas would then serialise Hopper's tensor cores.
    if masks.blocks is None or inner_start < inner_stop:
        for first_col in range(inner_start, inner_stop, COLS):
            state = _fold_block(
                state, q, key, value, masks, dropout, scored, key_head, flat_head, rows,
                tl.multiple_of(first_col, COLS), tl.full([COLS], True, tl.int1), unmasked, scale,
                False, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
    for index in range(edges):
        edge = edge_block(index, start, inner_start, inner_stop, COLS)
        seen = keys_of_tile(masks, at, edge + tl.arange(0, COLS), first_row, ROWS)
        if (masks.key_mask is None and masks.blocks is None) or tl.max(seen.to(tl.int32)) > 0:
            state = _fold_block(
                state, q, key, value, masks, dropout, scored, key_head, flat_head, rows,
                edge, seen, unmasked, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
    return state


@triton.jit
def sink_scores(sinks, head, real, scale, FOLD: tl.constexpr):
    """In the unit of the rows' maxima. `real` is a column, and `head` may be one."""
    sink = load_vector(sinks, head + tl.zeros(real.shape, tl.int32), real)
    return tl.sum(tl.where(real, sink / scale if FOLD else sink, float("-inf")), axis=1)


@triton.jit
def fold_sinks(state, sinks, head, real, scale, FOLD: tl.constexpr):
    """One more score for each row, which has no value."""
    if sinks is not None:
        acc, row_max, row_sum = state
        sink, unit = sink_scores(sinks, head, real, scale, FOLD), scale * LOG2E if FOLD else LOG2E
        new_max = tl.maximum(row_max, sink)
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        decay = tl.exp2((row_max - shift) * unit)
        state = (acc * decay[:, None], new_max, row_sum * decay + tl.exp2((sink - shift) * unit))
    return state


@triton.jit
def write_rows(state, out, stats, dropout, batch, head, tokens, real, VALUE_DIM: tl.constexpr):
    """Normalises and stores. `tokens` and `real` are columns, and `head` may be one."""
    acc, row_max, row_sum = state
    empty = (row_sum == 0)[:, None]
    inverse = tl.where(empty, 0.0, 1 / row_sum[:, None])
    acc = tl.where(empty, 0.0, acc * (inverse if dropout is None else inverse * dropout.scale))
    dims = tl.arange(0, acc.shape[1])[None, :]
    store(out, batch, head, tokens, dims, real & (dims < VALUE_DIM), acc)
    store(stats, batch, head, 0, tokens, real, tl.where(empty, 0.0, row_max[:, None]))
    store(stats, batch, head, 1, tokens, real, inverse)
