"""The products of a step of generation, with the norm before them and all that follows them.

Their cost is reading the weights. A program takes a few outputs of one weight, and normalises the
tokens for itself. It asks for each block of weights one round before it needs that.
Any of the weights may be quantised.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...reference.quantised import PLACES, weight_of
from .. import arguments, outputs
from . import tile_choice
from .activations import activate
from .early_start import early_options, wait_for_inputs
from .gemm import add_product
from .replay import launch, replayed
from .view import blocks_in, dot_precision, load, load_vector, mergeable, rows_of, store, view_of
from .weights import as_operand, load_block, no_products, products_with, scaled, values_of

Call = arguments.DecodeLinear | arguments.QuantisedLinear


@triton.jit
def _weighted(x, weight, offset, depth, features, NARROW: tl.constexpr, ROUND_FIRST: tl.constexpr):
    if ROUND_FIRST:
        x = x.to(NARROW).to(tl.float32)
    return x if weight is None else x * (load_vector(weight, depth, depth < features) + offset)


@triton.jit
def _tokens_at(
    input, branch_weight, branch_residual, branch_inverse, offset, row, depth, tokens, features,
    ROUND_FIRST: tl.constexpr,
):  # fmt: skip
    """What the norm takes: the input, or with a branch its own norm plus the residual."""
    NARROW: tl.constexpr = input.data.dtype.element_ty
    inside = (row < tokens) & (depth < features)
    x = load(input, 0, 0, row, depth, inside).to(tl.float32)
    if branch_residual is not None:
        x = _weighted(
            x * branch_inverse, branch_weight, offset, depth, features, NARROW, ROUND_FIRST
        )
        x = x.to(NARROW).to(tl.float32) + load(branch_residual, 0, 0, row, depth, inside)
        x = x.to(NARROW).to(tl.float32)
    return x


@triton.jit
def _moments(
    input, branch_weight, branch_residual, branch_inverse, offset, row, tokens, features, eps,
    NORM: tl.constexpr, ROUND_FIRST: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each token's mean and inverse deviation. The variance is taken about the mean."""
    across, mean = tl.arange(0, DEPTH)[None, :], tl.zeros([row.shape[0], 1], tl.float32)
    if NORM == "layer":
        sums = tl.zeros([row.shape[0], DEPTH], tl.float32)
        for start in range(0, features, DEPTH):
            sums += _tokens_at(
                input, None, None, 0, 0, row, start + across, tokens, features, False
            )
        mean = tl.sum(sums, axis=1, keep_dims=True) / features
    squares = tl.zeros([row.shape[0], DEPTH], tl.float32)
    for start in range(0, features, DEPTH):
        x = _tokens_at(
            input, branch_weight, branch_residual, branch_inverse, offset, row, start + across,
            tokens, features, ROUND_FIRST,
        )  # fmt: skip
        squares += tl.where(start + across < features, (x - mean) * (x - mean), 0.0)
    return mean, tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / features + eps)


@triton.jit
def _dealt(DEPTH: tl.constexpr, RUN: tl.constexpr, PIECE: tl.constexpr):
    """A block's features, in the order in which to load them. A piece is 16 bytes of a token.

    Triton deals the pieces of a load to the threads in turn. A run of codes meets several pieces,
    and in this order they all go to the thread that holds the run, with no trip through memory.
    """
    at = tl.arange(0, DEPTH)
    if RUN > PIECE:
        RUNS: tl.constexpr = DEPTH // RUN
        at = at // PIECE % RUNS * RUN + at // (PIECE * RUNS) * PIECE + at % PIECE
    return at[None, :]


