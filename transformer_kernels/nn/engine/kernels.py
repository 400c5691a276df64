"""A step's straight call of its kernel, with routes and checks settled once, and its gradients."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import ops
from ...backends.torch_private import entry_of
from ...functional import (
    attention_gradients,
    feed_forward_gradients,
    gradients,
    norm_gradients,
    routing,
    sdpa,
)
from ...functional.attention import route_of as attention_route
from ...functional.attention_options import Options
from ...functional.dropout import dropout_forward
from ...functional.feed_forward import route_of as feed_forward_route
from ...functional.linear import linear_forward, linear_gradients
from ...functional.norm import autocast_widens
from ...functional.norm import route_of as norm_route
from ...functional.packed_attention import route_of as packed_attention_route
from ...reference.feed_forward import ACTIVATIONS
from . import steps
from .masks import Band

_torch_linear = torch.nn.functional.linear
_torch_attention = torch.nn.functional.scaled_dot_product_attention


class Entries(NamedTuple):
    """A way into each forward op."""

    linear: Callable[..., Any]
    attention: Callable[..., Any]
    packed_attention: Callable[..., Any]
    add_norm: Callable[..., Any]
    feed_forward: Callable[..., Any]
    dropout: Callable[..., Any]


def _bare(name: str) -> Callable[..., Any]:
    return entry_of(getattr(ops, name).default)[0]


BARE = Entries(*(_bare(f"{name}_forward") for name in Entries._fields))  # below autograd only
DIFFERENTIABLE = Entries(
    linear_forward,
    attention_gradients.attention_forward,
    attention_gradients.packed_attention_forward,
    norm_gradients.add_norm_forward,
    feed_forward_gradients.feed_forward_forward,
    dropout_forward,
)


class Setting(NamedTuple):
    """All that decides routes, besides a step's own dtypes. Sizes are rounded down to powers of 2."""

    device: torch.device
    autocast: torch.dtype | None
    mode: str
    training: bool  # whether gradients are on
    deterministic: bool
    batch: int
    queries: int
    mask: str  # "dense", "padded", "scored" or "packed"


class Site(NamedTuple):
    """Where a step stands."""

    setting: Setting
    entries: Entries
    dtypes: Sequence[torch.dtype | None]  # of its inputs, once autocast has cast them
    inputs_are_given: Sequence[bool]
    read_results: Sequence[bool]
    width: int  # of the layer's input

    def stand_in(self, index: int, *shape: int) -> Any:
        """A tensor with no memory, which the ops' own routing takes for that input."""
        if self.dtypes[index] is None:
            return None
        one = torch.empty((), dtype=self.dtypes[index], device=self.setting.device)
        return one.expand(shape).requires_grad_(self.setting.training)


class Kernel(NamedTuple):
    run: Callable[..., Any]
    extras: int = 0  # results after the step's own, which only the backward pass reads
    takes_seed: bool = False  # after the step's own inputs
    # `backward(*saved, *gradients of the step's results)` gives the gradients of its first inputs.
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    saves: tuple[int, ...] = ()  # which of the inputs, the seed and the results it takes
    differentiates: int = 1  # how many of those inputs
    on_torch: bool = False  # autocast knows it, and keeps the weights that it has cast


def _product(site: Site) -> Callable[..., Tensor]:
    """On a GPU, cuBLAS is our kernel for a plain product."""
    x = site.stand_in(0, 1)
    ours = not x.is_cuda and routing.choose("linear", (x,)) == "native"
    return site.entries.linear if ours else _torch_linear


def _linear(op: steps.Linear, site: Site) -> Kernel:
    product, needs = _product(site), (True, True, site.inputs_are_given[2])
    backward = functools.partial(linear_gradients, product, needs)
    return Kernel(product, backward=backward, saves=(0, 1), differentiates=3, on_torch=product is _torch_linear)


