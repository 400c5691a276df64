"""The experts' gradients. Each program owns what it writes, so there are no atomics.

The second product is neither saved nor repeated. A routing weight's gradient is the product of the
hidden units with their gradient, which is a far shorter row.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from . import tile_choice
from .activations import times_slope
from .gemm import block_of_tile, gemm_options, multiply_rows
from .moe import launch_product, launch_sum, with_mergeable_rows
from .moe_gate import factors, gate_options, halves, load_halves, store_halves
from .moe_groups import (
    Sorted,
    chosen_in,
    in_range,
    of_expert,
    places_of,
    row_blocks,
    rows_at,
    sort,
    sorted_block,
)
from .replay import launch, replayed
from .view import blocks_in, dot_precision, load, rows_of, store, view_of

_BIAS_TILE = {"ROWS": 64, "COLS": 64}
_ROW_STEP = tl.constexpr(512)


@triton.jit(do_not_specialize=["experts"])
def moe_hidden_backward_kernel(
    grad_out, groups, weights, w_out_t, products, grad_products, weighted, hidden, partials,
    numbers, experts, units, features, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
    WEIGHT_INPUTS: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The weights' gradients take the routing weight from `hidden`, or else from `weighted`."""
    expert, block, first, end = sorted_block(groups, experts, tl.cdiv(units, COLS), ROWS)
    if first >= end:
        return
    rows, slots, real = rows_at(groups, first, end, ROWS)
    row, slot, real = rows[:, None], slots[:, None], real[:, None]
    if grad_products is not None or partials is not None:
        cols = (block * COLS + tl.arange(0, COLS)[None, :]) % units
        product = multiply_rows(
            grad_out, of_expert(w_out_t, expert), None, slot // CHOICES, cols, features, DEPTH,
            EVEN, PRECISION,
        )[0]  # fmt: skip
        left, right = halves(product, "concatenated")
        quarters = halves(left, "concatenated") + halves(right, "concatenated")

    weight = chosen_in(weights, slot, real, CHOICES).to(tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    # What follows holds many values for each unit, so it takes a quarter of the block at a time.
    for index in tl.static_range(4):
        first_col = block * COLS + index * (COLS // 4)
        col = first_col + tl.arange(0, COLS // 4)[None, :]
        gate, up = load_halves(products, row, real, first_col, units, GATE, COLS // 4)
        value, slope, factor = factors(gate, up, numbers, ACTIVATION)
        result = value if GATE == "" else value * factor
        if hidden is not None:
            kept = result if WEIGHT_INPUTS else result * weight
            store(hidden, 0, 0, row, col, real & (col < units), kept)
        if partials is not None:
            total += tl.sum(tl.where(col < units, quarters[index] * result, 0.0), 1, keep_dims=True)
        if grad_products is not None:
            grad = quarters[index] if WEIGHT_INPUTS else quarters[index] * weight
            of_gate = times_slope(grad if GATE == "" else grad * factor, slope, ACTIVATION)
            of_up = grad * value
            if numbers.limit is not None:
                of_gate = tl.where(gate <= numbers.limit, of_gate, 0.0)
                of_up = tl.where(tl.abs(up) <= numbers.limit, of_up, 0.0)
            store_halves(grad_products, row, real, first_col, units, of_gate, of_up, GATE)
            if weighted is not None:
                of_gate, of_up = of_gate * weight, of_up * weight
                store_halves(weighted, row, real, first_col, units, of_gate, of_up, GATE)
    if partials is not None:
        store(partials, 0, 0, block, slot, real, total)


@triton.jit
def moe_weight_backward_kernel(
    by_place, by_token, groups, grad, height, width, CHOICES: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block of `by_place.T @ by_token`, summed over one expert's slots. It is zero with none."""
    col_blocks = tl.cdiv(width, COLS)
    blocks = tl.cdiv(height, ROWS) * col_blocks
    expert = tl.program_id(0) // blocks
    row_block, col_block = block_of_tile(tl.program_id(0) % blocks, height, col_blocks, ROWS)
    row = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    col = col_block * COLS + tl.arange(0, COLS)[None, :]
    start, end = places_of(groups, expert)
    total = tl.zeros([ROWS, COLS], tl.float32)
    if start < end:  # as in `multiply_rows`
        slots = rows_at(groups, start, end, DEPTH)[1]
        for first in range(start, end, DEPTH):
            places = first + tl.arange(0, DEPTH)
            real = places < end
            left = load(by_place, 0, 0, places[None, :], row % height, real[None, :])
            right = load(by_token, 0, 0, slots[:, None] // CHOICES, col % width, real[:, None])
            # Asked for a round early, or Triton would spend half of its stages on these.
            slots = rows_at(groups, first + DEPTH, end, DEPTH)[1]
            total = tl.dot(left, right, total, input_precision=PRECISION)
    store(grad, 0, expert, row, col, (row < height) & (col < width), total)


@triton.jit
def moe_bias_backward_kernel(
    input, weights, groups, grad, width, CHOICES: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """Sums an expert's rows. `input` has one for each token, or with no CHOICES each place."""
    blocks = tl.cdiv(width, COLS)
    expert = tl.program_id(0) // blocks
    col = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)[None, :]
    start, end = places_of(groups, expert)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for first in range(start, end, ROWS):
        places, slots, real = rows_at(groups, first, end, ROWS)
        slot, real = slots[:, None], real[:, None]
        row = places[:, None] if CHOICES is None else slot // CHOICES
        x = load(input, 0, 0, row, col, real & (col < width)).to(tl.float32)
        total += x if weights is None else x * chosen_in(weights, slot, real, CHOICES)
    store(grad, 0, 0, expert, col, col < width, tl.sum(total, axis=0, keep_dims=True))


@triton.jit(do_not_specialize=["experts", "blocks"])
def moe_routing_backward_kernel(
    partials, by_token, others, indices, grad, experts, blocks, width, CHOICES: tl.constexpr
):
    """One slot's partial sums, plus its token's row times its own row of `others`.

    With `indices` that is its expert's row.
    """
    slot, across = tl.program_id(0), tl.arange(0, _ROW_STEP)
    total = tl.zeros([_ROW_STEP], tl.float32)
    if partials is not None:
        for first in range(0, blocks, _ROW_STEP):
            total += load(partials, 0, 0, first + across, slot, first + across < blocks)
    if others is not None:
        row = slot
        if indices is not None:
            row = in_range(chosen_in(indices, slot, True, CHOICES), experts)
        for first in range(0, width, _ROW_STEP):
            col = first + across
            x = load(by_token, 0, 0, slot // CHOICES, col, col < width).to(tl.float32)
            total += x * load(others, 0, 0, row, col, col < width).to(tl.float32)
    store(grad, 0, 0, slot // CHOICES, slot % CHOICES, True, tl.sum(total))


def _launch_weight(by_place: Tensor, by_token: Tensor, groups: Sorted, grad: Tensor) -> None:
    tile, (experts, height, width) = (
        tile_choice.look_up("moe_weight_backward", grad, "long"),
        grad.shape,
    )
    launch(
        moe_weight_backward_kernel,
        experts * blocks_in(height, tile.rows) * blocks_in(width, tile.cols),
        *(view_of(by_place), view_of(by_token), groups, view_of(grad), height, width),
        CHOICES=len(by_place) // len(by_token),
        DEPTH=tile.depth,
        PRECISION=dot_precision(grad),
        **tile.options(),
    )


def _launch_bias(
    input: Tensor, weights: Tensor | None, groups: Sorted, grad: Tensor, choices: int | None
) -> None:
    launch(
        moe_bias_backward_kernel,
        len(grad) * blocks_in(grad.shape[1], _BIAS_TILE["COLS"]),
        *(view_of(input), rows_of(weights), groups, view_of(grad), grad.shape[1]),
        CHOICES=choices,
        **_BIAS_TILE,
    )


@replayed
def _launch(call: arguments.MoeBackward) -> tuple[Tensor, ...]:
    """Returns the gradients, and then its scratch space, of which there is none with no slots."""
    grads = grad_input, grad_weights, grad_w_in, grad_b_in, grad_w_out, grad_b_out = outputs.of(
        call
    )
    for_input, for_weights, for_w_in, for_b_in, for_w_out, for_b_out = (
        x.numel() > 0 for x in grads
    )
    indices, weights, (experts, outs, units) = (
        call.expert_indices,
        call.expert_weights,
        call.w_out.shape,
    )
    if not (slots := indices.numel()):
        return grads
    choices, is_before = indices.shape[-1], call.weight_inputs
    grad_out = call.grad_out.view(slots // choices, outs)
    input: Any = None if call.input is None else call.input.view(len(grad_out), call.w_in.shape[2])
    groups = sort(indices, experts)
    scratch = [*groups]

    def room(is_needed: bool, *shape: int, dtype: torch.dtype = grad_out.dtype) -> Tensor:
        scratch.append(grad_out.new_empty(shape if is_needed else (0, 0), dtype=dtype))
        return scratch[-1]

    tile = tile_choice.look_up("moe_hidden_backward", grad_out, "long")
    blocks, for_rows = blocks_in(units, tile.cols), for_input or (for_weights and is_before)
    grad_products = room(for_rows or for_w_in or for_b_in, *call.products.shape)
    weighted = room(for_w_in and is_before, *call.products.shape)
    hidden = room(for_w_out, slots, units)
    partials = room(for_weights and not is_before, blocks, slots, dtype=torch.float32)
    if any(x.numel() for x in (grad_products, hidden, partials)):
        launch(
            moe_hidden_backward_kernel,
            row_blocks(groups, tile.rows) * blocks,
            *(view_of(grad_out), groups, rows_of(weights), view_of(call.w_out.mT)),
            *map(rows_of, (call.products, grad_products, weighted, hidden, partials)),
            experts=experts,
            units=units,
            features=outs,
            WEIGHT_INPUTS=is_before,
            CHOICES=choices,
            **gate_options(call),
            **gemm_options(tile, grad_out),
        )
    if for_w_out:
        _launch_weight(hidden, grad_out, groups, grad_w_out.mT)
    if for_b_out:
        _launch_bias(grad_out, None if is_before else weights, groups, grad_b_out, choices)
    if for_w_in:
        _launch_weight(weighted if is_before else grad_products, input, groups, grad_w_in)
    if for_b_in:
        _launch_bias(grad_products, None, groups, grad_b_in, None)
    if for_rows:
        scratch.append(by_slot := launch_product(grad_products, groups, call.w_in.mT, None))
    if for_input:
        launch_sum(by_slot, weights if is_before else None, None, grad_input)
    if for_weights:
        rows = (input, by_slot, None) if is_before else (grad_out, call.b_out, indices)
        launch(
            moe_routing_backward_kernel,
            slots,
            *map(rows_of, (partials, *rows, grad_weights)),
            *(experts, blocks, rows[0].shape[1]),
            CHOICES=choices,
            num_warps=2,
        )
    return *grads, *scratch


def moe_backward(call: arguments.MoeBackward) -> tuple[Tensor, ...]:
    grads = _launch(with_mergeable_rows(call))
    return grads[:6] if len(grads) > 6 else tuple(grad.zero_() for grad in grads)
