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
from .sdpa import spread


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


def _against_sinks(
    grad_out: Tensor, out: Tensor, stats: Tensor, sinks: Tensor, folded_scale: float
) -> Tensor:
    """`[batch, heads, queries]` or `[heads, tokens]`: the gradient of raising all of a row's keys.

    A sink has no value, so the weight that it loses to them scales up the row's output.
    """
    # The rows' gradients mostly cancel in their sum, which leaves the roundings of each behind.
    wide = torch.float64 if out.dtype == torch.float32 else torch.float32
    dots = (grad_out.float() * out).sum(-1, dtype=wide)
    top, inverse = stats.to(wide).unbind(-2)
    # The maximum counts the sink, as the kernels rounded it. So a sink that is the maximum gets 0.
    exponent = ((sinks.float()[:, None] / folded_scale - top) * folded_scale).clamp(max=0)
    return exponent.exp() * inverse * (dots.T if out.dim() == 3 else dots)


def sink_gradient(
    grad_out: Tensor, out: Tensor, stats: Tensor, sinks: Tensor, folded_scale: float
) -> Tensor:
    rows = _against_sinks(grad_out, out, stats, sinks, folded_scale)
    return -rows.sum(-1).sum_to_size(sinks.shape).to(sinks.dtype)


def _row_bias_gradient(call: Any, grad_out: Tensor, out: Tensor, stats: Tensor) -> Tensor:
    """Of a bias that is the same for every key. The ops give zeros, as it is with no sink."""
    rows = _against_sinks(grad_out, out, stats, call.sinks, 1.0).unsqueeze(-1)
    if isinstance(call, PackedAttention):
        rows = spread(rows.transpose(0, 1), call.cu_seqlens_q, call.max_seqlen_q)
    return rows.sum_to_size(call.bias.shape)


def _backward(op: gradients.Op, ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    call, (out, stats) = gradients.saved_call(ctx)
    if gradients.is_differentiated_again():
        learned = call[: call._fields.index("sinks") + 1]

        def plain(*tensors: Any) -> Tensor:
            return with_reference(call._make([*tensors, *call[len(tensors) :]]))

        return gradients.through(plain, learned, grad_out)
    needs, bits = gradients.needs_of(ctx, type(call)), gradients.as_bits(ctx.needs_input_grad[:4])
    *heads, grad_bias = op(grad_out, out, stats, *call, bits, False) if bits else [None] * 4
    if call.sinks is not None and needs.bias and call.bias.shape[3] == 1 and out.numel():
        grad_bias = _row_bias_gradient(call, grad_out, out, stats)
    if not needs.sinks:
        return *heads, grad_bias
    grad_sinks = sink_gradient(grad_out, out, stats, call.sinks, folded_scale(call))
    return *heads, grad_bias, None, grad_sinks


attention_forward, packed_attention_forward = (
    gradients.register(
        f"{kind}_forward", _save, functools.partial(_backward, gradients.refuse(f"{kind}_backward"))
    )
    for kind in ("attention", "packed_attention")
)
