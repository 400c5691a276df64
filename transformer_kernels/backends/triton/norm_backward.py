"""The norm's gradients in one pass, for builds without nvcc.

A program takes every n-th block of rows, and leaves one float32 partial sum for weight and bias.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from .dropout import drop, dropout_of
from .norm import row_tile
from .replay import launch, replayed
from .view import blocks_in, load, load_vector, mergeable, rows_of, store, view_of

_MAX_PARTS = 1024
_MAX_BLOCK = 4096  # four rows' worth of values are live at once


@triton.jit
def _read(total, grad_out, weight, offset, rows, count, first, width, COLS: tl.constexpr):
    """The sum, its norm's gradient, and that gradient times the weight."""
    cols = first + tl.arange(0, COLS)[None, :]
    inside = (rows[:, None] < count) & (cols < width)
    x = load(total, 0, 0, rows[:, None], cols, inside).to(tl.float32)
    g = load(grad_out, 0, 0, rows[:, None], cols, inside).to(tl.float32)
    weighted = g if weight is None else g * (load_vector(weight, cols, cols < width) + offset)
    return x, g, weighted, inside


@triton.jit
def _row_sums(block, mean):
    x, _, weighted, inside = block
    centred = tl.where(inside, x - mean, 0.0)
    squares = tl.sum(centred * centred, axis=1, keep_dims=True)
    shift = tl.sum(weighted, axis=1, keep_dims=True)
    return squares, shift, tl.sum(weighted * centred, axis=1, keep_dims=True)


@triton.jit
def _finish(
    block,
    mean,
    sums,
    grad_sum,
    grad_input,
    grad_residual,
    dropout,
    rows,
    first,
    width,
    eps,
    RMS: tl.constexpr,
):
    """Writes the rows' gradients. Returns their share of the weight's and the bias's."""
    x, g, weighted, inside = block
    squares, shift, stretch = sums
    row, cols = rows[:, None], first + tl.arange(0, x.shape[1])[None, :]
    scale = tl.rsqrt(squares / width + eps)
    normal = tl.where(inside, (x - mean) * scale, 0.0)
    # What moving the mean and the deviation takes back from each element's own gradient.
    grad = weighted if RMS else weighted - shift / width
    grad = (grad - normal * (stretch * scale / width)) * scale
    if grad_sum is not None:
        grad += load(grad_sum, 0, 0, row, cols, inside).to(tl.float32)
    if grad_residual is not None:
        store(grad_residual, 0, 0, row, cols, inside, grad)
    if grad_input is not None:
        store(grad_input, 0, 0, row, cols, inside, drop(grad, dropout, 0, rows, first))
    return tl.sum(g * normal, axis=0), tl.sum(g, axis=0)


@triton.jit
def _store_partials(partials, first, width, shares, add):
    cols = first + tl.arange(0, shares[0].shape[0])
    for index in tl.static_range(2):
        row = tl.zeros_like(cols) + index
        before = load(partials, 0, tl.program_id(0), row, cols, cols < tl.where(add, width, 0))
        store(partials, 0, tl.program_id(0), row, cols, cols < width, before + shares[index])


@triton.jit(do_not_specialize=["count"])
def add_norm_backward_kernel(
    grad_out, grad_sum, total, weight, offset, grad_input, grad_residual, partials, dropout, count,
    width, eps, RMS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, FITS: tl.constexpr,
):  # fmt: skip
    for_weight, for_bias = tl.zeros([COLS], tl.float32), tl.zeros([COLS], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)
        mean = tl.zeros([ROWS, 1], tl.float32)
        if FITS:
            block = _read(total, grad_out, weight, offset, rows, count, 0, width, COLS)
            if not RMS:
                mean = tl.sum(block[0], axis=1, keep_dims=True) / width
            shares = _finish(
                block, mean, _row_sums(block, mean), grad_sum, grad_input, grad_residual, dropout,
                rows, 0, width, eps, RMS,
            )  # fmt: skip
            for_weight += shares[0]
            for_bias += shares[1]
        else:
            sums = (mean, mean, mean)
            if not RMS:
                for at in range(0, width, COLS):
                    block = _read(total, grad_out, weight, offset, rows, count, at, width, COLS)
                    mean += tl.sum(block[0], axis=1, keep_dims=True)
                mean /= width
            for at in range(0, width, COLS):
                more = _row_sums(
                    _read(total, grad_out, weight, offset, rows, count, at, width, COLS), mean
                )
                sums = (sums[0] + more[0], sums[1] + more[1], sums[2] + more[2])
            for at in range(0, width, COLS):
                shares = _finish(
                    _read(total, grad_out, weight, offset, rows, count, at, width, COLS), mean,
                    sums, grad_sum, grad_input, grad_residual, dropout, rows, at, width, eps, RMS,
                )  # fmt: skip
                if partials is not None:
                    _store_partials(partials, at, width, shares, index != tl.program_id(0))
            tl.debug_barrier()  # the next rows read the partial sums that these wrote
    if FITS and partials is not None:
        _store_partials(partials, 0, width, (for_weight, for_bias), False)


@replayed
def _backward(*args: Any) -> tuple[Tensor, ...]:
    """The last result has a partial sum for each program."""
    grad_input, grad_residual, partials = outputs.add_norm_backward(*args)
    grad_out, grad_sum, total, weight, seed, eps, rms, dropout_p, weight_offset, _, _ = args
    width = total.shape[-1]
    count, tile = total.numel() // max(width, 1), row_tile(width, _MAX_BLOCK)
    parts = min(blocks_in(count, 4 * tile.rows), _MAX_PARTS)
    if partials.dim() == 2:
        partials = partials.new_empty(parts, 2, width)
    if parts:
        launch(
            add_norm_backward_kernel,
            parts,
            *map(rows_of, (grad_out, grad_sum, total)),
            view_of(weight),
            weight_offset,
            *map(rows_of, (grad_input, grad_residual)),
            view_of(partials if partials.numel() else None),
            dropout_of(dropout_p, seed),
            count,
            width,
            eps,
            RMS=rms,
            FITS=width <= tile.cols,
            **tile.options(),
        )
    return grad_input, grad_residual, partials


def add_norm_backward(*args: Any) -> tuple[Tensor, ...]:
    *grads, partials = _backward(*map(mergeable, args[:3]), *args[3:])
    return *grads, partials.sum(0) if partials.dim() == 3 else partials
