"""norm(dropout(input) * scale + residual), for builds without nvcc."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from .dropout import drop, dropout_of
from .replay import launch, replayed
from .tiles import Tile
from .view import block_size, blocks_in, load, load_vector, mergeable, rows_of, store, view_of

_MAX_BLOCK = 8192  # a wider row does not stay in registers, and is read once per pass
_MIN_TILE = 1024  # narrow rows share a program
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _read_sum(
    input, residual, vector, factor, dropout, rows, count, first, width, COLS: tl.constexpr,
    SUM: tl.constexpr,
):  # fmt: skip
    cols = first + tl.arange(0, COLS)[None, :]
    inside = (rows[:, None] < count) & (cols < width)
    x = drop(load(input, 0, 0, rows[:, None], cols, inside).to(tl.float32), dropout, 0, rows, first)
    x *= factor if vector is None else factor * load_vector(vector, cols, cols < width)
    if residual is not None:
        x += load(residual, 0, 0, rows[:, None], cols, inside).to(tl.float32)
    # The norm is of the sum as it would be stored, so both outputs and the backward pass agree.
    return x.to(SUM).to(tl.float32), cols, inside


@triton.jit
def _squares(x, mean, inside):
    centred = tl.where(inside, x - mean, 0.0)
    return tl.sum(centred * centred, axis=1, keep_dims=True)


@triton.jit
def _write(
    x,
    mean,
    inverse_deviation,
    weight,
    weight_offset,
    bias,
    out,
    total,
    rows,
    cols,
    inside,
    width,
    ROUNDED: tl.constexpr,
):
    if total is not None:
        store(total, 0, 0, rows[:, None], cols, inside, x)
    y = ((x - mean) * inverse_deviation).to(ROUNDED).to(tl.float32)
    if weight is not None:
        y *= load_vector(weight, cols, cols < width) + weight_offset
    if bias is not None:
        y += load_vector(bias, cols, cols < width)
    store(out, 0, 0, rows[:, None], cols, inside, y)


@triton.jit(do_not_specialize=["count"])
def add_norm_forward_kernel(
    input, residual, weight, offset, bias, vector, factor, out, total, dropout, count, width, eps,
    RMS: tl.constexpr, SUM: tl.constexpr, ROUNDED: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, FITS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    mean = tl.zeros([ROWS, 1], tl.float32)
    if FITS:
        x, cols, inside = _read_sum(
            input, residual, vector, factor, dropout, rows, count, 0, width, COLS, SUM
        )
        if not RMS:
            mean = tl.sum(x, axis=1, keep_dims=True) / width
        scale = tl.rsqrt(_squares(x, mean, inside) / width + eps)
        _write(x, mean, scale, weight, offset, bias, out, total, rows, cols, inside, width, ROUNDED)
    else:
        squares = tl.zeros([ROWS, 1], tl.float32)
        if not RMS:
            for at in range(0, width, COLS):
                x = _read_sum(
                    input, residual, vector, factor, dropout, rows, count, at, width, COLS, SUM
                )[0]
                mean += tl.sum(x, axis=1, keep_dims=True)
            mean /= width
        for at in range(0, width, COLS):
            x, cols, inside = _read_sum(
                input, residual, vector, factor, dropout, rows, count, at, width, COLS, SUM
            )
            squares += _squares(x, mean, inside)
        scale = tl.rsqrt(squares / width + eps)
        for at in range(0, width, COLS):
            x, cols, inside = _read_sum(
                input, residual, vector, factor, dropout, rows, count, at, width, COLS, SUM
            )
            _write(
                x, mean, scale, weight, offset, bias, out, total, rows, cols, inside, width, ROUNDED
            )


def row_tile(width: int, largest: int) -> Tile:
    cols = block_size(width, 32) if width <= largest else largest // 2
    return Tile(
        rows=max(_MIN_TILE // cols, 1), cols=cols, warps=max(16 * cols // largest, 4), stages=1
    )


@replayed
def _forward(call: arguments.AddNorm) -> tuple[Tensor, ...]:
    out, total = outputs.add_norm_forward(call)
    if out.numel():
        width = out.shape[-1]
        count, tile = out.numel() // width, row_tile(width, _MAX_BLOCK)
        launch(
            add_norm_forward_kernel,
            blocks_in(count, tile.rows),
            input=rows_of(call.input),
            residual=rows_of(call.residual),
            weight=view_of(call.weight),
            offset=call.weight_offset,
            bias=view_of(call.bias),
            vector=view_of(call.input_scale),
            factor=call.input_factor,
            out=rows_of(out),
            total=rows_of(total),
            dropout=dropout_of(call.dropout_p, call.seed),
            count=count,
            width=width,
            eps=call.eps,
            RMS=call.rms,
            SUM=_TYPES[total.dtype],
            ROUNDED=_TYPES[total.dtype] if call.round_first else tl.float32,
            FITS=width <= tile.cols,
            **tile.options(),
        )
    return out, total


def add_norm_forward(call: arguments.AddNorm) -> tuple[Tensor, ...]:
    return _forward(call._replace(input=mergeable(call.input), residual=mergeable(call.residual)))
