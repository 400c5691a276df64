"""A boolean mask as empty, mixed and full blocks: how they are found, and how kernels read them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, checks, outputs
from .replay import launch, replayed
from .view import extend_span, load, store, view_of

BLOCK = tl.constexpr(checks.MASK_BLOCK)
_EMPTY, _FULL = tl.constexpr(0), tl.constexpr(2)  # a mixed block is 1
_SCAN = tl.constexpr(64)  # blocks per step of a search


@triton.jit(do_not_specialize=["heads", "queries", "across"])
def summarise_mask_kernel(mask, blocks, seen, heads, queries, keys, across):
    """A program takes one block's width of keys down all the queries."""
    flat_head, col_block = tl.program_id(0) // across, tl.program_id(0) % across
    batch, head = flat_head // heads, flat_head % heads
    cols = col_block * BLOCK + tl.arange(0, BLOCK)
    any_so_far = tl.zeros([BLOCK], tl.int32)
    for row_block in range(tl.cdiv(queries, BLOCK)):
        rows = row_block * BLOCK + tl.arange(0, BLOCK)[:, None]
        inside = (rows < queries) & (cols[None, :] < keys)
        visible = load(mask, batch, head, rows, cols[None, :], inside) != 0
        any_here = tl.max(visible.to(tl.int32), axis=0)
        is_full = tl.min((visible | ~inside).to(tl.int32))
        store(blocks, batch, head, row_block, col_block, None, tl.max(any_here) * (1 + is_full))
        any_so_far |= any_here
    store(seen, batch, head, 0, cols, cols < keys, any_so_far)


@replayed
def summarise_mask(call: arguments.SummariseMask) -> tuple[Tensor, ...]:
    blocks, seen = outputs.summarise_mask(call)
    batch, heads, queries, keys = call.attn_mask.shape
    if seen.numel():
        views = map(view_of, (call.attn_mask.view(torch.uint8), blocks, seen.view(torch.uint8)))
        across = blocks.shape[3]
        launch(summarise_mask_kernel, batch * heads * across, *views, heads, queries, keys, across)
    return blocks, seen


@triton.jit
def _own_blocks(first, lines, SIZE: tl.constexpr):
    """As a column, the rows of the summary that `SIZE` lines from `first` on lie in."""
    own = first // BLOCK + tl.arange(0, (SIZE + BLOCK - 1) // BLOCK)[:, None]
    return tl.minimum(own, (lines - 1) // BLOCK)


@triton.jit
def scan_blocks(blocks, batch, head, first, lines, length, SIZE: tl.constexpr):
    """Along the rows of the mask from `first` on, which has `lines` rows of `length` entries.

    Returns where the blocks that are not empty start and end, whether no empty one lies between,
    and a span in which all are full.
    """
    own, count = _own_blocks(first, lines, SIZE), tl.cdiv(length, BLOCK)
    used = (count, tl.zeros_like(count), tl.zeros_like(count))
    full = used
    for start in range(0, count, _SCAN):
        places = start + tl.arange(0, _SCAN)
        kinds = load(blocks, batch, head, own, places[None, :], places[None, :] < count)
        used = extend_span(used, places, tl.max(kinds, axis=0) != _EMPTY)
        full = extend_span(full, places, tl.min(kinds, axis=0) == _FULL)
    unmasked = (full[0] * BLOCK, tl.where(full[2] == full[1] - full[0], full[1], 0) * BLOCK)
    return used[0] * BLOCK, used[1] * BLOCK, used[2] == used[1] - used[0], unmasked


@triton.jit
def uses_keys(blocks, batch, head, first_row, queries, cols, inside, ROWS: tl.constexpr):
    """For each key that is `inside`: whether its blocks for these queries are not all empty."""
    own = _own_blocks(first_row, queries, ROWS)
    kinds = load(blocks, batch, head, own, cols[None, :] // BLOCK, inside[None, :])
    return tl.max(kinds, axis=0) != _EMPTY
