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
def _gap(x, top):
    """Below the bound a logit's weight is zero, and zero times an infinite gap would be NaN."""
    return tl.maximum(x - top, -200.0)


@triton.jit
def _fold(state, x, inside, is_before_label, DESCRIBES: tl.constexpr):
    """`gaps` sums each weight times its gap. `rival` is the largest logit before the label's."""
    top, total, logit_sum, gaps, rival = state
    new_top = tl.maximum(top, tl.max(x))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    decay, weights = tl.exp2((top - shift) * LOG2E), tl.exp2((x - shift) * LOG2E)
    if DESCRIBES:
        gaps = (gaps + total * _gap(top, shift)) * decay + tl.sum(weights * _gap(x, shift))
        rival = tl.maximum(rival, tl.max(tl.where(is_before_label, x, float("-inf"))))
    logit_sum += tl.sum(tl.where(inside, x, 0.0))
    return new_top, total * decay + tl.sum(weights), logit_sum, gaps, rival


@triton.jit
def _gradient(x, slopes, top, multiple, offset, entropy_multiple, mean_gap):
    """`offset` is the logit's share of the smoothed label. An absent entropy's multiple is None."""
    if entropy_multiple is not None:
        multiple = multiple - entropy_multiple * (_gap(x, top) - mean_gap)
    return (tl.exp2((x - top) * LOG2E) * multiple - offset) * slopes


@triton.jit
def cross_entropy_forward_kernel(
    logits, target, factors, entropy_factors, losses, statistics, width, smoothing, scale, softcap,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    DESCRIBES: tl.constexpr = statistics is not None or entropy_factors is not None
    row, zero = tl.program_id(0), tl.zeros_like(tl.program_id(0))
    label = tl.load(pointers(target, 0, 0, zero, row))
    counts = (label >= 0) & (label < width)
    wanted, wanted_slope = _scaled(load(logits, 0, 0, row, label, counts), scale, softcap)
    whole = width // COLS * COLS
    tail = whole + tl.arange(0, COLS)

    lowest, nothing = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    state = (lowest, nothing, nothing, nothing, lowest)
    for start in range(0, whole, COLS):
        cols = start + tl.arange(0, COLS)
        block = _load_logits(logits, row, cols, width, scale, softcap, True)
        state = _fold(state, block[0], True, cols < label.to(tl.int32), DESCRIBES)
    last = _load_logits(logits, row, tail, width, scale, softcap, False)
    state = _fold(state, last[0], tail < width, tail < label.to(tl.int32), DESCRIBES)
    top, total, logit_sum, gaps, rival = state
    mean, mean_gap = logit_sum / width, gaps / total
    spread = tl.where(smoothing > 0, smoothing * (top - mean), 0.0)
    loss = tl.log(total) + (1 - smoothing) * (top - wanted) + spread
    tl.store(pointers(losses, 0, 0, zero, row), tl.where(counts, loss, 0.0))
    if statistics is not None:
        entropy, is_top = tl.log(total) - mean_gap, (wanted == top) & (rival < top)
        store(statistics, 0, 0, row, zero, None, tl.where(counts, entropy, 0.0))
        store(statistics, 0, 0, row, zero + 1, None, tl.where(counts, mean, 0.0))
        store(statistics, 0, 0, row, zero + 2, None, tl.where(counts & is_top, 1.0, 0.0))

    if factors is not None:
        factor = tl.load(pointers(factors, 0, 0, zero, row))
        multiple, offset = factor / total, factor * smoothing / width
        entropy_multiple = None
        if entropy_factors is not None:
            entropy_multiple = tl.load(pointers(entropy_factors, 0, 0, zero, row)) / total
        tl.debug_barrier()  # every thread has read what is about to be overwritten
        for start in range(0, whole, COLS):
            cols = start + tl.arange(0, COLS)
            x, slopes = _load_logits(logits, row, cols, width, scale, softcap, True)
            grad = _gradient(x, slopes, top, multiple, offset, entropy_multiple, mean_gap)
            store(logits, 0, 0, row, cols, None, tl.where(counts, grad, 0.0))
        x, slopes = _load_logits(logits, row, tail, width, scale, softcap, False)
        grad = _gradient(x, slopes, top, multiple, offset, entropy_multiple, mean_gap)
        store(logits, 0, 0, row, tail, tail < width, tl.where(counts, grad, 0.0))
        tl.debug_barrier()  # the label's own gradient is written last
        offset += factor * (1 - smoothing)
        own = _gradient(wanted, wanted_slope, top, multiple, offset, entropy_multiple, mean_gap)
        store(logits, 0, 0, row, label, counts, own)


@replayed
def _rows(call: arguments.CrossEntropyRows) -> tuple[Tensor, ...]:
    losses, statistics = outputs.cross_entropy_rows(call)
    if call.logits.numel():
        tile = tile_choice.look_up("cross_entropy", call.logits, "rows")
        # A softcap's slopes, or an entropy's gaps, would spill beside a whole tile of logits.
        has_gaps = call.with_statistics or call.entropy_factors is not None
        tile = tile._replace(cols=tile.cols // 2) if call.softcap or has_gaps else tile
        if call.softcap and has_gaps:  # left to itself, ptxas spills to stay at 64 registers
            tile = tile._replace(registers=80)
        launch(
            cross_entropy_forward_kernel,
            len(losses),
            *map(view_of, (call.logits, call.target, call.factors, call.entropy_factors, losses)),
            view_of(statistics if call.with_statistics else None),
            width=call.logits.shape[1],
            smoothing=call.label_smoothing,
            scale=call.logit_scale,
            softcap=call.softcap or None,
            **tile.options(),
        )
    return losses, statistics


def cross_entropy_rows(call: arguments.CrossEntropyRows) -> tuple[Tensor, ...]:
    results = _rows(call)
    return results if call.logits.numel() else tuple(x.zero_() for x in results)
