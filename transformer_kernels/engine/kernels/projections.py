"""The straight calls of the steps that are matrix products, and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as _torch_linear

from ...backends import arguments
from ...backends.torch_private import is_batched
from ...functional import feed_forward_gradients, gradients, products
from ...functional.feed_forward import route_of as feed_forward_route
from ...functional.feed_forward import takes_residual
from ...functional.linear import route_of as linear_route
from ...functional.products import as_rows, projection_gradients
from ...reference.feed_forward import ACTIVATIONS
from ..ir import steps
from .site import BARE, Kernel, Site, bare

_product_into = bare("product_into")


def _is_ours(site: Site, kind: str, index: int = 0) -> bool:
    tokens = site.setting.batch * site.setting.queries
    return linear_route(kind, (site.stand_in(index, tokens, site.width),)) == "native"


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
    kernel = Kernel(_torch_linear, backward=backward, saves=(0, 1), differentiates=3, on_torch=True)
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


def _three_products(x: Tensor, w_q: Any, b_q: Any, w_k: Any, b_k: Any, w_v: Any, b_v: Any) -> Any:
    return _torch_linear(x, w_q, b_q), _torch_linear(x, w_k, b_k), _torch_linear(x, w_v, b_v)


def _one_product(x: Tensor, w_q: Any, b_q: Any, w_k: Any, b_k: Any, w_v: Any, b_v: Any) -> Any:
    """Autocast's copies of the weights lie end to end, and so do those of the biases."""
    sizes, features = (w_q.shape[0], w_k.shape[0], w_v.shape[0]), w_q.shape[1]
    weight = w_q.as_strided((sum(sizes), features), (features, 1))
    bias = None if b_q is None else b_q.as_strided((sum(sizes),), (1,))
    return _torch_linear(x, weight, bias).split_with_sizes(sizes, -1)


def _qkv_gradients(site: Site) -> Callable[..., Sequence[Tensor | None]]:
    product, needs, dtypes = _product(site), site.needs, site.gradient_dtypes

    def backward(
        input: Tensor,
        w_query: Tensor,
        w_key: Tensor,
        w_value: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        held: Tensor | None = None,
    ) -> Sequence[Tensor | None]:
        weights, rows = (w_query, w_key, w_value), as_rows(input)
        parts = [as_rows(grad_query), as_rows(grad_key), as_rows(grad_value)]
        whole = side_by_side(parts, 1) if site.joins_gradients else None
        grads: list[Any] = [None] * 7
        if whole is None:
            for index, (grad, weight) in enumerate(zip(parts, weights, strict=True)):
                own = (False, True, needs[2 + 2 * index])
                _, grads[1 + 2 * index], grads[2 + 2 * index] = projection_gradients(
                    product, own, (None, dtypes[1], dtypes[1]), rows, weight, grad
                )
        else:
            sizes = (w_query.shape[0], w_key.shape[0], w_value.shape[0])
            grads[1::2] = product(whole.T, rows.T, None, dtypes[1]).split_with_sizes(sizes)
            if any(needs[2::2]):
                grads[2::2] = whole.sum(0, dtype=dtypes[1]).split_with_sizes(sizes)
        one = side_by_side(weights, 0) if whole is not None and site.has_adjacent_weights else None
        pairs: Any = zip(parts, weights, strict=True) if one is None else [(whole, one)]
        total: Any = None if held is None else as_rows(held)
        for grad, weight in pairs:
            total = product(grad, weight.T, total, dtypes[0])
        grads[0] = total.view(input.shape)
        return grads

    return backward


def qkv(op: steps.Qkv, site: Site) -> Kernel:
    is_ours = _is_ours(site, "qkv")
    is_one = site.has_adjacent_weights and site.entries is BARE
    return Kernel(
        site.entries.qkv if is_ours else _one_product if is_one else _three_products,
        backward=_qkv_gradients(site),
        saves=(0, 1, 3, 5),
        differentiates=7,
        on_torch=not is_ours,
    )


def _added_on_torch(scale: float, may_overwrite: bool) -> Callable[..., Tensor]:
    """Out of place, `addmm` copies `start` first."""

    def run(start: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        rows, x = start.reshape(-1, start.shape[-1]), x.reshape(-1, x.shape[-1])
        if may_overwrite and weight.dtype is start.dtype:
            return rows.addmm_(x, weight.T, alpha=scale).view(start.shape)
        return torch.addmm(rows, x, weight.T, alpha=scale).view(start.shape)

    return run


def add_product(op: steps.AddProduct, site: Site) -> Kernel:
    if not _is_ours(site, "plain", index=1):
        return Kernel(_added_on_torch(op.scale, site.is_last_reader[0]), on_torch=True)
    entry, scale = site.entries.linear, op.scale
    return Kernel(
        lambda start, x, weight: entry(x if scale == 1 else x * scale, weight, None, start)
    )


def _feed_forward_on_torch(op: steps.FeedForward, site: Site) -> Callable[..., Tensor]:
    activate, dtypes = ACTIVATIONS[op.activation], site.dtypes
    # cuBLAS adds either a bias or a matrix, and the second only where that lies.
    in_product = site.is_last_reader[7] and dtypes[6] is None and dtypes[7] == dtypes[0]
    added = _added_on_torch(1.0, may_overwrite=True)

    def run(
        x: Tensor,
        w_in: Any,
        b_in: Any,
        w_gate: Any,
        b_gate: Any,
        w_out: Any,
        b_out: Any,
        residual: Any,
    ) -> Tensor:
        if w_gate is None:
            hidden = activate(_torch_linear(x, w_in, b_in))
        else:
            hidden = activate(_torch_linear(x, w_gate, b_gate)) * _torch_linear(x, w_in, b_in)
        if in_product:
            return added(residual, hidden, w_out)
        out = _torch_linear(hidden, w_out, b_out)
        return out if residual is None else out + residual

    return run


def feed_forward(op: steps.FeedForward, site: Site) -> Kernel:
    activation, rate, setting = op.activation, op.dropout_p, site.setting
    x = site.stand_in(0, setting.batch * setting.queries, site.width)
    others = [site.stand_in(index, 1) for index in range(1, 8)]
    call = arguments.FeedForward._make([x, *others, None, activation, rate, setting.training])
    if feed_forward_route(call) != "native":
        return Kernel(op if rate else _feed_forward_on_torch(op, site), on_torch=True)
    backward = functools.partial(
        feed_forward_gradients.from_kernel, bare("feed_forward_backward"), _product(site),
        activation, rate, site.needs, site.gradient_dtypes,
    )  # fmt: skip
    entry = site.entries.feed_forward
    kernel = Kernel(
        entry,
        constants=(activation, rate, setting.training),
        extras=1,
        takes_seed=True,
        backward=backward,
        saves=(10, 0, 1, 3, 5, 8),
        differentiates=8,
    )
    adds_after = call.residual is not None and not takes_residual(call)
    if site.entries is BARE and not adds_after:
        return kernel
    in_node = site.entries is BARE

    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        *tensors, residual, seed = operands
        inside = None if adds_after else residual
        keep = setting.training and (in_node or gradients.are_needed(*tensors, inside))
        out, kept = entry(*tensors, inside, seed, activation, rate, keep)
        return out + residual if adds_after else out, kept

    return kernel._replace(run=run, constants=())
