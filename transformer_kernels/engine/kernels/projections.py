"""The straight calls of the steps that are matrix products, and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as _torch_linear

from ...backends import arguments
from ...backends.torch_private import is_batched
from ...functional import gradients, products
from ...functional.feed_forward import route_of as feed_forward_route
from ...functional.feed_forward import takes_residual, with_torch
from ...functional.feed_forward_gradients import from_kernel
from ...functional.linear import route_of as linear_route
from ...functional.linear import three_products
from ...functional.products import as_rows, projection_gradients, qkv_gradients
from ...reference.feed_forward import hidden_layer
from ..ir import steps
from .site import BARE, Kernel, Site, bare, general_kernel

_product_into = bare("product_into")


def _is_ours(site: Site, kind: str) -> bool:
    tokens = site.setting.batch * site.setting.queries
    return linear_route(kind, (site.stand_in("x", tokens, site.width),)) == "native"


def _on_our_kernel(
    input: Tensor, weight: Tensor, start: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if (start is None and dtype in (None, input.dtype)) or is_batched(input) or is_batched(weight):
        return BARE.linear(input, weight, None, start)
    out = input.new_empty(len(input), len(weight), dtype=dtype) if start is None else start
    _product_into(out, input, weight.T, start)
    return out


def _product(site: Site) -> products.Product:
    return _on_our_kernel if _is_ours(site, "plain") else products.on_torch


def linear(op: steps.Linear, site: Site) -> Kernel:
    backward = functools.partial(
        projection_gradients, _product(site), site.needs, site.gradient_dtypes
    )
    saves = ("x" if site.needs.weight else None, "weight")
    kernel = Kernel(_torch_linear, backward=backward, saves=saves, on_torch=True)
    if not _is_ours(site, "plain"):
        return kernel
    return kernel._replace(run=site.entries.linear, constants=(None,), on_torch=False)


def side_by_side(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """What `torch.cat` would give, if the parts already lie so in one buffer."""
    first, total = parts[0], 0
    if is_batched(first):
        return None
    storage, strides, offset = first.untyped_storage(), first.stride(), first.storage_offset()
    for x in parts:
        follows = x.stride() == strides and x.storage_offset() == offset + total * strides[axis]
        if not (follows and x.untyped_storage() is storage):
            return None
        total += x.shape[axis]
    shape = [*first.shape]
    shape[axis] = total
    return first.as_strided(shape, strides)


def _joined(w_q: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
    """Autocast's copies of the weights lie end to end, and so do those of the biases."""
    return w_q.as_strided(
        (w_q.shape[0] + w_k.shape[0] + w_v.shape[0], *w_q.shape[1:]), w_q.stride()
    )


def _one_product(x: Tensor, w_q: Any, b_q: Any, w_k: Any, b_k: Any, w_v: Any, b_v: Any) -> Any:
    """The fourth result is the one weight, which may lie apart again once it has been saved."""
    weight, bias = _joined(w_q, w_k, w_v), None if b_q is None else _joined(b_q, b_k, b_v)
    sizes = (w_q.shape[0], w_k.shape[0], w_v.shape[0])
    return *_torch_linear(x, weight, bias).split_with_sizes(sizes, -1), weight


def _qkv_gradients(site: Site) -> Callable[..., Sequence[Tensor | None]]:
    product, needs, dtypes = _product(site), site.needs, site.gradient_dtypes
    for_weights = needs.pick("w_query", "w_key", "w_value")
    sums_dtype = next(filter(None, dtypes and dtypes.pick("b_query", "b_key", "b_value")), None)
    joins = site.joins_gradients and len(set(for_weights)) == 1

    def backward(x: Any, w_q: Tensor, w_k: Tensor, w_v: Tensor, one: Any, *grads: Tensor) -> Any:
        """A fourth gradient is what the input has been given so far."""
        weights, (grad_q, grad_k, grad_v, *held) = (w_q, w_k, w_v), grads
        parts = [as_rows(grad_q), as_rows(grad_k), as_rows(grad_v)]
        if (whole := side_by_side(parts, 1) if joins else None) is None:
            return qkv_gradients(
                product, needs, dtypes, x, weights, (grad_q, grad_k, grad_v), *held
            )
        sizes = (w_q.shape[0], w_k.shape[0], w_v.shape[0])
        own: Sequence[Tensor | None] = (None,) * 3
        sums = whole.sum(0, dtype=sums_dtype).split_with_sizes(sizes) if sums_dtype else own
        if all(for_weights):
            own = product(whole.T, as_rows(x).T, None, dtypes.w_query).split_with_sizes(sizes)
        total: Any = as_rows(held[0]) if held and held[0] is not None else None
        if needs.x:
            for grad, weight in zip(parts, weights, strict=True) if one is None else [(whole, one)]:
                total = product(grad, weight.T, total, dtypes.x)
            total = total.view(*grad_q.shape[:-1], w_q.shape[1])
        return total, own[0], sums[0], own[1], sums[1], own[2], sums[2]

    return backward


