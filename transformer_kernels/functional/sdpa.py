"""The route through torch's `scaled_dot_product_attention`, under our mask model."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..backends.arguments import Attention, PackedAttention
from ..backends.torch_private import under_transform
from ..reference.attention import attention, band_mask, softmax_or_zeros
from .attention_options import Options, options_in
from .routing import flag, is_exporting


def _in_dtype(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """A finite mask must not round to -inf on the way."""
    if bias.dtype == dtype:
        return bias
    lowest = max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min)
    return torch.where(bias.isinf(), bias, bias.clamp(min=lowest)).to(dtype)


def _without_garbage(x: Tensor, mask: Tensor) -> Tensor:
    """Zeroes the keys or values that no query sees: SDPA would multiply a NaN there by zero."""
    seen = mask.any(dim=2).unsqueeze(-1)
    if seen.shape[1] not in (1, x.shape[1]):
        seen = seen.unflatten(1, (x.shape[1], -1)).any(dim=2)
    return torch.where(seen, x, 0)


def merged(
    like: Tensor,
    queries: int,
    keys: int,
    attn_mask: Tensor | None,
    key_mask: Tensor | None,
    options: Options,
) -> Tensor | None:
    """The boolean masks and the band, as SDPA's one mask."""
    mask = attn_mask
    if key_mask is not None:
        mask = key_mask if mask is None else mask & key_mask
    if options.left >= 0 or options.right >= 0:
        keywords = options.as_keywords()
        band = band_mask(queries, keys, False, keywords["window"], keywords["align"], like)
        mask = band[None, None] if mask is None else mask & band
    return mask


def dense(call: Attention) -> Tensor:
    """ALiBi is in the bias already."""
    query, key, value, options = call.query, call.key, call.value, options_in(call)
    bias, attn_mask, key_mask = call.bias, call.attn_mask, call.key_mask
    queries, keys = query.shape[2], key.shape[2]
    if call.sinks is not None:  # SDPA has none, so this holds every score
        keywords = options.as_keywords()
        keywords.update(key_mask=key_mask, bias=bias, sinks=call.sinks)
        return attention(query, key, value, attn_mask, **keywords)
    if bias is attn_mask is key_mask is None and options.is_plain_causal(queries, keys):
        if queries < keys:
            key, value = key[:, :, :queries], value[:, :, :queries]
        return attend(query, key, value, None, None, True, options)
    mask = merged(query, queries, keys, attn_mask, key_mask, options)
    if mask is not None:
        key, value = _without_garbage(key, mask), _without_garbage(value, mask)
    return attend(query, key, value, bias, mask, False, options)


def _may_be_cudnn(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() == 2


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    options: Options,
) -> Tensor:
    """The band of `options` is in `mask` already."""
    if mask is None or not (_may_be_cudnn(query) or is_exporting()):
        return _attend(query, key, value, bias, mask, is_causal, options)
    # cuDNN and ONNX mask with a finite number: with no visible key, they average the values.
    empty = ~mask.any(dim=-1, keepdim=True)
    return _attend(query, key, value, bias, mask | empty, False, options).masked_fill(empty, 0)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    is_causal: bool,
    options: Options,
) -> Tensor:
    if bias is not None:
        bias = _in_dtype(bias, query.dtype)
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    grouped = flag(query.shape[1] != key.shape[1])
    # The TorchScript ONNX exporter takes no groups. Nor does the one fused CUDA kernel for float32
    # or a mask, and torch would then hold every score.
    unfused = query.is_cuda and (mask is not None or query.element_size() == 4)
    if grouped and (unfused or options.softcap or torch.jit.is_tracing()):
        group = query.shape[1] // key.shape[1]
        key, value, grouped = *(x.repeat_interleave(int(group), 1) for x in (key, value)), False
    if options.softcap:
        return _capped(query, key, value, mask, options)
    arguments = (query, key, value, mask, options.dropout_p, is_causal)
    if under_transform():  # only this backend has forward-mode derivatives
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                *arguments, scale=options.scale, enable_gqa=grouped
            )
    return F.scaled_dot_product_attention(*arguments, scale=options.scale, enable_gqa=grouped)


