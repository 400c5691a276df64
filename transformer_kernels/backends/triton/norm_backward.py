"""The norm's gradients in one pass, for builds without nvcc.

A program takes every n-th block of rows, and leaves one float32 part of each column sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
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
    block, mean, sums, grad_sum, input, vector, factor, grad_input, grad_residual, dropout, rows,
    first, width, eps, RMS: tl.constexpr,
):  # fmt: skip
    """Writes the rows' gradients. Returns their share of the three column sums."""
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
    grad = tl.where(inside, drop(grad, dropout, 0, rows, first) * factor, 0.0)
    own = grad if vector is None else grad * load_vector(vector, cols, cols < width)
    if grad_input is not None:
        store(grad_input, 0, 0, row, cols, inside, own)
    third = own if input is None else grad * load(input, 0, 0, row, cols, inside).to(tl.float32)
    return tl.sum(g * normal, axis=0), tl.sum(g, axis=0), tl.sum(third, axis=0)


@triton.jit
def _store_partials(partials, first, width, shares, add, SUMS: tl.constexpr):
    cols = first + tl.arange(0, shares[0].shape[0])
    for index in tl.static_range(SUMS):
        row = tl.zeros_like(cols) + index
        before = load(partials, 0, tl.program_id(0), row, cols, cols < tl.where(add, width, 0))
        store(partials, 0, tl.program_id(0), row, cols, cols < width, before + shares[index])


@triton.jit(do_not_specialize=["count"])
def add_norm_backward_kernel(
    grad_out, grad_sum, total, weight, offset, input, vector, factor, grad_input, grad_residual,
    partials, dropout, count, width, eps, RMS: tl.constexpr, SUMS: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, FITS: tl.constexpr,
):  # fmt: skip
    zeros = tl.zeros([COLS], tl.float32)
    totals = (zeros, zeros, zeros)
    for index in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)
        mean = tl.zeros([ROWS, 1], tl.float32)
        if FITS:
            block = _read(total, grad_out, weight, offset, rows, count, 0, width, COLS)
            if not RMS:
                mean = tl.sum(block[0], axis=1, keep_dims=True) / width
            shares = _finish(
                block, mean, _row_sums(block, mean), grad_sum, input, vector, factor, grad_input,
                grad_residual, dropout, rows, 0, width, eps, RMS,
            )  # fmt: skip
            totals = (totals[0] + shares[0], totals[1] + shares[1], totals[2] + shares[2])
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
                    sums, grad_sum, input, vector, factor, grad_input, grad_residual, dropout, rows,
                    at, width, eps, RMS,
                )  # fmt: skip
                if partials is not None:
                    _store_partials(partials, at, width, shares, index != tl.program_id(0), SUMS)
            tl.debug_barrier()  # the next rows read the partial sums that these wrote
    if FITS and partials is not None:
        _store_partials(partials, 0, width, totals, False, SUMS)


@replayed
def _backward(call: arguments.AddNormBackward) -> tuple[Tensor, ...]:
    """The last result has a partial sum for each program."""
    grad_input, grad_residual, partials = outputs.add_norm_backward(call)
    width, sums = call.sum.shape[-1], len(partials)
    count, tile = call.sum.numel() // max(width, 1), row_tile(width, _MAX_BLOCK)
    parts = min(blocks_in(count, 4 * tile.rows), _MAX_PARTS)
    if sums:
        partials = partials.new_empty(parts, sums, width)
    if parts:
        launch(
            add_norm_backward_kernel,
            parts,
            grad_out=rows_of(call.grad_out),
            grad_sum=rows_of(call.grad_sum),
            total=rows_of(call.sum),
            weight=view_of(call.weight),
            offset=call.weight_offset,
            input=rows_of(call.input),
            vector=view_of(call.input_scale),
            factor=call.input_factor,
            grad_input=rows_of(grad_input),
            grad_residual=rows_of(grad_residual),
            partials=view_of(partials if sums else None),
            dropout=dropout_of(call.dropout_p, call.seed),
            count=count,
            width=width,
            eps=call.eps,
            RMS=call.rms,
            SUMS=sums,
            FITS=width <= tile.cols,
            **tile.options(),
        )
    return grad_input, grad_residual, partials


def add_norm_backward(call: arguments.AddNormBackward) -> tuple[Tensor, ...]:
    rows = {
        name: mergeable(getattr(call, name)) for name in ("grad_out", "grad_sum", "sum", "input")
    }
    *grads, partials = _backward(call._replace(**rows))
    return *grads, partials.sum(0) if partials.dim() == 3 else partials
