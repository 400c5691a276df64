"""The two fused ops of a step of generation. Their arguments are those of csrc/ops.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attention
from .feed_forward import hidden_layer
from .norm import normalise
from .rotary import rotary, write_to_cache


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


def decode_attention(call: Any) -> Tensor:
    query, key = (None if x is None else x.transpose(1, 2) for x in (call.query, call.key))
    assert query is not None
    if call.cos is not None:
        names = ("query_weight", "key_weight", "eps", "weight_offset", "round_first")
        turned = rotary(query, call.cos, call.sin, key=key, **{x: getattr(call, x) for x in names})
        query, key = turned if isinstance(turned, tuple) else (turned, None)
    keys, values = call.cached_keys, call.cached_values
    slots = keys.shape[2]
    seen = torch.ones(len(keys), slots, dtype=torch.bool, device=keys.device)
    if key is not None:
        write_to_cache(key, call.value.transpose(1, 2), keys, values, call.position % slots)
        seen &= torch.arange(slots, device=keys.device) <= call.position
    if call.key_mask is not None:
        seen &= call.key_mask[:, 0, 0]
    out = attention(
        query, keys, values, scale=call.scale, enable_gqa=True, key_mask=seen, bias=call.bias,
        softcap=call.softcap or None,
    )  # fmt: skip
    return out.transpose(1, 2).flatten(2)