def _capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """SDPA has no softcap, so this holds every score."""
    scores = torch.tanh(query @ key.mT * (options.scale / options.softcap)) * options.softcap
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    weights = softmax_or_zeros(scores.to(torch.promote_types(scores.dtype, torch.float32)))
    return F.dropout(weights.to(value.dtype), options.dropout_p) @ value


class Spread(NamedTuple):
    """How a stack's packed tokens are padded again for SDPA, in one gather each way."""

    tokens: Tensor  # for each padded place. Padding repeats its own sequence's last token.
    places: Tensor  # for each token
    mask: Tensor | None  # None if it is plainly causal, which hides the padding too

    @classmethod
    def of(cls, starts: Tensor, longest: int, left: int, right: int, packed: Tensor) -> "Spread":
        count, steps = packed.shape[:-1].numel(), torch.arange(longest, device=starts.device)
        wanted, ends = starts[:-1, None] + steps, starts[1:, None]
        real = wanted < ends
        places = real.flatten().nonzero_static(size=count).squeeze(1)
        tokens = torch.minimum(wanted, ends - 1).clamp(min=0).flatten()
        if left < 0 == right:
            return cls(tokens, places, None)
        band = Options(1.0, left, right, False, 0.0)
        mask = merged(packed, longest, longest, None, real[:, None, None], band)
        assert mask is not None
        # A padded query that would see no key sees them all, so that no row is empty.
        return cls(tokens, places, mask | ~mask.any(dim=-1, keepdim=True))


def spread(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """`[tokens, heads, dim]` as `[sequences, heads, longest, dim]`, padded with zeros."""
    tokens = starts[:-1, None] + torch.arange(longest, device=x.device)
    # Another sequence's token would carry a NaN from one to the other in the backward pass.
    real = (tokens < starts[1:, None])[:, :, None, None]
    return torch.where(real, x[tokens.clamp(0, x.shape[0] - 1)], 0).transpose(1, 2)


def gathered(x: Tensor, starts: Tensor, tokens: int) -> Tensor:
    """Undoes `spread`."""
    token = torch.arange(tokens, dtype=starts.dtype, device=x.device)
    sequence = torch.searchsorted(starts[1:-1].contiguous(), token, right=True)
    return x[sequence, :, (token - starts[sequence]).clamp(0, x.shape[2] - 1)]


def _ahead(call: PackedAttention, longest_q: int, longest_k: int) -> Tensor:
    """How far each key lies after each query. It broadcasts to the padded scores."""
    cols, rows = (torch.arange(n, device=call.key.device) for n in (longest_k, longest_q))
    if not call.bottom_right:
        return cols - rows[:, None]
    shifts = call.cu_seqlens_k.diff() - call.cu_seqlens_q.diff()
    return cols - rows[:, None] - shifts.view(-1, 1, 1, 1)


def packed_alibi(call: PackedAttention) -> Tensor:
    """The call's slopes as a bias."""
    assert call.alibi_slopes is not None
    return (
        -call.alibi_slopes[..., None, None]
        * _ahead(call, call.max_seqlen_q, call.max_seqlen_k).abs()
    )


def packed(call: PackedAttention) -> Tensor:
    """Pads the sequences again, for one call and no sync. ALiBi is in the bias already."""
    query, starts_q, starts_k = call.query, call.cu_seqlens_q, call.cu_seqlens_k
    longest_q, longest_k = (
        min(call.max_seqlen_q, query.shape[0]),
        min(call.max_seqlen_k, call.key.shape[0]),
    )
    mask = torch.arange(longest_k, device=query.device) < starts_k.diff().view(-1, 1, 1, 1)
    if call.left >= 0 or call.right >= 0:
        ahead = _ahead(call, longest_q, longest_k)
        mask = mask & (ahead >= -call.left) if call.left >= 0 else mask
        mask = mask & (ahead <= call.right) if call.right >= 0 else mask
    key, value = (spread(x, starts_k, longest_k) for x in (call.key, call.value))
    bias = None if call.bias is None else call.bias[:, :, :longest_q, :longest_k]
    heads = (spread(query, starts_q, longest_q), key, value)
    options = options_in(call)._replace(left=-1, right=-1)
    out = dense(Attention._make([*heads, bias, None, call.sinks, mask, None, None, None, *options]))
    return gathered(out, starts_q, query.shape[0])
