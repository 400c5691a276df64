"""Each op from torch's own parts, in the operands' dtype: what a user would run without us.

The accuracy rule takes its limit from their errors. They are called as `tk.reference` is, which
would set another limit, since it computes in float32 or wider.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.attention import Alignment, Window
from ..reference.dropout import draw_seed, drop_planes, drop_rows
from ..reference.moe import moe_feed_forward as moe_feed_forward  # it keeps the operands' dtype


def _band(
    query: Tensor, key: Tensor, is_causal: bool, window: Window | None, align: Alignment
) -> Tensor:
    queries, keys = query.shape[-2], key.shape[-2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
    shift = keys - queries if align == "bottom_right" else 0
    left, right = window or (None, None)
    if is_causal:
        visible = visible.tril(shift)
    if right is not None:
        visible = visible.tril(shift + right)
    return visible if left is None else visible.triu(shift - left)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_mask: Tensor | None = None,
    window: Window | None = None,
    align: Alignment = "top_left",
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    seed: Tensor | None = None,
    first_plane: int = 0,
) -> Tensor:
    visible = _band(query, key, is_causal, window, align)
    addend = query.new_zeros(())
    if key_mask is not None:
        visible = visible & (key_mask[:, None, None, :] if key_mask.dim() == 2 else key_mask)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        addend = addend + attn_mask
    if bias is not None:
        addend = addend + bias
    if alibi_slopes is not None:
        rows, cols = (torch.arange(n, device=query.device) for n in visible.shape[-2:])
        rows = rows + (len(cols) - len(rows)) * (align == "bottom_right")
        addend = addend - alibi_slopes[..., None, None] * (rows[:, None] - cols).abs()
    mask = torch.where(visible, addend.to(query.dtype), -torch.inf)
    empty = mask.isneginf().all(-1, keepdim=True)
    mask = mask.masked_fill(empty, 0)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if dropout_p or softcap or sinks is not None:
        scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores = scores + mask
        if sinks is not None:
            column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, column], dim=-1)
        weights = scores.softmax(-1)[..., : key.shape[-2]]
        out = drop_planes(weights, dropout_p, seed, first_plane) @ value
    else:
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.masked_fill(empty, 0)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | None = None,
    **options: Any,
) -> Tensor:
    seed = draw_seed(options.get("dropout_p", 0), query.device) if seed is None else seed
    spans = zip(
        *(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True
    )
    outputs = []
    for index, (q, k) in enumerate(spans):
        parts = (query[slice(*q)], key[slice(*k)], value[slice(*k)])
        heads: list[Any] = [x.transpose(0, 1)[None] for x in parts]
        if bias is not None:
            whole = bias.expand(len(cu_seqlens_q) - 1, -1, -1, -1)
            options["bias"] = whole[index, :, : len(parts[0]), : len(parts[1])]
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes.expand(len(cu_seqlens_q) - 1, -1)[index]
        out = attention(*heads, seed=seed, first_plane=index * query.shape[1], **options)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    autocast = torch.is_autocast_enabled(input.device.type)
    if weight is not None and weight.dtype != input.dtype and not autocast:  # CUDA refuses the mix
        weight, bias = weight.float(), None if bias is None else bias.float()
        return F.layer_norm(input.float(), normalized_shape, weight, bias, eps).to(input.dtype)
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    shape = list(normalized_shape)
    if weight is not None and (weight_offset or round_first):
        normal = F.rms_norm(input if round_first else input.float(), shape, None, eps)
        return (normal * (weight.float() + weight_offset)).to(input.dtype)
    return F.rms_norm(input, shape, weight, eps)


def add_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    rms: bool = False,
    return_sum: bool = False,
    input_scale: float | Tensor = 1,
    seed: Tensor | None = None,
    **weighting: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    total = drop_rows(input, dropout_p, seed) * input_scale + residual
    if rms:
        out = rms_norm(total, total.shape[-1:], weight, eps, **weighting)
        out = out if bias is None else out + bias
    else:
        out = layer_norm(total, total.shape[-1:], weight, bias, eps)
    return (out, total) if return_sum else out


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> Tensor:
    out = F.linear(input, weight, bias)
    return out if residual is None else residual + out


def project_qkv(
    input: Tensor,
    w_query: Tensor,
    b_query: Tensor | None,
    w_key: Tensor,
    b_key: Tensor | None,
    w_value: Tensor,
    b_value: Tensor | None,
) -> tuple[Tensor, ...]:
    return tuple(
        F.linear(input, *x) for x in ((w_query, b_query), (w_key, b_key), (w_value, b_value))
    )


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "quick_gelu": lambda x: torch.sigmoid(x * 1.702) * x,
    "relu_squared": lambda x: x.relu() ** 2,
    "relu": torch.nn.ReLU(),
    "silu": torch.nn.SiLU(),
}


def feed_forward(
    input: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    *,
    activation: str = "gelu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    hidden = F.linear(input, w_in, b_in)
    if w_gate is None:
        hidden = ACTIVATIONS[activation](hidden)
    else:
        hidden = ACTIVATIONS[activation](F.linear(input, w_gate, b_gate)) * hidden
    return linear(drop_rows(hidden, dropout_p, seed), w_out, b_out, residual=residual)


def rotary(
    query: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    key: Tensor | None = None,
    interleaved: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    **weighting: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    width = cos.shape[-1]
    pairs = torch.arange(width, device=cos.device).view((-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(1 if interleaved else 0)

    def turn(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else rms_norm(x, x.shape[-1:], weight, eps, **weighting)
        partners = torch.empty_like(x[..., :width])
        partners[..., first], partners[..., second] = -x[..., second], x[..., first]
        mixed = x[..., :width] * cos.unsqueeze(-3) + partners * sin.unsqueeze(-3)
        return torch.cat([mixed.to(x.dtype), x[..., width:]], dim=-1)

    query = turn(query, query_weight)
    return query if key is None else (query, turn(key, key_weight))


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(input, weight, bias).flatten(0, -2) * logit_scale
    logits = (logits if softcap is None else (logits / softcap).tanh() * softcap).float()
    loss = F.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1,
    return_entropy: bool = False,
    ignore_index: int = -100,
    logit_scale: float = 1,
    softcap: float | None = None,
) -> Any:
    logits = F.linear(input, weight, bias) * logit_scale
    logits = (logits if softcap is None else (logits / softcap).tanh() * softcap).float()
    every, ignored = (logits / temperature).log_softmax(-1), target == ignore_index
    log_probs = every.gather(-1, target.masked_fill(ignored, 0)[..., None]).squeeze(-1)
    entropy = -(every.exp() * every.clamp(min=-1e4)).sum(-1)
    results = log_probs.masked_fill(ignored, 0), entropy.masked_fill(ignored, 0)
    return results if return_entropy else results[0]
