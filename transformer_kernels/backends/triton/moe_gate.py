"""An expert's hidden units from its first product, in which a gate and its up share one weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .activations import activate_with_slope, swish_with_slope
from .view import load, store


class Numbers(NamedTuple):
    """One that would change nothing is None, a compile-time fact."""

    limit: float | None
    alpha: float | None
    up_offset: float | None


def gate_options(call: Any) -> dict[str, Any]:
    alpha = None if call.alpha == 1 else call.alpha
    numbers = Numbers(call.limit or None, alpha, call.up_offset or None)
    return {"numbers": numbers, "ACTIVATION": call.activation, "GATE": call.gate}


@triton.jit
def product_columns(block, units, GATE: tl.constexpr, COLS: tl.constexpr):
    """A block of the weight's rows that has the gate and the up of each of its units.

    It also says which are real. The others read some row again, so that the product needs no mask.
    """
    across = tl.arange(0, COLS)[None, :]
    if GATE == "concatenated":
        unit = block * (COLS // 2) + across % (COLS // 2)
        real, col = unit < units, unit + across // (COLS // 2) * units
    else:
        col = block * COLS + across
        real = col < (units if GATE == "" else 2 * units)
    return tl.where(real, col, across % units), real


@triton.jit
def halves(products, GATE: tl.constexpr):
    """The gate and the up in a block of `product_columns`. With no gate, both are the block."""
    ROWS: tl.constexpr = products.shape[0]
    UNITS: tl.constexpr = products.shape[1] // 2
    if GATE == "concatenated":
        gate, up = tl.split(tl.permute(tl.reshape(products, [ROWS, 2, UNITS]), [0, 2, 1]))
    elif GATE == "interleaved":
        gate, up = tl.split(tl.reshape(products, [ROWS, UNITS, 2]))
    else:
        gate, up = products, products
    return gate, up


@triton.jit
def load_halves(products, row, real, first, units, GATE: tl.constexpr, COLS: tl.constexpr):
    """Of COLS units from `first` on, in float32."""
    if GATE == "interleaved":
        col = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        gate, up = halves(load(products, 0, 0, row, col, real & (col < 2 * units)), GATE)
    else:
        col = first + tl.arange(0, COLS)[None, :]
        gate = load(products, 0, 0, row, col, real & (col < units))
        up = gate if GATE == "" else load(products, 0, 0, row, units + col, real & (col < units))
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def store_halves(products, row, real, first, units, gate, up, GATE: tl.constexpr):
    COLS: tl.constexpr = gate.shape[1]
    if GATE == "interleaved":
        col = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        both = tl.reshape(tl.join(gate, up), [gate.shape[0], 2 * COLS])
        store(products, 0, 0, row, col, real & (col < 2 * units), both)
    else:
        col = first + tl.arange(0, COLS)[None, :]
        store(products, 0, 0, row, col, real & (col < units), gate)
        if GATE != "":
            store(products, 0, 0, row, units + col, real & (col < units), up)


@triton.jit
def factors(gate, up, numbers, ACTIVATION: tl.constexpr):
    """The activation, its slope, and what it multiplies if there is a gate. Clamps keep a NaN."""
    if numbers.limit is not None:
        gate = tl.where(gate > numbers.limit, numbers.limit, gate)
        up = tl.where(up > numbers.limit, numbers.limit, up)
        up = tl.where(up < -numbers.limit, -numbers.limit, up)
    if numbers.alpha is None:
        value, slope = activate_with_slope(gate, ACTIVATION)
    else:
        value, slope = swish_with_slope(gate, numbers.alpha)
    return value, slope, up if numbers.up_offset is None else up + numbers.up_offset
