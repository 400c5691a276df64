"""Autograd for dense and packed attention. Of the scores it saves two floats a row."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import checks, ops
from ..backends.arguments import Attention, PackedAttention
from . import gradients
from .attention_options import options_in


def summarised(
    attn_mask: Tensor, key_mask: Tensor | None, queries: int, keys: int
) -> tuple[Tensor | None, Tensor | None]:
    """The op's `mask_blocks` and `key_mask`. Keys that no query sees may hold garbage."""
    if queries == 0:
        return None, key_mask
    if queries <= checks.DECODE_QUERIES:
        blocks, seen = None, attn_mask.view(torch.uint8).amax(dim=2, keepdim=True) != 0
    else:
        blocks, seen = ops.summarise_mask(attn_mask.expand(-1, -1, queries, keys))
    return blocks, seen if key_mask is None else seen & key_mask


def with_kernel(call: Attention | PackedAttention) -> Tensor:
    if isinstance(call, PackedAttention):
        return packed_attention_forward(*call)[0]
    if call.attn_mask is not None:
        lengths = (call.query.shape[2], call.key.shape[2])
        blocks, key_mask = summarised(call.attn_mask, call.key_mask, *lengths)
        call = call._replace(mask_blocks=blocks, key_mask=key_mask)
    return attention_forward(*call)[0]


def with_reference(call: Attention | PackedAttention, source: Any = reference) -> Tensor:
    """`source` is a module with `tk.reference`'s functions."""
    heads = (call.query, call.key, call.value)
    keywords = {"bias": call.bias, "alibi_slopes": call.alibi_slopes, "seed": call.seed}
    keywords.update(options_in(call).as_keywords(), sinks=call.sinks)
    if isinstance(call, PackedAttention):
        offsets = (call.cu_seqlens_q, call.cu_seqlens_k, call.max_seqlen_q, call.max_seqlen_k)
        return source.packed_attention(*heads, *offsets, **keywords)
    return source.attention(*heads, call.attn_mask, key_mask=call.key_mask, **keywords)


def _save(ctx: Any, call: Attention | PackedAttention, output: tuple[Tensor, Tensor]) -> None:
    if call.alibi_slopes is not None and call.alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes gets no gradient from the op: give learned ones as a bias")
    ctx.mark_non_differentiable(output[1])
    gradients.save_call(ctx, call, *output)


def folded_scale(call: Any) -> float:
    """What a row's saved maximum lacks: the kernels leave a plain score unscaled."""
    is_plain = call.bias is call.alibi_slopes is None and not call.softcap
    return call.scale if is_plain and call.scale > 0 else 1.0


def sink_gradient(
    grad_out: Tensor, out: Tensor, stats: Tensor, sinks: Tensor, folded_scale: float
) -> Tensor:
    """A sink has no value, so all the weight that it gains is lost to its row's output."""
    dots = (grad_out.float() * out).sum(-1)
    top, inverse = stats.unbind(-2)
    # The maximum counts the sink, so only a rounding could make this positive.
    exponent = ((sinks.float()[:, None] / folded_scale - top) * folded_scale).clamp(max=0)
    weights = exponent.exp() * inverse
    grads = weights * dots.T if out.dim() == 3 else (weights * dots).sum(0)
    return -grads.sum(-1).to(sinks.dtype)


def _backward(op: gradients.Op, ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    call, (out, stats) = gradients.saved_call(ctx)
    if gradients.is_differentiated_again():
        learned = call[: call._fields.index("sinks") + 1]

        def plain(*tensors: Any) -> Tensor:
            return with_reference(call._make([*tensors, *call[len(tensors) :]]))

        return gradients.through(plain, learned, grad_out)
    needs = gradients.as_bits(ctx.needs_input_grad[:4])
    grads = op(grad_out, out, stats, *call, needs, False) if needs else [None] * 4
    if call.sinks is None or not gradients.needs_of(ctx, type(call)).sinks:
        return grads
    return *grads, None, sink_gradient(grad_out, out, stats, call.sinks, folded_scale(call))


attention_forward, packed_attention_forward = (
    gradients.register(
        f"{kind}_forward", _save, functools.partial(_backward, gradients.refuse(f"{kind}_backward"))
    )
    for kind in ("attention", "packed_attention")
)
