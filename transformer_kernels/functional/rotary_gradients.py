"""Autograd for rotary embedding. It is linear, so only a norm before it needs the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.arguments import Rotary
from ..backends.checks import DTYPE_NAMES
from ..reference.rotary import normalised, rotate, turned
from . import gradients


def _normalised(call: Rotary, x: Tensor, weight: Tensor | None) -> Tensor:
    return normalised(x, weight, call.eps, call.weight_offset, call.round_first)


def with_reference(call: Rotary, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
    def turn(x: Tensor, weight: Tensor | None) -> Tensor:
        wide = _normalised(call, x, weight)
        wide = wide if dtype is None else wide.to(torch.promote_types(wide.dtype, dtype))
        out = rotate(wide, call.cos.unsqueeze(2), call.sin.unsqueeze(2), call.interleaved)
        return out.to(x.dtype if dtype is None else dtype)

    key = None if call.key is None else turn(call.key, call.key_weight)
    return turn(call.query, call.query_weight), key


def _save(ctx: Any, call: Rotary, output: tuple[Tensor, Tensor]) -> None:
    needs = gradients.needs_of(ctx, Rotary)
    learns_tables = needs.cos or needs.sin
    is_learned = (
        needs.query or needs.query_weight or learns_tables,
        call.key is not None and (needs.key or needs.key_weight or learns_tables),
    )
    ctx.mark_non_differentiable(*(x for x, y in zip(output, is_learned, strict=True) if not y))
    ctx.input_dtype, ctx.query_shape = call.query.dtype, call.query.shape
    query: Any = call.query if learns_tables or call.query_weight is not None else None
    key = call.key if learns_tables or call.key_weight is not None else None
    gradients.save_call(ctx, call._replace(query=query, key=key))


def _table_gradients(call: Rotary, grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Learned tables are rare, so torch does this."""
    wide, width = torch.promote_types(call.cos.dtype, torch.float32), call.cos.shape[-1]
    for_cos, for_sin = [], []
    operands = ((call.query, call.query_weight), (call.key, call.key_weight))
    for (input, weight), given in zip(operands, grads, strict=True):
        if input is not None and given is not None:
            x, grad = (y[..., :width].to(wide) for y in (_normalised(call, input, weight), given))
            for_cos.append(grad * x)
            for_sin.append(grad * turned(x, call.interleaved))
    return [torch.cat(x, dim=2).sum(2).sum_to_size(call.cos.shape) for x in (for_cos, for_sin)]


def _differentiable(call: Rotary, grad_query: Tensor, grad_key: Tensor | None) -> Sequence[Any]:
    def or_zeros(x: Tensor | None, grad: Tensor | None) -> Tensor | None:
        """An input that was not saved has no effect on the gradients."""
        return x if x is not None or grad is None else torch.zeros_like(grad).requires_grad_()

    def plain(*tensors: Any) -> tuple[Tensor, ...]:
        results = with_reference(call._replace(**dict(zip(Rotary._fields, tensors, strict=False))))
        return tuple(x for x in results if x is not None)

    key = None if grad_key is None else or_zeros(call.key, grad_key)
    inputs = (or_zeros(call.query, grad_query), key, call.cos, call.sin)
    grads = [x for x in (grad_query, grad_key) if x is not None]
    return gradients.through(plain, (*inputs, call.query_weight, call.key_weight), *grads)


def from_kernel(
    kernel: gradients.Op, options: tuple[Any, ...], query: Any, key: Any, cos: Tensor, sin: Tensor,
    query_weight: Any, key_weight: Any, grad_query: Tensor, grad_key: Tensor | None,
    grad_value: Tensor | None = None,
) -> Sequence[Tensor | None]:  # fmt: skip
    """The gradients of the op's tensors, with None for the tables'. `options` end the kernel's.

    Last comes a copy of `grad_value`, which lies beside the query's and the key's.
    """
    batch, length, queries, dim = grad_query.shape
    values = None if grad_value is None else grad_value.reshape(batch, length, -1, dim)
    heads, weights = kernel(
        grad_query, grad_key, values, query, key, cos, sin, query_weight, key_weight, *options
    )
    keys = 0 if grad_key is None else grad_key.shape[2]
    sizes = (queries, keys, heads.shape[2] - queries - keys)
    grad_query, grad_key, values = heads.split_with_sizes(sizes, 2)
    for_weights = (None, None) if query_weight is key_weight is None else weights.unbind()
    grad_value = None if grad_value is None else values.reshape(batch, length, -1)
    return grad_query, grad_key, None, None, *for_weights, grad_value


def _backward(ctx: Any, grad_query: Tensor | None, grad_key: Tensor | None) -> Sequence[Any]:
    call, _ = gradients.saved_call(ctx)
    if grad_query is None:
        assert grad_key is not None
        grad_query, reaches_query = grad_key.new_zeros(()).expand(ctx.query_shape), False
    else:
        reaches_query = True
    if gradients.is_differentiated_again():
        return _differentiable(call, grad_query, grad_key)
    key_weight = None if grad_key is None else call.key_weight
    query = None if call.query_weight is None else call.query
    key = None if key_weight is None else call.key
    options = (call.eps, call.weight_offset, call.interleaved, DTYPE_NAMES[ctx.input_dtype])
    with gradients.untracked_views():
        for_query, for_key, _, _, for_query_weight, for_key_weight, _ = from_kernel(
            rotary_backward, options, query, key, call.cos, call.sin, call.query_weight,
            key_weight, grad_query, grad_key,
        )  # fmt: skip
    needs = gradients.needs_of(ctx, Rotary)
    tables = (
        _table_gradients(call, (grad_query, grad_key)) if needs.cos or needs.sin else [None] * 2
    )
    return (
        for_query if reaches_query else None,
        None if grad_key is None else for_key,
        *tables,
        for_query_weight if reaches_query else None,
        None if key_weight is None else for_key_weight,
    )


rotary_forward = gradients.register("rotary_forward", _save, _backward)
rotary_backward = gradients.refuse("rotary_backward")
