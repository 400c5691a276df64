"""Attention's gradients, from weights recomputed with the saved row statistics.

One kernel sums over keys, one over queries and one over the heads that share a bias. Each program
owns what it writes, so there are no atomics and results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import checks, outputs
from .attention_call import RUNTIME_INTEGERS, AttentionCall, Backward, with_dense_bias
from .mask_blocks import scan_blocks
from .replay import launch, replayed
from .score_gradients import (
    ALIGN,
    PEAKED,
    STATISTICS,
    differentiate,
    first_row_stats,
    load_row_stats,
    sink_weights,
    store_row_stats,
    through_softcap,
    with_dropout_scale,
)
from .scores import (
    edge_block,
    find_head,
    key_blocks,
    keys_of_tile,
    lies_within,
    narrow_to_mask,
    seen_keys,
    split_range,
    view_of_stats,
)
from .view import View, blocks_in, load, load_rows, store, store_rows, view_of


@triton.jit
def _add_keys(
    sums, q, grad, own, key, value, grad_query, masks, dropout, at, key_head, flat_head, first_row,
    first_col, seen, unmasked, scale, EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`sums`: the query's gradient less the top key's share, the others' sum, and that key."""
    acc, others, top = sums
    k = load_rows(key, at.batch, key_head, at.k_start + first_col, seen, DIM, q.shape[1])
    v = load_rows(value, at.batch, key_head, at.k_start + first_col, seen, VALUE_DIM, grad.shape[1])
    products, weights, _kept, grad_scores = differentiate(
        q, k, v, grad, own, masks, dropout, at, flat_head, first_row, first_col, seen,
        lies_within(unmasked, first_col, k.shape[0]), scale, EDGE, FOLD, False, PRECISION,
    )  # fmt: skip
    is_top = weights > tl.where(own[1] > PEAKED, 0.5, float("inf"))[:, None]
    grad_scores = tl.where(is_top, 0.0, grad_scores)
    others += tl.sum(grad_scores, axis=1)
    here = tl.max(tl.where(is_top, tl.arange(0, k.shape[0])[None, :], -1), axis=1)
    top = tl.where(here >= 0, first_col + here, top)
    if grad_query is not None:
        grad_scores = through_softcap(grad_scores, products, masks, scale)
        acc = tl.dot(grad_scores.to(k.dtype), k, acc, input_precision=PRECISION)
    return acc, others, top


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def query_backward_kernel(
    query, key, value, out, grad_out, stats, row_stats, grad_query, masks, sinks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Also writes `row_stats`, which the other two kernels read."""
    flat_head = tl.program_id(0) // blocks
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    batch, head = flat_head // heads, flat_head % heads
    whole = find_head(masks, batch, head, queries, keys, left, right, bottom_right)
    if first_row >= whole.queries:
        return
    at, unmasked = narrow_to_mask(masks, whole, first_row, ROWS)
    rows, key_head = first_row + tl.arange(0, ROWS), head // GROUP
    first, real = at.q_start + first_row, rows < at.queries
    q = load_rows(query, batch, head, first, real, DIM, DIM_BLOCK)
    grad = load_rows(grad_out, batch, head, first, real, VALUE_DIM, VALUE_BLOCK)
    o = load_rows(out, batch, head, first, real, VALUE_DIM, VALUE_BLOCK)
    saved = view_of_stats(stats, masks.q_starts, heads, queries)
    own = first_row_stats(saved, dropout, at, rows, grad, o, scale, FOLD)

    sums = (
        tl.zeros([ROWS, DIM_BLOCK], tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.full([ROWS], -1, tl.int32),
    )
    start, inner_start, inner_stop, edges = key_blocks(at, first_row, ROWS, COLS)
    for first_col in range(inner_start, inner_stop, COLS):
        sums = _add_keys(
            sums, q, grad, own, key, value, grad_query, masks, dropout, at, key_head, flat_head,
            first_row, tl.multiple_of(first_col, COLS), tl.full([COLS], True, tl.int1), unmasked,
            scale, False, FOLD, DIM, VALUE_DIM, PRECISION,
        )  # fmt: skip
    for index in range(edges):
        edge = edge_block(index, start, inner_start, inner_stop, COLS)
        seen = keys_of_tile(masks, at, edge + tl.arange(0, COLS), first_row, ROWS)
        if (masks.key_mask is None and masks.blocks is None) or tl.max(seen.to(tl.int32)) > 0:
            sums = _add_keys(
                sums, q, grad, own, key, value, grad_query, masks, dropout, at, key_head, flat_head,
                first_row, edge, seen, unmasked, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip

    acc, others, top = sums
    if sinks is not None:
        others -= sink_weights(sinks, saved, at, rows, scale, FOLD) * own[2]
    # The product with zero keeps a NaN or an infinity that the top key alone has met.
    of_top = tl.where(top >= 0, own[2] * 0.0 - others, 0.0)
    store_row_stats(row_stats, masks, at, heads, first_row, (own[0], own[1], own[2], of_top))
    if grad_query is not None:
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        is_read = (top >= 0)[:, None] & (dims < DIM)
        k = load(key, batch, key_head, (at.k_start + top)[:, None], dims, is_read).to(tl.float32)
        of_top = through_softcap(of_top, tl.sum(q.to(tl.float32) * k, axis=1), masks, scale)
        acc = (acc + of_top[:, None] * k) * with_dropout_scale(scale, dropout)
        store_rows(grad_query, batch, head, first, real, acc, DIM)


@triton.jit
def _add_queries(
    sums, k, v, query, grad_out, row_stats, grad_key, grad_value, masks, dropout, at, heads,
    flat_head, first_row, first_col, seen, unmasked, scale,
    EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    key_sum, value_sum = sums
    first = at.q_start + first_row
    real = first_row + tl.arange(0, ROWS) < at.queries if EDGE else tl.full([ROWS], True, tl.int1)
    q = load_rows(query, at.batch, at.head, first, real, DIM, k.shape[1])
    grad = load_rows(grad_out, at.batch, at.head, first, real, VALUE_DIM, v.shape[1])
    products, _weights, kept, grad_scores = differentiate(
        q, k, v, grad, load_row_stats(row_stats, masks, at, heads, first_row, ROWS), masks, dropout,
        at, flat_head, first_row, first_col, seen, lies_within(unmasked, first_row, ROWS), scale,
        EDGE, FOLD, TRANSPOSED, PRECISION,
    )  # fmt: skip
    grad_scores = through_softcap(grad_scores, products, masks, scale)
    kept, grad_scores = kept.to(q.dtype), grad_scores.to(q.dtype)
    if not TRANSPOSED:
        kept, grad_scores = tl.trans(kept), tl.trans(grad_scores)
    if grad_value is not None:
        value_sum = tl.dot(kept, grad, value_sum, input_precision=PRECISION)
    if grad_key is not None:
        key_sum = tl.dot(grad_scores, q, key_sum, input_precision=PRECISION)
    return key_sum, value_sum


@triton.jit
def _query_blocks(masks, at, first_col, seen, ROWS: tl.constexpr):
    """`split_range` over the queries that see a block of keys, and those that need no mask."""
    COLS: tl.constexpr = seen.shape[0]
    last_col, count = first_col + COLS - 1, tl.sum(seen.to(tl.int32))
    first, end, solid, unmasked = 0, at.queries, count == COLS, (0, 0)
    if masks.blocks is not None:
        b = masks.blocks
        by_key = View(b.data, b.batch_stride, b.head_stride, b.col_stride, b.row_stride)
        first, end, is_one_run, unmasked = scan_blocks(
            by_key, at.batch, at.head, first_col, at.keys, at.queries, COLS
        )
        end, solid = tl.minimum(end, at.queries), solid & is_one_run
    blocks = split_range(
        tl.maximum(first_col - at.high, first),
        tl.where(count > 0, tl.minimum(last_col - at.low + 1, end), 0),
        last_col - at.high,
        tl.minimum(first_col - at.low + 1, at.queries),
        solid,
        ROWS,
    )
    return blocks, unmasked


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def key_backward_kernel(
    query, key, value, grad_out, row_stats, grad_key, grad_value, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr, JOINED: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """With JOINED both gradients are the one tensor, whose first heads are the query's."""
    flat_head, first_col = tl.program_id(0) // blocks * GROUP, tl.program_id(0) % blocks * COLS
    batch, first_head = flat_head // heads, flat_head % heads
    of_first = find_head(masks, batch, first_head, queries, keys, left, right, bottom_right)
    if first_col >= of_first.keys:
        return
    cols, key_head = first_col + tl.arange(0, COLS), first_head // GROUP
    first = of_first.k_start + first_col
    sums = (tl.zeros([COLS, DIM_BLOCK], tl.float32), tl.zeros([COLS, VALUE_BLOCK], tl.float32))
    for member in range(GROUP):
        at = of_first
        if GROUP > 1:
            head = first_head + member
            at = find_head(masks, batch, head, queries, keys, left, right, bottom_right)
        seen = seen_keys(masks, at, cols, 0, at.queries)
        k = load_rows(key, batch, key_head, first, seen, DIM, DIM_BLOCK)
        v = load_rows(value, batch, key_head, first, seen, VALUE_DIM, VALUE_BLOCK)
        ranges, unmasked = _query_blocks(masks, at, first_col, seen, ROWS)
        start, inner_start, inner_stop, edges = ranges
        for first_row in range(inner_start, inner_stop, ROWS):
            sums = _add_queries(
                sums, k, v, query, grad_out, row_stats, grad_key, grad_value, masks, dropout, at,
                heads, flat_head + member, tl.multiple_of(first_row, ROWS), first_col, seen,
                unmasked, scale, False, FOLD, DIM, VALUE_DIM, ROWS, TRANSPOSED, PRECISION,
            )  # fmt: skip
        for index in range(edges):
            edge = edge_block(index, start, inner_start, inner_stop, ROWS)
            if (
                masks.blocks is None
                or tl.max(keys_of_tile(masks, at, cols, edge, ROWS).to(tl.int32)) > 0
            ):
                sums = _add_queries(
                    sums, k, v, query, grad_out, row_stats, grad_key, grad_value, masks, dropout,
                    at, heads, flat_head + member, edge, first_col, seen, unmasked, scale,
                    True, FOLD, DIM, VALUE_DIM, ROWS, TRANSPOSED, PRECISION,
                )  # fmt: skip
    real = cols < of_first.keys
    if grad_key is not None:
        key_sum = sums[0] * with_dropout_scale(scale, dropout)
        store_rows(grad_key, batch, key_head + JOINED * heads, first, real, key_sum, DIM)
    if grad_value is not None:
        value_sum = sums[1] if dropout is None else sums[1] * dropout.scale
        value_head = key_head + JOINED * (heads + heads // GROUP)
        store_rows(grad_value, batch, value_head, first, real, value_sum, VALUE_DIM)


@triton.jit(do_not_specialize=[*RUNTIME_INTEGERS, "col_blocks", "own_heads", "own_rows", "sharers"])
def bias_backward_kernel(
    query, key, value, grad_out, row_stats, grad_bias, masks, dropout,
    heads, blocks, col_blocks, own_heads, own_rows, sharers, queries, keys, left, right,
    bottom_right, scale, SUM_ROWS: tl.constexpr,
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
    total, part = tl.zeros([ROWS, COLS], tl.float32), (first_col, first_col + COLS)
    if masks.q_starts is None:  # then every sequence has the same band
        ahead = bottom_right * (keys - queries) + first_row - first_col
        sharers = tl.where((ahead + ROWS + right > 0) & (ahead - left < COLS), sharers, 0)
    for turn in range(sharers):
        batch, head = own_batch + turn // sharing_heads, own_head + turn % sharing_heads
        at = find_head(masks, batch, head, queries, keys, left, right, bottom_right, part)
        if (first_row < at.queries) & (at.first_key < at.end_key):
            real, seen = rows < at.queries, seen_keys(masks, at, cols, first_row, first_row + ROWS)
            first_query, first_key = at.q_start + first_row, at.k_start + first_col
            # The bias is added after a softcap, so its gradient does not go through that.
            total += differentiate(
                load_rows(query, batch, head, first_query, real, DIM, DIM_BLOCK),
                load_rows(key, batch, head // GROUP, first_key, seen, DIM, DIM_BLOCK),
                load_rows(value, batch, head // GROUP, first_key, seen, VALUE_DIM, VALUE_BLOCK),
                load_rows(grad_out, batch, head, first_query, real, VALUE_DIM, VALUE_BLOCK),
                load_row_stats(row_stats, masks, at, heads, first_row, ROWS),
                masks, dropout, at, batch * heads + head, first_row, first_col, seen,
                0, scale, True, FOLD, False, PRECISION,
            )[3]  # fmt: skip
    if dropout is not None:
        total *= dropout.scale
    if SUM_ROWS:
        sums = tl.sum(total, axis=0)
        store(grad_bias, own_batch, own_head, row_block, cols, cols < masks.width, sums)
    else:
        inside = (rows[:, None] < own_rows) & (cols[None, :] < masks.width)
        store(grad_bias, own_batch, own_head, rows[:, None], cols[None, :], inside, total)


def _launch_bias(call: AttentionCall, saved: dict[str, Any], grad_bias: Tensor) -> Tensor:
    """A bias that is one row for all queries gets a row for each block of them."""
    tile = call.tile("bias_backward", "scored")
    own_batches, own_heads, own_rows, keys = grad_bias.shape
    blocks = blocks_in(max(own_rows, call.longest_query), tile.rows)
    col_blocks = blocks_in(keys, tile.cols)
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
        own_rows=own_rows,
        sharers=call.sequences * call.query.shape[1] // (own_batches * own_heads),
        SUM_ROWS=own_rows == 1,
        **call.arguments(tile),
    )
    return grad_bias


@replayed
def _launch(given: Backward) -> tuple[Tensor, ...]:
    """Returns the gradients, and then its scratch space, which is empty if there was no work."""
    *grads, grad_bias = outputs.of(given)
    call = AttentionCall.of(given)
    if call.query.numel() == 0 or call.key.numel() == 0:
        return *grads, grad_bias, given.stats.new_empty(0)
    if given.joined:
        grad_query = grad_key = grad_value = view_of(grads[0].transpose(-3, -2))
    else:
        grad_query, grad_key, grad_value = (call.view(x if x.numel() else None) for x in grads)
    heads = call.query.shape[1]
    groups = given.stats.numel() // (2 * heads * ALIGN.value) + call.sequences
    row_stats = given.stats.new_empty(groups, heads, STATISTICS.value, ALIGN.value)
    saved = {"grad_out": call.view(given.grad_out), "row_stats": row_stats}

    tile = call.tile("query_backward")
    blocks = blocks_in(call.longest_query, tile.rows)
    launch(
        query_backward_kernel,
        call.sequences * heads * blocks,
        **saved,
        out=call.view(given.out),
        stats=given.stats,
        sinks=view_of(call.sinks),
        grad_query=grad_query,
        blocks=blocks,
        **call.arguments(tile),
    )
    tile = call.tile("key_backward")
    blocks = blocks_in(call.longest_key, tile.cols)
    apart = [(grad_key, None), (None, grad_value)]
    for keys, values in apart if tile.values_apart else [(grad_key, grad_value)]:
        if keys is not None or values is not None:
            launch(
                key_backward_kernel,
                call.sequences * call.key.shape[1] * blocks,
                **saved,
                grad_key=keys,
                grad_value=values,
                blocks=blocks,
                TRANSPOSED=not tile.scores_by_query,
                JOINED=int(given.joined),
                **call.arguments(tile),
            )
    if grad_bias.numel() and grad_bias.shape[3] > 1:
        grad_bias = _launch_bias(call, saved, grad_bias)
    return *grads, grad_bias, row_stats


def attention_backward(call: Backward) -> tuple[Tensor, ...]:
    if not call.stats.is_contiguous() and checks.is_stored(call.stats):
        call = call._replace(stats=call.stats.contiguous())
    *grads, grad_bias, row_stats = _launch(call if call.bias is None else with_dense_bias(call))
    if not row_stats.numel():
        return tuple(grad.zero_() for grad in (*grads, grad_bias))
    if call.bias is not None and grad_bias.numel():
        if grad_bias.shape[3] == 1:  # the same for every key, so it moves no weight
            grad_bias.zero_()
        elif grad_bias.shape != call.bias.shape:
            grad_bias = torch.sum(grad_bias, dim=2, keepdim=True)
    return *grads, grad_bias


packed_attention_backward = attention_backward
