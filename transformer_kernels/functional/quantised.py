"""Products with quantised weights, which get no gradient. No widened weight outlives a call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import ops
from ..backends.arguments import DecodeLinear, QuantisedLinear
from ..backends.checks import DECODE_QUERIES, DTYPE_NAMES
from ..backends.torch_private import BelowAutograd, entry_of, is_batched
from ..reference import quantised as reference
from ..reference.feed_forward import hidden_layer
from ..reference.quantised import Quantised
from . import autocast, gradients, routing

Weight = Quantised | Tensor
_forward, _backward, _widen = (
    entry_of(op.default)[0]
    for op in (ops.quantised_linear, ops.quantised_linear_backward, ops.widen_weight)
)
_UNQUANTISED = (None,) * 5
_NO_NORM = ("", 0.0, 0.0, False, False)


def _codes_and_scales(weight: Any) -> tuple[Any, ...]:
    return weight.tensors if type(weight) is Quantised else (weight, *_UNQUANTISED)


def with_scales(call: DecodeLinear) -> QuantisedLinear:
    """For a call some of whose weights are `Quantised`."""
    given = call._asdict()
    for names in map(reference.arguments_at, reference.PLACES):
        given |= zip(names, _codes_and_scales(given[names[0]]), strict=True)
    return QuantisedLinear(**given)


def _has_kernels(x: Tensor) -> bool:
    return routing.choose("quantised_linear", (x,)) in ("native", "either") and not is_batched(x)


def _reads_in_place(x: Tensor) -> bool:
    """Or else the vendor's product is worth widening a whole weight for."""
    if not _has_kernels(x):
        return False
    tokens = x.shape[:-1].numel()
    if tokens <= DECODE_QUERIES or not x.is_cpu:
        return tokens <= DECODE_QUERIES
    return routing.current_mode() != "auto" or routing.pays_on_cpu("linear", x, "inference", tokens)


def _widened(weight: Any, like: Tensor) -> Any:
    if type(weight) is not Quantised:
        return weight
    if not _has_kernels(like):
        return reference.widened(weight, like.dtype)
    wide = _widen(*weight.tensors, DTYPE_NAMES[like.dtype])
    return wide.T if weight.transposed else wide


def _on_torch(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return F.linear(x, _widened(weight, x), None if bias is None else bias.to(x.dtype))


def _on_kernel(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    w_gate: Weight | None = None,
    b_gate: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "",
) -> Tensor:
    (codes, *scales), (gate_codes, *gate_scales) = map(_codes_and_scales, (weight, w_gate))
    layers = (codes, bias, gate_codes, b_gate, None, None, residual, None, None)
    all_scales = (*scales, *gate_scales, *_UNQUANTISED)
    return _forward(x, None, None, *layers, *all_scales, *_NO_NORM, activation, False)[0]


def project(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """`linear`, for use below autograd."""
    if not _reads_in_place(x):
        # torch's product returns a view, which autograd would not let anyone edit.
        out = _on_torch(x, weight, bias).data
    elif residual is None or residual.dtype is x.dtype:
        return _on_kernel(x, weight, bias, residual=residual)
    else:
        out = _on_kernel(x, weight, bias)
    return out if residual is None else out + residual


def feed_forward(*operands: Any) -> Tensor:
    """For use below autograd. It takes the inputs of a plan's step, and then the activation."""
    x, w_in, b_in, w_gate, b_gate, w_out, b_out, residual, activation = operands
    if _reads_in_place(x):
        hidden = _on_kernel(x, w_in, b_in, w_gate, b_gate, activation=activation)
    else:
        hidden = hidden_layer(x, w_in, b_in, w_gate, b_gate, activation, _on_torch)
    return project(hidden, w_out, b_out, residual)


def product(x: Tensor, weight: Quantised, start: Tensor | None = None) -> Tensor:
    """`start + x @ weight.T` for use below autograd, where the weight may be transposed."""
    if not weight.transposed:
        return project(x, weight, None, start)
    if x.is_cpu and _reads_in_place(x):
        return _backward(x, *weight.tensors, start)
    out = _on_torch(x, weight, None)
    return out if start is None else start + out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        with BelowAutograd():
            return product(x, weight) if weight.transposed else project(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, for_bias = ctx.needs_input_grad
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None
        return linear(grad, ctx.weight.T, None) if for_x else None, None, grad_bias


def linear(x: Tensor, weight: Quantised, bias: Tensor | None) -> Tensor:
    """`F.linear` in the dtype of `x`, or in autocast's."""
    (x,) = autocast.narrow(x)
    if not _has_kernels(x):
        return _on_torch(x, weight, bias)
    if gradients.are_needed(x, bias) or weight.transposed:
        return _Linear.apply(x, weight, bias)
    with BelowAutograd():
        return project(x, weight, bias)
