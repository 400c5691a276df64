"""What the self-check runs. For each op: a call's variant, and a small trial of that variant."""

import operator
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import checks
from ..backends.cross_entropy import LossOptions
from ..reference.rotary import rotate
from . import attention_gradients, cross_entropy_gradients, feed_forward_gradients, norm_gradients
from .attention_options import Masks, Options
from .gradients import are_needed
from .rotary_gradients import rotary_forward
from .routing import flag
from .self_check import Outcome, Samples, Variant


def _dtype_of(x: Tensor | None) -> torch.dtype | None:
    return None if x is None else x.dtype


def _size_class(size: int, largest: int) -> int:
    """The next power of two, by comparisons that torch.compile can guard on."""
    block = 16
    while block < size and block < largest:
        block *= 2
    return block


def _heads(query: Tensor, value: Tensor) -> tuple[Any, ...]:
    return query.dtype, *[_size_class(x.shape[-1], checks.MAX_HEAD_SIZE) for x in (query, value)]


def attention(
    query: Tensor, value: Tensor, masks: Masks, options: Options, training: bool, decoding: bool
) -> Variant:
    bias, attn_mask, key_mask = masks
    masking = (_dtype_of(bias), attn_mask is not None, key_mask is not None)
    dropout = flag(options.dropout_p > 0)
    return (
        attention_trial,
        *_heads(query, value),
        *masking,
        dropout,
        training,
        decoding,
        flag(options.softcap > 0),
    )


def attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    bias_dtype: torch.dtype | None,
    has_mask: bool,
    has_key_mask: bool,
    dropout: bool,
    training: bool,
    decoding: bool,
    capped: bool,
) -> Outcome:
    queries, keys = (3, 544) if decoding else (160, 288)
    query, key = samples.normal(dtype, 2, 2, queries, dim), samples.normal(dtype, 2, 1, keys, dim)
    value = samples.normal(dtype, 2, 1, keys, value_dim)
    key_mask = None
    if has_key_mask:
        # One sequence has holes, and the other takes the loop that tests no edges.
        key_mask = samples.mask(True, 2, 1, 1, keys)
        key_mask[1] = torch.arange(keys, device=samples.device) < 270  # type: ignore[index]
    bias, attn_mask = (
        samples.normal(bias_dtype, 1, 2, queries, keys),
        samples.mask(has_mask, 1, 1, queries, keys),
    )
    options = Options(dim**-0.5, -1, 0, True, 0.25 * dropout, 2.0 * capped)
    operands = (query, key, value, bias)
    both = (attention_gradients.with_kernel, attention_gradients.with_reference)
    return samples.compare(*both, training, operands, attn_mask, key_mask, samples.seed, options)


def packed_attention(query: Tensor, value: Tensor, options: Options, training: bool) -> Variant:
    return (
        packed_attention_trial,
        *_heads(query, value),
        flag(options.dropout_p > 0),
        training,
        flag(options.softcap > 0),
    )


def packed_attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    dropout: bool,
    training: bool,
    capped: bool,
) -> Outcome:
    starts = torch.tensor([0, 7, 7, 300], dtype=torch.int32, device=samples.device)
    operands = [samples.normal(dtype, 300, 2, size) for size in (dim, dim, value_dim)]
    rest = (
        starts,
        starts,
        samples.seed,
        293,
        293,
        Options(dim**-0.5, -1, -1, False, 0.25 * dropout, 2.0 * capped),
    )
    both = (attention_gradients.packed_with_kernel, attention_gradients.packed_with_reference)
    return samples.compare(*both, training, operands, *rest)


def norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: norm_gradients.Options,
) -> Variant:
    checks.add_norm(input, residual, weight, bias)
    # The CUDA kernel is chosen by the count of 256-column chunks, and Triton's by a power of 2.
    width = 768 if 512 < input.shape[-1] <= 768 else _size_class(input.shape[-1], 1 << 15)
    width -= 0 if input.shape[-1] % 8 == 0 else 1
    dtypes = (input.dtype, _dtype_of(residual), _dtype_of(weight))
    training = are_needed(input, residual, weight, bias)
    return (
        norm_trial,
        *dtypes,
        width,
        options.rms,
        flag(options.dropout_p > 0),
        options.round_first,
        training,
    )


