"""Strided operands, and how kernels load and store their blocks."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import checks


class View(NamedTuple):
    """A `[batch, head]` grid of matrices. An absent operand is None, a compile-time fact."""

    data: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    col_stride: int


def view_of(x: Tensor | None) -> View | None:
    """Missing dimensions and those of size 1 get stride 0, so they broadcast."""
    if x is None:
        return None
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return View(x, *[0] * (4 - x.dim()), *strides)


def mergeable(x: Any) -> Any:
    """Copies `[..., features]` if its leading dimensions do not merge into one."""
    if x is None or x.is_contiguous():
        return x
    if not checks.is_stored(x):
        return x  # the checks will refuse it by name
    return x.reshape(-1, x.shape[-1]).view(x.shape)


def rows_of(x: Tensor | None) -> View | None:
    """A mergeable tensor as a matrix. An empty one is absent."""
    return view_of(x.view(-1, x.shape[-1])) if x is not None and x.numel() else None


def blocks_in(size: int, step: int) -> int:
    """`triton.cdiv` takes thirty times as long."""
    return -(-size // step)


def block_size(size: int, least: int = 16) -> int:
    """The power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), least)


def dot_precision(x: Tensor, exact: str = "ieee") -> str:
    """`exact` is how float32 is multiplied where torch's setting does not allow TF32."""
    if x.dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else exact


@triton.jit
def pointers(view, batch, head, rows, cols):
    """`rows` and `cols` broadcast to the block's shape. All offsets are 64-bit."""
    start = (
        tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    )
    offsets = tl.cast(rows, tl.int64) * view.row_stride + tl.cast(cols, tl.int64) * view.col_stride
    return view.data + start + offsets


@triton.jit
def load(view, batch, head, rows, cols, inside):
    return tl.load(pointers(view, batch, head, rows, cols), mask=inside, other=0)


@triton.jit
def store(view, batch, head, rows, cols, inside, block):
    target = pointers(view, batch, head, rows, cols)
    tl.store(target, block.to(view.data.dtype.element_ty), mask=inside)


@triton.jit
def _row_block(view, batch, head, first, inside, DIM: tl.constexpr, BLOCK: tl.constexpr):
    # In a loop only the scalar part of these pointers changes.
    rows, dims = tl.arange(0, inside.shape[0])[:, None], tl.arange(0, BLOCK)[None, :]
    corner = pointers(view, batch, head, first, 0)
    offsets = rows.to(tl.int64) * view.row_stride + dims.to(tl.int64) * view.col_stride
    return corner + offsets, inside[:, None] & (dims < DIM)


@triton.jit
def load_rows(view, batch, head, first, inside, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """The rows from `first` on, one for each flag of `inside`, padded to `BLOCK` columns."""
    source, mask = _row_block(view, batch, head, first, inside, DIM, BLOCK)
    return tl.load(source, mask=mask, other=0)


@triton.jit
def store_rows(view, batch, head, first, inside, block, DIM: tl.constexpr):
    target, mask = _row_block(view, batch, head, first, inside, DIM, block.shape[1])
    tl.store(target, block.to(view.data.dtype.element_ty), mask=mask)


@triton.jit
def load_vector(view, cols, inside):
    """A weight or a bias, as float32."""
    return tl.load(view.data + cols.to(tl.int64) * view.col_stride, inside, other=0).to(tl.float32)


@triton.jit
def extend_span(span, places, flags):
    """A span is the first flagged place, the end of the last, and how many there are."""
    first = tl.minimum(span[0], tl.min(tl.where(flags, places, span[0])))
    end = tl.maximum(span[1], tl.max(tl.where(flags, places + 1, 0)))
    return first, end, span[2] + tl.sum(flags.to(tl.int32))
