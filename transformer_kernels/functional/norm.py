"""LayerNorm, RMSNorm and their fusion with dropout and a residual."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..backends import checks
from ..backends.arguments import AddNorm
from ..backends.torch_private import CUDA_AUTOCAST_WIDENS_RMS_NORM
from ..reference.dropout import draw_seed
from ..reference.norm import default_rms_eps, normalise
from . import autocast, gradients, routing, self_check
from .norm_gradients import Options, add_norm_forward


def route_of(call: AddNorm) -> routing.Route:
    route = routing.choose(
        "norm", (call.input, call.residual, call.weight, call.bias, call.input_scale)
    )
    return self_check.norm_route(call) if route == "either" else route


def autocast_widens(input: Tensor, rms: bool) -> bool:
    return input.is_cuda and autocast.is_on(input) and (not rms or CUDA_AUTOCAST_WIDENS_RMS_NORM)


def _saves_nothing(call: AddNorm) -> bool:
    """On a GPU, torch's lone norm is one launch and one pass too, unless it casts or learns."""
    input, weights = call.input, (call.weight, call.bias)
    if not input.is_cuda or routing.current_mode() != "auto" or gradients.are_needed(*weights):
        return False
    if call.weight_offset or call.round_first or (call.out_dtype and input.itemsize == 2):
        return False
    return all(x is None or x.dtype == input.dtype for x in weights)


def _norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> Tensor:
    checks.are_tensors_or_none(weight=weight, bias=bias)
    if input.is_nested:
        return _norm_with_torch(input, shape, weight, bias, options)
    rank = len(shape)
    if rank == 0 or (*input.shape,)[-rank:] != tuple(shape):
        raise ValueError(
            f"normalized_shape is {list(shape)}, and must be the end of input's {list(input.shape)}"
        )
    if rank > 1:
        checks.operand("weight", weight, input, shape=shape)
        checks.operand("bias", bias, input, shape=shape)
        weight, bias = (None if x is None else x.flatten() for x in (weight, bias))
        flat = input.flatten(-rank)
        return _norm(flat, flat.shape[-1:], weight, bias, options).reshape(input.shape)

    widen = autocast_widens(input, options.rms)
    call = AddNorm(
        input, None, weight, bias, None, None, *options, False, "float32" if widen else ""
    )
    route = "torch" if _saves_nothing(call) else route_of(call)
    if route == "native":
        return add_norm_forward(*call)[0]
    checks.shapes(call)
    if route == "torch":
        return _norm_with_torch(input, shape, weight, bias, options)
    return _with_reference(input.float() if widen else input, 1, weight, bias, options)


def _with_reference(
    input: Tensor, rank: int, weight: Tensor | None, bias: Tensor | None, options: Options
) -> Tensor:
    eps, rms, _, _, weight_offset, round_first = options
    return normalise(input, rank, weight, bias, eps, rms, weight_offset, round_first)


