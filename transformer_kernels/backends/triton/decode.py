"""Attention for a few queries against a long cache.

A program takes one part of the keys and all the query heads that share them, so each key is read
once. A second kernel merges the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import cuda
from ..checks import DECODE_QUERIES
from .attention_call import RUNTIME_INTEGERS, AttentionCall
from .replay import launch
from .scores import LOG2E, Head, Masks, find_head, view_of_stats
from .softmax import fold_keys, fold_sinks, write_rows
from .tiles import Tile
from .view import View, blocks_in, load, view_of

_MAX_SPLITS = tl.constexpr(64)
_MIN_SPLIT_KEYS = 256  # for fewer, merging costs more than splitting saves
_EXTRA = tl.constexpr(4)  # floats after a part's sums: its maximum and weight, and room to align


def _disguise(view: View | None) -> View | None:
    """A mask's strides grow with the cache, and Triton compiles anew for 1 and multiples of 16."""
    return None if view is None else View(view.data, *(2 * stride + 3 for stride in view[1:]))


@triton.jit
def _reveal(view):
    return View(
        view.data, (view.batch_stride >> 1) - 1, (view.head_stride >> 1) - 1,
        (view.row_stride >> 1) - 1, (view.col_stride >> 1) - 1,
    )  # fmt: skip


@triton.jit
def write_part(state, parts, index, real):
    """Leaves a softmax over some of the keys for the second kernel. `index` is a column."""
    acc, row_max, row_sum = state
    start = index * (acc.shape[1] + _EXTRA)
    tl.store(parts + (start + tl.arange(0, acc.shape[1])[None, :]), acc, real)
    tl.store(parts + (start + acc.shape[1]), row_max[:, None], real)
    tl.store(parts + (start + acc.shape[1] + 1), row_sum[:, None], real)


