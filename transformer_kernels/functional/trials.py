"""What the self-check runs. For each op: a call's variant, and a small trial of that variant."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import arguments, checks, ops
from ..backends.cross_entropy import LossOptions
from ..reference.rotary import write_to_cache
from . import (
    attention_gradients,
    cross_entropy_gradients,
    feed_forward_gradients,
    linear_gradients,
    norm_gradients,
    rotary_gradients,
)
from .attention_options import Options
from .gradients import are_needed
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


def _compare_calls(
    samples: Samples, formulas: Any, training: bool, call: Any, names: tuple[str, ...]
) -> Outcome:
    """`formulas` is a module with `with_kernel` and `with_reference`. `names` get gradients."""

    def of_operands(function: Callable[[Any], Tensor]) -> Callable[..., Tensor]:
        return lambda *x: function(call._replace(**dict(zip(names, x, strict=True))))

    both = (of_operands(formulas.with_kernel), of_operands(formulas.with_reference))
    return samples.compare(*both, training, [getattr(call, name) for name in names])


def _scoring(call: arguments.Attention | arguments.PackedAttention) -> tuple[Any, ...]:
    sizes = [_size_class(x.shape[-1], checks.MAX_HEAD_SIZE) for x in (call.query, call.value)]
    flags = (call.alibi_slopes is not None, flag(call.softcap > 0), flag(call.dropout_p > 0))
    return call.query.dtype, *sizes, _dtype_of(call.bias), *flags


def attention(query: Tensor, call: arguments.Attention, training: bool, decoding: bool) -> Variant:
    masks = (call.attn_mask is not None, call.key_mask is not None)
    return attention_trial, *_scoring(call), training, *masks, decoding


def attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    bias_dtype: torch.dtype | None,
    alibi: bool,
    capped: bool,
    dropout: bool,
    training: bool,
    has_mask: bool,
    has_key_mask: bool,
    decoding: bool,
) -> Outcome:
    queries, keys = (3, 544) if decoding else (160, 288)
    query, key = samples.normal(dtype, 2, 2, queries, dim), samples.normal(dtype, 2, 1, keys, dim)
    value = samples.normal(dtype, 2, 1, keys, value_dim)
    key_mask, attn_mask = (
        samples.mask(has_key_mask, 2, 1, 1, keys),
        samples.mask(has_mask, 1, 1, queries, keys),
    )
    if key_mask is not None:
        # One sequence has holes, and the other takes the loop that tests no edges.
        key_mask[1] = torch.arange(keys, device=samples.device) < 270
    if attn_mask is not None:  # so that there are full and empty blocks too
        attn_mask[..., :128], attn_mask[..., :128, 128:192] = True, False
    bias = samples.normal(bias_dtype, 1, 2, queries, keys)
    slopes = samples.normal(torch.float32 if alibi else None, 1, 2, scale=0.02)
    options = Options(dim**-0.5, -1, 0, True, 0.25 * dropout, 2.0 * capped)
    call = arguments.Attention(
        query, key, value, bias, slopes, attn_mask, None, key_mask, samples.seed, *options
    )
    return _compare_calls(
        samples, attention_gradients, training, call, ("query", "key", "value", "bias")
    )


def packed_attention(query: Tensor, call: arguments.PackedAttention, training: bool) -> Variant:
    return packed_attention_trial, *_scoring(call), training


def packed_attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    bias_dtype: torch.dtype | None,
    alibi: bool,
    capped: bool,
    dropout: bool,
    training: bool,
) -> Outcome:
    starts = torch.tensor([0, 7, 7, 300], dtype=torch.int32, device=samples.device)
    query, key, value = (samples.normal(dtype, 300, 2, size) for size in (dim, dim, value_dim))
    bias = samples.normal(bias_dtype, 1, 2, 293, 293)
    slopes = samples.normal(torch.float32 if alibi else None, 1, 2, scale=0.02)
    options = Options(dim**-0.5, -1, -1, False, 0.25 * dropout, 2.0 * capped)
    # An assertion that went off by mistake could not be recovered from.
    call = arguments.PackedAttention(
        query, key, value, bias, slopes, starts, starts, samples.seed, 293, 293, True, *options
    )
    return _compare_calls(
        samples, attention_gradients, training, call, ("query", "key", "value", "bias")
    )


def norm(input: Tensor, call: arguments.AddNorm) -> Variant:
    checks.shapes(call._replace(dropout_p=0.0))
    # The CUDA kernel is chosen by the count of 256-column chunks, and Triton's by a power of 2.
    width = 768 if 512 < input.shape[-1] <= 768 else _size_class(input.shape[-1], 1 << 15)
    width -= 0 if input.shape[-1] % 8 == 0 else 1
    dtypes = map(_dtype_of, (input, call.residual, call.weight, call.input_scale))
    training = are_needed(input, call.residual, call.weight, call.bias, call.input_scale)
    return (
        norm_trial,
        *dtypes,
        width,
        call.rms,
        flag(call.dropout_p > 0),
        call.round_first,
        training,
    )


def norm_trial(
    samples: Samples,
    dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    scale_dtype: torch.dtype | None,
    width: int,
    rms: bool,
    dropout: bool,
    round_first: bool,
    training: bool,
) -> Outcome:
    operands = [samples.normal(dtype, 9, width), samples.normal(residual_dtype, 9, width)]
    operands += [samples.normal(x, width) for x in (weight_dtype, weight_dtype, scale_dtype)]
    options = norm_gradients.Options(1e-5, rms, 0.25 * dropout, 0.5, 1.0, round_first)

    def ours(*tensors: Any) -> Tensor:
        return norm_gradients.add_norm_forward(*tensors, samples.seed, *options, True, "")[0]

    def plain(x: Tensor, residual: Tensor | None, weight: Any, bias: Any, scale: Any) -> Any:
        keywords = options._asdict()
        factor = keywords.pop("input_factor")
        return reference.add_norm(
            x, torch.zeros_like(x) if residual is None else residual, weight, bias, **keywords,
            input_scale=factor if scale is None else factor * scale, seed=samples.seed,
        )  # fmt: skip

    return samples.compare(ours, plain, training, operands)


def _layer(samples: Samples, dtype: torch.dtype | None, rows: int, cols: int) -> list[Any]:
    return [samples.normal(dtype, rows, cols, scale=0.1), samples.normal(dtype, rows)]


def linear(input: Tensor, kind: str, tokens: int) -> Variant:
    return linear_trial, input.dtype, kind, flag(tokens > checks.SHORT_BATCH)


def linear_trial(samples: Samples, dtype: torch.dtype, kind: str, many_tokens: bool) -> Outcome:
    """The backward pass is cuBLAS's."""
    x = samples.normal(dtype, 300 if many_tokens else 150, 80)
    if kind == "qkv":
        layers = [y for rows in (144, 48, 48) for y in _layer(samples, dtype, rows, 80)]
        return linear_gradients.qkv_forward(x, *layers), reference.project_qkv(x, *layers)
    weight, bias = _layer(samples, dtype, 80, 80)
    expected = reference.linear(x, weight, bias, residual=x)
    return [linear_gradients.linear_forward(x, weight, bias, x)], [expected]


