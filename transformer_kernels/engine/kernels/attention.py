"""The straight call of attention: our kernels, or SDPA where that is the faster route."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...backends import arguments
from ...functional import routing, sdpa
from ...functional.attention import route_of as attention_route
from ...functional.attention_gradients import folded_scale, sink_gradient, summarised
from ...functional.attention_options import Options
from ...functional.packed_attention import route_of as packed_attention_route
from ..ir.steps import Attend
from .site import Kernel, Site, bare, general_kernel

_OF_HEADS, _OF_BIAS = 0b0111, 0b1000  # bits of the backward ops' `needs`


def attention_kernel(op: Attend, site: Site) -> Kernel:
    is_mixed = len({*site.dtypes.pick("query", "key", "value")} - {None}) > 1
    # Beside a sink, even a bias that is alike for all keys has a gradient, which the op leaves out.
    is_unusual = op.cuts_keys or is_mixed or (site.dtypes.sinks and site.needs.bias)
    route = "reference" if is_unusual else _route(op, site)
    if route == "native":
        return _native(op, site)
    is_plain = not (
        op.dropout_p or op.softcap or site.dtypes.sinks or (op.packed and site.dtypes.bias)
    )
    if route == "torch" and op.batch_first and is_plain:
        # Layers share a mask that has been merged, of which a recording knows nothing.
        has_mask = site.setting.mask != "dense" or op.cached or op.packed or site.dtypes.bias
        return Kernel(_on_sdpa(op), replays=not has_mask)
    return general_kernel(op, on_torch=True)


def _route(op: Attend, site: Site) -> routing.Route:
    batch, queries, kind = site.setting.batch, site.setting.queries, site.setting.mask
    options = Options(op.scale, -1, -1, False, op.dropout_p, op.softcap or 0.0)
    bias, sinks = site.stand_in("bias", 1, 1, 1, 1), site.stand_in("sinks", op.heads)
    heads = (op.heads, op.dim), (op.key_heads, op.dim), (op.key_heads, op.value_dim or op.dim)
    flags = torch.empty((), dtype=torch.bool, device=site.setting.device).expand(1, 1, 1, 1)
    if op.packed or (kind == "packed" and not op.cross and bias is None):
        operands = (site.stand_in("query", queries, *sizes) for sizes in heads)
        offsets = (flags, flags, None, queries, queries, True)
        packed = arguments.PackedAttention._make([*operands, bias, None, sinks, *offsets, *options])
        return packed_attention_route(packed)
    operands = (site.stand_in("query", batch, count, queries, dim) for count, dim in heads)
    attn_mask = flags if kind == "scored" and bias is None else None
    masks = (attn_mask, None, None if kind == "dense" else flags)
    call = arguments.Attention._make([*operands, bias, None, sinks, *masks, None, *options])
    return attention_route(call)


def _native(op: Attend, site: Site) -> Kernel:
    heads, key_heads, dim, scale = op.heads, op.key_heads, op.dim, op.scale
    batch_first, cached, cap = op.batch_first, op.cached, op.softcap or 0.0
    dense, packed = site.entries.attention, site.entries.packed_attention
    dense_backward, packed_backward = bare("attention_backward"), bare("packed_attention_backward")
    value_dim = op.value_dim or dim
    joined, widths = site.joins_gradients, (heads * dim, key_heads * dim, key_heads * value_dim)

    def run(*operands: Any) -> tuple[Tensor | None, ...]:
        query, key, value, bias, attn_mask, key_mask, band, sinks, seed, rate = operands
        left, right, bottom_right, offsets, longest, shared = band
        *leading, length, _ = query.shape
        if offsets is not None:
            query = query.reshape(-1, heads, dim)
            key, value = key.reshape(-1, key_heads, dim), value.reshape(-1, key_heads, value_dim)
            out, stats = packed(
                query, key, value, bias, None, sinks, offsets, offsets, seed, longest, longest,
                True, scale, left, right, False, rate, cap,
            )  # fmt: skip
            return out.view(*leading, length, -1), out, stats, query, key, value, None, None
        query = query.view(-1, length, heads, dim).transpose(1, 2)
        if not cached:
            keys = key.shape[-2]
            key = key.view(-1, keys, key_heads, dim).transpose(1, 2)
            value = value.view(-1, keys, key_heads, value_dim).transpose(1, 2)
        if not batch_first:
            query, key, value = query.transpose(0, 2), key.transpose(0, 2), value.transpose(0, 2)
        blocks = None
        if attn_mask is not None:
            shared, lengths = {} if shared is None else shared, (query.shape[2], key.shape[2])
            if lengths not in shared:
                shared[lengths] = summarised(attn_mask, key_mask, *lengths)
            blocks, key_mask = shared[lengths]
        out, stats = dense(
            query, key, value, bias, None, sinks, attn_mask, blocks, key_mask, seed, scale, left,
            right, bottom_right, rate, cap,
        )  # fmt: skip
        mixed = (out if batch_first else out.transpose(0, 2)).transpose(1, 2)
        return mixed.reshape(*leading, length, -1), out, stats, query, key, value, blocks, key_mask

    # The results of the op, and the operands that it was given.
    extras = ("heads", "stats", "q", "k", "v", "blocks", "seen")
    saves = (*extras, "bias", "attn_mask", "band", "sinks", "seed", "dropout_p")

    def backward(*saved: Any) -> Sequence[Tensor | None]:
        out, stats, query, key, value, blocks, key_mask, *others, grad = saved
        bias, attn_mask, band, sinks, seed, rate = others
        left, right, bottom_right, offsets, longest, _ = band
        *leading, length, _ = grad.shape
        learned = bias is not None and site.needs.bias
        needs = _OF_HEADS | _OF_BIAS if learned else _OF_HEADS
        if offsets is not None:
            grad = grad.reshape(-1, heads, value_dim)
            *grads, grad_bias = packed_backward(
                grad, out, stats, query, key, value, bias, None, sinks,
                offsets, offsets, seed, longest, longest, True, scale, left, right, False, rate,
                cap, needs, joined,
            )  # fmt: skip
        else:
            grad = grad.reshape(-1, length, heads, value_dim).transpose(1, 2)
            *grads, grad_bias = dense_backward(
                grad if batch_first else grad.transpose(0, 2), out, stats, query, key, value, bias,
                None, sinks, attn_mask, blocks, key_mask, seed, scale, left, right, bottom_right,
                rate, cap, needs, joined,
            )  # fmt: skip
        if joined:
            grads = grads[0].view(*leading, length, -1).split_with_sizes(widths, -1)
        elif offsets is not None:
            grads = [x.view(*leading, length, -1) for x in grads]
        else:
            for index in range(1 if cached else 3):
                x = (grads[index] if batch_first else grads[index].transpose(0, 2)).transpose(1, 2)
                # Sequence first, the keys' leading size is their own length and not the queries'.
                grads[index] = x.reshape(*(leading if batch_first else x.shape[:1]), x.shape[1], -1)
        grad_sinks = None
        if sinks is not None and site.needs.sinks:
            scoring = SimpleNamespace(bias=bias, alibi_slopes=None, softcap=cap, scale=scale)
            grad_sinks = sink_gradient(grad, out, stats, sinks, folded_scale(scoring))
        return *grads, grad_bias if learned else None, None, None, None, grad_sinks

    return Kernel(run, op.constants, extras, takes_seed=True, backward=backward, saves=saves)


def _on_sdpa(op: Attend) -> Any:
    """A model's own keys hold no garbage, and all its layers can share one merged mask."""
    heads, key_heads, dim, scale, cached = op.heads, op.key_heads, op.dim, op.scale, op.cached
    value_dim = op.value_dim or dim

    def run(*operands: Any) -> Tensor:
        query, key, value, bias, attn_mask, key_mask, band, _ = operands
        left, right, bottom_right, offsets, longest, shared = band
        shape, shared = query.shape, {} if shared is None else shared
        length, keys = shape[-2], key.shape[-2]
        mask, is_causal, spread = attn_mask, False, None
        if offsets is not None:
            if (spread := shared.get("spread")) is None:
                spread = shared["spread"] = sdpa.Spread.of(offsets, longest, left, right, query)
            query = query.flatten(0, -2).index_select(0, spread.tokens)
            key = key.flatten(0, -2).index_select(0, spread.tokens)
            value = value.flatten(0, -2).index_select(0, spread.tokens)
            length, keys, mask, is_causal = longest, longest, spread.mask, spread.mask is None
        elif left >= 0 or right >= 0:
            is_plain = left < 0 == right and scale > 0 and length == keys
            is_causal = is_plain and bias is attn_mask is key_mask is None
            if not is_causal and (mask := shared.get("mask")) is None:
                options = Options(scale, left, right, bottom_right, 0.0)
                mask = shared["mask"] = sdpa.merged(
                    query, length, keys, attn_mask, key_mask, options
                )
        elif mask is None:
            mask = key_mask
        query = query.view(-1, length, heads, dim).transpose(1, 2)
        if not cached:
            key = key.view(-1, keys, key_heads, dim).transpose(1, 2)
            value = value.view(-1, keys, key_heads, value_dim).transpose(1, 2)
        is_simple = mask is None or spread is not None or query.itemsize == 4
        if is_simple and bias is None and heads == key_heads:
            out = scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)
        else:
            out = sdpa.attend(
                query, key, value, bias, mask, is_causal, Options(scale, -1, -1, False, 0.0)
            )
        out = out.transpose(1, 2)
        if spread is not None:
            out = out.flatten(0, 1).index_select(0, spread.places)
        return out.reshape(*shape[:-1], -1)

    return run