@triton.jit(do_not_specialize=[*RUNTIME_INTEGERS, "splits", "split_keys"])
def decode_forward_kernel(
    query, key, value, out, stats, parts, masks, sinks, dropout,
    heads, blocks, splits, split_keys, queries, keys, left, right, bottom_right, scale,
    GROUP: tl.constexpr, FOLD: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    masks = Masks(
        masks.softcap,
        masks.alibi_slopes,
        None if masks.bias is None else _reveal(masks.bias),
        None if masks.attn_mask is None else _reveal(masks.attn_mask),
        None if masks.bias is None and masks.attn_mask is None else keys,
        None,
        None,
        None if masks.key_mask is None else _reveal(masks.key_mask),
        None,
        None,
        None,
    )
    index, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    flat_head, split = index // splits * GROUP, index % splits
    batch, first_head = flat_head // heads, flat_head % heads
    part = (split * split_keys, tl.minimum((split + 1) * split_keys, keys))
    at = find_head(masks, batch, first_head, queries, keys, left, right, bottom_right, part)

    # Each row of the block is one query of one of the group's heads.
    pairs = block * ROWS + tl.arange(0, ROWS)
    rows, head = pairs // GROUP, first_head + (pairs % GROUP)[:, None]
    real, dims = rows[:, None] < queries, tl.arange(0, DIM_BLOCK)[None, :]
    q = load(query, batch, head, rows[:, None], dims, real & (dims < DIM))
    scored = Head(
        batch, head, at.q_start, queries, at.k_start, keys, at.first_key, at.end_key, at.solid,
        at.shift, at.low, at.high,
    )  # fmt: skip
    state = fold_keys(
        q, key, value, masks, dropout, at, scored, first_head // GROUP, flat_head, rows, 0, (0, 0),
        scale, FOLD, DIM, VALUE_DIM, VALUE_BLOCK, COLS, PRECISION,
    )  # fmt: skip
    has_sink = rows[:, None] < tl.where(split == 0, queries, 0)
    state = fold_sinks(state, sinks, head, has_sink, scale, FOLD)

    if splits == 1:
        row_stats = view_of_stats(stats, None, heads, queries)
        write_rows(state, out, row_stats, dropout, batch, head, rows[:, None], real, VALUE_DIM)
    else:
        row = (batch * heads + head).to(tl.int64) * queries + rows[:, None]
        write_part(state, parts, row * splits + split, real)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def merge_forward_kernel(
    parts, out, stats, heads, queries, splits, unit,
    VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    row, split = tl.program_id(0), tl.arange(0, _MAX_SPLITS)[:, None]
    start = (row.to(tl.int64) * splits + split) * (VALUE_BLOCK + _EXTRA)
    sums = tl.load(parts + (start + tl.arange(0, VALUE_BLOCK)[None, :]), split < splits, other=0)
    maxima = tl.load(parts + (start + VALUE_BLOCK), split < splits, other=float("-inf"))
    weights = tl.load(parts + (start + VALUE_BLOCK + 1), split < splits, other=0)

    top = tl.max(maxima, axis=0)
    decay = tl.exp2((maxima - tl.where(top == float("-inf"), 0.0, top)[None, :]) * unit)
    state = (tl.sum(sums * decay, axis=0, keep_dims=True), top, tl.sum(weights * decay, axis=0))
    flat_head, token = row // queries, tl.zeros([1, 1], tl.int32) + row % queries
    batch, head = flat_head // heads, flat_head % heads
    stats = view_of_stats(stats, None, heads, queries)
    write_rows(state, out, stats, None, batch, head, token, token >= 0, VALUE_DIM)


def split_count(tile: Tile, out: Tensor, programs: int, worthwhile: int) -> int:
    """As many parts as fill the GPU, up to the count that is worth merging."""
    room = tile.programs_per_sm * cuda.multiprocessors(out.get_device())
    return max(min(room // programs, worthwhile, _MAX_SPLITS.value), 1)


def room_for_parts(out: Tensor, splits: int, width: int) -> Tensor:
    rows = out.shape[:3].numel() if splits > 1 else 0
    return out.new_empty(rows, splits, width + _EXTRA.value, dtype=torch.float32)


def merge(parts: Tensor, out: Tensor, stats: Tensor, unit: float) -> None:
    """`unit` turns the parts' maxima into exponents of 2."""
    (rows, splits, width), (_, heads, queries, dim) = parts.shape, out.shape
    launch(
        merge_forward_kernel,
        rows,
        *(parts, view_of(out), stats, heads, queries, splits, unit),
        VALUE_DIM=dim,
        VALUE_BLOCK=width - _EXTRA.value,
        num_warps=16 if width > 512 else 8 if width > 128 else 4,
    )


def serves(call: AttentionCall) -> bool:
    if call.is_packed or call.longest_query > DECODE_QUERIES or call.dropout_p:
        return False
    # The heads of a group are served together, so they must skip the same keys.
    return call.key_mask is None or call.key_mask.shape[1] == 1 or call.group == 1


def run(call: AttentionCall, out: Tensor, stats: Tensor) -> Tensor:
    """Returns its scratch space."""
    batch, _, queries, _ = out.shape
    tile = call.tile("decode", "many" if call.group * queries > 16 else "few")
    blocks, keys = blocks_in(call.group * queries, tile.rows), max(call.longest_key, 1)
    programs = batch * call.key.shape[1] * blocks
    wanted = split_count(tile, out, programs, keys // _MIN_SPLIT_KEYS)
    split_keys = blocks_in(blocks_in(keys, wanted), tile.cols) * tile.cols
    splits = blocks_in(keys, split_keys)

    arguments = call.arguments(tile)
    parts = room_for_parts(out, splits, arguments["VALUE_BLOCK"])
    masks = arguments["masks"]
    disguised = {
        name: _disguise(getattr(masks, name)) for name in ("bias", "attn_mask", "key_mask")
    }
    arguments["masks"] = masks._replace(width=None, blocks=None, **disguised)
    results = {"out": call.view(out), "stats": stats, "parts": parts, "splits": splits}
    launch(
        decode_forward_kernel,
        programs * splits,
        **results,
        sinks=view_of(call.sinks),
        blocks=blocks,
        split_keys=split_keys,
        **arguments,
    )
    # Also with no rows to merge, so that nothing is compiled when the cache has grown.
    merge(parts, out, stats, LOG2E.value * (call.scale if arguments["FOLD"] else 1.0))
    return parts
