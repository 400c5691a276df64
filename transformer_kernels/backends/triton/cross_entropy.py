"""The two steps of the loss: cuBLAS for the products, and a kernel for each row of logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from .scores import LOG2E
from .tiles import Tile
from .view import load, pointers, store, view_of

_TILE = Tile(rows=1, cols=8192, warps=16, stages=1)


@triton.jit
def _load_logits(logits, row, cols, width, WHOLE: tl.constexpr):
    # With no mask the loads are 16 bytes wide, whatever the vocabulary's size.
    if WHOLE:
        x = tl.load(pointers(logits, 0, 0, row, cols))
    else:
        x = tl.load(pointers(logits, 0, 0, row, cols), cols < width, other=float("-inf"))
    return x.to(tl.float32)


@triton.jit
def _fold(state, x, inside):
    top, total, logit_sum = state
    new_top = tl.maximum(top, tl.max(x))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    total = total * tl.exp2((top - shift) * LOG2E) + tl.sum(tl.exp2((x - shift) * LOG2E))
    return new_top, total, logit_sum + tl.sum(tl.where(inside, x, 0.0))


@triton.jit
def _gradient(x, cols, top, total, label, counts, factor, smoothing, width):
    wanted = tl.where(cols == label, 1 - smoothing, 0.0) + smoothing / width
    return tl.where(counts, (tl.exp2((x - top) * LOG2E) * (1 / total) - wanted) * factor, 0.0)


@triton.jit
def cross_entropy_forward_kernel(
    logits, target, factors, losses, width, smoothing, ROWS: tl.constexpr, COLS: tl.constexpr
):
    row, zero = tl.program_id(0), tl.zeros_like(tl.program_id(0))
    label = tl.load(pointers(target, 0, 0, zero, row))
    counts = (label >= 0) & (label < width)
    wanted = load(logits, 0, 0, row, label, counts).to(tl.float32)
    whole = width // COLS * COLS
    tail = whole + tl.arange(0, COLS)

    state = (
        tl.full([], float("-inf"), tl.float32),
        tl.zeros([], tl.float32),
        tl.zeros([], tl.float32),
    )
    for start in range(0, whole, COLS):
        state = _fold(
            state, _load_logits(logits, row, start + tl.arange(0, COLS), width, True), True
        )
    top, total, logit_sum = _fold(
        state, _load_logits(logits, row, tail, width, False), tail < width
    )
    spread = tl.where(smoothing > 0, smoothing * (top - logit_sum / width), 0.0)
    loss = tl.log(total) + (1 - smoothing) * (top - wanted) + spread
    tl.store(pointers(losses, 0, 0, zero, row), tl.where(counts, loss, 0.0))

    if factors is not None:
        factor = tl.load(pointers(factors, 0, 0, zero, row))
        tl.debug_barrier()  # every thread has read what is about to be overwritten
        for start in range(0, whole, COLS):
            cols = start + tl.arange(0, COLS)
            x = _load_logits(logits, row, cols, width, True)
            grad = _gradient(x, cols, top, total, label, counts, factor, smoothing, width)
            store(logits, 0, 0, row, cols, None, grad)
        x = _load_logits(logits, row, tail, width, False)
        grad = _gradient(x, tail, top, total, label, counts, factor, smoothing, width)
        store(logits, 0, 0, row, tail, tail < width, grad)


def cross_entropy_rows(*args: Any) -> Tensor:
    losses = outputs.cross_entropy_rows(*args)
    logits, target, factors, label_smoothing = args
    if logits.numel() == 0:
        return losses.zero_()
    cross_entropy_forward_kernel[(len(losses),)](
        *map(view_of, (logits, target, factors, losses)),
        logits.shape[1],
        label_smoothing,
        **_TILE.options(),
    )
    return losses


def product_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    outputs.product_into(out, left, right, start)
    widen: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if start is None:
        torch.mm(left, right, **widen, out=out)
    else:
        torch.addmm(start, left, right, **widen, out=out)