def feed_forward(input: Tensor, call: arguments.FeedForward, tokens: int) -> Variant:
    flags = (call.w_gate is not None, flag(call.dropout_p > 0), call.keep_products)
    return (
        feed_forward_trial,
        input.dtype,
        call.activation,
        *flags,
        flag(tokens > checks.SHORT_BATCH),
    )


def feed_forward_trial(
    samples: Samples,
    dtype: torch.dtype,
    activation: str,
    gated: bool,
    dropout: bool,
    training: bool,
    many_tokens: bool,
) -> Outcome:
    operands = [
        samples.normal(dtype, 300 if many_tokens else 150, 80),
        *_layer(samples, dtype, 144, 80),
        *_layer(samples, dtype if gated else None, 144, 80),
        *_layer(samples, dtype, 80, 144),
    ]
    call = arguments.FeedForward._make(
        [*operands, None, samples.seed, activation, 0.25 * dropout, training]
    )
    return _compare_calls(
        samples, feed_forward_gradients, training, call, call._fields[: len(operands)]
    )


def rotary(query: Tensor, call: arguments.Rotary, into_cache: bool) -> Variant:
    checks.shapes(call)
    sizes = map(operator.index, (query.shape[3], call.cos.shape[2]))
    dtypes = map(_dtype_of, (query, call.cos, call.query_weight))
    training = are_needed(query, call.key, call.query_weight)
    return rotary_trial, *dtypes, *sizes, call.interleaved, training, into_cache


def rotary_trial(
    samples: Samples,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    weight_dtype: torch.dtype | None,
    dim: int,
    width: int,
    interleaved: bool,
    training: bool,
    into_cache: bool,
) -> Outcome:
    query, key, value = (samples.normal(dtype, 2, 5, heads, dim) for heads in (36, 3, 3))
    weights = [samples.normal(weight_dtype, dim) for _ in range(2)]
    cos, sin = samples.normal(table_dtype, 2, 1, 5, width)
    options = (1e-6, 1.0, False, interleaved)

    def named(query: Tensor, key: Tensor, query_weight: Any, key_weight: Any) -> arguments.Rotary:
        return arguments.Rotary(query, key, cos, sin, query_weight, key_weight, *options, "")

    if into_cache:
        start = torch.tensor(2, device=samples.device)
        ours, expected = key.new_zeros(2, 2, 2, 3, 8, dim)
        out = ops.rotary_into_cache(query, key, value, cos, sin, *weights, *ours, start, *options)
        plain: Any = rotary_gradients.with_reference(named(query, key, *weights))
        write_to_cache(
            plain[1].transpose(1, 2), value.transpose(1, 2), expected[0], expected[1], start
        )
        return [out, ours], [plain[0], expected]
    return samples.compare(
        lambda *x: torch.cat(rotary_gradients.rotary_forward(*named(*x)), dim=2),
        lambda *x: torch.cat(rotary_gradients.with_reference(named(*x)), dim=2),  # type: ignore[arg-type]
        training,
        [query, key, *weights],
    )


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
