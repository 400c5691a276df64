"""Loads blocks of a weight that may be quantised, and widens a whole one for cuBLAS.

csrc/args.h describes the formats. A thread takes a run of 16 bytes of codes, and one scale for it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...reference.quantised import SCALES_IN_GROUP, Quantised
from .. import arguments, outputs
from .replay import launch, replayed
from .view import blocks_in, load, store, view_of

_BYTES = tl.constexpr(16)  # in a run
_RUN = tl.constexpr(32)  # the features in a run of 4-bit codes. No block is shorter.
_GROUP = tl.constexpr(SCALES_IN_GROUP)
_WIDENED_UNITS, _WIDENED_FEATURES = 8, 512  # by one program


class Weight(NamedTuple):
    """What is None tells the compiler the format. An ordinary weight has only its `codes`.

    An absent one lacks those too, since Triton 3.6 fails on `x is None` if `x` holds a None.
    """

    codes: Any  # a view
    scales: Any = None  # a view for int8, and a bare vector for 4 bits
    levels: Tensor | None = None
    scale_levels: Tensor | None = None
    scale_groups: Tensor | None = None
    scale_offset: Tensor | None = None
    # The base-2 logarithm of the features that share a scale. The last field must be a constant,
    # or Triton 3.6 forgets the constant strides of the views before it.
    block_bits: tl.constexpr | None = None


def as_operand(weight: Quantised | Tensor | None) -> Weight:
    if not isinstance(weight, Quantised):
        return Weight(view_of(weight))
    if weight.levels is None:
        return Weight(view_of(weight.codes), view_of(weight.scales))
    if weight.is_interleaved:
        raise ValueError(
            "scales must be a vector on a GPU: only a CPU reads the interleaved layout, into which "
            "bitsandbytes repacks a weight there"
        )
    block = 2 * weight.codes.numel() // len(weight.scales)
    bits = tl.constexpr(block.bit_length() - 1)
    nested = weight.scale_levels, weight.scale_groups, weight.scale_offset
    return Weight(view_of(weight.codes), weight.scales, weight.levels, *nested, bits)


@triton.jit
def _words_at(codes, unit, first, units, end, BYTES: tl.constexpr):
    """Each byte would otherwise take a register of its own until it is used."""
    byte = first + tl.arange(0, BYTES)[None, :]
    loaded = load(codes, 0, 0, unit, byte, (unit < units) & (byte < end))
    fours = tl.reshape(loaded.to(tl.uint8).to(tl.int32), [unit.shape[0], BYTES // 4, 4])
    return tl.sum(fours << 8 * tl.arange(0, 4)[None, None, :], axis=2)


@triton.jit
def _one_for_each_run(vector, index, inside):
    """Loaded flat. Triton 3.6 would deal a matrix to the threads by unit, and not by run."""
    flat = tl.load(vector + tl.ravel(index), tl.ravel(inside), other=0)
    return tl.reshape(flat, index.shape)


@triton.jit
def load_block(weight, unit, start, units, features, DEPTH: tl.constexpr):
    """The block as it is stored. No load here depends on another, so none is waited for."""
    if weight.scales is None:
        depth = start + tl.arange(0, DEPTH)[None, :]
        block = (load(weight.codes, 0, 0, unit, depth, (unit < units) & (depth < features)),)
    elif weight.levels is None:
        block = (_words_at(weight.codes, unit, start, units, features, DEPTH),)
    else:
        # Counted in runs, so that the compiler sees that none crosses the end of a row.
        first, runs = start // _RUN, features // _RUN
        words = _words_at(weight.codes, unit, first * _BYTES, units, runs * _BYTES, DEPTH // 2)
        run = first + tl.arange(0, DEPTH // _RUN)[None, :]
        inside = (unit < units) & (run < runs)
        index = (unit.to(tl.int64) * features + run * _RUN) >> weight.block_bits
        scales = _one_for_each_run(weight.scales, index, inside)
        block = (words, scales)  # type: ignore[assignment]
        if weight.scale_levels is not None:
            groups = _one_for_each_run(weight.scale_groups, index // _GROUP, inside)
            block = (words, scales, groups)  # type: ignore[assignment]
    return block


@triton.jit
def _levels_of(weight, words):
    """What the codes stand for before they are scaled, as `[unit, run, feature]`."""
    if weight.levels is None:
        levels = (words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :]).to(tl.int8)
    else:
        codes = (words[:, :, None] >> 4 * (tl.arange(0, 8) ^ 1)[None, None, :]) & 15
        table = tl.load(weight.levels + tl.arange(0, 16).to(tl.int64))
        levels = tl.gather(table, tl.reshape(codes, [codes.numel]), 0)
    shape: tl.constexpr = (words.shape[0], words.shape[1] // 4, 4 * levels.numel // words.numel)
    return tl.reshape(levels.to(tl.float32), shape)


@triton.jit
def _scales_of(weight, block):
    """Of each run of 4 bits."""
    scales = block[1]
    if weight.scale_levels is not None:
        flat = tl.load(weight.scale_levels + tl.ravel(scales).to(tl.int64))
        scales = tl.reshape(flat, scales.shape) * block[2]
        scales += tl.load(weight.scale_offset)
    return scales


@triton.jit
def values_of(weight, block):
    """But for the scales of int8, which `scaled` applies once for each unit."""
    values = block[0]
    if weight.scales is not None:
        runs = _levels_of(weight, values)
        if weight.levels is not None:
            runs *= _scales_of(weight, block)[:, :, None]
        values = tl.reshape(runs, [runs.shape[0], runs.shape[1] * runs.shape[2]])
    return values


@triton.jit
def no_products(weight, block):
    """Zeros of the shape that `products_with` gives."""
    STEP: tl.constexpr = 1 if weight.scales is None else _BYTES // 4
    return tl.zeros([block[0].shape[0], block[0].shape[1] // STEP], tl.float32)


@triton.jit
def products_with(weight, block, x):
    """Of one float32 token. Those of a run are summed, since one thread holds them all."""
    if weight.scales is None:
        products = block[0].to(tl.float32) * x
    else:
        runs = _levels_of(weight, block[0])
        products = tl.sum(runs * tl.reshape(x, [1, runs.shape[1], runs.shape[2]]), axis=2)
        if weight.levels is not None:
            products *= _scales_of(weight, block)
    return products


@triton.jit
def scaled(weight, sums, unit, units):
    if weight.scales is not None and weight.levels is None:
        sums *= load(weight.scales, 0, 0, unit, 0, unit < units).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["units", "steps"])
def widen_kernel(weight, out, units, features, steps, UNITS: tl.constexpr, DEPTH: tl.constexpr):
    unit = (tl.program_id(0) // steps * UNITS + tl.arange(0, UNITS))[:, None]
    start = tl.program_id(0) % steps * DEPTH
    values = values_of(weight, load_block(weight, unit, start, units, features, DEPTH))
    depth = start + tl.arange(0, DEPTH)[None, :]
    inside = (unit < units) & (depth < features)
    store(out, 0, 0, unit, depth, inside, scaled(weight, values, unit, units))


@replayed
def _widen(call: arguments.WidenWeight) -> tuple[Tensor, ...]:
    out = outputs.widen_weight(call)
    units, features = out.shape
    steps = blocks_in(features, _WIDENED_FEATURES)
    launch(
        widen_kernel,
        blocks_in(units, _WIDENED_UNITS) * steps,
        as_operand(Quantised(*call[:-1])),
        view_of(out),
        *(units, features, steps),
        UNITS=_WIDENED_UNITS,
        DEPTH=_WIDENED_FEATURES,
        num_warps=4,
    )
    return (out,)


def widen_weight(call: arguments.WidenWeight) -> Tensor:
    return _widen(call)[0]
