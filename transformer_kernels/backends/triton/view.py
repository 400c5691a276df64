"""Strided operands, and how kernels load and store their blocks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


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


def rows_of(x: Tensor | None) -> View | None:
    """`[..., features]`, not empty, as a matrix."""
    return None if x is None else view_of(x.reshape(-1, x.shape[-1]))


def dot_precision(x: Tensor) -> str:
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else "ieee"


@triton.jit
def pointers(view, batch, head, rows, cols):
    """`rows` and `cols` broadcast to the block's shape. All offsets are 64-bit."""
    start = (
        tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    )
    offsets = rows.to(tl.int64) * view.row_stride + cols.to(tl.int64) * view.col_stride
    return view.data + start + offsets


@triton.jit
def load(view, batch, head, rows, cols, inside):
    return tl.load(pointers(view, batch, head, rows, cols), mask=inside, other=0)


@triton.jit
def store(view, batch, head, rows, cols, inside, block):
    target = pointers(view, batch, head, rows, cols)
    tl.store(target, block.to(view.data.dtype.element_ty), mask=inside)


@triton.jit
def load_vector(view, cols, inside):
    """A weight or a bias, as float32."""
    return tl.load(view.data + cols.to(tl.int64) * view.col_stride, inside, other=0).to(tl.float32)