def _feed_forward(op: steps.FeedForward, site: Site) -> Kernel:
    activation, rate, setting = op.activation, op.dropout_p, site.setting
    x = site.stand_in(0, setting.batch * setting.queries, site.width)
    weights = [site.stand_in(index, 1) for index in range(1, 7)]
    if feed_forward_route((x, *weights), activation, rate) != "native":
        return Kernel(op if rate else _on_torch(ACTIVATIONS[activation]), on_torch=True)
    entry, bare = site.entries.feed_forward, site.entries is BARE

    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        keep = setting.training and (bare or gradients.are_needed(*operands[:7]))
        return entry(*operands, activation, rate, keep)

    backward = functools.partial(
        feed_forward_gradients.from_kernel, _bare("feed_forward_backward"), _product(site),
        activation, rate, site.inputs_are_given,
    )  # fmt: skip
    return Kernel(run, extras=1, takes_seed=True, backward=backward, saves=(9, 0, 1, 3, 5, 7), differentiates=7)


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
    if norm_route(x, residual, weight, bias, op.rms, op.dropout_p) != "native":
        return Kernel(op)
    adds = residual is not None
    keep_sum = adds and (site.read_results[1] or site.setting.training)
    widen = autocast_widens(x, op.rms) and not op.spelled_out
    entry, options = site.entries.add_norm, (op.eps, op.rms, op.dropout_p, keep_sum, widen)
    backward = functools.partial(
        norm_gradients.from_kernel, _bare("add_norm_backward"),
        norm_gradients.Options(op.eps, op.rms, op.dropout_p, x.dtype), site.inputs_are_given,
    )  # fmt: skip
    run = lambda *operands: entry(*operands, *options)  # noqa: E731
    return Kernel(run, takes_seed=True, backward=backward, saves=(6 if adds else 0, 2, 4), differentiates=4)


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


def _attention_route(op: steps.Attend, site: Site) -> routing.Route:
    batch, queries, kind = site.setting.batch, site.setting.queries, site.setting.mask
    options = Options(op.scale, -1, -1, False, op.dropout_p)
    if kind == "packed" and not op.cross:
        query = site.stand_in(0, queries, op.heads, op.dim)
        return packed_attention_route((query, query, query), options)
    query = site.stand_in(0, batch, op.heads, queries, op.dim)
    flags = torch.empty((), dtype=torch.bool, device=query.device).expand(1, 1, 1, 1)
    bias = site.stand_in(3, 1, 1, 1, 1)
    attn_mask = flags if kind == "scored" and bias is None else None
    masks = (bias, attn_mask, None if kind == "dense" else flags)
    return attention_route(query, query, query, masks, options)


