"""The quantised weights of other libraries that our kernels read. Neither library is imported.

They are torchao's int8 weight-only tensors, and bitsandbytes' weights of 4 bits. A projection with
any other format or option is called as it is.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.torch_private import WithoutFunctionModes, member_tables
from ..reference.quantised import INTERLEAVED_UNITS, Quantised
from .libraries import written_in

_BITSANDBYTES = "bitsandbytes.nn.modules"
_SMALLEST_BLOCK = 32


class Projection(NamedTuple):
    """What a plan takes for granted about one."""

    units: int
    features: int
    compute_dtype: torch.dtype | None  # that its input is cast to
    watched: tuple[str, ...]  # the attributes of its weight on which all this rests


def _is_of(x: object, package: str, name: str) -> bool:
    cls = type(x)
    return cls.__name__ == name and cls.__module__.partition(".")[0] == package


def is_int8(weight: Any) -> bool:
    """With one scale for each row or for all, and activations that stay as they are."""
    if not _is_of(weight, "torchao", "Int8Tensor"):
        return False
    codes, scales = weight.qdata, weight.scale
    if not (type(codes) is type(scales) is Tensor and codes.dim() == 2 and codes.numel()):
        return False
    is_plain = weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None
    is_dense = codes.dtype == torch.int8 and codes.stride(1) == 1 and not codes.is_meta
    fits = scales.shape in ((len(codes), 1), (1, 1)) and not scales.requires_grad
    return is_plain and is_dense and fits and scales.itemsize <= 4


def _is_4_bits(weight: Any) -> bool:
    state = getattr(weight, "quant_state", None)
    if not (_is_of(weight, "bitsandbytes", "Params4bit") and state and len(state.shape) == 2):
        return False
    (units, features), block = state.shape, state.blocksize
    if weight.dtype != torch.uint8 or weight.is_meta or 2 * weight.numel() != units * features:
        return False
    if not (block >= _SMALLEST_BLOCK and block.bit_count() == 1 and features % block == 0):
        return False
    if getattr(state, "packing_format_for_cpu", False):
        is_whole = state.absmax.shape == (features // block, units)
        return is_whole and units % INTERLEAVED_UNITS == 0 and weight.is_cpu
    is_usual = not state.nested or (state.state2.blocksize == 256 and not state.state2.nested)
    return is_usual and state.absmax.shape == (units * features // block,)


def _is_stock_4_bit_layer(module: nn.Module) -> bool:
    library: Any = sys.modules.get(_BITSANDBYTES)
    if library is None or type(module) not in (
        library.Linear4bit,
        library.LinearNF4,
        library.LinearFP4,
    ):
        return False
    functions = (type(module).forward, library.bnb.matmul_4bit)
    return all(written_in(x).startswith("bitsandbytes.") for x in functions)


def projection_of(module: nn.Module) -> Projection | None:
    """None unless all that its class does is `F.linear` with a weight that `unpack` takes."""
    if not isinstance(module, nn.Linear):
        return None
    children, weights, _ = member_tables(module)
    weight: Any = weights.get("weight")
    if type(weight) in (nn.Parameter, type(None)) or children:
        return None
    if not all(x is None or x is weight or type(x) is nn.Parameter for x in weights.values()):
        return None
    if type(module) is nn.Linear and is_int8(weight):
        options = ("act_quant_kwargs", "act_pre_scale", "qdata.shape", "scale.shape")
        watched = tuple(x for x in options if hasattr(weight, x.partition(".")[0]))
        units, features = weight.qdata.shape
        return Projection(units, features, None, watched)
    if _is_stock_4_bit_layer(module) and _is_4_bits(weight):
        units, features = weight.quant_state.shape
        watched = ("quant_state.shape", "quant_state.blocksize")
        return Projection(units, features, vars(module)["compute_dtype"], watched)
    return None


def is_read(weight: Tensor) -> bool:
    return is_int8(weight) or _is_4_bits(weight)


def unpack(weight: Any) -> Quantised:
    """As it lies now: on a CPU, bitsandbytes repacks a weight on its own first inference call."""
    state = vars(weight).get("quant_state")
    if state is None:
        return Quantised(weight.qdata, weight.scale)
    with WithoutFunctionModes():
        codes = weight.view(state.shape[0], -1)
    if not state.nested:
        return Quantised(codes, state.absmax, state.code)
    nested = state.state2
    return Quantised(codes, state.absmax, state.code, nested.code, nested.absmax, state.offset)
