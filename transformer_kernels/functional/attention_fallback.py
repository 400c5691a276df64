"""The attention ops for fallbacks.py. They hold the scores of a few queries at a time.

SDPA cannot serve here: the other pass may run on our kernel, which needs our row statistics and our
dropout mask.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Attention, AttentionBackward
from ..reference.dropout import drop_planes
from .attention_gradients import folded_scale
from .sdpa import gathered, spread

_SCORES_AT_ONCE = 1 << 24


class _Block(NamedTuple):
    """Of some queries, in float32. Each query head has its own copy of the keys and values."""

    rows: slice
    key: Tensor
    value: Tensor
    slopes: Tensor | float  # of the scores with respect to the products
    weights: Tensor
    top: Tensor  # each row's largest score
    inverse: Tensor  # of the row's sum of exponentials


def _of_rows(x: Tensor, rows: slice) -> Tensor:
    return x if x.shape[2] == 1 else x[:, :, rows]


def _blocks(call: Any, shift: Tensor | int | None) -> Iterator[_Block]:
    """Query i stands at key i + `shift`, which only a packed batch gives."""
    (batch, heads, queries, _), keys = call.query.shape, call.key.shape[2]
    shift = (keys - queries) * call.bottom_right if shift is None else shift
    group, device = heads // max(call.key.shape[1], 1), call.query.device
    all_keys, all_values = (x.float().repeat_interleave(group, 1) for x in (call.key, call.value))
    step = max(_SCORES_AT_ONCE // max(batch * heads * keys, 1), 1)
    for first in range(0, queries if keys else 0, step):
        rows = slice(first, min(first + step, queries))
        position = torch.arange(rows.start, rows.stop, device=device).unsqueeze(1) + shift
        ahead = torch.arange(keys, device=device) - position
        visible = ((ahead >= -call.left) | (call.left < 0)) & (
            (ahead <= call.right) | (call.right < 0)
        )
        for mask in (call.attn_mask, call.key_mask):
            visible = visible if mask is None else visible & _of_rows(mask, rows)
        # A key that no query sees may hold anything.
        seen = visible.any(-2).unsqueeze(-1)
        key, value = torch.where(seen, all_keys, 0), torch.where(seen, all_values, 0)

        scores, slopes = call.query[:, :, rows].float() @ key.mT * call.scale, call.scale
        if call.softcap:
            bent = torch.tanh(scores / call.softcap)
            scores, slopes = bent * call.softcap, slopes * (1 - bent) * (1 + bent)
        if call.alibi_slopes is not None:
            scores -= call.alibi_slopes[..., None, None] * ahead.abs()
        if call.bias is not None:
            scores += _of_rows(call.bias, rows)
        top = scores.masked_fill_(~visible, -torch.inf).amax(-1, keepdim=True)
        sinks = None if call.sinks is None else call.sinks.float()[:, None, None]
        top = top if sinks is None else torch.maximum(top, sinks)
        is_empty = top == -torch.inf
        weights = scores.sub_(top.masked_fill_(is_empty, 0)).exp_()
        total = weights.sum(-1, keepdim=True)
        total = total if sinks is None else total + (sinks - top).exp()
        inverse = total.reciprocal_().masked_fill_(is_empty, 0)
        yield _Block(rows, key, value, slopes, weights.mul_(inverse), top, inverse)


def _dropped(x: Tensor, call: Any, block: _Block) -> Tensor:
    return drop_planes(x, call.dropout_p, call.seed, first_row=block.rows.start)


def forward(call: Any, shift: Tensor | int | None = None) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = call.query.shape
    out = call.query.new_zeros(batch, heads, queries, call.value.shape[3])
    stats = out.new_zeros(batch, heads, 2, queries, dtype=torch.float32)
    for block in _blocks(call, shift):
        out[:, :, block.rows] = _dropped(block.weights, call, block) @ block.value
        top = block.top / folded_scale(call)
        stats[..., block.rows] = torch.cat([top, block.inverse], dim=-1).mT
    return out, stats


def _gradients(call: Any, shift: Tensor | int | None = None) -> list[Any]:
    """Of the query, key, value and bias. It needs neither the saved output nor the statistics."""
    grads = [
        None if x is None else torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for x in (call.query, call.key, call.value, call.bias if call.needs & 0b1000 else None)
    ]
    grad_query, grad_key, grad_value, grad_bias = grads
    assert grad_query is not None and grad_key is not None and grad_value is not None

    def over_groups(x: Tensor) -> Tensor:
        return x.unflatten(1, (call.key.shape[1], -1)).sum(2)

    for block in _blocks(call, shift):
        query, grad = (x[:, :, block.rows].float() for x in (call.query, call.grad_out))
        grad_value += over_groups(_dropped(block.weights, call, block).mT @ grad)
        grad = _dropped(grad @ block.value.mT, call, block)
        grad = block.weights * (grad - (block.weights * grad).sum(-1, keepdim=True))
        # A bias that is the same for every key moves no weight.
        if grad_bias is not None and grad_bias.shape[3] > 1:
            own = _of_rows(grad_bias, block.rows)
            own += grad.sum_to_size(own.shape)
        grad *= block.slopes
        grad_query[:, :, block.rows] = grad @ block.key
        grad_key += over_groups(grad.mT @ query)
    return grads


def backward(call: AttentionBackward) -> list[Tensor | None]:
    *heads, grad_bias = _gradients(call)
    if call.joined:
        heads = [torch.cat(heads, dim=1).transpose(1, 2), None, None]
    return [*heads, grad_bias]


def _padded(call: Any, named: Any) -> tuple[Any, Tensor | int]:
    """A packed call as a dense one, and each sequence's shift."""
    fields = call._asdict() | {"mask_blocks": None}
    sides = (
        ("attn_mask", call.cu_seqlens_q, call.max_seqlen_q, ("query", "grad_out")),
        ("key_mask", call.cu_seqlens_k, call.max_seqlen_k, ("key", "value")),
    )
    for mask, starts, longest, names in sides:
        longest = min(longest, len(fields[names[0]]))
        fields[mask] = torch.arange(longest, device=starts.device) < starts.diff().view(-1, 1, 1, 1)
        fields |= {name: spread(fields[name], starts, longest) for name in names if name in fields}
    fields["attn_mask"] = fields["attn_mask"].mT
    if call.bias is not None:
        fields["bias"] = call.bias[:, :, : fields["query"].shape[2], : fields["key"].shape[2]]
    shifts = (call.cu_seqlens_k.diff() - call.cu_seqlens_q.diff()).view(-1, 1, 1, 1)
    return named._make(fields[name] for name in named._fields), shifts if call.bottom_right else 0


def packed_forward(call: Any) -> tuple[Tensor, Tensor]:
    starts, tokens = call.cu_seqlens_q, len(call.query)
    if not call.trusts_offsets:
        checks.offsets_on_device("q", starts, tokens, call.max_seqlen_q)
        checks.offsets_on_device("k", call.cu_seqlens_k, len(call.key), call.max_seqlen_k)
    out, stats = forward(*_padded(call, Attention))
    return gathered(out, starts, tokens), gathered(stats.mT, starts, tokens).permute(1, 2, 0)


def packed_backward(call: Any) -> list[Tensor | None]:
    *padded, grad_bias = _gradients(*_padded(call, AttentionBackward))
    starts = (call.cu_seqlens_q, call.cu_seqlens_k, call.cu_seqlens_k)
    heads: list[Any] = [*map(gathered, padded, starts, map(len, (call.query, call.key, call.key)))]
    if grad_bias is not None:
        rows, cols = (call.bias.shape[dim] - grad_bias.shape[dim] for dim in (2, 3))
        grad_bias = torch.nn.functional.pad(grad_bias, (0, cols, 0, rows))
    return [*([torch.cat(heads, dim=1), None, None] if call.joined else heads), grad_bias]
