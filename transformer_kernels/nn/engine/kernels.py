"""A step's straight call of its kernel, with routes and checks settled once, and its gradients."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as _torch_linear

from ...functional import feed_forward_gradients, gradients, norm_gradients, routing
from ...functional.feed_forward import route_of as feed_forward_route
from ...functional.linear import linear_gradients
from ...functional.norm import autocast_widens
from ...functional.norm import route_of as norm_route
from ...functional.rotary import route_of as rotary_route
from ...reference.feed_forward import ACTIVATIONS
from . import steps
from .attention_kernel import attention_kernel
from .masks import visibility_of
from .site import BARE, Kernel, Site, bare


def _product(site: Site) -> Callable[..., Tensor]:
    """On a GPU, cuBLAS is our kernel for a plain product."""
    x = site.stand_in(0, 1)
    ours = not x.is_cuda and routing.choose("linear", (x,)) == "native"
    return site.entries.linear if ours else _torch_linear


def _linear(op: steps.Linear, site: Site) -> Kernel:
    product, needs = _product(site), (True, True, site.inputs_are_given[2])
    backward = functools.partial(linear_gradients, product, needs)
    return Kernel(
        product,
        backward=backward,
        saves=(0, 1),
        differentiates=3,
        on_torch=product is _torch_linear,
    )


def _feed_forward(op: steps.FeedForward, site: Site) -> Kernel:
    activation, rate, setting = op.activation, op.dropout_p, site.setting
    x = site.stand_in(0, setting.batch * setting.queries, site.width)
    weights = [site.stand_in(index, 1) for index in range(1, 7)]
    if feed_forward_route((x, *weights), activation, rate) != "native":
        return Kernel(op if rate else _on_torch(ACTIVATIONS[activation]), on_torch=True)
    entry, in_node = site.entries.feed_forward, site.entries is BARE

    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        keep = setting.training and (in_node or gradients.are_needed(*operands[:7]))
        return entry(*operands, activation, rate, keep)

    backward = functools.partial(
        feed_forward_gradients.from_kernel, bare("feed_forward_backward"), _product(site),
        activation, rate, site.inputs_are_given,
    )  # fmt: skip
    return Kernel(
        run,
        extras=1,
        takes_seed=True,
        backward=backward,
        saves=(9, 0, 1, 3, 5, 7),
        differentiates=7,
    )


def _on_torch(activate: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, w_in: Any, b_in: Any, w_gate: Any, b_gate: Any, *last: Any) -> Tensor:
        if w_gate is None:
            return _torch_linear(activate(_torch_linear(x, w_in, b_in)), *last)
        gate = activate(_torch_linear(x, w_gate, b_gate))
        return _torch_linear(gate * _torch_linear(x, w_in, b_in), *last)

    return run


def _norm(op: steps.Norm, site: Site) -> Kernel:
    x, residual = (site.stand_in(index, 1, op.width) for index in (0, 1))
    weight, bias = (site.stand_in(index, op.width) for index in (2, 3))
    settings = norm_gradients.Options(
        op.eps, op.rms, op.dropout_p, op.weight_offset, op.round_first
    )
    if norm_route(x, residual, weight, bias, settings) != "native":
        return Kernel(op)
    adds = residual is not None
    keep_sum = adds and (site.read_results[1] or site.setting.training)
    widen = autocast_widens(x, op.rms) and not op.spelled_out
    entry, options = site.entries.add_norm, (*settings, keep_sum, widen)
    backward = functools.partial(
        norm_gradients.from_kernel,
        bare("add_norm_backward"),
        settings,
        x.dtype,
        site.inputs_are_given,
    )
    run = lambda *operands: entry(*operands, *options)  # noqa: E731
    return Kernel(
        run, takes_seed=True, backward=backward, saves=(6 if adds else 0, 2, 4), differentiates=4
    )


def _dropout(op: steps.Dropout, site: Site) -> Kernel:
    x, entry, rate = site.stand_in(0, 1), site.entries.dropout, op.dropout_p
    if not x.is_cpu:
        return Kernel(lambda x: torch.dropout(x, rate, True))
    if routing.choose("dropout", (x,)) != "native":
        return Kernel(op)
    return Kernel(
        lambda x, seed: entry(x, seed, rate),
        takes_seed=True,
        backward=lambda seed, grad: (entry(grad, seed, rate),),
        saves=(1,),
    )


def _rotary(op: steps.Rotary, site: Site) -> Kernel:
    query, key = (site.stand_in(index, 1, 1, 1, op.dim) for index in (0, 1))
    cos, sin = (site.stand_in(index, 1, 1, op.width).detach() for index in (2, 3))
    if rotary_route(query, key, cos, sin, interleaved=False) != "native":
        return Kernel(op)
    entry = site.entries.rotary
    return Kernel(
        lambda *operands: entry(*operands, False, False),
        backward=lambda cos, sin, *grads: entry(*grads, cos, sin, False, True),
        saves=(2, 3),
        differentiates=2,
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
    return Kernel(run, backward=lambda *grads: (torch.cat(grads, op.axis),))


def cast_kernel(dtype: torch.dtype) -> Kernel:
    """Whoever takes the gradient casts it back."""
    return Kernel(operator.methodcaller("to", dtype), backward=lambda grad: (grad,))


_KERNELS: dict[type, Callable[[Any, Site], Kernel]] = {
    steps.Linear: _linear,
    steps.FeedForward: _feed_forward,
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
