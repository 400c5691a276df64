"""Autograd for dense and packed attention. Of the scores it saves two floats a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import gradients
from .attention_options import Options


def seen_keys(attn_mask: Tensor) -> Tensor:
    """Keys that no query sees are padding: the kernels skip them and never read their garbage."""
    return attn_mask.view(torch.uint8).amax(dim=2, keepdim=True) != 0


def with_kernel(*args: Any) -> Tensor:
    """Takes the op's seven tensors, then the Options."""
    query, key, value, bias, attn_mask, key_mask, seed, options = args
    if attn_mask is not None and attn_mask.shape[2] > 0:
        seen = seen_keys(attn_mask)
        key_mask = seen if key_mask is None else seen & key_mask
    return attention_forward(query, key, value, bias, attn_mask, key_mask, seed, *options)[0]


def with_reference(*args: Any) -> Tensor:
    """Takes the dense op's seven tensors, then the Options."""
    query, key, value, bias, attn_mask, key_mask, seed, options = args
    extras = {"key_mask": key_mask, "bias": bias, "seed": seed}
    return reference.attention(query, key, value, attn_mask, **extras, **options.as_keywords())


def packed_with_kernel(*args: Any) -> Tensor:
    """Takes the op's six tensors and two lengths, then the Options."""
    return packed_attention_forward(*args[:-1], *args[-1])[0]


def packed_with_reference(*args: Any) -> Tensor:
    """Takes the packed op's six tensors and two lengths, then the Options."""
    *tensors, seed, longest_q, longest_k, options = args
    positional = (*tensors, longest_q, longest_k)
    return reference.packed_attention(*positional, seed=seed, **options.as_keywords())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor], tensors: int) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.scalars = inputs[tensors:]


def _dense(ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    saved = ctx.saved_tensors
    if not gradients.is_differentiated_again():
        needs = gradients.as_bits(ctx.needs_input_grad)
        return attention_backward(grad_out, *saved, *ctx.scalars, needs)
    rest = (*saved[6:], Options(*ctx.scalars))
    return gradients.through(lambda *x: with_reference(*x, *rest), saved[2:6], grad_out)


def _packed(ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    saved = ctx.saved_tensors
    if not gradients.is_differentiated_again():
        needs = gradients.as_bits(ctx.needs_input_grad)
        return packed_attention_backward(grad_out, *saved, *ctx.scalars, needs)
    rest = (*saved[5:], *ctx.scalars[:2], Options(*ctx.scalars[2:]))
    return gradients.through(lambda *x: packed_with_reference(*x, *rest), saved[2:5], grad_out)


attention_forward = gradients.register(
    "attention_forward", lambda ctx, x, out: _save(ctx, x, out, 7), _dense
)
packed_attention_forward = gradients.register(
    "packed_attention_forward", lambda ctx, x, out: _save(ctx, x, out, 6), _packed
)
attention_backward = gradients.refuse("attention_backward")
packed_attention_backward = gradients.refuse("packed_attention_backward")
