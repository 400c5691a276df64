"""The GEMM loop that the kernels with an epilogue share."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .tiles import Tile
from .view import dot_precision, pointers

_GROUP = tl.constexpr(8)


@triton.jit
def block_of_tile(index, tokens, col_blocks, ROWS: tl.constexpr):
    """Tiles that run together cover a squarish patch, and so share their operands in L2."""
    per_group = _GROUP * col_blocks
    first = index // per_group * _GROUP
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first, _GROUP)
    return first + index % per_group % height, index % per_group // height


@triton.jit
def block_of_program(tokens, col_blocks, ROWS: tl.constexpr):
    return block_of_tile(tl.program_id(0), tokens, col_blocks, ROWS)


@triton.jit
def _step(view, start, offsets, depth, features, EVEN: tl.constexpr):
    source = offsets + tl.cast(start, tl.int64) * view.col_stride
    return tl.load(source) if EVEN else tl.load(source, start + depth < features, other=0)


@triton.jit
def add_product(total, x, w, PRECISION: tl.constexpr, IS_FEW: tl.constexpr):
    """With a few tokens, torch's float32 products lose fewer digits than one running sum would.

    So each block is then summed apart. Triton would fold a plain `+` back into the dot.
    """
    if IS_FEW and w.dtype == tl.float32:
        total = tl.fma(tl.dot(x, w, input_precision=PRECISION), 1.0, total)
    else:
        total = tl.dot(x, w, total, input_precision=PRECISION)
    return total


@triton.jit
def multiply_rows(
    input, weight, second_weight, row, col, features,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr, IS_FEW: tl.constexpr = False,
):  # fmt: skip
    """Any rows and columns of `input @ weight.T`, and the same with a second weight, if given."""
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    inputs, weights = pointers(input, 0, 0, row, across), pointers(weight, 0, 0, col, down)
    first = tl.zeros([row.shape[0], col.shape[1]], tl.float32)
    second = tl.zeros_like(first)
    # The way round an empty loop would write the sums' registers before the wait for the last
    # product, and ptxas would then serialise Hopper's tensor cores.
    if features > 0:
        for start in range(0, features, DEPTH):
            x = _step(input, start, inputs, across, features, EVEN)
            w = _step(weight, start, weights, down, features, EVEN)
            first = add_product(first, x, w, PRECISION, IS_FEW)
            if second_weight is not None:
                others = pointers(second_weight, 0, 0, col, down)
                w = _step(second_weight, start, others, down, features, EVEN)
                second = add_product(second, x, w, PRECISION, IS_FEW)
    return first, second


@triton.jit
def multiply(
    input, weight, second_weight, row, col, tokens, units, features,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Rows and columns past the end read others again: masks would double the loop's work."""
    row = tl.minimum(row, tokens - 1)
    return multiply_rows(
        input, weight, second_weight, row, col % units, features, DEPTH, EVEN, PRECISION
    )


def gemm_options(tile: Tile, input: Tensor) -> dict[str, Any]:
    even, precision = input.shape[-1] % tile.depth == 0, dot_precision(input)
    return {"DEPTH": tile.depth, "EVEN": even, "PRECISION": precision, **tile.options()}
