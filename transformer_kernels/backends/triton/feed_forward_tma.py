"""The feed-forward with no dropout, on Hopper's tensor memory accelerator (TMA).

A program stays on its multiprocessor and takes tile after tile, so that the next tile's loads
overlap this one's activation and stores. The TMA also clips the edges.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import cuda
from . import tile_choice, tiles
from .activations import activate, activate_with_slope, times_slope
from .gemm import block_of_tile
from .replay import launch
from .view import blocks_in, load_vector

_ALIGN = 16  # bytes


@triton.jit
def _matrix(data, rows, cols, pitch, ROWS: tl.constexpr, COLS: tl.constexpr):
    return tl.make_tensor_descriptor(data, [rows, cols], [pitch, 1], [ROWS, COLS])


@triton.jit
def _weights(data, units, features, UPRIGHT: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr):
    if UPRIGHT:
        matrix = _matrix(data, units, features, features, COLS, DEPTH)
    else:
        matrix = _matrix(data, features, units, units, DEPTH, COLS)
    return matrix


@triton.jit
def _layer(data, index, tokens, units, ROWS: tl.constexpr, COLS: tl.constexpr):
    """One matrix of a dense `[plain or gate, tokens, units]` tensor."""
    return _matrix(data + tokens.to(tl.int64) * units * index, tokens, units, units, ROWS, COLS)


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _halves_of_products(
    inputs, weights, gates, row, col, features,
    UPRIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The left and the right half of a tile, and of the gate's. One at a time saves registers."""
    total, gate = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, features, DEPTH):
        w = weights.load([col, start]).T if UPRIGHT else weights.load([start, col])
        x = inputs.load([row, start])
        total = tl.dot(x, w, total)
        if gates is not None:
            gate = tl.dot(
                x, gates.load([col, start]).T if UPRIGHT else gates.load([start, col]), gate
            )
    return _halves(total), _halves(gate)


@triton.jit
def _with_bias(block, bias, first, units):
    if bias is not None:
        cols = first + tl.arange(0, block.shape[1])
        block += load_vector(bias, cols, cols < units)[None, :]
    return block