def _attention(op: steps.Attend, site: Site) -> Kernel:
    if op.softcap is not None or op.cuts_keys:
        return Kernel(op, on_torch=True)
    route = _attention_route(op, site)
    if route == "reference" or (route == "torch" and op.dropout_p):
        return Kernel(op, on_torch=True)
    heads, key_heads, dim, scale, rate = op.heads, op.key_heads, op.dim, op.scale, op.dropout_p
    dense, packed = site.entries.attention, site.entries.packed_attention
    batch_first, cached = op.batch_first, op.cached

    def run(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        attn_mask: Tensor | None,
        key_mask: Tensor | None,
        band: Band,
        seed: Tensor | None = None,
    ) -> Any:
        left, right, bottom_right, offsets, longest = band
        *leading, length, _ = query.shape
        if offsets is not None:
            if route == "torch":
                return op(query, key, value, bias, attn_mask, key_mask, band)
            query = query.reshape(-1, heads, dim)
            key, value = key.reshape(-1, key_heads, dim), value.reshape(-1, key_heads, dim)
            out, stats = packed(
                query, key, value, offsets, offsets, seed, longest, longest, scale, left, right,
                False, rate,
            )  # fmt: skip
            return out.view(*leading, length, -1), out, stats, query, key, value
        query = query.view(-1, length, heads, dim).transpose(1, 2)
        if not cached:
            keys = key.shape[-2]
            key = key.view(-1, keys, key_heads, dim).transpose(1, 2)
            value = value.view(-1, keys, key_heads, dim).transpose(1, 2)
        if not batch_first:
            query, key, value = query.transpose(0, 2), key.transpose(0, 2), value.transpose(0, 2)
        if route == "torch":
            out = _sdpa(query, key, value, (bias, attn_mask, key_mask), Options(scale, *band[:3], rate))
        else:
            out, stats = dense(
                query, key, value, bias, attn_mask, key_mask, seed, scale, left, right,
                bottom_right, rate,
            )  # fmt: skip
        mixed = (out if batch_first else out.transpose(0, 2)).transpose(1, 2).reshape(*leading, length, -1)
        return mixed if route == "torch" else (mixed, out, stats, query, key, value)

    if route == "torch":
        return Kernel(run)
    dense_backward, packed_backward = map(
        _bare, ("attention_backward", "packed_attention_backward")
    )

    def backward(
        out: Tensor,
        stats: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        attn_mask: Tensor | None,
        key_mask: Tensor | None,
        band: Band,
        seed: Tensor | None,
        grad: Tensor,
    ) -> Sequence[Tensor | None]:
        left, right, bottom_right, offsets, longest = band
        *leading, length, _ = grad.shape
        if offsets is not None:
            grads = packed_backward(
                grad.reshape(-1, heads, dim), out, stats, query, key, value, offsets, offsets,
                seed, longest, longest, scale, left, right, False, rate, 0b111,
            )  # fmt: skip
            return *[x.view(*leading, length, -1) for x in grads], None
        learned = bias is not None and bias.requires_grad
        grad = grad.reshape(-1, length, heads, dim).transpose(1, 2)
        *grads, grad_bias = dense_backward(
            grad if batch_first else grad.transpose(0, 2), out, stats, query, key, value, bias,
            attn_mask, key_mask, seed, scale, left, right, bottom_right, rate,
            0b1111 if learned else 0b111,
        )  # fmt: skip
        for index in range(1 if cached else 3):
            x = (grads[index] if batch_first else grads[index].transpose(0, 2)).transpose(1, 2)
            grads[index] = x.flatten(2) if len(leading) == 1 else x.reshape(*leading, x.shape[1], -1)
        return *grads, grad_bias if learned else None

    saves = (9, 10, 11, 12, 13, 3, 4, 5, 6, 7)
    return Kernel(run, extras=5, takes_seed=True, backward=backward, saves=saves, differentiates=4)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, masks: Any, options: Options) -> Tensor:
    """A model's own keys hold no garbage, so in float32 a row of padding goes straight in."""
    bias, attn_mask, key_mask = masks
    if bias is attn_mask is None and options.left < 0:
        grouped = query.shape[1] != key.shape[1]
        if options.right < 0 and (key_mask is None or (query.itemsize == 4 and not grouped)):
            return _torch_attention(
                query, key, value, key_mask, scale=options.scale, enable_gqa=grouped
            )
    return sdpa.dense(query, key, value, masks, options)


def _torch(op: steps.Torch, site: Site) -> Kernel:
    if op.keywords or op.part is not None:
        return Kernel(op)
    return Kernel(getattr(Tensor, op.function) if isinstance(op.function, str) else op.function)


def _sections(op: steps.Sections, site: Site) -> Kernel:
    run = operator.methodcaller("split_with_sizes", op.sizes, op.axis)
    return Kernel(run, backward=lambda *grads: (torch.cat(grads, op.axis),))


_KERNELS: dict[type, Callable[[Any, Site], Kernel]] = {
    steps.Linear: _linear,
    steps.FeedForward: _feed_forward,
    steps.Norm: _norm,
    steps.Dropout: _dropout,
    steps.Attend: _attention,
    steps.Torch: _torch,
    steps.Sections: _sections,
    steps.Add: lambda op, site: Kernel(operator.add, backward=lambda grad: (grad, grad), differentiates=2),
    steps.Multiply: lambda op, site: Kernel(operator.mul),
    steps.Cast: lambda op, site: Kernel(
        operator.methodcaller("to", op.dtype), backward=lambda grad: (grad,)
    ),
    steps.Get: lambda op, site: Kernel(operator.attrgetter(op.name)),
    steps.MergeHeads: lambda op, site: Kernel(operator.methodcaller("flatten", -2)),
    steps.Columns: lambda op, site: Kernel(operator.methodcaller("narrow", -1, op.start, op.count)),
}


def kernel_for(op: steps.Op, site: Site) -> Kernel:
    return _KERNELS[type(op)](op, site) if type(op) in _KERNELS else Kernel(op)  # type: ignore[arg-type]
