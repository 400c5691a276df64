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
def multiply(
    input, weight, second_weight, row, col, tokens, units, features,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block of `input @ weight.T`, and of the same with a second weight if there is one.

    Rows and columns past the end read others again: masks would double the loop's instructions.
    """
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    inputs = pointers(input, 0, 0, tl.minimum(row, tokens - 1), across)
    weights = pointers(weight, 0, 0, col % units, down)
    first = tl.zeros([row.shape[0], col.shape[1]], tl.float32)
    second = tl.zeros_like(first)
    # The way round an empty loop would write the sums' registers before the wait for the last
    # product, and ptxas would then serialise Hopper's tensor cores.
    if features > 0:
        for start in range(0, features, DEPTH):
            x = _step(input, start, inputs, across, features, EVEN)
            w = _step(weight, start, weights, down, features, EVEN)
            first = tl.dot(x, w, first, input_precision=PRECISION)
            if second_weight is not None:
                others = pointers(second_weight, 0, 0, col % units, down)
                w = _step(second_weight, start, others, down, features, EVEN)
                second = tl.dot(x, w, second, input_precision=PRECISION)
    return first, second


def gemm_options(tile: Tile, input: Tensor) -> dict[str, Any]:
    even, precision = input.shape[-1] % tile.depth == 0, dot_precision(input)
    return {"DEPTH": tile.depth, "EVEN": even, "PRECISION": precision, **tile.options()}
