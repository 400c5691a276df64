"""The loss of each row of logits, which it overwrites with their gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from . import tile_choice
from .replay import launch, replayed
from .scores import LOG2E, tanh
from .view import load, pointers, store, view_of


@triton.jit
def _scaled(products, scale, softcap):
    """The logits that the loss is of, and their slopes. An absent softcap is None."""
    x = products.to(tl.float32)
    if softcap is None:
        logits, slopes = x * scale, scale
    else:
        t = tanh(x * (scale / softcap))
        logits, slopes = softcap * t, scale * (1 - t) * (1 + t)
    return logits, slopes


@triton.jit
def _load_logits(logits, row, cols, width, scale, softcap, WHOLE: tl.constexpr):
    # With no mask the loads are 16 bytes wide, whatever the vocabulary's size.
    if WHOLE:
        x, slopes = _scaled(tl.load(pointers(logits, 0, 0, row, cols)), scale, softcap)
    else:
        x, slopes = _scaled(load(logits, 0, 0, row, cols, cols < width), scale, softcap)
        x = tl.where(cols < width, x, float("-inf"))
    return x, slopes


@triton.jit
def _fold(state, x, inside):
    top, total, logit_sum = state
    new_top = tl.maximum(top, tl.max(x))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    total = total * tl.exp2((top - shift) * LOG2E) + tl.sum(tl.exp2((x - shift) * LOG2E))
    return new_top, total, logit_sum + tl.sum(tl.where(inside, x, 0.0))


@triton.jit
def _gradient(x, slopes, top, multiple, offset):
    """Of a logit that is not the label's."""
    return (tl.exp2((x - top) * LOG2E) * multiple - offset) * slopes


@triton.jit
def cross_entropy_forward_kernel(
    logits, target, factors, losses, width, smoothing, scale, softcap, ROWS: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    row, zero = tl.program_id(0), tl.zeros_like(tl.program_id(0))
    label = tl.load(pointers(target, 0, 0, zero, row))
    counts = (label >= 0) & (label < width)
    wanted, wanted_slope = _scaled(load(logits, 0, 0, row, label, counts), scale, softcap)
    whole = width // COLS * COLS
    tail = whole + tl.arange(0, COLS)

    state = (
        tl.full([], float("-inf"), tl.float32),
        tl.zeros([], tl.float32),
        tl.zeros([], tl.float32),
    )
    for start in range(0, whole, COLS):
        block = _load_logits(logits, row, start + tl.arange(0, COLS), width, scale, softcap, True)
        state = _fold(state, block[0], True)
    last = _load_logits(logits, row, tail, width, scale, softcap, False)
    top, total, logit_sum = _fold(state, last[0], tail < width)
    spread = tl.where(smoothing > 0, smoothing * (top - logit_sum / width), 0.0)
    loss = tl.log(total) + (1 - smoothing) * (top - wanted) + spread
    tl.store(pointers(losses, 0, 0, zero, row), tl.where(counts, loss, 0.0))

    if factors is not None:
        factor = tl.load(pointers(factors, 0, 0, zero, row))
        multiple, offset = factor / total, factor * smoothing / width
        tl.debug_barrier()  # every thread has read what is about to be overwritten
        for start in range(0, whole, COLS):
            cols = start + tl.arange(0, COLS)
            x, slopes = _load_logits(logits, row, cols, width, scale, softcap, True)
            grad = _gradient(x, slopes, top, multiple, offset)
            store(logits, 0, 0, row, cols, None, tl.where(counts, grad, 0.0))
        x, slopes = _load_logits(logits, row, tail, width, scale, softcap, False)
        grad = _gradient(x, slopes, top, multiple, offset)
        store(logits, 0, 0, row, tail, tail < width, tl.where(counts, grad, 0.0))
        tl.debug_barrier()  # the label's own gradient is written last
        share = tl.exp2((wanted - top) * LOG2E) / total - (1 - smoothing) - smoothing / width
        store(logits, 0, 0, row, label, counts, share * factor * wanted_slope)


@replayed
def _rows(call: arguments.CrossEntropyRows) -> tuple[Tensor, ...]:
    losses = outputs.cross_entropy_rows(call)
    if call.logits.numel():
        tile = tile_choice.look_up("cross_entropy", call.logits, "rows")
        # With a softcap each logit has a slope too, and a whole tile of both would spill.
        tile = tile._replace(cols=tile.cols // 2) if call.softcap else tile
        launch(
            cross_entropy_forward_kernel,
            len(losses),
            *map(view_of, (call.logits, call.target, call.factors, losses)),
            width=call.logits.shape[1],
            smoothing=call.label_smoothing,
            scale=call.logit_scale,
            softcap=call.softcap or None,
            **tile.options(),
        )
    return (losses,)


def cross_entropy_rows(call: arguments.CrossEntropyRows) -> Tensor:
    (losses,) = _rows(call)
    return losses if call.logits.numel() else losses.zero_()
