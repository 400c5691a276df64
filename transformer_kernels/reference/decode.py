"""The two fused ops of a step of generation. Their arguments are those of csrc/ops.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attention
from .feed_forward import hidden_layer
from .norm import normalise
from .rotary import normalised, rotate


def decode_linear(call: Any) -> tuple[Tensor, Tensor]:
    """The result, and the residual stream."""
    x, total = call.input, None
    options = (call.eps, call.norm == "rms", call.weight_offset, call.round_first)
    if call.branch_residual is not None:
        x = total = call.branch_residual + normalise(x, 1, call.branch_weight, None, *options)
    if call.norm:
        x = normalise(x, 1, call.norm_weight, call.norm_bias, *options)
    first, second = (call.w_first, call.b_first), (call.w_second, call.b_second)
    if call.activation:
        out = hidden_layer(x, *first, *second, call.activation)
    else:
        layers = (first, second, (call.w_third, call.b_third))
        out = torch.cat([F.linear(x, *layer) for layer in layers if layer[0] is not None], dim=-1)
    return out if call.residual is None else out + call.residual, x if total is None else total


def _turned(call: Any, heads: Tensor, weight: Tensor | None) -> Tensor:
    """From `[batch, 1, heads, dim]` to `[batch, heads, 1, dim]`."""
    heads, start = heads.transpose(1, 2), call.rotary_start
    if call.cos is None:
        return heads
    wide = normalised(heads, weight, call.eps, call.weight_offset, call.round_first)
    rest = rotate(wide[..., start:], call.cos[:, None], call.sin[:, None], call.interleaved)
    return torch.cat([wide[..., :start], rest], dim=-1).to(heads.dtype)


def decode_attention(call: Any) -> Tensor:
    keys, values = call.cached_keys, call.cached_values
    slots = keys.shape[2]
    seen = torch.ones(len(keys), slots, dtype=torch.bool, device=keys.device)
    if call.key is not None:
        key, slot = _turned(call, call.key, call.key_weight), (call.position % slots).view(1)
        keys.index_copy_(2, slot, key)
        if call.value is None:
            values = keys[..., : values.shape[3]]
        else:
            values.index_copy_(2, slot, call.value.transpose(1, 2))
    if call.position is not None:
        seen &= torch.arange(slots, device=keys.device) <= call.position
    if call.key_mask is not None:
        seen &= call.key_mask[:, 0, 0]
    out = attention(
        _turned(call, call.query, call.query_weight), keys, values, scale=call.scale,
        enable_gqa=True, key_mask=seen, bias=call.bias, softcap=call.softcap or None,
        sinks=call.sinks,
    )  # fmt: skip
    return out.transpose(1, 2).flatten(2)
