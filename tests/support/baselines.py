"""Each op from torch's own parts, in the operands' dtype: what a user would run without us."""

import itertools

import torch
import torch.nn.functional as F

from transformer_kernels.reference.dropout import draw_seed, drop_planes, drop_rows


def _band(queries, keys, is_causal, window, align, device):
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    shift = keys - queries if align == "bottom_right" else 0
    left, right = window or (None, None)
    if is_causal:
        visible = visible.tril(shift)
    if right is not None:
        visible = visible.tril(shift + right)
    return visible if left is None else visible.triu(shift - left)


def attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None,
    enable_gqa=False, key_mask=None, window=None, align="top_left", bias=None, seed=None, plane=0,
    softcap=None, alibi_slopes=None,
):  # fmt: skip
    visible = _band(query.shape[-2], key.shape[-2], is_causal, window, align, query.device)
    addend = query.new_zeros(())
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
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
    if dropout_p or softcap:
        scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        out = drop_planes((scores + mask).softmax(-1), dropout_p, seed, plane) @ value
    else:
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.masked_fill(empty, 0)


def packed_attention(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    bias=None,
    alibi_slopes=None,
    **options,
):
    seed = draw_seed(options.get("dropout_p", 0), query.device)
    spans = zip(
        *(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True
    )
    outputs = []
    for index, (q, k) in enumerate(spans):
        parts = (query[slice(*q)], key[slice(*k)], value[slice(*k)])
        heads = [x.transpose(0, 1)[None] for x in parts]
        if bias is not None:
            whole = bias.expand(len(cu_seqlens_q) - 1, -1, -1, -1)
            options["bias"] = whole[index, :, : len(parts[0]), : len(parts[1])]
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes.expand(len(cu_seqlens_q) - 1, -1)[index]
        out = attention(*heads, seed=seed, plane=index * query.shape[1], **options)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    autocast = torch.is_autocast_enabled(input.device.type)
    if weight is not None and weight.dtype != input.dtype and not autocast:  # CUDA refuses the mix
        wide = [None if x is None else x.float() for x in (weight, bias)]
        return F.layer_norm(input.float(), normalized_shape, *wide, eps).to(input.dtype)
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(input, normalized_shape, weight=None, eps=None, *, weight_offset=0, round_first=False):
    if weight_offset or round_first:
        normal = F.rms_norm(input if round_first else input.float(), normalized_shape, None, eps)
        return (normal * (weight.float() + weight_offset)).to(input.dtype)
    return F.rms_norm(input, normalized_shape, weight, eps)


def add_norm(
    input,
    residual,
    weight,
    bias=None,
    *,
    eps=1e-5,
    dropout_p=0.0,
    rms=False,
    return_sum=False,
    input_scale=1,
    **weighting,
):
    total = drop_rows(input, dropout_p, None) * input_scale + residual
    if rms:
        out = rms_norm(total, total.shape[-1:], weight, eps, **weighting)
        out = out if bias is None else out + bias
    else:
        out = layer_norm(total, total.shape[-1:], weight, bias, eps)
    return (out, total) if return_sum else out


def linear(input, weight, bias=None, *, residual=None):
    out = F.linear(input, weight, bias)
    return out if residual is None else residual + out


def project_qkv(input, w_query, b_query, w_key, b_key, w_value, b_value):
    return tuple(
        F.linear(input, *x) for x in ((w_query, b_query), (w_key, b_key), (w_value, b_value))
    )


ACTIVATIONS = {
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "quick_gelu": lambda x: torch.sigmoid(x * 1.702) * x,
    "relu_squared": lambda x: x.relu() ** 2,
    "relu": torch.nn.ReLU(),
    "silu": torch.nn.SiLU(),
}


def feed_forward(
    input,
    w_in,
    b_in,
    w_out,
    b_out,
    *,
    activation="gelu",
    w_gate=None,
    b_gate=None,
    dropout_p=0.0,
    residual=None,
):
    hidden = F.linear(input, w_in, b_in)
    if w_gate is None:
        hidden = ACTIVATIONS[activation](hidden)
    else:
        hidden = ACTIVATIONS[activation](F.linear(input, w_gate, b_gate)) * hidden
    return linear(drop_rows(hidden, dropout_p, None), w_out, b_out, residual=residual)


def rotary(
    query,
    cos,
    sin,
    *,
    key=None,
    interleaved=False,
    query_weight=None,
    key_weight=None,
    eps=1e-6,
    **weighting,
):
    width = cos.shape[-1]
    pairs = torch.arange(width, device=cos.device).view((-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(1 if interleaved else 0)

    def turn(x, weight):
        x = x if weight is None else rms_norm(x, x.shape[-1:], weight, eps, **weighting)
        partners = torch.empty_like(x[..., :width])
        partners[..., first], partners[..., second] = -x[..., second], x[..., first]
        mixed = x[..., :width] * cos.unsqueeze(-3) + partners * sin.unsqueeze(-3)
        return torch.cat([mixed.to(x.dtype), x[..., width:]], dim=-1)

    query = turn(query, query_weight)
    return query if key is None else (query, turn(key, key_weight))


def linear_cross_entropy(
    input, weight, target, *, bias=None, logit_scale=1, softcap=None, **options
):
    logits = F.linear(input, weight, bias).flatten(0, -2) * logit_scale
    logits = (logits if softcap is None else (logits / softcap).tanh() * softcap).float()
    loss = F.cross_entropy(logits, target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss
