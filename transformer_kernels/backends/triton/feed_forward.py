"""The first product with its bias, activation, gate and dropout. cuBLAS does the plain second."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from . import tiles
from .activations import activate
from .dropout import drop, dropout_of
from .view import dot_precision, load, load_vector, store, view_of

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
def multiply(
    input, weight, second_weight, row, col, tokens, units, features,
    DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block of `input @ weight.T`, and of the same with a second weight if there is one."""
    first = tl.zeros([row.shape[0], col.shape[1]], tl.float32)
    second = tl.zeros_like(first)
    for start in range(0, features, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        x = load(input, 0, 0, row, depth[None, :], (row < tokens) & (depth[None, :] < features))
        in_weight = (col < units) & (depth[:, None] < features)
        w = load(weight, 0, 0, col, depth[:, None], in_weight)
        first = tl.dot(x, w, first, input_precision=PRECISION)
        if second_weight is not None:
            w = load(second_weight, 0, 0, col, depth[:, None], in_weight)
            second = tl.dot(x, w, second, input_precision=PRECISION)
    return first, second


@triton.jit(do_not_specialize=["tokens"])
def hidden_forward_kernel(
    input, w_in, b_in, w_gate, b_gate, hidden, products, dropout, tokens, units, features,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    row_block, col_block = block_of_program(tokens, units, ROWS, COLS)
    rows = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cols = col_block * COLS + tl.arange(0, COLS)
    row, col = rows[:, None], cols[None, :]

    value, gate = multiply(input, w_in, w_gate, row, col, tokens, units, features, DEPTH, PRECISION)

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


def feed_forward_forward(*args: Any) -> tuple[Tensor, Tensor]:
    out, products = outputs.feed_forward_forward(*args)
    input, w_in, b_in, w_gate, b_gate, w_out, b_out, seed, activation, dropout_p, keep = args
    _, tokens, units = products.shape
    features = input.shape[-1]
    hidden = input.new_empty(tokens, units)
    if hidden.numel():
        tile = tiles.for_feed_forward("hidden_forward", input, w_gate is not None)
        hidden_forward_kernel[(triton.cdiv(tokens, tile.rows) * triton.cdiv(units, tile.cols),)](
            *map(view_of, (input.reshape(tokens, features), w_in, b_in, w_gate, b_gate, hidden)),
            view_of(products if keep else None),
            dropout_of(dropout_p, seed),
            tokens,
            units,
            features,
            ACTIVATION=activation,
            DEPTH=tile.depth,
            PRECISION=dot_precision(input),
            **tile.options(),
        )
    flat = out.view(tokens, w_out.shape[0])
    if b_out is None:
        torch.mm(hidden, w_out.T, out=flat)
    else:
        torch.addmm(b_out, hidden, w_out.T, out=flat)
    return out, products
