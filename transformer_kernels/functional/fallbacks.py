"""Each Triton op on torch's ops, with the same arguments, results and dropout masks.

A trial compares a kernel with these, and they take the place of one that has failed. They run below
autograd, perhaps in a graph's capture, so they spell out their gradients and never wait for a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..backends import arguments, checks, outputs
from ..reference import decode, quantised
from ..reference.cross_entropy import entropy_of, statistics_of
from ..reference.dropout import drop_rows
from ..reference.feed_forward import ACTIVATIONS
from ..reference.norm import normalise
from ..reference.rotary import turned, write_to_cache
from . import attention_fallback, moe_grouped, rotary_gradients
from .feed_forward_gradients import through_activation
from .products import as_rows

_LOGITS_AT_ONCE = 1 << 25


def _summarise_mask(call: arguments.SummariseMask) -> tuple[Tensor, Tensor]:
    mask, size = call.attn_mask, checks.MASK_BLOCK
    *_, down, across = outputs.summarise_mask(call)[0].shape
    edges = (0, across * size - mask.shape[3], 0, down * size - mask.shape[2])

    def blocks_with(entries: Tensor) -> Tensor:
        return F.pad(entries, edges).view(*mask.shape[:2], down, size, across, size).any((3, 5))

    kinds = blocks_with(mask.contiguous()) * (2 - blocks_with(~mask.contiguous()).int())
    return kinds, mask.any(2, keepdim=True)


def _feed_forward(call: arguments.FeedForward) -> tuple[Tensor, Tensor | None]:
    layers = ((call.w_in, call.b_in), (call.w_gate, call.b_gate))
    products = [F.linear(call.input, weight, bias) for weight, bias in layers if weight is not None]
    hidden = ACTIVATIONS[call.activation](products[-1].float())
    hidden = hidden if call.w_gate is None else hidden * products[0]
    hidden = drop_rows(hidden, call.dropout_p, call.seed).to(call.input.dtype)
    out = reference.linear(hidden, call.w_out, call.b_out, residual=call.residual)
    return out, torch.stack([*map(as_rows, products)]) if call.keep_products else None


def _feed_forward_backward(call: arguments.FeedForwardBackward) -> tuple[Tensor, ...]:
    products = call.products.float()
    value, gate = products[0], products[-1]
    grad = drop_rows((as_rows(call.grad_out) @ call.w_out).float(), call.dropout_p, call.seed)
    hidden = ACTIVATIONS[call.activation](gate)
    if len(products) == 1:
        grads = through_activation(grad, gate, call.activation).unsqueeze(0)
    else:
        of_gate = through_activation(grad * value, gate, call.activation)
        grads, hidden = torch.stack([grad * hidden, of_gate]), hidden * value
    return grads, drop_rows(hidden, call.dropout_p, call.seed), grads.sum(1)


def _weighted(x: Tensor, weight: Tensor | None, offset: float = 0.0) -> Tensor:
    return x if weight is None else x * (weight.float() + offset)


def _add_norm(call: arguments.AddNorm) -> tuple[Tensor, Tensor]:
    total = drop_rows(call.input.float(), call.dropout_p, call.seed) * call.input_factor
    total, dtype = _weighted(total, call.input_scale), call.input.dtype
    if call.residual is not None:
        total, dtype = total + call.residual, torch.promote_types(dtype, call.residual.dtype)
    total = total.to(dtype)
    given = total if call.round_first else total.float()
    normal = normalise(given, 1, None, None, call.eps, call.rms)
    out = _weighted(normal.float(), call.weight, call.weight_offset)
    return out if call.bias is None else out + call.bias, total


def _through_norm(
    grad: Tensor, x: Tensor, weight: Tensor | None, offset: float, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of the weight."""
    x = x if rms else x - x.mean(-1, keepdim=True)
    inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    normal, weighted = x * inverse, _weighted(grad, weight, offset)
    own = weighted if rms else weighted - weighted.mean(-1, keepdim=True)
    stretch = (weighted * normal).mean(-1, keepdim=True)
    return (own - normal * stretch) * inverse, as_rows(grad * normal).sum(0)


def _add_norm_backward(call: arguments.AddNormBackward) -> tuple[Tensor, ...]:
    grad_out = call.grad_out.float()
    grad, grad_weight = _through_norm(
        grad_out, call.sum.float(), call.weight, call.weight_offset, call.eps, call.rms
    )
    grad = grad if call.grad_sum is None else grad + call.grad_sum
    dropped = drop_rows(grad, call.dropout_p, call.seed) * call.input_factor
    grad_input = _weighted(dropped, call.input_scale)
    sums = [grad_weight, as_rows(grad_out).sum(0)]
    if call.needs & 0b1000:
        sums.append(as_rows(grad_input if call.input is None else dropped * call.input).sum(0))
    return grad_input, grad, torch.stack(sums)


def _rotary(call: Any) -> tuple[Tensor, Tensor | None]:
    return rotary_gradients.with_reference(call, torch.float32)


