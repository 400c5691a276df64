"""The products of a step of generation, with the norm before them and all that follows them.

Their cost is reading the weights. A program takes a few outputs of one weight, and normalises the
tokens for itself. It asks for each block of weights one round before it needs that.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from . import tiles
from .activations import activate
from .early_start import early_options, wait_for_inputs
from .replay import launch, replayed
from .view import blocks_in, dot_precision, load, load_vector, mergeable, rows_of, store, view_of


@triton.jit
def _tokens_at(input, row, depth, tokens, features):
    return load(input, 0, 0, row, depth, (row < tokens) & (depth < features)).to(tl.float32)


@triton.jit
def _moments(input, row, tokens, features, eps, NORM: tl.constexpr, DEPTH: tl.constexpr):
    """Each token's mean and inverse deviation. The variance is taken about the mean."""
    across, mean = tl.arange(0, DEPTH)[None, :], tl.zeros([row.shape[0], 1], tl.float32)
    if NORM == "layer":
        sums = tl.zeros([row.shape[0], DEPTH], tl.float32)
        for start in range(0, features, DEPTH):
            sums += _tokens_at(input, row, start + across, tokens, features)
        mean = tl.sum(sums, axis=1, keep_dims=True) / features
    squares = tl.zeros([row.shape[0], DEPTH], tl.float32)
    for start in range(0, features, DEPTH):
        centred = _tokens_at(input, row, start + across, tokens, features) - mean
        squares += tl.where(start + across < features, centred * centred, 0.0)
    return mean, tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / features + eps)


@triton.jit
def _weights_at(weight, unit, depth, units, features):
    return load(weight, 0, 0, unit, depth, (unit < units) & (depth < features))


@triton.jit
def _add_products(total, x, w, PRECISION: tl.constexpr):
    """A lone token leaves the sum over the depth for the end, since that needs other threads."""
    if x.shape[0] == 1:
        total += w.to(tl.float32) * x.to(tl.float32)
    else:
        total = tl.dot(x, tl.trans(w), total, input_precision=PRECISION)
    return total


@triton.jit
def _finished(total, bias, col, units, ROWS: tl.constexpr):
    if ROWS == 1:
        total = tl.sum(total, axis=1)[None, :]
    return total if bias is None else total + load_vector(bias, col, col < units)