def _norm_with_torch(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> Tensor:
    eps, rms, _, _, weight_offset, round_first = options
    if weight_offset or round_first:
        return _with_reference(input, len(shape), weight, bias, options)
    if torch.jit.is_tracing():  # the TorchScript ONNX exporter needs constants, and has no RMSNorm
        shape = [int(size) for size in shape]
    if rms:
        run = reference.rms_norm if torch.jit.is_tracing() else F.rms_norm
        out = run(input, list(shape), weight, eps)
        return out if bias is None else (out + bias).to(out.dtype)
    if all(x is None or x.dtype == input.dtype for x in (weight, bias)) or autocast.is_on(input):
        return F.layer_norm(input, shape, weight, bias, eps)
    # torch takes only some mixes of dtypes, and which ones depends on the device.
    return reference.layer_norm(input, shape, weight, bias, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for `F.layer_norm`."""
    checks.are_tensors(input=input)
    # Frozen weights take one route with gradients and without, so that adapters can be compared.
    learns = gradients.are_needed(input if weight is None else weight, bias)
    # A backward pass through Python costs several times what the way into the forward pass does.
    times = 8 if learns and input.is_cpu else 1
    # torch's 16-bit gradients are less exact than ours, and refuse some mixes of dtypes.
    if routing.is_small("layer_norm", input, times) and (
        input.dtype == torch.float32 or not learns
    ):
        # Anything that torch refuses gets our own checks, and perhaps our kernel.
        try:
            return torch.layer_norm(input, normalized_shape, weight, bias, eps)
        except (RuntimeError, TypeError):
            pass
    return _norm(input, normalized_shape, weight, bias, Options(eps, rms=False))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    """A drop-in for `F.rms_norm`.

    `weight_offset` is added to the weight in float32: Gemma's is 1. With `round_first` the
    normalised row is rounded to its dtype before the product with the weight, as Llama's is.
    """
    checks.are_tensors(input=input)
    eps = default_rms_eps(input.dtype) if eps is None else eps
    return _norm(
        input,
        normalized_shape,
        weight,
        None,
        Options(eps, rms=True, weight_offset=weight_offset, round_first=round_first),
    )


@overload
def add_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None = None, *,
    eps: float = ..., dropout_p: float = ..., rms: bool = ..., return_sum: Literal[False] = ...,
    weight_offset: float = ..., round_first: bool = ..., input_scale: float | Tensor = ...,
) -> Tensor: ...  # fmt: skip
@overload
def add_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None = None, *,
    eps: float = ..., dropout_p: float = ..., rms: bool = ..., return_sum: Literal[True],
    weight_offset: float = ..., round_first: bool = ..., input_scale: float | Tensor = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def add_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    rms: bool = False,
    return_sum: bool = False,
    weight_offset: float = 0.0,
    round_first: bool = False,
    input_scale: float | Tensor = 1.0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`norm(dropout(input) * input_scale + residual)` over the last dimension, in one pass.

    With `return_sum` it returns `(norm, sum)`: a pre-norm model's next residual is the sum. The
    operands may differ in dtype, and the results have the dtype that `input + residual` would.
    `weight_offset` and `round_first` are as in `rms_norm`. `input_scale` is a number, or a vector.
    """
    checks.dropout_rate(dropout_p)
    checks.are_tensors(input=input, residual=residual)
    checks.are_tensors_or_none(weight=weight, bias=bias)
    vector, factor = (input_scale, 1.0) if isinstance(input_scale, Tensor) else (None, input_scale)
    if not isinstance(factor, (int, float)):
        raise ValueError(f"input_scale must be a number or a tensor, not {type(factor).__name__}")
    options = Options(eps, rms, dropout_p, float(factor), weight_offset, round_first)
    keep_sum = return_sum or gradients.are_needed(input, residual, weight, bias, vector)
    out_dtype = "float32" if autocast_widens(input, rms) else ""
    call = AddNorm(input, residual, weight, bias, vector, None, *options, keep_sum, out_dtype)
    route = route_of(call)
    if route == "native":
        call = call._replace(seed=draw_seed(dropout_p, input.device)) if dropout_p else call
        out, total = add_norm_forward(*call)
        return (out, total) if return_sum else out

    checks.shapes(call._replace(dropout_p=0.0))
    if route == "torch":
        branch = F.dropout(input, dropout_p)
        branch = branch if vector is None and factor == 1 else branch * input_scale
        total = (branch + residual).to(torch.promote_types(input.dtype, residual.dtype))
        out = _norm_with_torch(total, total.shape[-1:], weight, bias, options)
    else:
        out, total = reference.add_norm(
            input, residual, weight, bias, eps=eps, dropout_p=dropout_p, rms=rms, return_sum=True,
            weight_offset=weight_offset, round_first=round_first, input_scale=input_scale,
        )  # fmt: skip
        out = out.float() if out_dtype else out
    return (out, total) if return_sum else out
