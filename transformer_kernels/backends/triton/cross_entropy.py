"""The two steps of the loss: cuBLAS for the products, and a kernel for each row of logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from . import tiles
from .replay import launch, replayed
from .scores import LOG2E
from .view import load, pointers, store, view_of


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
def _gradient(x, top, multiple, offset):
    """Of a logit that is not the label's."""
    return tl.exp2((x - top) * LOG2E) * multiple - offset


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
        multiple, offset = factor / total, factor * smoothing / width
        tl.debug_barrier()  # every thread has read what is about to be overwritten
        for start in range(0, whole, COLS):
            cols = start + tl.arange(0, COLS)
            grad = _gradient(_load_logits(logits, row, cols, width, True), top, multiple, offset)
            store(logits, 0, 0, row, cols, None, tl.where(counts, grad, 0.0))
        grad = _gradient(_load_logits(logits, row, tail, width, False), top, multiple, offset)
        store(logits, 0, 0, row, tail, tail < width, tl.where(counts, grad, 0.0))
        tl.debug_barrier()  # the label's own gradient is written last
        share = tl.exp2((wanted - top) * LOG2E) / total - (1 - smoothing) - smoothing / width
        store(logits, 0, 0, row, label, counts, share * factor)


@replayed
def _rows(*args: Any) -> tuple[Tensor, ...]:
    losses = outputs.cross_entropy_rows(*args)
    logits, target, factors, label_smoothing = args
    if logits.numel():
        launch(
            cross_entropy_forward_kernel,
            len(losses),
            *map(view_of, (logits, target, factors, losses)),
            logits.shape[1],
            label_smoothing,
            **tiles.look_up("cross_entropy", logits, "rows").options(),
        )
    return (losses,)


def cross_entropy_rows(*args: Any) -> Tensor:
    (losses,) = _rows(*args)
    return losses if args[0].numel() else losses.zero_()


def product_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    outputs.product_into(out, left, right, start)
    widen: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if start is None:
        torch.mm(left, right, **widen, out=out)
    else:
        torch.addmm(start, left, right, **widen, out=out)