def norm_trial(
    samples: Samples,
    dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    width: int,
    rms: bool,
    dropout: bool,
    round_first: bool,
    training: bool,
) -> Outcome:
    operands = [samples.normal(dtype, 9, width), samples.normal(residual_dtype, 9, width)]
    operands += [samples.normal(weight_dtype, width) for _ in range(2)]
    options = norm_gradients.Options(1e-5, rms, 0.25 * dropout, 1.0, round_first)

    def ours(*x: Any) -> Tensor:
        return norm_gradients.add_norm_forward(*x, samples.seed, *options, True, False)[0]

    def plain(x: Tensor, residual: Tensor | None, weight: Any, bias: Any) -> Any:
        residual = torch.zeros_like(x) if residual is None else residual
        return reference.add_norm(x, residual, weight, bias, **options._asdict(), seed=samples.seed)

    return samples.compare(ours, plain, training, operands)


def feed_forward(
    input: Tensor, activation: str, gated: bool, dropout_p: float, training: bool, tokens: int
) -> Variant:
    flags = (gated, flag(dropout_p > 0), training, flag(tokens > checks.SHORT_BATCH))
    return feed_forward_trial, input.dtype, activation, *flags


def feed_forward_trial(
    samples: Samples,
    dtype: torch.dtype,
    activation: str,
    gated: bool,
    dropout: bool,
    training: bool,
    many_tokens: bool,
) -> Outcome:
    def layer(present: bool, rows: int, cols: int) -> list[Any]:
        kind = dtype if present else None
        return [samples.normal(kind, rows, cols, scale=0.1), samples.normal(kind, rows)]

    operands = [
        samples.normal(dtype, 300 if many_tokens else 150, 80),
        *layer(True, 144, 80),
        *layer(gated, 144, 80),
        *layer(True, 80, 144),
    ]
    options = (samples.seed, activation, 0.25 * dropout)
    both = (feed_forward_gradients.with_kernel, feed_forward_gradients.with_reference)
    return samples.compare(*both, training, operands, *options)


def rotary(query: Tensor, key: Tensor | None, cos: Tensor, interleaved: bool) -> Variant:
    sizes = map(operator.index, (query.shape[3], cos.shape[2]))
    return rotary_trial, query.dtype, cos.dtype, *sizes, interleaved, are_needed(query, key)


def rotary_trial(
    samples: Samples,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    dim: int,
    width: int,
    interleaved: bool,
    training: bool,
) -> Outcome:
    def ours(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.cat(rotary_forward(query, key, cos, sin, interleaved, False), dim=2)

    def plain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(torch.cat([query, key], dim=2), cos[:, :, None], sin[:, :, None], interleaved)

    operands = [samples.normal(dtype, 2, 5, heads, dim) for heads in (36, 3)]
    tables = samples.normal(table_dtype, 2, 1, 5, width)
    return samples.compare(ours, plain, training, operands, *tables)


def cross_entropy(input: Tensor, weight: Tensor, bias: Tensor | None, capped: bool) -> Variant:
    return cross_entropy_trial, input.dtype, capped, are_needed(input, weight, bias)


def cross_entropy_trial(
    samples: Samples, dtype: torch.dtype, capped: bool, training: bool
) -> Outcome:
    operands = [
        samples.normal(dtype, *shape, scale=0.5) for shape in ((40, 32), (9001, 32), (9001,))
    ]
    target = torch.arange(-1, 9000, 230, device=samples.device)
    both = (cross_entropy_gradients.with_kernel, cross_entropy_gradients.with_reference)
    return samples.compare(
        *both, training, operands, target, LossOptions(0.1, 0.7, 2.0 * capped), True
    )
