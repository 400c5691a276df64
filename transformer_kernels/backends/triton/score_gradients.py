"""What attention's backward kernels share: weights recomputed from each query's three terms.

The terms are the shift of the exponent, the inverse sum of the weights, and grad_out . out. They
leave out dropout's scale, which the kernels apply to their sums.
"""

import triton
import triton.language as tl

from .dropout import keep_mask
from .scores import LOG2E, finish_scores, tanh
from .view import load

# A sequence's terms start and end at a multiple of this, so that they load 16 bytes at a time.
ALIGN = tl.constexpr(16)


@triton.jit
def make_terms(stats, dropout, at, rows, grad, out, scale, FOLD: tl.constexpr):
    shift = load(stats, at.batch, at.head, 0, at.q_start + rows, rows < at.queries)
    inverse = load(stats, at.batch, at.head, 1, at.q_start + rows, rows < at.queries)
    if FOLD and grad.dtype != tl.float32:
        shift = shift * (scale * LOG2E) - tl.log2(inverse)
    dot = tl.sum(grad.to(tl.float32) * out.to(tl.float32), axis=1)
    if dropout is not None:
        dot = tl.where(dropout.scale > 0, dot / dropout.scale, dot)
    return shift, inverse, dot


@triton.jit
def _place(terms, masks, at, heads, first_row, ROWS: tl.constexpr):
    """Where the shifts lie. Each sequence has a `[head, term, padded query]` block."""
    batch, groups = at.batch.to(tl.int64), tl.cdiv(at.queries, ALIGN)
    first_group = batch * groups if masks.q_starts is None else at.q_start // ALIGN + batch
    start = (first_group * heads + at.head.to(tl.int64) * groups) * (3 * ALIGN)
    rows = first_row + tl.arange(0, ROWS)
    return terms + start + rows.to(tl.int64), groups.to(tl.int64) * ALIGN, rows < groups * ALIGN


@triton.jit
def store_terms(terms, masks, at, heads, first_row, values):
    target, step, inside = _place(terms, masks, at, heads, first_row, values[0].shape[0])
    shift, inverse, dot = values
    # Where the inverse is exactly 1, `differentiate` zeroes a key's gradient, even if it is NaN.
    # One rounding less keeps that NaN, and costs the loops nothing.
    inverse = tl.where(tl.abs(dot) < float("inf"), inverse, inverse * (1 - 2**-24))
    tl.store(target, shift, inside)
    tl.store(target + step, inverse, inside)
    tl.store(target + 2 * step, dot, inside)


@triton.jit
def load_terms(terms, masks, at, heads, first_row, ROWS: tl.constexpr):
    """A query past the end has no gradient, so its terms of zero do no harm."""
    source, step, inside = _place(terms, masks, at, heads, first_row, ROWS)
    return (
        tl.load(source, inside, other=0),
        tl.load(source + step, inside, other=0),
        tl.load(source + 2 * step, inside, other=0),
    )


@triton.jit
def differentiate(
    q, k, v, grad, terms, masks, dropout, at, plane, first_row, first_col, seen, scale,
    EDGE: tl.constexpr, FOLD: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    OF_BIAS: tl.constexpr = False,
):  # fmt: skip
    """The kept weights and the scores' gradient: `[queries, keys]`, unless `TRANSPOSED`.

    The bias is added after a softcap, so its gradient alone does not go through that.
    """
    rows, cols = first_row + tl.arange(0, q.shape[0]), first_col + tl.arange(0, k.shape[0])
    if TRANSPOSED:
        products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        grad_weights = tl.dot(v, tl.trans(grad), input_precision=PRECISION)
        row, col, seen_col = rows[None, :], cols[:, None], seen[:, None]
        shift, inverse, dot = terms[0][None, :], terms[1][None, :], terms[2][None, :]
    else:
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        grad_weights = tl.dot(grad, tl.trans(v), input_precision=PRECISION)
        row, col, seen_col = rows[:, None], cols[None, :], seen[None, :]
        shift, inverse, dot = terms[0][:, None], terms[1][:, None], terms[2][:, None]
    scores = finish_scores(products, masks, at, row, col, seen_col, scale, EDGE, FOLD)
    if FOLD and q.dtype != tl.float32:
        weights = tl.exp2(scores * (scale * LOG2E) - shift)
    else:
        weights = tl.exp2((scores - shift) * (scale * LOG2E if FOLD else LOG2E)) * inverse

    if dropout is None:
        kept, grad_scores = weights, weights * (grad_weights - dot)
    else:
        keep = keep_mask(dropout, plane, rows, first_col, k.shape[0])
        kept = tl.where(tl.trans(keep) if TRANSPOSED else keep, weights, 0.0)
        grad_scores = kept * grad_weights - weights * dot
    if EDGE:
        # A key that has all of a row's weight has no gradient. The difference would leave noise.
        grad_scores = tl.where(weights > tl.where(inverse == 1, 0.5, 2.0), 0.0, grad_scores)
    if masks.softcap is not None and not OF_BIAS:
        t = tanh(products * (scale / masks.softcap))
        grad_scores *= (1 - t) * (1 + t)
    return kept, grad_scores


@triton.jit
def with_dropout_scale(factor, dropout):
    return factor if dropout is None else factor * dropout.scale
