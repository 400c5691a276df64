"""Autograd for rotary embedding. It is linear, so the backward pass is the same op, transposed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.rotary import turned
from . import gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, ctx.interleaved, ctx.transposed = inputs
    if key is None:
        ctx.mark_non_differentiable(output[1])
    learns_tables = any(ctx.needs_input_grad[2:4])
    ctx.save_for_backward(cos, sin, *((query, key) if learns_tables else (None, None)))


def _table_gradients(ctx: Any, cos: Tensor, pairs: Sequence[tuple[Any, Any]]) -> list[Tensor]:
    """From each input and its result's gradient. Learned tables are rare, so torch does this."""
    wide, width = torch.promote_types(cos.dtype, torch.float32), cos.shape[-1]
    for_cos, for_sin = [], []
    for pair in pairs:
        x, grad = (y[..., :width].to(wide) for y in (pair[::-1] if ctx.transposed else pair))
        for_cos.append(grad * x)
        for_sin.append(grad * turned(x, ctx.interleaved))
    return [torch.cat(parts, dim=2).sum(2).sum_to_size(cos.shape) for parts in (for_cos, for_sin)]


def _backward(ctx: Any, grad_query: Tensor | None, grad_key: Tensor | None) -> Sequence[Any]:
    cos, sin, query, key = ctx.saved_tensors
    options = (cos, sin, ctx.interleaved, not ctx.transposed)
    if grad_query is None:
        grads = [None, rotary_forward(grad_key, None, *options)[0]]
    else:
        grads = list(rotary_forward(grad_query, grad_key, *options))
        grads[1] = None if grad_key is None else grads[1]
    if query is None:
        return grads
    pairs = [(x, grad) for x, grad in ((query, grad_query), (key, grad_key)) if grad is not None]
    return *grads, *_table_gradients(ctx, cos, pairs)


rotary_forward = gradients.register("rotary_forward", _save, _backward)
