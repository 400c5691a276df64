"""The route through torch's `scaled_dot_product_attention`, under our mask model."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..backends.torch_private import under_transform
from ..reference.attention import band_mask
from .attention_options import Masks, Options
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


def dense(query: Tensor, key: Tensor, value: Tensor, masks: Masks, options: Options) -> Tensor:
    """Everything that SDPA cannot express is merged into its one mask."""
    bias, mask, key_mask = masks
    queries, keys = query.shape[2], key.shape[2]
    if key_mask is not None:
        mask = key_mask if mask is None else mask & key_mask
    is_causal = bias is None and mask is None and options.is_plain_causal(queries, keys)
    if is_causal and queries < keys:
        key, value = key[:, :, :queries], value[:, :, :queries]
    elif not is_causal and (options.left >= 0 or options.right >= 0):
        keywords = options.as_keywords()
        band = band_mask(queries, keys, False, keywords["window"], keywords["align"], query)
        mask = band[None, None] if mask is None else mask & band
    if mask is not None:
        key, value = _without_garbage(key, mask), _without_garbage(value, mask)
        if _may_be_cudnn(query) or is_exporting():
            # It and ONNX mask with a finite number: with no visible key, they average the values.
            empty = ~mask.any(dim=-1, keepdim=True)
            return _attend(query, key, value, bias, mask | empty, False, options).masked_fill(
                empty, 0
            )
    return _attend(query, key, value, bias, mask, is_causal, options)


def _may_be_cudnn(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() == 2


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
    if grouped and torch.jit.is_tracing():  # the TorchScript ONNX exporter takes no groups
        group = query.shape[1] // key.shape[1]
        key, value, grouped = *(x.repeat_interleave(int(group), 1) for x in (key, value)), False
    arguments = (query, key, value, mask, options.dropout_p, is_causal)
    if under_transform():  # only this backend has forward-mode derivatives
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                *arguments, scale=options.scale, enable_gqa=grouped
            )
    return F.scaled_dot_product_attention(*arguments, scale=options.scale, enable_gqa=grouped)


def _spread(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """`[tokens, heads, dim]` as `[sequences, heads, longest, dim]`, padded with zeros."""
    tokens = starts[:-1, None] + torch.arange(longest, device=x.device)
    # Another sequence's token would carry a NaN from one to the other in the backward pass.
    real = (tokens < starts[1:, None])[:, :, None, None]
    return torch.where(real, x[tokens.clamp(0, x.shape[0] - 1)], 0).transpose(1, 2)


def packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts_q: Tensor,
    starts_k: Tensor,
    longest_q: int,
    longest_k: int,
    options: Options,
) -> Tensor:
    """Pads the sequences again, for one call and no sync."""
    longest_q, longest_k = min(longest_q, query.shape[0]), min(longest_k, key.shape[0])
    queries, keys = (starts.diff().view(-1, 1, 1, 1) for starts in (starts_q, starts_k))
    cols = torch.arange(longest_k, device=key.device)
    mask = cols < keys
    if options.left >= 0 or options.right >= 0:
        ahead = cols - torch.arange(longest_q, device=key.device)[:, None]
        ahead = ahead - (keys - queries) if options.bottom_right else ahead
        mask = mask & (ahead >= -options.left) if options.left >= 0 else mask
        mask = mask & (ahead <= options.right) if options.right >= 0 else mask
    out = dense(
        _spread(query, starts_q, longest_q),
        _spread(key, starts_k, longest_k),
        _spread(value, starts_k, longest_k),
        (None, mask, None),
        options._replace(left=-1, right=-1),
    )
    token = torch.arange(query.shape[0], dtype=starts_q.dtype, device=query.device)
    sequence = torch.searchsorted(starts_q[1:-1].contiguous(), token, right=True)
    return out[sequence, :, (token - starts_q[sequence]).clamp(0, longest_q - 1)]