@triton.jit
def _back_in_order(x, RUN: tl.constexpr, PIECE: tl.constexpr):
    """Undoes `_dealt`, which only renames registers."""
    if RUN > PIECE:
        pieces = tl.reshape(x, [RUN // PIECE, x.shape[1] // RUN, PIECE])
        x = tl.reshape(tl.permute(pieces, [1, 0, 2]), x.shape)
    return x


@triton.jit
def _no_sums(weight, block, ROWS: tl.constexpr, COLS: tl.constexpr):
    return no_products(weight, block) if ROWS == 1 else tl.zeros([ROWS, COLS], tl.float32)


@triton.jit
def _add_products(total, x, weight, block, PRECISION: tl.constexpr):
    """A lone token leaves the sum over the depth for the end, since that needs other threads."""
    if x.shape[0] == 1:
        total += products_with(weight, block, x.to(tl.float32))
    else:
        w = values_of(weight, block).to(x.dtype)
        total = add_product(total, x, tl.trans(w), PRECISION, True)
    return total


@triton.jit
def _finished(total, weight, bias, col, units, ROWS: tl.constexpr):
    if ROWS == 1:
        total = tl.sum(total, axis=1)[None, :]
    total = scaled(weight, total, col, units)
    return total if bias is None else total + load_vector(bias, col, col < units)


@triton.jit
def _project(
    input, branch_weight, branch_residual, norm_weight, norm_bias, weight, bias, gate, gate_bias,
    residual, out, stream, row, block, units, first_output, tokens, features, eps, offset,
    NORM: tl.constexpr, ROUND_FIRST: tl.constexpr, ACTIVATION: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = row.shape[0]
    NARROW: tl.constexpr = input.data.dtype.element_ty
    own = block * COLS + tl.arange(0, COLS)
    w = load_block(weight, own[:, None], 0, units, features, DEPTH)
    w_gate = w if gate.codes is None else load_block(gate, own[:, None], 0, units, features, DEPTH)
    wait_for_inputs(EARLY)

    branch_inverse = 0.0
    if branch_residual is not None:
        branch_inverse = _moments(
            input, None, None, 0, 0, row, tokens, features, eps, NORM, False, DEPTH
        )[1]
    if NORM != "":
        mean, inverse = _moments(
            input, branch_weight, branch_residual, branch_inverse, offset, row, tokens, features,
            eps, NORM, ROUND_FIRST, DEPTH,
        )  # fmt: skip
    total = _no_sums(weight, w, ROWS, COLS)
    gated = total if gate.codes is None else _no_sums(gate, w_gate, ROWS, COLS)
    RUN: tl.constexpr = DEPTH // total.shape[1] if ROWS == 1 else 1  # the features in each sum
    PIECE: tl.constexpr = 128 // NARROW.primitive_bitwidth
    across = _dealt(DEPTH, RUN, PIECE)
    for start in range(0, features, DEPTH):
        depth = start + across
        following = load_block(weight, own[:, None], start + DEPTH, units, features, DEPTH)
        given = _tokens_at(
            input, branch_weight, branch_residual, branch_inverse, offset, row, depth, tokens,
            features, ROUND_FIRST,
        )  # fmt: skip
        x = given
        if NORM != "":
            x = (given - mean) * inverse
            x = _weighted(x, norm_weight, offset, depth, features, NARROW, ROUND_FIRST)
            if norm_bias is not None:
                x += load_vector(norm_bias, depth, depth < features)
            x = tl.where(depth < features, x, 0.0)
        if stream is not None:
            copies = (row < tl.where(block == 0, tokens, 0)) & (depth < features)
            store(stream, 0, 0, row, depth, copies, x if branch_residual is None else given)
        x = _back_in_order(x.to(NARROW), RUN, PIECE)
        if gate.codes is not None:
            following_gate = load_block(gate, own[:, None], start + DEPTH, units, features, DEPTH)
            gated = _add_products(gated, x, gate, w_gate, PRECISION)
            w_gate = following_gate
        total, w = _add_products(total, x, weight, w, PRECISION), following

    col = own[None, :]
    inside, y = (row < tokens) & (col < units), _finished(total, weight, bias, col, units, ROWS)
    if gate.codes is not None:
        y *= activate(_finished(gated, gate, gate_bias, col, units, ROWS), ACTIVATION)
    elif ACTIVATION != "":
        y = activate(y, ACTIVATION)
    if residual is not None:
        y += load(residual, 0, 0, row, first_output + col, inside).to(tl.float32)
    store(out, 0, 0, row, first_output + col, inside, y)


@triton.jit(do_not_specialize=["tokens", "blocks", "second_block", "third_block"])
def matvec_forward_kernel(
    input, branch_residual, branch_weight, norm_weight, norm_bias, w_first, b_first, w_gate, b_gate,
    w_second, b_second, w_third, b_third, residual, out, stream, blocks, second_block, third_block,
    first_units, second_units, third_units, tokens, features, eps, offset, NORM: tl.constexpr,
    ROUND_FIRST: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each weight has code of its own, in which its strides are known to the compiler.

    The gate is absent wherever there is a second weight.
    """
    row = ((tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    block = tl.program_id(0) % blocks
    if block < second_block:
        _project(
            input, branch_weight, branch_residual, norm_weight, norm_bias, w_first, b_first, w_gate,
            b_gate, residual, out, stream, row, block, first_units, 0, tokens, features, eps,
            offset, NORM, ROUND_FIRST, ACTIVATION, COLS, DEPTH, EARLY, PRECISION,
        )  # fmt: skip
    elif block < third_block:
        if w_second.codes is not None:
            _project(
                input, branch_weight, branch_residual, norm_weight, norm_bias, w_second, b_second,
                w_gate, None, residual, out, None, row, block - second_block, second_units,
                first_units, tokens, features, eps, offset, NORM, ROUND_FIRST, ACTIVATION, COLS,
                DEPTH, EARLY, PRECISION,
            )  # fmt: skip
    elif w_third.codes is not None:
        _project(
            input, branch_weight, branch_residual, norm_weight, norm_bias, w_third, b_third, w_gate,
            None, residual, out, None, row, block - third_block, third_units,
            first_units + second_units, tokens, features, eps, offset, NORM, ROUND_FIRST,
            ACTIVATION, COLS, DEPTH, EARLY, PRECISION,
        )  # fmt: skip


def _layout_of(weights: list[Any]) -> str:
    """Of mixed formats the widest chooses the tile, since its blocks take the most registers."""
    if plain := [x for x in weights if isinstance(x, Tensor)]:
        return "linear" if plain[0].stride(1) == 1 else "conv1d"
    return "int8" if any(x is not None and x.levels is None for x in weights) else "4bit"


@replayed
def _launch(call: Call) -> tuple[Tensor, ...]:
    out, stream = outputs.of(call)
    if not (out.numel() or stream.numel()):
        return out, stream
    input, absent = call.input, (as_operand(None), None)
    tokens, features = input.shape[:-1].numel(), input.shape[-1]
    weights = [weight_of(call, which) for which in PLACES]
    biases = (call.b_first, call.b_second, call.b_third)
    first, pair, third = zip(map(as_operand, weights), map(view_of, biases), strict=True)
    gate, second = (pair, absent) if call.activation else (absent, pair)
    units = [0 if x.codes is None else len(x.codes.data) for x, _ in (first, second, third)]
    layout = _layout_of(weights)
    tile = tile_choice.look_up("matvec", input, f"{'one' if tokens == 1 else 'few'} {layout}")
    # The first weight has a program even with no outputs, since that one writes `stream`.
    second_block = max(blocks_in(units[0], tile.cols), 1)
    third_block = second_block + blocks_in(units[1], tile.cols)
    blocks = third_block + blocks_in(units[2], tile.cols)
    launch(
        matvec_forward_kernel,
        blocks * blocks_in(tokens, tile.rows),
        view_of(input.view(tokens, features)),
        rows_of(call.branch_residual),
        *map(view_of, (call.branch_weight, call.norm_weight, call.norm_bias)),
        *(*first, *gate, *second, *third),
        rows_of(call.residual),
        view_of(out.view(tokens, out.shape[-1])),
        rows_of(stream),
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
    return out, stream


def decode_linear(call: Call) -> tuple[Tensor, ...]:
    for name in ("input", "residual", "branch_residual"):
        if (x := getattr(call, name)) is not None and not x.is_contiguous():
            call = call._replace(**{name: mergeable(x)})
    return _launch(call)


quantised_linear = decode_linear
