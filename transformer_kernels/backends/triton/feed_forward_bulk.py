"""The usual feed-forward, plain and with no dropout, on Hopper's bulk copy engine.

A program stays on its multiprocessor and takes tile after tile, so that the next tile's loads
overlap this one's activation and stores. The engine also clips the edges.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import cuda
from . import tiles
from .activations import activate, activate_with_slope, times_slope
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
def _halves_of_product(
    inputs, weights, row, col, features,
    UPRIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The left and the right half of a tile. Finishing one at a time saves registers."""
    total = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, features, DEPTH):
        w = weights.load([col, start]).T if UPRIGHT else weights.load([start, col])
        total = tl.dot(inputs.load([row, start]), w, total)
    return tl.split(tl.permute(tl.reshape(total, [ROWS, 2, COLS // 2]), [0, 2, 1]))


@triton.jit(do_not_specialize=["tokens"])
def bulk_forward_kernel(
    input, weight, bias, hidden, products, tokens, units, features,
    ACTIVATION: tl.constexpr, UPRIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLS // 2
    inputs = _matrix(input, tokens, features, features, ROWS, DEPTH)
    weights = _weights(weight, units, features, UPRIGHT, COLS, DEPTH)
    hiddens = _matrix(hidden, tokens, units, units, ROWS, HALF)
    kept = None if products is None else _matrix(products, tokens, units, units, ROWS, HALF)
    across = tl.cdiv(units, COLS)
    count = tl.cdiv(tokens, ROWS) * across
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
        row, col = index // across * ROWS, index % across * COLS
        halves = _halves_of_product(inputs, weights, row, col, features, UPRIGHT, ROWS, COLS, DEPTH)
        for side in tl.static_range(2):
            value, first = halves[side], col + side * HALF
            if bias is not None:
                cols = first + tl.arange(0, HALF)
                value += load_vector(bias, cols, cols < units)[None, :]
            if kept is not None:
                kept.store([row, first], value.to(input.dtype.element_ty))
            hiddens.store([row, first], activate(value, ACTIVATION).to(input.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def bulk_backward_kernel(
    grad_out, weight, products, grad_products, hidden, partials, tokens, units, features,
    ACTIVATION: tl.constexpr, UPRIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = COLS // 2
    inputs = _matrix(grad_out, tokens, features, features, ROWS, DEPTH)
    weights = _weights(weight, units, features, UPRIGHT, COLS, DEPTH)
    kept = _matrix(products, tokens, units, units, ROWS, HALF)
    grads = _matrix(grad_products, tokens, units, units, ROWS, HALF)
    hiddens = None if hidden is None else _matrix(hidden, tokens, units, units, ROWS, HALF)
    across = tl.cdiv(units, COLS)
    count = tl.cdiv(tokens, ROWS) * across
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
        row, col = index // across * ROWS, index % across * COLS
        halves = _halves_of_product(inputs, weights, row, col, features, UPRIGHT, ROWS, COLS, DEPTH)
        for side in tl.static_range(2):
            first = col + side * HALF
            value, slope = activate_with_slope(kept.load([row, first]).to(tl.float32), ACTIVATION)
            if hiddens is not None:
                hiddens.store([row, first], value.to(grad_out.dtype.element_ty))
            grad = times_slope(halves[side], slope, ACTIVATION)
            grads.store([row, first], grad.to(grad_out.dtype.element_ty))
            if partials is not None:
                cols = first + tl.arange(0, HALF)
                target = partials + (index // across).to(tl.int64) * units + cols.to(tl.int64)
                tl.store(target, tl.sum(grad, axis=0), cols < units)


def tile_for(kernel: str, input: Tensor, weight: Tensor) -> tiles.Tile | None:
    """None unless the GPU has a table for the kernel, and the engine can move these operands."""
    table = tiles.TABLES[kernel].get(cuda.architecture(input.get_device()))
    if table is None or input.dtype == torch.float32 or input.numel() == 0:
        return None
    dense = input.is_contiguous() and (weight.is_contiguous() or weight.T.is_contiguous())
    steps = (input.data_ptr(), weight.data_ptr(), *(2 * size for size in weight.shape))
    return table["16bit plain"] if dense and not any(x % _ALIGN for x in steps) else None


def run(
    kernel: triton.JITFunction,
    tile: tiles.Tile,
    activation: str,
    input: Tensor,
    weight: Tensor,
    *others: Any,
) -> None:
    """`weight` is `[units, features]`, and `others` are the kernel's next arguments."""
    units, features = weight.shape
    tokens = input.numel() // features
    count = blocks_in(tokens, tile.rows) * blocks_in(units, tile.cols)
    launch(
        kernel,
        min(count, tile.split * cuda.multiprocessors(input.get_device())),
        input,
        weight,
        *others,
        tokens,
        units,
        features,
        ACTIVATION=activation,
        UPRIGHT=weight.is_contiguous(),
        DEPTH=tile.depth,
        FLATTEN=not tile.other_form,
        **tile.options(),
    )
