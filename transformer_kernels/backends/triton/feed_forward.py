"""The first product with its bias, activation, gate and dropout. cuBLAS does a plain second."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, cuda, outputs
from ..checks import SHORT_BATCH
from . import feed_forward_tma as tma
from . import tile_choice
from .activations import activate
from .dropout import drop, dropout_of
from .gemm import block_of_program, gemm_options, multiply
from .replay import launch, replayed
from .view import blocks_in, load_vector, mergeable, store, view_of


@triton.jit(do_not_specialize=["tokens"])
def hidden_forward_kernel(
    input, w_in, b_in, w_gate, b_gate, hidden, products, dropout, tokens, units, features,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row_block, col_block = block_of_program(tokens, tl.cdiv(units, COLS), ROWS)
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


@replayed
def _hidden_layer(call: arguments.FeedForward) -> tuple[Tensor, ...]:
    products = outputs.feed_forward_forward(call)[1]
    input, (_, tokens, units), features = call.input, products.shape, call.input.shape[-1]
    hidden = input.new_empty(*input.shape[:-1], units)
    kind, kept = (
        "plain" if call.w_gate is None else "gated",
        products if call.keep_products else None,
    )
    biases = {"b_in": view_of(call.b_in), "b_gate": view_of(call.b_gate)}
    usual = not call.dropout_p and tokens > SHORT_BATCH and units > 0
    if usual and (tile := tma.tile_for("tma_forward", kind, input, call.w_in, call.w_gate)):
        tma.run(
            tma.tma_forward_kernel, tile, call.activation, input, call.w_in, w_gate=call.w_gate,
            **biases, hidden=hidden, products=kept,
        )  # fmt: skip
    elif hidden.numel():
        case = f"{kind} short" if tokens <= SHORT_BATCH else kind
        tile = tile_choice.look_up("hidden_forward", input, case)
        launch(
            hidden_forward_kernel,
            blocks_in(tokens, tile.rows) * blocks_in(units, tile.cols),
            input=view_of(input.view(tokens, features)),
            w_in=view_of(call.w_in),
            w_gate=view_of(call.w_gate),
            **biases,
            hidden=view_of(hidden.view(tokens, units)),
            products=view_of(kept),
            dropout=dropout_of(call.dropout_p, call.seed),
            tokens=tokens,
            units=units,
            features=features,
            ACTIVATION=call.activation,
            **gemm_options(tile, input),
        )
    return hidden, products


def feed_forward_forward(call: arguments.FeedForward) -> tuple[Tensor, Tensor]:
    if not call.input.is_contiguous():
        call = call._replace(input=mergeable(call.input))
    hidden, products = _hidden_layer(call)
    if call.residual is None:
        return F.linear(hidden, call.w_out, call.b_out), products
    # As an op of its own, so that its binary is tried, or replaced, apart from the first.
    second = (hidden, call.w_out, call.b_out, call.residual)
    return cuda.launch_triton("linear_forward", *second), products