def _rotary_into_cache(call: arguments.RotaryIntoCache) -> Tensor:
    query, key = _rotary(call)
    assert key is not None
    new = (key.to(call.key.dtype).transpose(1, 2), call.value.transpose(1, 2))
    write_to_cache(*new, call.cached_keys, call.cached_values, call.start)
    return query


def _rotary_backward(call: arguments.RotaryBackward) -> tuple[Tensor, Tensor]:
    cos, sin, width = call.cos.unsqueeze(2), call.sin.unsqueeze(2), call.cos.shape[2]
    heads, weights = [], cos.new_zeros(2, call.grad_query.shape[3], dtype=torch.float32)
    sides = (
        (call.grad_query, call.query, call.query_weight),
        (call.grad_key, call.key, call.key_weight),
    )
    for index, (grad, x, weight) in enumerate(sides):
        if grad is None:
            continue
        first, rest = grad[..., :width].float(), grad[..., width:].float()
        grad = torch.cat([first * cos - turned(first * sin, call.interleaved), rest], dim=-1)
        if x is not None and weight is not None:
            grad, weights[index] = _through_norm(
                grad, x.float(), weight, call.weight_offset, call.eps, rms=True
            )
        heads.append(grad)
    if call.grad_value is not None:
        heads.append(call.grad_value.float())
    return torch.cat(heads, dim=2), weights


def _widen_weight(call: arguments.WidenWeight) -> Tensor:
    return quantised.widened(quantised.Quantised(*call[:-1]), getattr(torch, call.dtype))


def _cross_entropy_rows(call: arguments.CrossEntropyRows) -> tuple[Tensor, Tensor | None]:
    """With `factors`, it overwrites the logits with their gradient."""
    (count, width), smoothing, losses = call.logits.shape, call.label_smoothing, []
    step, statistics = max(_LOGITS_AT_ONCE // width, 1), []
    for rows in (slice(first, first + step) for first in range(0, count, step)):
        logits, target = call.logits[rows].float() * call.logit_scale, call.target[rows, None]
        slopes: Any = call.logit_scale
        if call.softcap:
            bent = torch.tanh(logits / call.softcap)
            logits, slopes = bent * call.softcap, slopes * (1 - bent) * (1 + bent)
        counts, label = (target >= 0) & (target < width), target.clamp(0, width - 1)
        surprise = -logits.log_softmax(1)
        loss = (1 - smoothing) * surprise.gather(1, label)
        loss = loss + smoothing * surprise.mean(1, keepdim=True) if smoothing else loss
        losses.append(torch.where(counts, loss, 0))
        if call.with_statistics:
            statistics.append(statistics_of(logits, call.target[rows]))
        if call.factors is not None:
            grad = surprise.neg().exp_().sub_(smoothing / width)
            grad.scatter_(1, label, grad.gather(1, label) - (1 - smoothing))
            grad *= call.factors[rows, None]
            if call.entropy_factors is not None:
                excess = surprise.nan_to_num(nan=torch.nan) - entropy_of(logits)[:, None]
                grad += surprise.neg_().exp_() * excess * call.entropy_factors[rows, None]
            call.logits[rows] = torch.where(counts, grad * slopes, 0)
    return torch.cat(losses).squeeze(1), torch.cat(statistics) if statistics else None


_FORMULAS: dict[str, Callable[[Any], Any]] = {
    "attention_forward": attention_fallback.forward,
    "packed_attention_forward": attention_fallback.packed_forward,
    "attention_backward": attention_fallback.backward,
    "packed_attention_backward": attention_fallback.packed_backward,
    "summarise_mask": _summarise_mask,
    "linear_forward": lambda call: reference.linear(*call[:-1], residual=call.residual),
    "qkv_forward": lambda call: reference.project_qkv(*call),
    "feed_forward_forward": _feed_forward,
    "feed_forward_backward": _feed_forward_backward,
    "moe_forward": moe_grouped.forward,
    "moe_backward": moe_grouped.backward,
    "add_norm_forward": _add_norm,
    "add_norm_backward": _add_norm_backward,
    "rotary_forward": _rotary,
    "rotary_backward": _rotary_backward,
    "rotary_into_cache": _rotary_into_cache,
    "decode_linear": decode.decode_linear,
    "quantised_linear": quantised.quantised_linear,
    "widen_weight": _widen_weight,
    "decode_attention": decode.decode_attention,
    "cross_entropy_rows": _cross_entropy_rows,
}


def as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def run(op: str, call: Any) -> Any:
    """The results have the kernel's dtypes and strides, on which compiled code relies."""
    results = outputs.of(call)
    if any(x.numel() for x in as_tuple(results)):
        with torch.no_grad(), torch.autocast(call[0].device.type, enabled=False):
            for result, values in zip(*map(as_tuple, (results, _FORMULAS[op](call))), strict=True):
                if result.numel():  # one that is not wanted is empty
                    result.copy_(values)
    return results
