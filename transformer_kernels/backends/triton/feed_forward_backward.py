"""The hidden layer's gradient, with the activation's derivative and the bias sums fused in."""

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from ..checks import SHORT_BATCH
from . import feed_forward_tma as tma
from . import tile_choice
from .activations import activate_with_slope, times_slope
from .dropout import drop, dropout_of
from .gemm import block_of_program, gemm_options, multiply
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
    row_block, col_block = block_of_program(tokens, tl.cdiv(units, COLS), ROWS)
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
def _launch(call: arguments.FeedForwardBackward) -> tuple[Tensor, ...]:
    """The biases' gradients come back as a partial sum for each block of tokens."""
    grad_products, hidden, partials = outputs.feed_forward_backward(call)
    grad_out, weight, products = call.grad_out, call.w_out.T, call.products
    count, tokens, units = products.shape
    kind = "gated" if count == 2 else "plain"
    usual = not call.dropout_p and tokens > SHORT_BATCH and grad_products.numel()
    usual = usual and products.is_contiguous() and products.data_ptr() % 16 == 0
    tma_tile = tma.tile_for("tma_backward", kind, grad_out, weight) if usual else None
    tile = tma_tile or tile_choice.look_up("hidden_backward", grad_out, kind)
    blocks = blocks_in(tokens, tile.rows)
    if partials.dim() == 2:
        partials = partials.new_empty(blocks, count, units)
    results = {"grad_products": grad_products, "hidden": hidden, "partials": partials}
    wanted = {name: x if x.numel() else None for name, x in results.items()}
    if tma_tile:
        tma.run(
            tma.tma_backward_kernel, tile, call.activation, grad_out, weight, products=products,
            **wanted, GATED=count == 2,
        )  # fmt: skip
    elif products.numel():
        launch(
            hidden_backward_kernel,
            blocks * blocks_in(units, tile.cols),
            grad_out=view_of(grad_out.view(tokens, weight.shape[1])),
            w_out_t=view_of(weight),
            products=view_of(products),
            **{name: view_of(x) for name, x in wanted.items()},
            dropout=dropout_of(call.dropout_p, call.seed),
            tokens=tokens,
            units=units,
            features=weight.shape[1],
            ACTIVATION=call.activation,
            GATED=count == 2,
            **gemm_options(tile, grad_out),
        )
    return grad_products, hidden, partials


def feed_forward_backward(call: arguments.FeedForwardBackward) -> tuple[Tensor, ...]:
    if not call.grad_out.is_contiguous():
        call = call._replace(grad_out=mergeable(call.grad_out))
    *results, partials = _launch(call)
    return *results, partials.sum(0) if partials.dim() == 3 else partials
