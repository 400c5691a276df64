"""Attention's gradients, from weights recomputed with the saved row statistics.

One kernel sums over keys, one over queries and one over the heads that share a bias. Each program
owns what it writes, so there are no atomics and results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from .attention_call import RUNTIME_INTEGERS, AttentionCall, dense_call, packed_call
from .dropout import keep_mask
from .scores import (
    LOG2E,
    edge_block,
    find_head,
    finish_scores,
    key_blocks,
    row_statistics,
    seen_keys,
    split_range,
)
from .view import load, store, view_of


@triton.jit
def _load_rows(view, at, head, tokens, inside, DIM: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)[None, :]
    return load(view, at.batch, head, tokens[:, None], dims, inside[:, None] & (dims < DIM))


@triton.jit
def _store_rows(view, at, head, tokens, inside, block, DIM: tl.constexpr):
    dims = tl.arange(0, block.shape[1])[None, :]
    store(view, at.batch, head, tokens[:, None], dims, inside[:, None] & (dims < DIM), block)


@triton.jit
def _load_stat(view, at, index, rows):
    """A query past the end gets an inverse sum of zero, and so no weight."""
    return load(
        view, at.batch, at.head, tl.zeros_like(rows) + index, at.q_start + rows, rows < at.queries
    )


@triton.jit
def _differentiate(
    scores,
    grad_weights,
    row_max,
    inverse,
    dot,
    keep,
    dropout,
    scale,
    EDGE: tl.constexpr,
    FOLD: tl.constexpr,
):
    """The dropped weights, and the scores' gradient. `dot` is each row's grad_out . out."""
    weights = tl.exp2((scores - row_max) * (scale * LOG2E if FOLD else LOG2E)) * inverse
    if dropout is None:
        dropped = weights
        grad_scores = weights * (grad_weights - dot)
    else:
        dropped = tl.where(keep, weights * dropout.scale, 0.0)
        grad_scores = dropped * grad_weights - weights * dot
    if EDGE:
        # A key that has all of a row's weight has no gradient. The difference would leave noise.
        grad_scores = tl.where(weights > tl.where(inverse == 1, 0.5, 2.0), 0.0, grad_scores)
    return dropped, grad_scores


@triton.jit
def _grad_scores(
    q, grad, row_stats, key, value, masks, dropout, at, key_head, plane, rows, first_col, seen,
    scale, EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """`[queries, keys]` for one block of keys, and those keys."""
    cols = first_col + tl.arange(0, seen.shape[0])
    k = _load_rows(key, at, key_head, at.k_start + cols, seen, DIM, q.shape[1])
    v = _load_rows(value, at, key_head, at.k_start + cols, seen, VALUE_DIM, grad.shape[1])
    products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = finish_scores(
        products, masks, at, rows[:, None], cols[None, :], seen[None, :], scale, EDGE, FOLD
    )
    keep = True if dropout is None else keep_mask(dropout, plane, rows, first_col, seen.shape[0])
    grad_weights = tl.dot(grad, tl.trans(v), input_precision=PRECISION)
    row_max, inverse, dot = row_stats
    grad_scores = _differentiate(
        scores, grad_weights, row_max[:, None], inverse[:, None], dot[:, None], keep, dropout,
        scale, EDGE, FOLD,
    )[1]  # fmt: skip
    return grad_scores, k


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def query_backward_kernel(
    query, key, value, out, grad_out, stats, dots, grad_query, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Also writes `dots`, which the other two kernels read."""
    stats = row_statistics(stats, masks, heads, queries, 2)
    dots = row_statistics(dots, masks, heads, queries, 1)
    plane, first_row = tl.program_id(0) // blocks, (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    at = find_head(masks, plane // heads, plane % heads, queries, keys, left, right, bottom_right)
    if first_row >= at.queries:
        return
    rows = first_row + tl.arange(0, ROWS)
    tokens, real = at.q_start + rows, rows < at.queries
    grad = _load_rows(grad_out, at, at.head, tokens, real, VALUE_DIM, VALUE_BLOCK)
    o = _load_rows(out, at, at.head, tokens, real, VALUE_DIM, VALUE_BLOCK)
    dot = tl.sum(grad.to(tl.float32) * o.to(tl.float32), axis=1)
    store(dots, at.batch, at.head, tl.zeros_like(rows), tokens, real, dot)

    if grad_query is not None:
        q = _load_rows(query, at, at.head, tokens, real, DIM, DIM_BLOCK)
        row_stats = (_load_stat(stats, at, 0, rows), _load_stat(stats, at, 1, rows), dot)
        acc = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
        start, inner_start, inner_stop, edges = key_blocks(at, first_row, ROWS, COLS)
        for first_col in range(inner_start, inner_stop, COLS):
            grad_scores, k = _grad_scores(
                q, grad, row_stats, key, value, masks, dropout, at, at.head // GROUP, plane, rows,
                tl.multiple_of(first_col, COLS), tl.full([COLS], True, tl.int1), scale,
                False, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
            acc = tl.dot(grad_scores.to(k.dtype), k, acc, input_precision=PRECISION)
        for index in range(edges):
            edge = edge_block(index, start, inner_start, inner_stop, COLS)
            seen = seen_keys(masks, at, edge + tl.arange(0, COLS), first_row, first_row + ROWS)
            if masks.key_mask is None or tl.max(seen.to(tl.int32)) > 0:
                grad_scores, k = _grad_scores(
                    q, grad, row_stats, key, value, masks, dropout, at, at.head // GROUP, plane,
                    rows, edge, seen, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
                )  # fmt: skip
                acc = tl.dot(grad_scores.to(k.dtype), k, acc, input_precision=PRECISION)
        _store_rows(grad_query, at, at.head, tokens, real, acc * scale, DIM)


@triton.jit
def _add_queries(
    sums, k, v, query, grad_out, stats, dots, grad_key, grad_value, masks, dropout, at, plane,
    rows, first_col, seen, scale,
    EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds one block of queries to the keys' sums. Scores are `[keys, queries]` here."""
    key_sum, value_sum = sums
    cols, real = first_col + tl.arange(0, k.shape[0]), rows < at.queries
    q = _load_rows(query, at, at.head, at.q_start + rows, real, DIM, k.shape[1])
    grad = _load_rows(grad_out, at, at.head, at.q_start + rows, real, VALUE_DIM, v.shape[1])
    products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
    scores = finish_scores(
        products, masks, at, rows[None, :], cols[:, None], seen[:, None], scale, EDGE, FOLD
    )
    keep = (
        True
        if dropout is None
        else tl.trans(keep_mask(dropout, plane, rows, first_col, k.shape[0]))
    )
    dropped, grad_scores = _differentiate(
        scores, tl.dot(v, tl.trans(grad), input_precision=PRECISION),
        _load_stat(stats, at, 0, rows)[None, :], _load_stat(stats, at, 1, rows)[None, :],
        _load_stat(dots, at, 0, rows)[None, :], keep, dropout, scale, EDGE, FOLD,
    )  # fmt: skip
    if grad_value is not None:
        value_sum = tl.dot(dropped.to(q.dtype), grad, value_sum, input_precision=PRECISION)
    if grad_key is not None:
        key_sum = tl.dot(grad_scores.to(q.dtype), q, key_sum, input_precision=PRECISION)
    return key_sum, value_sum


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def key_backward_kernel(
    query, key, value, grad_out, stats, dots, grad_key, grad_value, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    stats = row_statistics(stats, masks, heads, queries, 2)
    dots = row_statistics(dots, masks, heads, queries, 1)
    plane, first_col = tl.program_id(0) // blocks * GROUP, tl.program_id(0) % blocks * COLS
    batch, first_head = plane // heads, plane % heads
    lead = find_head(masks, batch, first_head, queries, keys, left, right, bottom_right)
    if first_col >= lead.keys:
        return
    cols, key_head = first_col + tl.arange(0, COLS), first_head // GROUP
    sums = (tl.zeros([COLS, DIM_BLOCK], tl.float32), tl.zeros([COLS, VALUE_BLOCK], tl.float32))
    for member in range(GROUP):
        at = find_head(masks, batch, first_head + member, queries, keys, left, right, bottom_right)
        seen = seen_keys(masks, at, cols, 0, at.queries)
        k = _load_rows(key, at, key_head, at.k_start + cols, seen, DIM, DIM_BLOCK)
        v = _load_rows(value, at, key_head, at.k_start + cols, seen, VALUE_DIM, VALUE_BLOCK)
        last_col, count = first_col + COLS - 1, tl.sum(seen.to(tl.int32))
        end = tl.where(count > 0, tl.minimum(last_col - at.low + 1, at.queries), 0)
        start, inner_start, inner_stop, edges = split_range(
            first_col - at.high,
            end,
            last_col - at.high,
            first_col - at.low + 1,
            count == COLS,
            ROWS,
        )
        for first_row in range(inner_start, inner_stop, ROWS):
            sums = _add_queries(
                sums, k, v, query, grad_out, stats, dots, grad_key, grad_value, masks, dropout, at,
                plane + member, tl.multiple_of(first_row, ROWS) + tl.arange(0, ROWS), first_col,
                tl.full([COLS], True, tl.int1), scale, False, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
        for index in range(edges):
            edge = edge_block(index, start, inner_start, inner_stop, ROWS)
            sums = _add_queries(
                sums, k, v, query, grad_out, stats, dots, grad_key, grad_value, masks, dropout, at,
                plane + member, edge + tl.arange(0, ROWS), first_col,
                seen, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
    tokens, real = lead.k_start + cols, cols < lead.keys
    if grad_key is not None:
        _store_rows(grad_key, lead, key_head, tokens, real, sums[0] * scale, DIM)
    if grad_value is not None:
        _store_rows(grad_value, lead, key_head, tokens, real, sums[1], VALUE_DIM)


@triton.jit(do_not_specialize=[*RUNTIME_INTEGERS, "col_blocks", "own_heads", "sharers"])
def bias_backward_kernel(
    query, key, value, grad_out, stats, dots, grad_bias, masks, dropout,
    heads, blocks, col_blocks, own_heads, sharers, queries, keys, left, right, bottom_right,
    scale, SUM_ROWS: tl.constexpr,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One block of one slice of the bias, summed over the `sharers` heads that it is added to."""
    stats = row_statistics(stats, masks, heads, queries, 2)
    dots = row_statistics(dots, masks, heads, queries, 1)
    index, first_col = tl.program_id(0) // col_blocks, tl.program_id(0) % col_blocks * COLS
    row_block, own_batch, own_head = (
        index % blocks,
        index // blocks // own_heads,
        index // blocks % own_heads,
    )
    first_row, sharing_heads = row_block * ROWS, heads // own_heads
    rows, cols = first_row + tl.arange(0, ROWS), first_col + tl.arange(0, COLS)
    real = rows < queries
    total = tl.zeros([ROWS, COLS], tl.float32)
    for turn in range(sharers):
        batch, head = own_batch + turn // sharing_heads, own_head + turn % sharing_heads
        at = find_head(masks, batch, head, queries, keys, left, right, bottom_right)
        seen = seen_keys(masks, at, cols, first_row, first_row + ROWS)
        if tl.max(seen.to(tl.int32)) > 0:
            row_max, inverse = _load_stat(stats, at, 0, rows), _load_stat(stats, at, 1, rows)
            total += _grad_scores(
                _load_rows(query, at, head, rows, real, DIM, DIM_BLOCK),
                _load_rows(grad_out, at, head, rows, real, VALUE_DIM, VALUE_BLOCK),
                (row_max, inverse, _load_stat(dots, at, 0, rows)),
                key, value, masks, dropout, at, head // GROUP, batch * heads + head, rows,
                first_col, seen, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
            )[0]  # fmt: skip
    if SUM_ROWS:
        store(
            grad_bias,
            own_batch,
            own_head,
            tl.zeros_like(cols) + row_block,
            cols,
            cols < keys,
            tl.sum(total, axis=0),
        )
    else:
        inside = real[:, None] & (cols[None, :] < keys)
        store(grad_bias, own_batch, own_head, rows[:, None], cols[None, :], inside, total)


def _launch_bias(call: AttentionCall, saved: dict[str, Any], grad_bias: Tensor) -> None:
    if grad_bias.shape[3] == 1:  # the same for every key, so it moves no weight
        grad_bias.zero_()
        return
    tile = call.tile("bias_backward")
    batches, heads, queries, _ = call.query.shape
    keys, (own_batches, own_heads, own_rows, _) = call.key.shape[2], grad_bias.shape
    blocks, col_blocks = triton.cdiv(queries, tile.rows), triton.cdiv(keys, tile.cols)
    # A bias that is one row for all queries gets a row for each block of them, added up below.
    shape = (own_batches, own_heads, blocks if own_rows == 1 else queries, keys)
    sums = grad_bias if shape == grad_bias.shape else grad_bias.new_empty(shape)
    bias_backward_kernel[(own_batches * own_heads * blocks * col_blocks,)](
        **saved,
        grad_bias=view_of(sums),
        blocks=blocks,
        col_blocks=col_blocks,
        own_heads=own_heads,
        sharers=batches * heads // (own_batches * own_heads),
        SUM_ROWS=own_rows == 1,
        **call.arguments(tile),
    )
    if sums is not grad_bias:
        torch.sum(sums, dim=2, keepdim=True, out=grad_bias)


def _launch(
    call: AttentionCall, grad_out: Tensor, out: Tensor, stats: Tensor, grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    if call.query.numel() == 0 or call.key.numel() == 0:
        return tuple(grad.zero_() for grad in grads)
    grad_query, grad_key, grad_value = (call.view(x if x.numel() else None) for x in grads[:3])
    dots = torch.empty_like(stats[..., :1, :], memory_format=torch.contiguous_format)
    saved = {"grad_out": call.view(grad_out), "stats": stats.contiguous(), "dots": dots}

    tile = call.tile("query_backward")
    blocks = triton.cdiv(call.longest_query, tile.rows)
    query_backward_kernel[(call.sequences * call.query.shape[1] * blocks,)](
        **saved, out=call.view(out), grad_query=grad_query, blocks=blocks, **call.arguments(tile)
    )
    # For a large head, the two sums do not fit the registers together.
    apart = max(call.key.shape[-1], call.value.shape[-1]) > 64
    for keys, values in (
        [(grad_key, None), (None, grad_value)] if apart else [(grad_key, grad_value)]
    ):
        if keys is not None or values is not None:
            tile = call.tile("key_backward")
            blocks = triton.cdiv(call.longest_key, tile.cols)
            key_backward_kernel[(call.sequences * call.key.shape[1] * blocks,)](
                **saved, grad_key=keys, grad_value=values, blocks=blocks, **call.arguments(tile)
            )
    if len(grads) > 3 and grads[3].numel():
        _launch_bias(call, saved, grads[3])
    return grads


def attention_backward(*args: Any) -> tuple[Tensor, ...]:
    grads = outputs.attention_backward(*args)
    return _launch(dense_call(*args[3:-1]), args[0], args[1], args[2], grads)


def packed_attention_backward(*args: Any) -> tuple[Tensor, ...]:
    grads = outputs.packed_attention_backward(*args)
    return _launch(packed_call(*args[3:-1]), args[0], args[1], args[2], grads)