@triton.jit
def _project(
    input, norm_weight, norm_bias, weight, bias, gate, gate_bias, residual, out, normed, row, block,
    units, first_output, tokens, features, eps, offset, NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr, ACTIVATION: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = row.shape[0]
    NARROW: tl.constexpr = input.data.dtype.element_ty
    own, across = block * COLS + tl.arange(0, COLS), tl.arange(0, DEPTH)[None, :]
    w = _weights_at(weight, own[:, None], across, units, features)
    w_gate = w if gate is None else _weights_at(gate, own[:, None], across, units, features)
    wait_for_inputs(EARLY)

    if NORM != "":
        mean, inverse = _moments(input, row, tokens, features, eps, NORM, DEPTH)
    total = tl.zeros([COLS if ROWS == 1 else ROWS, DEPTH if ROWS == 1 else COLS], tl.float32)
    gated = tl.zeros_like(total)
    for start in range(0, features, DEPTH):
        depth = start + across
        following = _weights_at(weight, own[:, None], depth + DEPTH, units, features)
        x = _tokens_at(input, row, depth, tokens, features)
        if NORM != "":
            x = (x - mean) * inverse
            if ROUND_FIRST:
                x = x.to(NARROW).to(tl.float32)
            if norm_weight is not None:
                x *= load_vector(norm_weight, depth, depth < features) + offset
            if norm_bias is not None:
                x += load_vector(norm_bias, depth, depth < features)
            x = tl.where(depth < features, x, 0.0)
            if normed is not None:
                copied = tl.where(block == 0, tokens, 0)
                store(normed, 0, 0, row, depth, (row < copied) & (depth < features), x)
        if gate is not None:
            following_gate = _weights_at(gate, own[:, None], depth + DEPTH, units, features)
            gated, w_gate = _add_products(gated, x.to(NARROW), w_gate, PRECISION), following_gate
        total, w = _add_products(total, x.to(NARROW), w, PRECISION), following

    col = own[None, :]
    inside, y = (row < tokens) & (col < units), _finished(total, bias, col, units, ROWS)
    if gate is not None:
        y *= activate(_finished(gated, gate_bias, col, units, ROWS), ACTIVATION)
    elif ACTIVATION != "":
        y = activate(y, ACTIVATION)
    if residual is not None:
        y += load(residual, 0, 0, row, first_output + col, inside).to(tl.float32)
    store(out, 0, 0, row, first_output + col, inside, y)


@triton.jit(do_not_specialize=["tokens", "blocks", "second_block", "third_block"])
def matvec_forward_kernel(
    input, norm_weight, norm_bias, w_first, b_first, w_gate, b_gate, w_second, b_second, w_third,
    b_third, residual, out, normed, blocks, second_block, third_block, first_units, second_units,
    third_units, tokens, features, eps, offset, NORM: tl.constexpr, ROUND_FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each weight has a branch of its own, in which its strides are known to the compiler."""
    row = ((tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    block = tl.program_id(0) % blocks
    if block < second_block:
        _project(
            input, norm_weight, norm_bias, w_first, b_first, w_gate, b_gate, residual, out, normed,
            row, block, first_units, 0, tokens, features, eps, offset, NORM, ROUND_FIRST,
            ACTIVATION, COLS, DEPTH, EARLY, PRECISION,
        )  # fmt: skip
    elif block < third_block:
        if w_second is not None:
            _project(
                input, norm_weight, norm_bias, w_second, b_second, None, None, residual, out, None,
                row, block - second_block, second_units, first_units, tokens, features, eps, offset,
                NORM, ROUND_FIRST, ACTIVATION, COLS, DEPTH, EARLY, PRECISION,
            )  # fmt: skip
    elif w_third is not None:
        _project(
            input, norm_weight, norm_bias, w_third, b_third, None, None, residual, out, None, row,
            block - third_block, third_units, first_units + second_units, tokens, features, eps,
            offset, NORM, ROUND_FIRST, ACTIVATION, COLS, DEPTH, EARLY, PRECISION,
        )  # fmt: skip


@replayed
def _launch(call: arguments.DecodeLinear) -> tuple[Tensor, ...]:
    out, normed = outputs.decode_linear(call)
    if not (out.numel() or normed.numel()):
        return out, normed
    input, absent = call.input, (None, None)
    tokens, features = input.shape[:-1].numel(), input.shape[-1]
    pair = (call.w_second, call.b_second)
    gate, second = (pair, absent) if call.activation else (absent, pair)
    units = [0 if x is None else len(x) for x in (call.w_first, second[0], call.w_third)]
    layout = "linear" if call.w_first.stride(1) == 1 else "conv1d"
    tile = tiles.look_up("matvec", input, f"{'one' if tokens == 1 else 'few'} {layout}")
    # The first weight has a program even with no outputs, since that one writes `normed`.
    second_block = max(blocks_in(units[0], tile.cols), 1)
    third_block = second_block + blocks_in(units[1], tile.cols)
    blocks = third_block + blocks_in(units[2], tile.cols)
    layers = (call.w_first, call.b_first, *gate, *second, call.w_third, call.b_third)
    launch(
        matvec_forward_kernel,
        blocks * blocks_in(tokens, tile.rows),
        *map(view_of, (input.view(tokens, features), call.norm_weight, call.norm_bias, *layers)),
        rows_of(call.residual),
        view_of(out.view(tokens, out.shape[-1])),
        rows_of(normed),
        *(blocks, second_block, third_block, *units, tokens, features),
        eps=call.eps,
        offset=call.weight_offset,
        NORM=call.norm,
        ROUND_FIRST=call.round_first,
        ACTIVATION=call.activation,
        DEPTH=tile.depth,
        PRECISION=dot_precision(input),
        **tile.options(),
        **early_options(call.starts_early, input),
    )
    return out, normed


def decode_linear(call: arguments.DecodeLinear) -> tuple[Tensor, ...]:
    if not (
        call.input.is_contiguous() and (call.residual is None or call.residual.is_contiguous())
    ):
        call = call._replace(input=mergeable(call.input), residual=mergeable(call.residual))
    return _launch(call)
