"""Attention's forward pass: one program per block of one head's queries."""

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from . import decode
from .attention_call import RUNTIME_INTEGERS, AttentionCall, Forward, with_dense_bias
from .offsets import check_offsets
from .replay import launch, replayed
from .scores import find_head, narrow_to_mask, view_of_stats
from .softmax import fold_keys, fold_sinks, write_rows
from .view import blocks_in, load_rows, view_of


@triton.jit(do_not_specialize=RUNTIME_INTEGERS)
def attention_forward_kernel(
    query, key, value, out, stats, masks, sinks, dropout,
    heads, blocks, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    # Last queries first: under a causal mask they are the longest programs.
    flat_head = tl.program_id(0) // blocks
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * ROWS
    batch, head = flat_head // heads, flat_head % heads
    whole = find_head(masks, batch, head, queries, keys, left, right, bottom_right)
    if first_row >= whole.queries:
        return
    at, unmasked = narrow_to_mask(masks, whole, first_row, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    real = rows < at.queries
    q = load_rows(query, batch, head, at.q_start + first_row, real, DIM, DIM_BLOCK)
    state = fold_keys(
        q, key, value, masks, dropout, at, at, head // GROUP, flat_head, rows, first_row, unmasked,
        scale, FOLD, DIM, VALUE_DIM, VALUE_BLOCK, COLS, PRECISION,
    )  # fmt: skip
    state = fold_sinks(state, sinks, head, real[:, None], scale, FOLD)
    stats, tokens = view_of_stats(stats, masks.q_starts, heads, queries), at.q_start + rows[:, None]
    write_rows(state, out, stats, dropout, batch, head, tokens, real[:, None], VALUE_DIM)


@replayed
def _launch(given: Forward) -> tuple[Tensor, ...]:
    out, stats = outputs.of(given)
    call = AttentionCall.of(given)
    if isinstance(given, arguments.PackedAttention) and not given.trusts_offsets:
        check_offsets(given)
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
        sinks=view_of(call.sinks),
        blocks=blocks,
        **call.arguments(tile),
    )
    return out, stats


def attention_forward(call: Forward) -> tuple[Tensor, ...]:
    return _launch(call if call.bias is None else with_dense_bias(call))[:2]


packed_attention_forward = attention_forward
