"""What attention's backward kernels share: weights recomputed from each query's row statistics.

Those are the shift of the exponent, the inverse sum of the weights, grad_out . out, and the top
score's gradient. They leave out dropout's scale, which the kernels apply to their sums.

Where one key has most of a query's weight, its score's gradient is a difference of near-equal
numbers, one of them from the rounded output. A row's gradients sum to zero, so that key takes minus
the sum of the others instead, of which a sink is one.
"""

import triton
import triton.language as tl

from .dropout import keep_mask
from .scores import LOG2E, finish_scores, tanh
from .softmax import sink_scores
from .view import load

# A sequence's statistics start and end at a multiple of this, so that they load 16 bytes at a time.
ALIGN = tl.constexpr(16)
STATISTICS = tl.constexpr(4)
# A row has a top key if its largest weight is above the first. The kernels that only read its
# gradient do so from the second on, so that no rounding makes them disagree.
PEAKED, _SURELY_PEAKED = tl.constexpr(0.6), tl.constexpr(0.7)


@triton.jit
def first_row_stats(stats, dropout, at, rows, grad, out, scale, FOLD: tl.constexpr):
    """The three that are known before the keys are."""
    shift = load(stats, at.batch, at.head, 0, at.q_start + rows, rows < at.queries)
    inverse = load(stats, at.batch, at.head, 1, at.q_start + rows, rows < at.queries)
    if FOLD and grad.dtype != tl.float32:
        shift = shift * (scale * LOG2E) - tl.log2(inverse)
    dot = tl.sum(grad.to(tl.float32) * out.to(tl.float32), axis=1)
    if dropout is not None:
        dot = tl.where(dropout.scale > 0, dot / dropout.scale, dot)
    return shift, inverse, dot


@triton.jit
def sink_weights(sinks, stats, at, rows, scale, FOLD: tl.constexpr):
    real = rows < at.queries
    shift = load(stats, at.batch, at.head, 0, at.q_start + rows, real)
    inverse = load(stats, at.batch, at.head, 1, at.q_start + rows, real)
    sink = sink_scores(sinks, at.head, real[:, None], scale, FOLD)
    # A forward pass on torch's ops may have rounded the sink to just under this.
    return tl.exp2(tl.minimum(sink - shift, 0.0) * (scale * LOG2E if FOLD else LOG2E)) * inverse


@triton.jit
def _place(row_stats, masks, at, heads, first_row, ROWS: tl.constexpr):
    """Where the shifts lie. Each sequence has a `[head, statistic, padded query]` block."""
    batch, groups = at.batch.to(tl.int64), tl.cdiv(at.queries, ALIGN)
    first_group = batch * groups if masks.q_starts is None else at.q_start // ALIGN + batch
    start = (first_group * heads + at.head.to(tl.int64) * groups) * (STATISTICS * ALIGN)
    rows = first_row + tl.arange(0, ROWS)
    return row_stats + start + rows.to(tl.int64), groups.to(tl.int64) * ALIGN, rows < groups * ALIGN


@triton.jit
def store_row_stats(row_stats, masks, at, heads, first_row, values):
    target, step, inside = _place(row_stats, masks, at, heads, first_row, values[0].shape[0])
    for index in tl.static_range(STATISTICS):
        tl.store(target + index * step, values[index], inside)


@triton.jit
def load_row_stats(row_stats, masks, at, heads, first_row, ROWS: tl.constexpr):
    """A query past the end has no gradient, so its statistics of zero do no harm."""
    source, step, inside = _place(row_stats, masks, at, heads, first_row, ROWS)
    return (
        tl.load(source, inside, other=0),
        tl.load(source + step, inside, other=0),
        tl.load(source + 2 * step, inside, other=0),
        tl.load(source + 3 * step, inside, other=0),
    )


@triton.jit
def through_softcap(grad_scores, products, masks, scale):
    if masks.softcap is not None:
        t = tanh(products * (scale / masks.softcap))
        grad_scores *= (1 - t) * (1 + t)
    return grad_scores


@triton.jit
def differentiate(
    q, k, v, grad, own, masks, dropout, at, flat_head, first_row, first_col, seen, is_unmasked,
    scale, EDGE: tl.constexpr, FOLD: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The raw products, the weights, those that dropout keeps, and the scores' gradient.

    Each is `[queries, keys]`, unless `TRANSPOSED`. `own` has three or all four row statistics.
    """
    rows, cols = first_row + tl.arange(0, q.shape[0]), first_col + tl.arange(0, k.shape[0])
    if TRANSPOSED:
        products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        grad_weights = tl.dot(v, tl.trans(grad), input_precision=PRECISION)
        row, col, seen_col = rows[None, :], cols[:, None], seen[:, None]
        shift, inverse, dot = own[0][None, :], own[1][None, :], own[2][None, :]
    else:
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        grad_weights = tl.dot(grad, tl.trans(v), input_precision=PRECISION)
        row, col, seen_col = rows[:, None], cols[None, :], seen[None, :]
        shift, inverse, dot = own[0][:, None], own[1][:, None], own[2][:, None]
    scores = finish_scores(products, masks, at, row, col, seen_col, is_unmasked, scale, EDGE, FOLD)
    if FOLD and q.dtype != tl.float32:
        weights = tl.exp2(scores * (scale * LOG2E) - shift)
    else:
        weights = tl.exp2((scores - shift) * (scale * LOG2E if FOLD else LOG2E)) * inverse

    if dropout is None:
        kept, grad_scores = weights, weights * (grad_weights - dot)
    else:
        keep = keep_mask(dropout, flat_head, rows, first_col, k.shape[0])
        kept = tl.where(tl.trans(keep) if TRANSPOSED else keep, weights, 0.0)
        grad_scores = kept * grad_weights - weights * dot
    if len(own) == STATISTICS:
        of_top = own[3][None, :] if TRANSPOSED else own[3][:, None]
        grad_scores = tl.where(weights > _SURELY_PEAKED, of_top, grad_scores)
    return products, weights, kept, grad_scores


@triton.jit
def with_dropout_scale(factor, dropout):
    return factor if dropout is None else factor * dropout.scale
