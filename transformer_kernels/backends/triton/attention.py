"""Attention's forward pass: one program per block of one head's queries."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from . import decode
from .attention_call import (
    RUNTIME_INTEGERS,
    AttentionCall,
    dense_call,
    packed_call,
    with_dense_bias,
)
from .replay import launch, replayed
from .scores import find_head, row_statistics
from .softmax import fold_keys, write_rows
from .view import blocks_in, load_rows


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
    real = rows < at.queries
    q = load_rows(query, at.batch, at.head, at.q_start + first_row, real, DIM, DIM_BLOCK)
    state = fold_keys(
        q, key, value, masks, dropout, at, at, at.head // GROUP, plane, rows, first_row, scale,
        FOLD, DIM, VALUE_DIM, VALUE_BLOCK, COLS, PRECISION,
    )  # fmt: skip
    stats, tokens = row_statistics(stats, masks, heads, queries), at.q_start + rows[:, None]
    write_rows(state, out, stats, dropout, at.batch, at.head, tokens, real[:, None], VALUE_DIM)


def _launch(call: AttentionCall, out: Tensor, stats: Tensor) -> tuple[Tensor, ...]:
    if out.numel() == 0:
        return out, stats
    if decode.serves(call):
        return out, stats, decode.run(call, out, stats)
    tile = call.tile("attention_forward")
    blocks = blocks_in(call.longest_query, tile.rows)
    launch(
        attention_forward_kernel,
        call.sequences * out.shape[1] * blocks,
        out=call.view(out),
        stats=stats,
        blocks=blocks,
        **call.arguments(tile),
    )
    return out, stats


@replayed
def _dense(*args: Any) -> tuple[Tensor, ...]:
    out, stats = outputs.attention_forward(*args)
    return _launch(dense_call(*args), out, stats)


def attention_forward(*args: Any) -> tuple[Tensor, ...]:
    return _dense(*with_dense_bias(args, 3))[:2]


@replayed
def packed_attention_forward(*args: Any) -> tuple[Tensor, ...]:
    out, stats = outputs.packed_attention_forward(*args)
    return _launch(packed_call(*args), out, stats)