@triton.jit(do_not_specialize=["tokens"])
def tma_forward_kernel(
    input, weight, w_gate, b_in, b_gate, hidden, products, tokens, units, features,
    ACTIVATION: tl.constexpr, UPRIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLS // 2
    NARROW: tl.constexpr = input.dtype.element_ty
    inputs = _matrix(input, tokens, features, features, ROWS, DEPTH)
    weights = _weights(weight, units, features, UPRIGHT, COLS, DEPTH)
    gates = None if w_gate is None else _weights(w_gate, units, features, UPRIGHT, COLS, DEPTH)
    hiddens = _matrix(hidden, tokens, units, units, ROWS, HALF)
    kept = None if products is None else _layer(products, 0, tokens, units, ROWS, HALF)
    kept_gates = (
        None
        if products is None or w_gate is None
        else _layer(products, 1, tokens, units, ROWS, HALF)
    )
    across = tl.cdiv(units, COLS)
    count = tl.cdiv(tokens, ROWS) * across
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
        row_block, col_block = block_of_tile(index, tokens, across, ROWS)
        row, col = row_block * ROWS, col_block * COLS
        halves, gate_halves = _halves_of_products(
            inputs, weights, gates, row, col, features, UPRIGHT, ROWS, COLS, DEPTH
        )
        for side in tl.static_range(2):
            first = col + side * HALF
            value = _with_bias(halves[side], b_in, first, units)
            if kept is not None:
                kept.store([row, first], value.to(NARROW))
            if w_gate is None:
                value = activate(value, ACTIVATION)
            else:
                gate = _with_bias(gate_halves[side], b_gate, first, units)
                if kept_gates is not None:
                    kept_gates.store([row, first], gate.to(NARROW))
                value *= activate(gate, ACTIVATION)
            hiddens.store([row, first], value.to(NARROW))


@triton.jit
def _store_gradient(grads, partials, line, row, first, units, grad, NARROW: tl.constexpr):
    grads.store([row, first], grad.to(NARROW))
    if partials is not None:
        cols = first + tl.arange(0, grad.shape[1])
        target = partials + line.to(tl.int64) * units + cols.to(tl.int64)
        tl.store(target, tl.sum(grad, axis=0), cols < units)


@triton.jit(do_not_specialize=["tokens"])
def tma_backward_kernel(
    grad_out, weight, products, grad_products, hidden, partials, tokens, units, features,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, UPRIGHT: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLS // 2
    NARROW: tl.constexpr = grad_out.dtype.element_ty
    inputs = _matrix(grad_out, tokens, features, features, ROWS, DEPTH)
    weights = _weights(weight, units, features, UPRIGHT, COLS, DEPTH)
    kept = _layer(products, 0, tokens, units, ROWS, HALF)
    grads = _layer(grad_products, 0, tokens, units, ROWS, HALF)
    kept_gates = _layer(products, 1, tokens, units, ROWS, HALF) if GATED else None
    gate_grads = _layer(grad_products, 1, tokens, units, ROWS, HALF) if GATED else None
    hiddens = None if hidden is None else _matrix(hidden, tokens, units, units, ROWS, HALF)
    across = tl.cdiv(units, COLS)
    count = tl.cdiv(tokens, ROWS) * across
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
        row_block, col_block = block_of_tile(index, tokens, across, ROWS)
        row, col = row_block * ROWS, col_block * COLS
        halves = _halves_of_products(
            inputs, weights, None, row, col, features, UPRIGHT, ROWS, COLS, DEPTH
        )[0]
        for side in tl.static_range(2):
            first, grad = col + side * HALF, halves[side]
            pre = kept.load([row, first]).to(tl.float32)
            gate = pre if kept_gates is None else kept_gates.load([row, first]).to(tl.float32)
            value, slope = activate_with_slope(gate, ACTIVATION)
            if hiddens is not None:
                hiddens.store([row, first], (value * pre if GATED else value).to(NARROW))
            if GATED:
                line, of_gate = 2 * row_block, times_slope(grad * pre, slope, ACTIVATION)
                _store_gradient(grads, partials, line, row, first, units, grad * value, NARROW)
                _store_gradient(gate_grads, partials, line + 1, row, first, units, of_gate, NARROW)
            else:
                grad = times_slope(grad, slope, ACTIVATION)
                _store_gradient(grads, partials, row_block, row, first, units, grad, NARROW)


def tile_for(
    kernel: str, kind: str, input: Tensor, weight: Tensor, w_gate: Tensor | None = None
) -> tiles.Tile | None:
    """None unless the GPU has a table for the kernel, and the TMA can move these operands."""
    table = tiles.table_for(kernel, cuda.architecture(input.get_device()))
    if not table or input.dtype == torch.float32 or input.numel() == 0:
        return None
    gate = weight if w_gate is None else w_gate
    dense = input.is_contiguous() and (weight.is_contiguous() or weight.T.is_contiguous())
    steps = (input.data_ptr(), weight.data_ptr(), gate.data_ptr(), *(2 * x for x in weight.shape))
    suits = dense and gate.stride() == weight.stride() and not any(x % _ALIGN for x in steps)
    return tile_choice.look_up(kernel, input, kind) if suits else None


def run(
    kernel: triton.JITFunction,
    tile: tiles.Tile,
    activation: str,
    input: Tensor,
    weight: Tensor,
    **others: Any,
) -> None:
    """`weight` is `[units, features]`."""
    units, features = weight.shape
    tokens = input.numel() // features
    count = blocks_in(tokens, tile.rows) * blocks_in(units, tile.cols)
    launch(
        kernel,
        min(count, tile.programs_per_sm * cuda.multiprocessors(input.get_device())),
        input,
        weight,
        **others,
        tokens=tokens,
        units=units,
        features=features,
        ACTIVATION=activation,
        UPRIGHT=weight.is_contiguous(),
        DEPTH=tile.depth,
        FLATTEN=not tile.two_loops,
        **tile.options(),
    )
