"""The experts' feed-forward: a sort, two grouped products that gather their rows, and a sum.

In inference a few tokens take two launches, with no sort, which read each chosen expert once.
"""

from typing import Any, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from ..checks import SHORT_GROUP
from . import tile_choice
from .gemm import add_product, gemm_options, multiply_rows
from .moe_gate import factors, gate_options, halves, product_columns
from .moe_groups import (
    FEW,
    Sorted,
    chosen_in,
    of_expert,
    row_blocks,
    rows_at,
    sort,
    sorted_block,
    unsorted_groups,
)
from .replay import ASSERTING, launch, replayed
from .view import block_size, blocks_in, dot_precision, load, mergeable, rows_of, store, view_of

Call = TypeVar("Call", arguments.Moe, arguments.MoeBackward)

_SUM_COLS = 1024


@triton.jit(do_not_specialize=["tokens", "experts", "col_blocks"])
def moe_hidden_forward_kernel(
    input, indices, groups, input_weights, w_in, b_in, hidden, products, numbers,
    tokens, experts, col_blocks, units, features, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
    CHOICES: tl.constexpr, CHOICE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    if groups is None:
        own, block = tl.program_id(0) // col_blocks, tl.program_id(0) % col_blocks
        chosen, members, is_first = unsorted_groups(
            indices, own + tl.arange(0, 1), tokens, experts, CHOICES, CHOICE_BLOCK
        )
        if tl.max(is_first.to(tl.int32)) == 0:
            return
        expert, slots = tl.max(chosen), tl.max(members, axis=0)
        slots, real = tl.where(slots >= 0, slots, own), slots >= 0
        rows = slots
    else:
        expert, block, first, end = sorted_block(groups, experts, col_blocks, ROWS)
        if first >= end:
            return
        rows, slots, real = rows_at(groups, first, end, ROWS)

    row, slot, real = rows[:, None], slots[:, None], real[:, None]
    col, is_col = product_columns(block, units, GATE, COLS)
    value = multiply_rows(
        input, of_expert(w_in, expert), None, slot // CHOICES, col, features, DEPTH, EVEN,
        PRECISION, groups is None,
    )[0]  # fmt: skip
    if input_weights is not None:
        value *= chosen_in(input_weights, slot, real, CHOICES).to(tl.float32)
    if b_in is not None:
        value += load(b_in, 0, 0, expert, col, is_col).to(tl.float32)
    if products is not None:
        store(products, 0, 0, row, col, real & is_col, value)
    gate, up = halves(value, GATE)
    value, _slope, up = factors(gate, up, numbers, ACTIVATION)
    unit = block * gate.shape[1] + tl.arange(0, gate.shape[1])[None, :]
    store(hidden, 0, 0, row, unit, real & (unit < units), value if GATE == "" else value * up)


@triton.jit(do_not_specialize=["experts"])
def moe_product_kernel(
    input, groups, weight, bias, out, experts, units, features, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    expert, block, first, end = sorted_block(groups, experts, tl.cdiv(units, COLS), ROWS)
    if first >= end:
        return
    rows, slots, real = rows_at(groups, first, end, ROWS)
    row, col = rows[:, None], block * COLS + tl.arange(0, COLS)[None, :]
    value = multiply_rows(
        input, of_expert(weight, expert), None, row, col % units, features, DEPTH, EVEN, PRECISION
    )[0]
    if bias is not None:
        value += load(bias, 0, 0, expert, col, col < units).to(tl.float32)
    store(out, 0, 0, slots[:, None], col, real[:, None] & (col < units), value)


@triton.jit
def moe_sum_kernel(input, weights, residual, out, width, CHOICES: tl.constexpr, COLS: tl.constexpr):
    """Adds up a token's slots, always in the same order."""
    blocks = tl.cdiv(width, COLS)
    token, col = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    total = tl.zeros([COLS], tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        x = load(input, 0, 0, token * CHOICES + choice, col, col < width).to(tl.float32)
        total += x if weights is None else x * load(weights, 0, 0, token, choice, True)
    if residual is not None:
        total += load(residual, 0, 0, token, col, col < width).to(tl.float32)
    store(out, 0, 0, token, col, col < width, total)


@triton.jit(do_not_specialize=["tokens", "experts"])
def moe_few_kernel(
    hidden, indices, weights, w_out, b_out, residual, out, tokens, experts, units, features,
    CHOICES: tl.constexpr, CHOICE_BLOCK: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The second product and the sum. A program takes a few outputs of all the chosen experts.

    So there are few programs, and to keep enough loads under way each warp has a product of its
    own: that of one group of slots, or of a part of its depth if tokens have few choices.
    """
    GROUPS: tl.constexpr = min(LANES, CHOICE_BLOCK)
    PARTS: tl.constexpr = LANES // GROUPS
    lane, cols = tl.arange(0, LANES), tl.program_id(0) * COLS + tl.arange(0, COLS)
    col, part = cols[None, None, :], (lane % PARTS)[:, None, None]
    across = part * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    down = part * DEPTH + tl.arange(0, DEPTH)[None, :, None]
    total = tl.zeros([LANES, FEW, COLS], tl.float32)
    for first in range(0, tokens * CHOICES, GROUPS):
        chosen, members, is_first = unsorted_groups(
            indices, first + lane // PARTS, tokens, experts, CHOICES, CHOICE_BLOCK
        )
        expert, row = chosen[:, None, None], members[:, :, None]
        real, is_read = (
            is_first[:, None, None] & (row >= 0),
            is_first[:, None, None] & (col < units),
        )
        sums = tl.zeros_like(total)
        for start in range(0, features * tl.max(is_first.to(tl.int32)), PARTS * DEPTH):
            x = load(hidden, 0, 0, row, start + across, real & (start + across < features))
            w = load(w_out, 0, expert, col, start + down, is_read & (start + down < features))
            sums = add_product(sums, x, w, PRECISION, True)
        if b_out is not None:
            sums += load(b_out, 0, 0, expert, col, is_read & (part == 0)).to(tl.float32)
        if weights is not None:
            sums *= chosen_in(weights, row, real, CHOICES).to(tl.float32)
        total += tl.where(real, sums, 0.0)  # a NaN in a weight reaches only the expert's own tokens

    token, result = tl.arange(0, FEW)[:, None], tl.sum(total, axis=0)
    inside = (token < tokens) & (cols[None, :] < units)
    if residual is not None:
        result += load(residual, 0, 0, token, cols[None, :], inside).to(tl.float32)
    store(out, 0, 0, token, cols[None, :], inside, result)


def _size_of(groups: Sorted | None) -> str:
    if groups is None:
        return "few"
    return "short" if len(groups.order) < SHORT_GROUP * (len(groups.starts) - 1) else "long"


def launch_product(input: Tensor, groups: Sorted, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each place's row times its expert's weight. The result has a row for each slot."""
    experts, units, features = weight.shape
    out, tile = (
        input.new_empty(len(input), units),
        tile_choice.look_up("moe_product", input, _size_of(groups)),
    )
    launch(
        moe_product_kernel,
        row_blocks(groups, tile.rows) * blocks_in(units, tile.cols),
        *(view_of(input), groups, view_of(weight), view_of(bias), view_of(out)),
        *(experts, units, features),
        **gemm_options(tile, input),
    )
    return out


def launch_sum(
    by_slot: Tensor, weights: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    tokens, width = out.shape[:-1].numel(), out.shape[-1]
    launch(
        moe_sum_kernel,
        tokens * blocks_in(width, _SUM_COLS),
        *(view_of(by_slot), rows_of(weights), rows_of(residual), rows_of(out), width),
        CHOICES=len(by_slot) // tokens,
        COLS=_SUM_COLS,
    )


@replayed
def _launch(call: arguments.Moe) -> tuple[Tensor, ...]:
    """Returns the op's results, and then its scratch space."""
    out, products = outputs.of(call)
    input, indices, (experts, width, features) = call.input, call.expert_indices, call.w_in.shape
    tokens, slots, (_, outs, units) = input.shape[:-1].numel(), indices.numel(), call.w_out.shape
    if not slots:
        return out, products
    groups = sort(indices, experts) if tokens > FEW.value or call.keep_products else None
    weights = (call.expert_weights, None) if call.weight_inputs else (None, call.expert_weights)
    shared: dict[str, Any] = {"tokens": tokens, "experts": experts, "CHOICES": indices.shape[-1]}
    shared |= {"indices": None, "CHOICE_BLOCK": 0}
    if groups is None:
        shared |= {"indices": rows_of(indices), "CHOICE_BLOCK": block_size(indices.shape[-1], 1)}
        shared |= ASSERTING

    hidden = input.new_empty(slots, units)
    # Only the plainest gate leaves the registers for the widest tile.
    size, is_plain = _size_of(groups), call.gate and call.b_in is None and not call.limit
    case = "long gated" if size == "long" and is_plain else size
    tile = tile_choice.look_up("moe_hidden_forward", input, case)
    col_blocks = blocks_in(width, tile.cols)
    launch(
        moe_hidden_forward_kernel,
        (slots if groups is None else row_blocks(groups, tile.rows)) * col_blocks,
        input=view_of(input.view(tokens, features)),
        groups=groups,
        input_weights=rows_of(weights[0]),
        w_in=view_of(call.w_in),
        b_in=view_of(call.b_in),
        hidden=view_of(hidden),
        products=rows_of(products),
        col_blocks=col_blocks,
        units=units,
        features=features,
        **shared,
        **gate_options(call),
        **gemm_options(tile, input),
    )
    if not outs:
        return out, products, hidden, *(groups or ())
    if groups is not None:
        by_slot = launch_product(hidden, groups, call.w_out, call.b_out)
        launch_sum(by_slot, weights[1], call.residual, out)
        return out, products, hidden, *groups, by_slot
    tile = tile_choice.look_up("moe_few", input, "few")
    launch(
        moe_few_kernel,
        blocks_in(outs, tile.cols),
        hidden=view_of(hidden),
        weights=rows_of(weights[1]),
        w_out=view_of(call.w_out),
        b_out=view_of(call.b_out),
        residual=rows_of(call.residual),
        out=rows_of(out),
        units=outs,
        features=units,
        LANES=tile.warps,
        DEPTH=tile.depth,
        PRECISION=dot_precision(input),
        **shared,
        **tile.options(),
    )
    return out, products, hidden


def with_mergeable_rows(call: Call) -> Call:
    for name in ("input", "expert_indices", "expert_weights", "residual", "grad_out"):
        if (x := getattr(call, name, None)) is not None and not x.is_contiguous():
            call = call._replace(**{name: mergeable(x)})
    return call


def moe_forward(call: arguments.Moe) -> tuple[Tensor, Tensor]:
    out, products, *scratch = _launch(with_mergeable_rows(call))
    if not scratch and out.numel():  # the tokens have chosen no expert
        out.zero_() if call.residual is None else out.copy_(call.residual)
    return out, products