def qkv(op: steps.Qkv, site: Site) -> Kernel:
    is_ours, is_one = _is_ours(site, "qkv"), site.has_adjacent_weights
    apart = site.entries.qkv if is_ours else three_products

    def with_one(x: Tensor, *layers: Any) -> Any:
        return *apart(x, *layers), _joined(*layers[::2]) if site.entries is BARE else None

    run = apart if not is_one else with_one if is_ours or site.entries is not BARE else _one_product
    x = "x" if any(site.needs.pick("w_query", "w_key", "w_value")) else None
    saves = (x, "w_query", "w_key", "w_value", "one" if is_one else None)
    extras, backward = ("one",) * is_one, _qkv_gradients(site)
    return Kernel(run, extras=extras, backward=backward, saves=saves, on_torch=not is_ours)


def add_product(op: steps.AddProduct, site: Site) -> Kernel:
    entry, scale, product = site.entries.linear, op.scale, _product(site)
    needs = (site.needs.x, site.needs.weight, False)

    def backward(x: Tensor | None, weight: Tensor, grad: Tensor) -> Sequence[Tensor | None]:
        """The two gradients are as thin as the adapter, so it is they that are scaled."""
        grads = projection_gradients(product, needs, (None,) * 3, x, weight, grad)[:2]
        return grad, *(y if y is None or scale == 1 else y * scale for y in grads)

    saves = ("x" if site.needs.weight else None, "weight")
    if not _is_ours(site, "plain"):
        run = steps.AddProduct(scale, in_place="start" in site.spent)
        return Kernel(run, backward=backward, saves=saves, on_torch=True)
    ours = lambda start, x, weight: entry(x if scale == 1 else x * scale, weight, None, start)  # noqa: E731
    return Kernel(ours, backward=backward, saves=saves)


def _feed_forward_on_torch(op: steps.FeedForward, site: Site) -> Kernel:
    # cuBLAS adds either a bias or a matrix, and the second only where that lies.
    dtypes, added = site.dtypes, steps.AddProduct(1.0, in_place=True)
    fits = "residual" in site.spent and dtypes.b_out is None and dtypes.residual == dtypes.x
    if not fits:
        return Kernel(with_torch, (None, op.activation, 0.0, False), on_torch=True)

    def run(*operands: Any) -> Tensor:
        x, w_in, b_in, w_gate, b_gate, w_out, _, residual = operands
        return added(residual, hidden_layer(x, w_in, b_in, w_gate, b_gate, op.activation), w_out)

    return Kernel(run, on_torch=True)


def feed_forward(op: steps.FeedForward, site: Site) -> Kernel:
    setting, entry, in_node = site.setting, site.entries.feed_forward, site.entries is BARE
    x = site.stand_in("x", setting.batch * setting.queries, site.width)
    others = [site.stand_in(name, 1) for name in op.input_names if name != "x"]
    constants = (op.activation, op.dropout_p, setting.training)
    call = arguments.FeedForward._make([x, *others, None, *constants])
    call = call._replace(keep_products=setting.routes_as_training)
    if feed_forward_route(call) != "native":
        return general_kernel(op, True) if op.dropout_p else _feed_forward_on_torch(op, site)
    adds_after = call.residual is not None and not takes_residual(call)

    def wrapped(*operands: Any) -> tuple[Tensor, Tensor]:
        *tensors, residual, seed, activation, dropout_p, training = operands
        inside = None if adds_after else residual
        keep = training and (in_node or gradients.are_needed(*tensors, inside))
        out, products = entry(*tensors, inside, seed, activation, dropout_p, keep)
        return out + residual if adds_after else out, products

    run = entry if in_node and not adds_after else wrapped
    known = (_product(site), op.activation, site.needs, site.gradient_dtypes)
    backward = functools.partial(from_kernel, bare("feed_forward_backward"), *known)
    kept = "x" if site.needs.w_in or site.needs.w_gate else None
    saves = ("products", kept, "w_in", "w_gate", "w_out", "seed", "dropout_p")
    return Kernel(run, constants, ("products",), takes_seed=True, backward=backward, saves=saves)
