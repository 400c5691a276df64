"""A step's straight call of its kernel, with routes and checks settled once, and its gradients."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends import arguments
from ...backends.checks import DTYPE_NAMES
from ...functional import norm_gradients, rotary_gradients, routing
from ...functional.norm import route_of as norm_route
from ...functional.products import as_rows
from ...functional.rotary import route_of as rotary_route
from ...reference.feed_forward import ACTIVATIONS
from ..ir import layouts, steps
from ..ir.masks import visibility_of
from . import projections
from .attention import attention_kernel
from .experts import experts_kernel
from .projections import side_by_side
from .quantised import quantised_kernel
from .site import Kernel, Site, bare, general_kernel

_ACTIVATION_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_backward.default,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward.default, approximate="tanh"),
    "relu": functools.partial(torch.ops.aten.threshold_backward.default, threshold=0),
    "silu": torch.ops.aten.silu_backward.default,
}


def _norm(op: steps.Norm, site: Site) -> Kernel:
    x, residual = (site.stand_in(name, 1, op.width) for name in ("x", "residual"))
    weight, bias, scale = (site.stand_in(name, op.width) for name in ("weight", "bias", "scale"))
    options = norm_gradients.Options(
        op.eps, op.rms, op.dropout_p, op.input_factor, op.weight_offset, op.round_first
    )
    adds, dtype = residual is not None, site.result_dtype
    assert dtype is not None
    keeps_sum = adds and (site.setting.training or "total" not in site.unread)
    constants = (*options, keeps_sum, DTYPE_NAMES[dtype])
    call = arguments.AddNorm(x, residual, weight, bias, scale, None, *constants)
    if norm_route(call) != "native":

        def run(*operands: Any) -> tuple[Tensor, Tensor]:
            out, total = op(*operands)
            return out.to(dtype), total

        return Kernel(run, op.constants, replays=False)
    # If the weights are of one dtype, their gradients are cast together.
    wanted = {getattr(site.gradient_dtypes, name, None) for name in ("weight", "bias", "scale")}
    wanted.discard(None)
    sums_dtype: Any = wanted.pop() if len(wanted) == 1 else torch.float32
    known = (bare("add_norm_backward"), options, x.dtype, sums_dtype, site.needs)
    backward = functools.partial(norm_gradients.from_kernel, *known)
    # Only the scale's gradient needs the input.
    scaled = "x" if scale is not None and site.needs.scale else None
    saves = ("total" if adds else "x", "weight", scaled, "scale", "seed", "dropout_p")
    return Kernel(site.entries.add_norm, constants, takes_seed=True, backward=backward, saves=saves)


def _dropout(op: steps.Dropout, site: Site) -> Kernel:
    x, entry = site.stand_in("x", 1), site.entries.dropout
    if not x.is_cpu:
        return Kernel(torch.dropout, (op.dropout_p, True))
    if routing.choose("dropout", (x,)) != "native":
        return general_kernel(op)
    backward = lambda seed, rate, grad: (entry(grad, seed, rate),)  # noqa: E731
    saves = ("seed", "dropout_p")
    return Kernel(entry, op.constants, takes_seed=True, backward=backward, saves=saves)


def _rotary(op: steps.Rotary, site: Site) -> Kernel:
    call = op.as_call(
        *(site.stand_in(name, 1, 1, 1, op.dim) for name in ("query", "key")),
        *(site.stand_in(name, 1, 1, op.width).detach() for name in ("cos", "sin")),
        *(site.stand_in(name, op.dim) for name in ("query_weight", "key_weight")),
    )
    # The kernel gives the tables no gradient.
    if rotary_route(call) != "native" or site.needs.cos or site.needs.sin:
        return general_kernel(op)
    options = (op.eps, op.weight_offset, op.interleaved, DTYPE_NAMES[call.query.dtype])
    backward = functools.partial(rotary_gradients.from_kernel, bare("rotary_backward"), options)
    # An operand is saved only for its norm.
    query = None if call.query_weight is None else "query"
    key = None if call.key_weight is None else "key"
    saves = (query, key, "cos", "sin", "query_weight", "key_weight")
    out_dtype = "" if op.dtype is None else DTYPE_NAMES[op.dtype]
    constants = (op.eps, op.weight_offset, op.round_first, op.interleaved, out_dtype)
    return Kernel(site.entries.rotary, constants, backward=backward, saves=saves)


def _split_heads(op: steps.SplitHeads, site: Site) -> Kernel:
    run = functools.partial(torch.unflatten, dim=-1, sizes=(op.heads, op.dim))
    return Kernel(run, backward=lambda grad: (grad.reshape(*grad.shape[:-2], -1),))


def _merge_heads(op: steps.MergeHeads, site: Site) -> Kernel:
    backward = lambda grad: (grad.reshape(*grad.shape[:-1], op.heads, -1),)  # noqa: E731
    return Kernel(operator.methodcaller("flatten", -2), backward=backward)


def _torch(op: steps.Torch, site: Site) -> Kernel:
    if op.keywords or len(op.parts) == 1:
        return general_kernel(op)
    if op.function == "t":  # of a weight in `Conv1D`'s layout
        return Kernel(Tensor.t, backward=lambda grad: (grad.t(),))
    run = getattr(Tensor, op.function) if isinstance(op.function, str) else op.function
    return Kernel(run, replays=False)


def _activate(op: steps.Activate, site: Site) -> Kernel:
    if (gradient := _ACTIVATION_GRADIENTS.get(op.name)) is None:
        return Kernel(ACTIVATIONS[op.name])
    return Kernel(ACTIVATIONS[op.name], backward=lambda x, grad: (gradient(grad, x),), saves=("x",))


def _multiply(op: steps.Multiply, site: Site) -> Kernel:
    """A node would save both operands, which torch does only if both need a gradient."""

    def of_both(x: Tensor, factor: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        for_x, for_factor = grad * factor, grad * x
        if x.shape == factor.shape:
            return for_x, for_factor
        return for_x.sum_to_size(x.shape), for_factor.sum_to_size(factor.shape)

    if "factor" in site.constants:
        return Kernel(operator.mul, backward=lambda by, grad: (grad * by,), saves=("factor",))
    return Kernel(operator.mul, backward=of_both if all(site.needs) else None, saves=op.input_names)


def _sections(op: steps.Sections, site: Site) -> Kernel:
    run = operator.methodcaller("split_with_sizes", op.sizes, op.axis)

    def backward(*grads: Tensor) -> tuple[Tensor]:
        whole = side_by_side([*map(as_rows, grads)], 1) if site.joins_gradients else None
        if whole is None:
            return (torch.cat(grads, op.axis),)
        return (whole.view(*grads[0].shape[:-1], -1),)

    return Kernel(run, backward=backward)


def cast_kernel(dtype: torch.dtype) -> Kernel:
    """Whoever takes the gradient casts it back."""
    return Kernel(operator.methodcaller("to", dtype), backward=lambda grad: (grad,))


_KERNELS: dict[type, Callable[[Any, Site], Kernel]] = {
    steps.Linear: projections.linear,
    steps.Qkv: projections.qkv,
    steps.AddProduct: projections.add_product,
    steps.FeedForward: projections.feed_forward,
    steps.Experts: experts_kernel,
    steps.Norm: _norm,
    steps.Dropout: _dropout,
    steps.Attend: attention_kernel,
    steps.Rotary: _rotary,
    steps.SplitHeads: _split_heads,
    steps.Torch: _torch,
    steps.Masks: lambda op, site: Kernel(visibility_of, (op.causal, op.finite), replays=False),
    steps.Sections: _sections,
    steps.Add: lambda op, site: Kernel(operator.add, backward=lambda grad: (grad, grad)),
    steps.Multiply: _multiply,
    steps.Activate: _activate,
    steps.Cast: lambda op, site: cast_kernel(op.dtype),
    steps.Get: lambda op, site: Kernel(operator.attrgetter(op.name), replays=False),
    steps.MergeHeads: _merge_heads,
    layouts.InBatch: lambda op, site: Kernel(op, backward=lambda x: (type(op)(not op.enters)(x),)),
    steps.Columns: lambda op, site: Kernel(operator.methodcaller("narrow", -1, op.start, op.count)),
}


def kernel_for(op: Any, site: Site) -> Kernel:
    if isinstance(op, (steps.Linear, steps.FeedForward)) and steps.Unpack.dtype in site.dtypes:
        return quantised_kernel(op, site)
    return _KERNELS[type(op)](op, site) if type(op) in _KERNELS else general_kernel(op)
