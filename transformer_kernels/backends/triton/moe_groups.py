"""Groups the slots by expert, on the device. Slot `t * k + j` is token t's j-th choice.

Tokens are never copied: a product gathers its rows through the order, and its result has a row
for each place in that order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import DECODE_QUERIES
from .gemm import block_of_tile
from .replay import ASSERTING, launch
from .view import View, load, rows_of

FEW = tl.constexpr(DECODE_QUERIES)  # so many tokens need no sort
_SORT_STEP, _SEARCH_STEP = tl.constexpr(4096), tl.constexpr(256)
_MAX_SLOTS = 2**31 - 2**16  # a place in the order has 32 bits, and a block may reach past the last


class Sorted(NamedTuple):
    order: Tensor  # the slots, by expert and then by number
    starts: Tensor  # each expert's first place in that order, and then the count of slots


@triton.jit
def in_range(chosen, experts):
    """A wrong index is clamped, so that it reaches no other memory before its assertion fails."""
    return tl.minimum(tl.maximum(chosen, 0), experts - 1).to(tl.int32)


@triton.jit
def _checked(chosen, experts):
    is_right = (chosen >= 0) & (chosen < experts)
    tl.device_assert(is_right, "expert_indices must be at least 0 and under the count of experts")
    return in_range(chosen, experts)


@triton.jit
def chosen_in(indices, slot, inside, CHOICES: tl.constexpr):
    return load(indices, 0, 0, slot // CHOICES, slot % CHOICES, inside)


@triton.jit(do_not_specialize=["slots", "experts"])
def moe_sort_kernel(indices, order, starts, slots, experts, CHOICES: tl.constexpr):
    """A program counts the slots of the experts before its own, and then lists its own."""
    expert, counts = tl.program_id(0), tl.zeros([_SORT_STEP], tl.int32)
    for first in range(0, slots, _SORT_STEP):
        slot = first + tl.arange(0, _SORT_STEP)
        chosen = _checked(chosen_in(indices, slot, slot < slots, CHOICES), experts)
        counts += ((slot < slots) & (chosen < expert)).to(tl.int32)
    place = tl.sum(counts)
    tl.store(starts + expert.to(tl.int64), place)
    for first in range(0, slots, _SORT_STEP):
        slot = first + tl.arange(0, _SORT_STEP)
        chosen = in_range(chosen_in(indices, slot, slot < slots, CHOICES), experts)
        is_own = ((slot < slots) & (chosen == expert)).to(tl.int32)
        tl.store(order + (place + tl.cumsum(is_own, 0) - 1).to(tl.int64), slot, is_own != 0)
        place += tl.sum(is_own)


def sort(indices: Tensor, experts: int) -> Sorted:
    if (slots := indices.numel()) > _MAX_SLOTS:
        raise ValueError(f"expert_indices has {slots} elements, and a GPU's limit is {_MAX_SLOTS}")
    made = Sorted(*(indices.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1)))
    options = {"CHOICES": indices.shape[-1], "num_warps": 16, **ASSERTING}
    launch(moe_sort_kernel, experts + 1, rows_of(indices), *made, slots, experts, **options)
    return made


def row_blocks(groups: Sorted, rows: int) -> int:
    """Expert e's blocks are numbered from `starts[e] // rows + e` on, whatever the routing is."""
    return len(groups.order) // rows + len(groups.starts) - 1


@triton.jit
def places_of(groups, expert):
    start = groups.starts + expert.to(tl.int64)
    return tl.load(start), tl.load(start + tl.cast(1, tl.int64))


@triton.jit
def sorted_block(groups, experts, col_blocks, ROWS: tl.constexpr):
    """This program's expert, block of columns and range of places, which may be empty."""
    program = tl.program_id(0)
    block, col_block = block_of_tile(program, tl.num_programs(0) // col_blocks, col_blocks, 1)
    begun = tl.zeros([_SEARCH_STEP], tl.int32)
    for first in range(0, experts, _SEARCH_STEP):
        each = first + tl.arange(0, _SEARCH_STEP)
        starts = tl.load(groups.starts + each.to(tl.int64), each < experts, other=0)
        begun += ((each < experts) & (starts // ROWS + each <= block)).to(tl.int32)
    expert = tl.sum(begun) - 1
    start, end = places_of(groups, expert)
    return expert, col_block, start + (block - start // ROWS - expert) * ROWS, end


@triton.jit
def rows_at(groups, first, end, ROWS: tl.constexpr):
    """Places, their slots, and which are real. The others repeat the last, and so need no mask."""
    places = first + tl.arange(0, ROWS)
    kept = tl.minimum(places, end - 1)
    return kept, tl.load(groups.order + kept.to(tl.int64)), places < end


@triton.jit
def unsorted_groups(
    indices, slots, tokens, experts, CHOICES: tl.constexpr, CHOICE_BLOCK: tl.constexpr
):
    """For a few tokens. The group of each of `slots` has the tokens that chose the same expert.

    It gives that expert, each token's slot in the group or -1, and whether the group has no slot
    before this one. A token that chose an expert twice is in a second group for it.
    """
    token, choice = tl.arange(0, FEW)[:, None], tl.arange(0, CHOICE_BLOCK)[None, :]
    real = (token < tokens) & (choice < CHOICES)
    chosen = _checked(load(indices, 0, 0, token, choice, real), experts)
    is_repeat = (chosen[:, :, None] == chosen[:, None, :]) & (choice[:, None] < choice[:, :, None])
    keys = tl.where(real, chosen * CHOICE_BLOCK + tl.sum(is_repeat.to(tl.int32), axis=2), -1)
    keys, every = keys[None], tl.where(real, token * CHOICES + choice, -1)[None]
    own = tl.max(tl.max(tl.where(every == slots[:, None, None], keys, 0), axis=2), axis=1)
    members = tl.max(tl.where(keys == own[:, None, None], every, -1), axis=2)
    first = tl.min(tl.where(members >= 0, members, FEW * CHOICES), axis=1)
    return own // CHOICE_BLOCK, members, (first == slots) & (slots < tokens * CHOICES)


@triton.jit
def of_expert(stack, expert):
    data = stack.data + expert.to(tl.int64) * stack.head_stride
    return View(data, stack.batch_stride, stack.head_stride, stack.row_stride, stack.col_stride)
