"""The first product with its bias, activation, gate and dropout. cuBLAS does the plain second."""

from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from ..checks import SHORT_BATCH
from . import feed_forward_bulk as bulk
from . import tiles
from .activations import activate
from .dropout import drop, dropout_of
from .replay import launch, replayed
from .view import blocks_in, dot_precision, load_vector, mergeable, pointers, store, view_of

_GROUP = tl.constexpr(8)


@triton.jit
def block_of_program(tokens, units, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Programs that run together cover a squarish patch, and so share their operands in L2."""
    per_group = _GROUP * tl.cdiv(units, COLS)
    first = tl.program_id(0) // per_group * _GROUP
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first, _GROUP)
    index = tl.program_id(0) % per_group
    return first + index % height, index // height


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
    for start in range(0, features, DEPTH):
        x = _step(input, start, inputs, across, features, EVEN)
        w = _step(weight, start, weights, down, features, EVEN)
        first = tl.dot(x, w, first, input_precision=PRECISION)
        if second_weight is not None:
            others = pointers(second_weight, 0, 0, col % units, down)
            w = _step(second_weight, start, others, down, features, EVEN)
            second = tl.dot(x, w, second, input_precision=PRECISION)
    return first, second


@triton.jit(do_not_specialize=["tokens"])
def hidden_forward_kernel(
    input, w_in, b_in, w_gate, b_gate, hidden, products, dropout, tokens, units, features,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row_block, col_block = block_of_program(tokens, units, ROWS, COLS)
    rows = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = col_block * COLS + tl.arange(0, COLS)
    row, col = rows[:, None], cols[None, :]

    value, gate = multiply(
        input, w_in, w_gate, row, col, tokens, units, features, DEPTH, EVEN, PRECISION
    )

    inside = (row < tokens) & (col < units)
    if b_in is not None:
        value += load_vector(b_in, col, col < units)
    if b_gate is not None:
        gate += load_vector(b_gate, col, col < units)
    if products is not None:
        store(products, 0, 0, row, col, inside, value)
        if w_gate is not None:
            store(products, 0, 1, row, col, inside, gate)
    value = activate(value, ACTIVATION) if w_gate is None else activate(gate, ACTIVATION) * value
    store(hidden, 0, 0, row, col, inside, drop(value, dropout, 0, rows, col_block * COLS))


def product_options(tile: tiles.Tile, input: Tensor) -> dict[str, Any]:
    even, precision = input.shape[-1] % tile.depth == 0, dot_precision(input)
    return {"DEPTH": tile.depth, "EVEN": even, "PRECISION": precision, **tile.options()}


@replayed
def _hidden_layer(*args: Any) -> tuple[Tensor, ...]:
    products = outputs.feed_forward_forward(*args)[1]
    input, w_in, b_in, w_gate, b_gate, _, _, seed, activation, dropout_p, keep = args
    _, tokens, units = products.shape
    features = input.shape[-1]
    hidden = input.new_empty(*input.shape[:-1], units)
    usual = w_gate is None and not dropout_p and tokens > SHORT_BATCH and units > 0
    if usual and (tile := bulk.tile_for("bulk_forward", input, w_in)):
        results = (view_of(b_in), hidden, products if keep else None)
        bulk.run(bulk.bulk_forward_kernel, tile, activation, input, w_in, *results)
    elif hidden.numel():
        kind = "plain" if w_gate is None else "gated"
        tile = tiles.look_up(
            "hidden_forward", input, f"{kind} short" if tokens <= SHORT_BATCH else kind
        )
        launch(
            hidden_forward_kernel,
            blocks_in(tokens, tile.rows) * blocks_in(units, tile.cols),
            *map(view_of, (input.view(tokens, features), w_in, b_in, w_gate, b_gate)),
            view_of(hidden.view(tokens, units)),
            view_of(products if keep else None),
            dropout_of(dropout_p, seed),
            tokens,
            units,
            features,
            ACTIVATION=activation,
            **product_options(tile, input),
        )
    return hidden, products


def feed_forward_forward(*args: Any) -> tuple[Tensor, Tensor]:
    hidden, products = _hidden_layer(mergeable(args[0]), *args[1:])
    return F.linear(hidden, args[5], args[6]), products
