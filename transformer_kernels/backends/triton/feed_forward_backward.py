"""The hidden layer's gradient, with the activation's derivative and the bias sums fused in."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from ..checks import SHORT_BATCH
from . import feed_forward_bulk as bulk
from . import tiles
from .activations import activate_with_slope, times_slope
from .dropout import drop, dropout_of
from .feed_forward import block_of_program, multiply, product_options
from .replay import launch, replayed
from .view import blocks_in, load, mergeable, store, view_of


@triton.jit
def _store_gradient(grad_products, partials, index, row_block, row, col, tokens, units, grad):
    store(grad_products, 0, index, row, col, (row < tokens) & (col < units), grad)
    if partials is not None:
        total = tl.sum(tl.where(row < tokens, grad, 0.0), axis=0, keep_dims=True)
        store(partials, 0, row_block, index, col, col < units, total)


@triton.jit(do_not_specialize=["tokens"])
def hidden_backward_kernel(
    grad_out, w_out_t, products, grad_products, hidden, partials, dropout, tokens, units, features,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row_block, col_block = block_of_program(tokens, units, ROWS, COLS)
    rows = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, col = rows[:, None], (col_block * COLS + tl.arange(0, COLS))[None, :]
    inside = (row < tokens) & (col < units)
    if grad_products is not None:
        grad = multiply(
            grad_out, w_out_t, None, row, col, tokens, units, features, DEPTH, EVEN, PRECISION
        )[0]

    factor = drop(tl.full([ROWS, COLS], 1.0, tl.float32), dropout, 0, rows, col_block * COLS)
    pre = load(products, 0, 0, row, col, inside).to(tl.float32)
    gate = load(products, 0, 1, row, col, inside).to(tl.float32) if GATED else pre
    value, slope = activate_with_slope(gate, ACTIVATION)
    if hidden is not None:
        store(hidden, 0, 0, row, col, inside, value * factor * pre if GATED else value * factor)
    if grad_products is not None:
        grad *= factor
        first = grad * value if GATED else times_slope(grad, slope, ACTIVATION)
        _store_gradient(grad_products, partials, 0, row_block, row, col, tokens, units, first)
        if GATED:
            second = times_slope(grad * pre, slope, ACTIVATION)
            _store_gradient(grad_products, partials, 1, row_block, row, col, tokens, units, second)


@replayed
def _launch(*args: Any) -> tuple[Tensor, ...]:
    """The biases' gradients come back as a partial sum for each block of tokens."""
    grad_products, hidden, partials = outputs.feed_forward_backward(*args)
    grad_out, w_out, products, seed, activation, dropout_p, _ = args
    count, tokens, units = products.shape
    usual = count == 1 and not dropout_p and tokens > SHORT_BATCH and grad_products.numel()
    usual = usual and products.is_contiguous() and products.data_ptr() % 16 == 0
    bulk_tile = bulk.tile_for("bulk_backward", grad_out, w_out.T) if usual else None
    tile = bulk_tile or tiles.look_up(
        "hidden_backward", grad_out, "gated" if count == 2 else "plain"
    )
    blocks = blocks_in(tokens, tile.rows)
    if partials.dim() == 2:
        partials = partials.new_empty(blocks, count, units)
    results = [x if x.numel() else None for x in (grad_products, hidden, partials)]
    if bulk_tile:
        bulk.run(bulk.bulk_backward_kernel, tile, activation, grad_out, w_out.T, products, *results)
    elif products.numel():
        launch(
            hidden_backward_kernel,
            blocks * blocks_in(units, tile.cols),
            *map(view_of, (grad_out.view(tokens, w_out.shape[0]), w_out.T, products)),
            *map(view_of, results),
            dropout_of(dropout_p, seed),
            tokens,
            units,
            w_out.shape[0],
            ACTIVATION=activation,
            GATED=count == 2,
            **product_options(tile, grad_out),
        )
    return grad_products, hidden, partials


def feed_forward_backward(*args: Any) -> tuple[Tensor, ...]:
    *results, partials = _launch(mergeable(args[0]), *args[1:])
    return *results, partials.sum(0) if partials.dim() == 3 else partials
