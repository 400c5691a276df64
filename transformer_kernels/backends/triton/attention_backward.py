"""Attention's gradients, from weights recomputed with the saved row statistics.

One kernel sums over keys, one over queries and one over the heads that share a bias. Each program
owns what it writes, so there are no atomics and results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import limits, outputs
from .attention_call import (
    RUNTIME_INTEGERS,
    AttentionCall,
    dense_call,
    packed_call,
    with_dense_bias,
)
from .replay import launch, replayed
from .score_gradients import (
    ALIGN,
    differentiate,
    load_terms,
    make_terms,
    store_terms,
    with_dropout_scale,
)
from .scores import edge_block, find_head, key_blocks, row_statistics, seen_keys, split_range
from .view import blocks_in, load_rows, store, store_rows, view_of


@triton.jit
def _add_keys(
    acc, q, grad, terms, key, value, masks, dropout, at, key_head, plane, first_row, first_col,
    seen, scale, EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    k = load_rows(key, at.batch, key_head, at.k_start + first_col, seen, DIM, q.shape[1])
    v = load_rows(value, at.batch, key_head, at.k_start + first_col, seen, VALUE_DIM, grad.shape[1])
    grad_scores = differentiate(
        q, k, v, grad, terms, masks, dropout, at, plane, first_row, first_col, seen, scale,
        EDGE, FOLD, False, PRECISION,
    )[1]  # fmt: skip
    return tl.dot(grad_scores.to(k.dtype), k, acc, input_precision=PRECISION)


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def query_backward_kernel(
    query, key, value, out, grad_out, stats, terms, grad_query, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Also writes `terms`, which the other two kernels read."""
    plane, first_row = tl.program_id(0) // blocks, (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    at = find_head(masks, plane // heads, plane % heads, queries, keys, left, right, bottom_right)
    if first_row >= at.queries:
        return
    rows = first_row + tl.arange(0, ROWS)
    first, real = at.q_start + first_row, rows < at.queries
    grad = load_rows(grad_out, at.batch, at.head, first, real, VALUE_DIM, VALUE_BLOCK)
    o = load_rows(out, at.batch, at.head, first, real, VALUE_DIM, VALUE_BLOCK)
    row_stats = row_statistics(stats, masks, heads, queries)
    own = make_terms(row_stats, dropout, at, rows, grad, o, scale, FOLD)
    store_terms(terms, masks, at, heads, first_row, own)

    if grad_query is not None:
        q = load_rows(query, at.batch, at.head, first, real, DIM, DIM_BLOCK)
        acc = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
        start, inner_start, inner_stop, edges = key_blocks(at, first_row, ROWS, COLS)
        for first_col in range(inner_start, inner_stop, COLS):
            acc = _add_keys(
                acc, q, grad, own, key, value, masks, dropout, at, at.head // GROUP, plane,
                first_row, tl.multiple_of(first_col, COLS), tl.full([COLS], True, tl.int1), scale,
                False, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip
        for index in range(edges):
            edge = edge_block(index, start, inner_start, inner_stop, COLS)
            seen = seen_keys(masks, at, edge + tl.arange(0, COLS), first_row, first_row + ROWS)
            if masks.key_mask is None or tl.max(seen.to(tl.int32)) > 0:
                acc = _add_keys(
                    acc, q, grad, own, key, value, masks, dropout, at, at.head // GROUP, plane,
                    first_row, edge, seen, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
                )  # fmt: skip
        acc *= with_dropout_scale(scale, dropout)
        store_rows(grad_query, at.batch, at.head, first, real, acc, DIM)


@triton.jit
def _add_queries(
    sums, k, v, query, grad_out, terms, grad_key, grad_value, masks, dropout, at, heads, plane,
    first_row, first_col, seen, scale,
    EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    key_sum, value_sum = sums
    first = at.q_start + first_row
    real = first_row + tl.arange(0, ROWS) < at.queries if EDGE else tl.full([ROWS], True, tl.int1)
    q = load_rows(query, at.batch, at.head, first, real, DIM, k.shape[1])
    grad = load_rows(grad_out, at.batch, at.head, first, real, VALUE_DIM, v.shape[1])
    kept, grad_scores = differentiate(
        q, k, v, grad, load_terms(terms, masks, at, heads, first_row, ROWS), masks, dropout, at,
        plane, first_row, first_col, seen, scale, EDGE, FOLD, TRANSPOSED, PRECISION,
    )  # fmt: skip
    kept, grad_scores = kept.to(q.dtype), grad_scores.to(q.dtype)
    if not TRANSPOSED:
        kept, grad_scores = tl.trans(kept), tl.trans(grad_scores)
    if grad_value is not None:
        value_sum = tl.dot(kept, grad, value_sum, input_precision=PRECISION)
    if grad_key is not None:
        key_sum = tl.dot(grad_scores, q, key_sum, input_precision=PRECISION)
    return key_sum, value_sum


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def key_backward_kernel(
    query, key, value, grad_out, terms, grad_key, grad_value, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    plane, first_col = tl.program_id(0) // blocks * GROUP, tl.program_id(0) % blocks * COLS
    batch, first_head = plane // heads, plane % heads
    lead = find_head(masks, batch, first_head, queries, keys, left, right, bottom_right)
    if first_col >= lead.keys:
        return
    cols, key_head = first_col + tl.arange(0, COLS), first_head // GROUP
    first = lead.k_start + first_col
    sums = (tl.zeros([COLS, DIM_BLOCK], tl.float32), tl.zeros([COLS, VALUE_BLOCK], tl.float32))
    for member in range(GROUP):
        at = lead
        if GROUP > 1:
            head = first_head + member
            at = find_head(masks, batch, head, queries, keys, left, right, bottom_right)
        seen = seen_keys(masks, at, cols, 0, at.queries)
        k = load_rows(key, batch, key_head, first, seen, DIM, DIM_BLOCK)
        v = load_rows(value, batch, key_head, first, seen, VALUE_DIM, VALUE_BLOCK)
        last_col, count = first_col + COLS - 1, tl.sum(seen.to(tl.int32))
        start, inner_start, inner_stop, edges = split_range(
            first_col - at.high,
            tl.where(count > 0, tl.minimum(last_col - at.low + 1, at.queries), 0),
            last_col - at.high,
            tl.minimum(first_col - at.low + 1, at.queries),
            count == COLS,
            ROWS,
        )
        for first_row in range(inner_start, inner_stop, ROWS):
            sums = _add_queries(
                sums, k, v, query, grad_out, terms, grad_key, grad_value, masks, dropout, at, heads,
                plane + member, tl.multiple_of(first_row, ROWS), first_col, seen, scale,
                False, FOLD, DIM, VALUE_DIM, ROWS, TRANSPOSED, PRECISION,
            )  # fmt: skip
        for index in range(edges):
            edge = edge_block(index, start, inner_start, inner_stop, ROWS)
            sums = _add_queries(
                sums, k, v, query, grad_out, terms, grad_key, grad_value, masks, dropout, at, heads,
                plane + member, edge, first_col, seen, scale,
                True, FOLD, DIM, VALUE_DIM, ROWS, TRANSPOSED, PRECISION,
            )  # fmt: skip
    real = cols < lead.keys
    if grad_key is not None:
        key_sum = sums[0] * with_dropout_scale(scale, dropout)
        store_rows(grad_key, batch, key_head, first, real, key_sum, DIM)
    if grad_value is not None:
        value_sum = sums[1] if dropout is None else sums[1] * dropout.scale
        store_rows(grad_value, batch, key_head, first, real, value_sum, VALUE_DIM)


@triton.jit(do_not_specialize=[*RUNTIME_INTEGERS, "col_blocks", "own_heads", "sharers"])
def bias_backward_kernel(
    query, key, value, grad_out, terms, grad_bias, masks, dropout,
    heads, blocks, col_blocks, own_heads, sharers, queries, keys, left, right, bottom_right,
    scale, SUM_ROWS: tl.constexpr,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One block of one slice of the bias, summed over the `sharers` heads that it is added to."""
    index, first_col = tl.program_id(0) // col_blocks, tl.program_id(0) % col_blocks * COLS
    row_block, own_slice = index % blocks, index // blocks
    own_batch, own_head = own_slice // own_heads, own_slice % own_heads
    first_row, sharing_heads = row_block * ROWS, heads // own_heads
    rows, cols = first_row + tl.arange(0, ROWS), first_col + tl.arange(0, COLS)
    real, part = rows < queries, (first_col, tl.minimum(first_col + COLS, keys))
    total = tl.zeros([ROWS, COLS], tl.float32)
    in_band = bottom_right * (keys - queries) + first_row - first_col
    in_band = (in_band + ROWS + right > 0) & (in_band - left < COLS)
    for turn in range(tl.where(in_band, sharers, 0)):
        batch, head = own_batch + turn // sharing_heads, own_head + turn % sharing_heads
        at = find_head(masks, batch, head, queries, keys, left, right, bottom_right, part)
        if masks.key_mask is None or at.first_key < at.end_key:
            seen = seen_keys(masks, at, cols, first_row, first_row + ROWS)
            total += differentiate(
                load_rows(query, batch, head, first_row, real, DIM, DIM_BLOCK),
                load_rows(key, batch, head // GROUP, first_col, seen, DIM, DIM_BLOCK),
                load_rows(value, batch, head // GROUP, first_col, seen, VALUE_DIM, VALUE_BLOCK),
                load_rows(grad_out, batch, head, first_row, real, VALUE_DIM, VALUE_BLOCK),
                load_terms(terms, masks, at, heads, first_row, ROWS),
                masks, dropout, at, batch * heads + head, first_row, first_col, seen, scale,
                True, FOLD, False, PRECISION, OF_BIAS=True,
            )[1]  # fmt: skip
    if dropout is not None:
        total *= dropout.scale
    if SUM_ROWS:
        store(grad_bias, own_batch, own_head, row_block, cols, cols < keys, tl.sum(total, axis=0))
    else:
        inside = real[:, None] & (cols[None, :] < masks.width)
        store(grad_bias, own_batch, own_head, rows[:, None], cols[None, :], inside, total)


def _launch_bias(call: AttentionCall, saved: dict[str, Any], grad_bias: Tensor) -> Tensor:
    """A bias that is one row for all queries gets a row for each block of them."""
    tile = call.tile("bias_backward", "scored")
    batches, heads, queries, _ = call.query.shape
    own_batches, own_heads, own_rows, keys = grad_bias.shape
    blocks, col_blocks = blocks_in(queries, tile.rows), blocks_in(keys, tile.cols)
    if own_rows == 1:
        grad_bias = grad_bias.new_empty(own_batches, own_heads, blocks, keys)
    launch(
        bias_backward_kernel,
        own_batches * own_heads * blocks * col_blocks,
        **saved,
        grad_bias=view_of(grad_bias),
        blocks=blocks,
        col_blocks=col_blocks,
        own_heads=own_heads,
        sharers=batches * heads // (own_batches * own_heads),
        SUM_ROWS=own_rows == 1,
        **call.arguments(tile),
    )
    return grad_bias


def _launch(
    call: AttentionCall, grad_out: Tensor, out: Tensor, stats: Tensor, grads: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Returns the gradients, and then its scratch space, which is empty if there was no work."""
    if call.query.numel() == 0 or call.key.numel() == 0:
        return (*grads, stats.new_empty(0))
    grad_query, grad_key, grad_value = (call.view(x if x.numel() else None) for x in grads[:3])
    heads = call.query.shape[1]
    groups = stats.numel() // (2 * heads * ALIGN.value) + call.sequences
    terms = stats.new_empty(groups, heads, 3, ALIGN.value)
    saved = {"grad_out": call.view(grad_out), "terms": terms}

    tile = call.tile("query_backward")
    blocks = blocks_in(call.longest_query, tile.rows)
    launch(
        query_backward_kernel,
        call.sequences * heads * blocks,
        **saved,
        out=call.view(out),
        stats=stats,
        grad_query=grad_query,
        blocks=blocks,
        **call.arguments(tile),
    )
    tile = call.tile("key_backward")
    blocks = blocks_in(call.longest_key, tile.cols)
    # For a large head, the two sums do not fit the registers together.
    apart = [(grad_key, None), (None, grad_value)]
    for keys, values in apart if tile.split == 2 else [(grad_key, grad_value)]:
        if keys is not None or values is not None:
            launch(
                key_backward_kernel,
                call.sequences * call.key.shape[1] * blocks,
                **saved,
                grad_key=keys,
                grad_value=values,
                blocks=blocks,
                TRANSPOSED=not tile.other_form,
                **call.arguments(tile),
            )
    if len(grads) > 3 and grads[3].numel() and grads[3].shape[3] > 1:
        grads = (*grads[:3], _launch_bias(call, saved, grads[3]))
    return (*grads, terms)


@replayed
def _dense(*args: Any) -> tuple[Tensor, ...]:
    grads = outputs.attention_backward(*args)
    return _launch(dense_call(*args[3:-1]), args[0], args[1], args[2], grads)


@replayed
def _packed(*args: Any) -> tuple[Tensor, ...]:
    grads = outputs.packed_attention_backward(*args)
    return _launch(packed_call(*args[3:-1]), args[0], args[1], args[2], grads)


def _gradients(launcher: Any, args: tuple[Any, ...]) -> list[Tensor]:
    stats = args[2]
    if not stats.is_contiguous() and limits.is_stored(stats):
        stats = stats.contiguous()
    *grads, terms = launcher(args[0], args[1], stats, *args[3:])
    return grads if terms.numel() else [grad.zero_() for grad in grads]


def attention_backward(*args: Any) -> tuple[Tensor, ...]:
    *grads, grad_bias = _gradients(_dense, with_dense_bias(args, 6))
    if grad_bias.numel():
        if grad_bias.shape[3] == 1:  # the same for every key, so it moves no weight
            grad_bias.zero_()
        elif grad_bias.shape != args[6].shape:
            grad_bias = torch.sum(grad_bias, dim=2, keepdim=True)
    return *grads, grad_bias


def packed_attention_backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(_gradients(_packed, args))
