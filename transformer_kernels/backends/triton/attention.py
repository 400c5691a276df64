"""Attention's forward pass: one program per block of one head's queries, with an online softmax."""

from typing import Any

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
)
from .view import load, store


@triton.jit
def _fold_block(
    state, q, key, value, masks, dropout, at, key_head, plane, rows, first_col, seen, scale,
    EDGE: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Folds one block of keys into a running softmax."""
    acc, row_max, row_sum = state
    cols = first_col + tl.arange(0, seen.shape[0])
    dims, value_dims = tl.arange(0, q.shape[1])[None, :], tl.arange(0, acc.shape[1])[None, :]
    tokens = at.k_start + cols[:, None]
    k = load(key, at.batch, key_head, tokens, dims, seen[:, None] & (dims < DIM))
    products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = finish_scores(
        products, masks, at, rows[:, None], cols[None, :], seen[None, :], scale, EDGE, FOLD
    )

    unit = scale * LOG2E if FOLD else LOG2E
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    # A row that has seen no key yet has a maximum of -inf, and -inf - -inf is NaN.
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    weights = tl.exp2((scores - shift[:, None]) * unit)
    decay = tl.exp2((row_max - shift) * unit)
    row_sum = row_sum * decay + tl.sum(weights, axis=1)
    if dropout is not None:
        weights = tl.where(keep_mask(dropout, plane, rows, first_col, seen.shape[0]), weights, 0.0)

    v = load(
        value, at.batch, key_head, tokens, value_dims, seen[:, None] & (value_dims < VALUE_DIM)
    )
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION)
    return acc, new_max, row_sum


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def attention_forward_kernel(
    query, key, value, out, stats, masks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    # Last queries first: under a causal mask they are the longest programs.
    plane, first_row = tl.program_id(0) // blocks, (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    at = find_head(masks, plane // heads, plane % heads, queries, keys, left, right, bottom_right)
    if first_row >= at.queries:
        return
    rows = first_row + tl.arange(0, ROWS)
    tokens, real = at.q_start + rows[:, None], rows[:, None] < at.queries
    dims, value_dims = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    q = load(query, at.batch, at.head, tokens, dims, real & (dims < DIM))

    state = (
        tl.zeros([ROWS, VALUE_BLOCK], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )
    start, inner_start, inner_stop, edges = key_blocks(at, first_row, ROWS, COLS)
    for first_col in range(inner_start, inner_stop, COLS):
        state = _fold_block(
            state, q, key, value, masks, dropout, at, at.head // GROUP, plane, rows,
            tl.multiple_of(first_col, COLS), tl.full([COLS], True, tl.int1), scale,
            False, FOLD, DIM, VALUE_DIM, PRECISION,
        )  # fmt: skip
    for index in range(edges):
        edge = edge_block(index, start, inner_start, inner_stop, COLS)
        seen = seen_keys(masks, at, edge + tl.arange(0, COLS), first_row, first_row + ROWS)
        if masks.key_mask is None or tl.max(seen.to(tl.int32)) > 0:
            state = _fold_block(
                state, q, key, value, masks, dropout, at, at.head // GROUP, plane, rows,
                edge, seen, scale, True, FOLD, DIM, VALUE_DIM, PRECISION,
            )  # fmt: skip

    acc, row_max, row_sum = state
    empty = (row_sum == 0)[:, None]
    inverse = tl.where(empty, 0.0, 1 / row_sum[:, None])
    acc = tl.where(empty, 0.0, acc * (inverse if dropout is None else inverse * dropout.scale))
    store(out, at.batch, at.head, tokens, value_dims, real & (value_dims < VALUE_DIM), acc)
    first, stats = tl.zeros_like(tokens), row_statistics(stats, masks, heads, queries, 2)
    store(stats, at.batch, at.head, first, tokens, real, tl.where(empty, 0.0, row_max[:, None]))
    store(stats, at.batch, at.head, first + 1, tokens, real, inverse)


def _launch(call: AttentionCall, out: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    if out.numel():
        tile = call.tile("attention_forward")
        blocks = triton.cdiv(call.longest_query, tile.rows)
        attention_forward_kernel[(call.sequences * out.shape[1] * blocks,)](
            out=call.view(out), stats=stats, blocks=blocks, **call.arguments(tile)
        )
    return out, stats


def attention_forward(*args: Any) -> tuple[Tensor, Tensor]:
    out, stats = outputs.attention_forward(*args)
    return _launch(dense_call(*args), out, stats)


def packed_attention_forward(*args: Any) -> tuple[Tensor, Tensor]:
    out, stats = outputs.packed_attention_forward(*args)
    return _launch(packed_call(*args), out, stats)
