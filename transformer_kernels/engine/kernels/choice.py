"""A step's straight call of its kernel, with routes and checks settled once, and its gradients."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends import arguments
from ...backends.checks import DTYPE_NAMES
from ...functional import norm_gradients, routing
from ...functional.norm import route_of as norm_route
from ...functional.products import as_rows
from ...functional.rotary import route_of as rotary_route
from ..ir import steps
from ..ir.masks import visibility_of
from . import projections, static_cache
from .attention import attention_kernel
from .site import Kernel, Site, bare


def _norm(op: steps.Norm, site: Site) -> Kernel:
    x, residual = (site.stand_in(index, 1, op.width) for index in (0, 1))
    weight, bias, scale = (site.stand_in(index, op.width) for index in (2, 3, 4))
    options = norm_gradients.Options(
        op.eps, op.rms, op.dropout_p, op.input_factor, op.weight_offset, op.round_first
    )
    adds, dtype = residual is not None, site.result_dtype
    assert dtype is not None
    constants = (
        *options,
        adds and (site.read_results[1] or site.setting.training),
        DTYPE_NAMES[dtype],
    )
    if (
        norm_route(arguments.AddNorm(x, residual, weight, bias, scale, None, *constants))
        != "native"
    ):

        def run(*operands: Any) -> tuple[Tensor, Tensor]:
            out, total = op(*operands)
            return out.to(dtype), total

        return Kernel(run)
    # If the weights are of one dtype, their gradients are cast together.
    sums_dtype, *others = {x for x in site.gradient_dtypes[2:] if x} or {torch.float32}
    backward = functools.partial(
        norm_gradients.from_kernel,
        bare("add_norm_backward"),
        options,
        x.dtype,
        torch.float32 if others else sums_dtype,
        site.needs,
    )
    # The input is saved only for its scale's gradient, and an absent scale stands for None.
    saves = (7 if adds else 0, 2, 4 if scale is None else 0, 4, 5)
    return Kernel(
        site.entries.add_norm,
        constants,
        takes_seed=True,
        backward=backward,
        saves=saves,
        differentiates=5,
    )


def _dropout(op: steps.Dropout, site: Site) -> Kernel:
    x, entry, rate = site.stand_in(0, 1), site.entries.dropout, op.dropout_p
    if not x.is_cpu:
        return Kernel(lambda x: torch.dropout(x, rate, True))
    if routing.choose("dropout", (x,)) != "native":
        return Kernel(op)
    return Kernel(
        entry,
        constants=(rate,),
        takes_seed=True,
        backward=lambda seed, grad: (entry(grad, seed, rate),),
        saves=(1,),
    )


def _rotary(op: steps.Rotary, site: Site) -> Kernel:
    call = op.named(*site.rotary_stand_ins(op.dim, op.width))
    if rotary_route(call) != "native":
        return Kernel(op)
    entry, dim = bare("rotary_backward"), op.dim
    options = (op.eps, op.weight_offset, False, DTYPE_NAMES[call.query.dtype])

    def backward(
        query: Any, key: Any, cos: Tensor, sin: Tensor, query_weight: Any, key_weight: Any,
        grad_query: Tensor, grad_key: Tensor | None, grad_value: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        batch, length, queries, _ = grad_query.shape
        values = None if grad_value is None else grad_value.reshape(batch, length, -1, dim)
        heads, weights = entry(
            grad_query, grad_key, values, query, key, cos, sin, query_weight, key_weight, *options
        )
        keys = 0 if grad_key is None else grad_key.shape[2]
        grad_query, grad_key, values = heads.split_with_sizes(
            (queries, keys, heads.shape[2] - queries - keys), 2
        )
        for_weights = weights.unbind() if weights.numel() else (None, None)
        return (
            grad_query,
            grad_key,
            None,
            None,
            *for_weights,
            values.reshape(batch, length, values.shape[2] * dim),
        )

    # An operand is saved only for its norm, and an absent weight stands for None.
    operands = (4 if call.query_weight is None else 0, 5 if call.key_weight is None else 1)
    return Kernel(
        site.entries.rotary,
        (
            op.eps,
            op.weight_offset,
            op.round_first,
            False,
            "" if op.dtype is None else DTYPE_NAMES[op.dtype],
        ),
        backward=backward,
        saves=(*operands, 2, 3, 4, 5),
        differentiates=6,
    )


def _split_heads(op: steps.SplitHeads, site: Site) -> Kernel:
    run = functools.partial(torch.unflatten, dim=-1, sizes=(op.heads, op.dim))
    return Kernel(run, backward=lambda grad: (grad.reshape(*grad.shape[:-2], -1),))


def _merge_heads(op: steps.MergeHeads, site: Site) -> Kernel:
    backward = lambda grad: (grad.reshape(*grad.shape[:-1], op.heads, -1),)  # noqa: E731
    return Kernel(operator.methodcaller("flatten", -2), backward=backward)


def _torch(op: steps.Torch, site: Site) -> Kernel:
    if op.keywords or op.part is not None:
        return Kernel(op)
    return Kernel(getattr(Tensor, op.function) if isinstance(op.function, str) else op.function)


def _sections(op: steps.Sections, site: Site) -> Kernel:
    run = operator.methodcaller("split_with_sizes", op.sizes, op.axis)

    def backward(*grads: Tensor) -> tuple[Tensor]:
        whole = (
            projections.side_by_side([*map(as_rows, grads)], 1) if site.joins_gradients else None
        )
        return (
            torch.cat(grads, op.axis) if whole is None else whole.view(*grads[0].shape[:-1], -1),
        )

    return Kernel(run, backward=backward)


def cast_kernel(dtype: torch.dtype) -> Kernel:
    """Whoever takes the gradient casts it back."""
    return Kernel(operator.methodcaller("to", dtype), backward=lambda grad: (grad,))


_KERNELS: dict[type, Callable[[Any, Site], Kernel]] = {
    steps.Linear: projections.linear,
    steps.Qkv: projections.qkv,
    steps.AddProduct: projections.add_product,
    steps.FeedForward: projections.feed_forward,
    static_cache.RotaryIntoCache: static_cache.kernel,
    steps.Norm: _norm,
    steps.Dropout: _dropout,
    steps.Attend: attention_kernel,
    steps.Rotary: _rotary,
    steps.SplitHeads: _split_heads,
    steps.Torch: _torch,
    steps.Masks: lambda op, site: Kernel(
        functools.partial(visibility_of, causal=op.causal, finite=op.finite)
    ),
    steps.Sections: _sections,
    steps.Add: lambda op, site: Kernel(
        operator.add, backward=lambda grad: (grad, grad), differentiates=2
    ),
    steps.Multiply: lambda op, site: Kernel(operator.mul),
    steps.Cast: lambda op, site: cast_kernel(op.dtype),
    steps.Get: lambda op, site: Kernel(operator.attrgetter(op.name)),
    steps.MergeHeads: _merge_heads,
    steps.Columns: lambda op, site: Kernel(operator.methodcaller("narrow", -1, op.start, op.count)),
}


def kernel_for(op: Any, site: Site) -> Kernel:
    return _KERNELS[type(op)](op, site) if type(op) in _KERNELS else Kernel(op)
