"""Projections that save a launch or a pass: three weights at once, or one with a residual.

A plain product stays on cuBLAS.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, checks, outputs
from . import tile_choice
from .gemm import block_of_program, gemm_options, multiply
from .replay import launch, replayed
from .view import View, blocks_in, load, load_vector, mergeable, rows_of, store, view_of


@triton.jit
def _plus_bias(total, bias, col, inside):
    return total if bias is None else total + load_vector(bias, col, inside)


@triton.jit(do_not_specialize=["tokens"])
def linear_forward_kernel(
    input, weight, bias, residual, out, units, tokens, features, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row_block, col_block = block_of_program(tokens, tl.cdiv(units, COLS), ROWS)
    row = (row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    col = (col_block * COLS + tl.arange(0, COLS))[None, :]
    total = multiply(
        input, weight, None, row, col, tokens, units, features, DEPTH, EVEN, PRECISION
    )[0]
    inside = (row < tokens) & (col < units)
    total = _plus_bias(total, bias, col, col < units)
    total += load(residual, 0, 0, row, col, inside).to(tl.float32)
    store(out, 0, 0, row, col, inside, total)


@triton.jit
def _one_of(block, first_key, first_value, of_query, of_key, of_value):
    return tl.where(block < first_key, of_query, tl.where(block < first_value, of_key, of_value))


@triton.jit(do_not_specialize=["tokens"])
def qkv_forward_kernel(
    input, w_query, w_key, w_value, b_query, b_key, b_value, query, key, value, query_units,
    key_units, value_units, unit_stride, feature_stride, tokens, features, ROWS: tl.constexpr,
    COLS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program chooses its weight before the loop. Three loops would each need shared memory."""
    first_key = tl.cdiv(query_units, COLS)
    first_value = first_key + tl.cdiv(key_units, COLS)
    row_block, block = block_of_program(tokens, first_value + tl.cdiv(value_units, COLS), ROWS)
    first = _one_of(block, first_key, first_value, 0, first_key, first_value)
    units = _one_of(block, first_key, first_value, query_units, key_units, value_units)
    weight = _one_of(block, first_key, first_value, w_query, w_key, w_value)
    out = _one_of(block, first_key, first_value, query, key, value)

    row = (row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    col = ((block - first) * COLS + tl.arange(0, COLS))[None, :]
    total = multiply(
        input, View(weight, 0, 0, unit_stride, feature_stride), None, row, col, tokens, units,
        features, DEPTH, EVEN, PRECISION,
    )[0]  # fmt: skip
    total = _plus_bias(
        total, b_query, col, col < _one_of(block, first_key, first_value, units, 0, 0)
    )
    total = _plus_bias(total, b_key, col, col < _one_of(block, first_key, first_value, 0, units, 0))
    total = _plus_bias(
        total, b_value, col, col < _one_of(block, first_key, first_value, 0, 0, units)
    )
    store(View(out, 0, 0, units, 1), 0, 0, row, col, (row < tokens) & (col < units), total)


def _launch(
    kernel: triton.JITFunction, input: Tensor, widths: Sequence[int], *operands: Any
) -> None:
    """`widths` are those of the results, and `operands` what the kernel takes after the input."""
    tokens, features = input.shape[:-1].numel(), input.shape[-1]
    tile = tile_choice.look_up("linear", input, "short" if tokens <= checks.SHORT_BATCH else "long")
    if programs := blocks_in(tokens, tile.rows) * sum(blocks_in(x, tile.cols) for x in widths):
        rows = view_of(input.view(tokens, features))
        launch(kernel, programs, rows, *operands, tokens, features, **gemm_options(tile, input))


@replayed
def _with_residual(call: arguments.Linear) -> tuple[Tensor, ...]:
    out = outputs.linear_forward(call)
    layer, units = (view_of(call.weight), view_of(call.bias)), len(call.weight)
    _launch(
        linear_forward_kernel,
        call.input,
        [units],
        *layer,
        rows_of(call.residual),
        rows_of(out),
        units,
    )
    return (out,)


def linear_forward(call: arguments.Linear) -> Tensor:
    input, weight, bias, residual = call
    if residual is None:
        checks.for_kernel(call)
        return F.linear(input, weight, bias)
    if not (input.is_contiguous() and residual.is_contiguous()):
        call = call._replace(input=mergeable(input), residual=mergeable(residual))
    return _with_residual(call)[0]


@replayed
def _qkv(call: arguments.Qkv) -> tuple[Tensor, ...]:
    outs, weights = outputs.qkv_forward(call), (call.w_query, call.w_key, call.w_value)
    biases, widths = map(view_of, (call.b_query, call.b_key, call.b_value)), [*map(len, weights)]
    _launch(
        qkv_forward_kernel,
        call.input,
        widths,
        *weights,
        *biases,
        *outs,
        *widths,
        *call.w_query.stride(),
    )
    return outs


def qkv_forward(call: arguments.Qkv) -> tuple[Tensor, ...]:
    input, w_query, b_query, w_key, b_key, w_value, b_value = call
    if (
        not w_query.stride() == w_key.stride() == w_value.stride()
    ):  # the kernel has one loop for all
        checks.for_kernel(call)
        layers = ((w_query, b_query), (w_key, b_key), (w_value, b_value))
        return tuple(F.linear(input, *layer) for layer in layers)
    return _qkv(call if input.is_contiguous() else call._replace(input=mergeable(input)))


def product_into(call: arguments.ProductInto) -> None:
    checks.for_kernel(call)
    out, left, right, start = call
    widen: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if start is None:
        torch.mm(left, right, **widen, out=out)
    else:
        torch.addmm(start, left, right, **widen, out=out)
