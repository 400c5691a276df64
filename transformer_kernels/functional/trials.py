"""For each op, small problems with gradients, from which the `check` command makes its cases."""

from typing import Any

import torch
from torch import Tensor

from ..backends import arguments, ops
from ..backends.cross_entropy import LossOptions
from ..reference.rotary import write_to_cache
from . import (
    attention_gradients,
    cross_entropy_gradients,
    feed_forward_gradients,
    linear_gradients,
    moe_gradients,
    norm_gradients,
    rotary_gradients,
)
from .attention_options import Options
from .problems import Problem, Samples

_DROPOUT_P, _SOFTCAP = 0.25, 2.0


def _attention_problem(call: Any, training: bool) -> Problem:
    learned = ("query", "key", "value", "bias", "sinks") if training else ()
    return Problem(
        call, attention_gradients.with_kernel, attention_gradients.with_reference, learned
    )


def attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int = 64,
    value_dim: int | None = None,
    bias_dtype: torch.dtype | None = None,
    alibi: bool = False,
    sinks_dtype: torch.dtype | None = None,
    capped: bool = False,
    dropout: bool = False,
    training: bool = False,
    has_mask: bool = False,
    has_key_mask: bool = False,
    queries: int = 160,
    keys: int = 288,
    causal: bool = True,
    window: int = -1,
    key_heads: int = 1,
) -> list[Problem]:
    query = samples.normal(dtype, 2, 2, queries, dim)
    key, value = (samples.normal(dtype, 2, key_heads, keys, x) for x in (dim, value_dim or dim))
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
    sinks = samples.normal(sinks_dtype, 2, scale=3.0)
    band = (window, 0 if causal else window, True)
    options = Options(dim**-0.5, *band, _DROPOUT_P * dropout, _SOFTCAP * capped)
    call = arguments.Attention(
        query, key, value, bias, slopes, sinks, attn_mask, None, key_mask, samples.seed, *options
    )
    return [_attention_problem(call, training)]


def packed_attention_trial(
    samples: Samples,
    dtype: torch.dtype,
    dim: int = 64,
    value_dim: int | None = None,
    bias_dtype: torch.dtype | None = None,
    alibi: bool = False,
    sinks_dtype: torch.dtype | None = None,
    capped: bool = False,
    dropout: bool = False,
    training: bool = False,
) -> list[Problem]:
    starts = torch.tensor([0, 7, 7, 300], dtype=torch.int32, device=samples.device)
    query, key, value = (samples.normal(dtype, 300, 2, x) for x in (dim, dim, value_dim or dim))
    bias = samples.normal(bias_dtype, 1, 2, 293, 293)
    slopes = samples.normal(torch.float32 if alibi else None, 1, 2, scale=0.02)
    sinks = samples.normal(sinks_dtype, 2, scale=3.0)
    options = Options(dim**-0.5, -1, -1, False, _DROPOUT_P * dropout, _SOFTCAP * capped)
    # An assertion that went off by mistake could not be recovered from.
    offsets = (starts, starts, samples.seed, 293, 293, True)
    call = arguments.PackedAttention(query, key, value, bias, slopes, sinks, *offsets, *options)
    return [_attention_problem(call, training)]


def norm_trial(
    samples: Samples,
    dtype: torch.dtype,
    residual_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    scale_dtype: torch.dtype | None = None,
    width: int = 768,
    rms: bool = False,
    dropout: bool = False,
    round_first: bool = False,
    training: bool = False,
    rows: int = 9,
) -> list[Problem]:
    operands = [samples.normal(x, rows, width) for x in (dtype, residual_dtype)]
    operands += [samples.normal(x, width) for x in (weight_dtype, bias_dtype, scale_dtype)]
    has_sum = bool(residual_dtype or scale_dtype or dropout)
    options = norm_gradients.Options(
        eps=1e-5,
        rms=rms,
        dropout_p=_DROPOUT_P * dropout,
        input_factor=0.5 if has_sum else 1.0,
        weight_offset=1.0 if rms and weight_dtype else 0.0,
        round_first=round_first,
    )

    def with_kernel(call: arguments.AddNorm) -> Any:
        return norm_gradients.add_norm_forward(*call)[: 1 + has_sum]

    def with_torch(call: arguments.AddNorm, source: Any) -> Any:
        keywords = options._asdict()
        factor = keywords.pop("input_factor")
        residual = torch.zeros_like(call.input) if call.residual is None else call.residual
        return source.add_norm(
            call.input, residual, call.weight, call.bias, **keywords, return_sum=True,
            input_scale=factor if call.input_scale is None else factor * call.input_scale,
            seed=call.seed,
        )[: 1 + has_sum]  # fmt: skip

    call = arguments.AddNorm._make([*operands, samples.seed, *options, has_sum, ""])
    learned = call._fields[: len(operands)] if training else ()
    return [Problem(call, with_kernel, with_torch, learned)]


def _layer(
    samples: Samples, dtype: torch.dtype | None, rows: int, cols: int, conv1d: bool
) -> list[Any]:
    """A weight and its bias. GPT-2's `Conv1D` holds its weight transposed."""
    weight = samples.normal(dtype, rows, cols, scale=cols**-0.5)
    return [weight.T.contiguous().T if dtype and conv1d else weight, samples.normal(dtype, rows)]


def linear_trial(
    samples: Samples,
    dtype: torch.dtype,
    kind: str,
    tokens: int = 300,
    features: int = 80,
    conv1d: bool = False,
    training: bool = False,
) -> list[Problem]:
    x = samples.normal(dtype, tokens, features)
    if kind == "qkv":
        layers = [
            y for rows in (144, 48, 48) for y in _layer(samples, dtype, rows, features, conv1d)
        ]
        problem = Problem(
            arguments.Qkv(x, *layers),
            lambda call: linear_gradients.qkv_forward(*call),
            lambda call, source: source.project_qkv(*call),
        )
    else:
        weight, bias = _layer(samples, dtype, features, features, conv1d)
        residual = samples.normal(dtype if kind == "residual" else None, tokens, features)
        problem = Problem(
            arguments.Linear(x, weight, bias, residual),
            lambda call: linear_gradients.linear_forward(*call),
            lambda call, source: source.linear(
                call.input, call.weight, call.bias, residual=call.residual
            ),
        )
    return [problem._replace(learned=problem.call._fields if training else ())]


def feed_forward_trial(
    samples: Samples,
    dtype: torch.dtype,
    activation: str,
    gated: bool = False,
    dropout: bool = False,
    training: bool = False,
    tokens: int = 300,
    features: int = 80,
    units: int = 144,
    conv1d: bool = False,
) -> list[Problem]:
    operands = [
        samples.normal(dtype, tokens, features),
        *_layer(samples, dtype, units, features, conv1d),
        *_layer(samples, dtype if gated else None, units, features, conv1d),
        *_layer(samples, dtype, features, units, conv1d),
    ]
    call = arguments.FeedForward._make(
        [*operands, None, samples.seed, activation, _DROPOUT_P * dropout, training]
    )
    learned = call._fields[: len(operands)] if training else ()
    formulas = feed_forward_gradients
    return [Problem(call, formulas.with_kernel, formulas.with_reference, learned)]


def moe_trial(
    samples: Samples,
    dtype: torch.dtype,
    options: moe_gradients.Options,
    tokens: int,
    biased: bool = False,
    transposed: bool = False,
    training: bool = False,
    features: int = 80,
    units: int = 144,
) -> list[Problem]:
    """Each token takes 2 of 6 experts, of which the last is never chosen."""

    def layer(rows: int, cols: int) -> list[Any]:
        weight = samples.normal(dtype, 6, rows, cols, scale=cols**-0.5)
        bias = samples.normal(dtype if biased else None, 6, rows)
        return [weight.mT.contiguous().mT if transposed else weight, bias]

    weights, indices = samples.normal(torch.float32, tokens, 5).softmax(1).topk(2)
    layers = [*layer(2 * units if options.gate else units, features), *layer(features, units)]
    input = samples.normal(dtype, tokens, features)
    call = arguments.Moe._make([input, indices, weights, *layers, None, *options, training])
    learned = ("input", "expert_weights", "w_in", "b_in", "w_out", "b_out") if training else ()
    return [Problem(call, moe_gradients.with_kernel, moe_gradients.with_reference, learned)]


def _turned(call: arguments.Rotary | arguments.RotaryIntoCache, source: Any) -> list[Tensor]:
    """The ops have tokens before heads, and the functions have heads first."""
    assert call.key is not None
    names = ("interleaved", "query_weight", "key_weight", "eps", "weight_offset", "round_first")
    query, key = call.query.transpose(1, 2), call.key.transpose(1, 2)
    both = source.rotary(query, call.cos, call.sin, key=key, **{x: getattr(call, x) for x in names})
    return [x.transpose(1, 2) for x in both]


def _cached_by_kernel(call: arguments.RotaryIntoCache) -> list[Tensor]:
    return [ops.rotary_into_cache(*call), call.cached_keys, call.cached_values]


def _cached_by_torch(call: arguments.RotaryIntoCache, source: Any) -> list[Tensor]:
    (query, key), cache = _turned(call, source), (call.cached_keys, call.cached_values)
    write_to_cache(key.transpose(1, 2), call.value.transpose(1, 2), *cache, call.start)
    return [query, *cache]


def rotary_trial(
    samples: Samples,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    weight_dtype: torch.dtype | None = None,
    dim: int = 64,
    width: int | None = None,
    interleaved: bool = False,
    training: bool = False,
    into_cache: bool = False,
) -> list[Problem]:
    query, key, value = (samples.normal(dtype, 2, 5, heads, dim) for heads in (36, 3, 3))
    shared: dict[str, Any] = {
        "query": query,
        "key": key,
        **{x: samples.normal(table_dtype, 1, 5, width or dim) for x in ("cos", "sin")},
        **{x: samples.normal(weight_dtype, dim) for x in ("query_weight", "key_weight")},
        "eps": 1e-6,
        "weight_offset": 1.0,
        "round_first": False,
        "interleaved": interleaved,
    }
    if into_cache:
        cache = {x: key.new_zeros(2, 3, 8, dim) for x in ("cached_keys", "cached_values")}
        start = torch.tensor(2, device=samples.device)
        writing = arguments.RotaryIntoCache(**shared, **cache, value=value, start=start)
        return [Problem(writing, _cached_by_kernel, _cached_by_torch)]
    learned = ("query", "key", "query_weight", "key_weight") if training else ()
    call = arguments.Rotary(**shared, out_dtype="")
    return [Problem(call, lambda call: rotary_gradients.rotary_forward(*call), _turned, learned)]


def _loss_call(
    samples: Samples, dtype: torch.dtype, vocabulary: int, options: LossOptions
) -> arguments.Loss:
    shapes = ((40, 32), (vocabulary, 32), (vocabulary,))
    input, weight, bias = (samples.normal(dtype, *shape, scale=0.5) for shape in shapes)
    # The first row is ignored, and the last has the last label.
    target = torch.arange(40, device=samples.device) * vocabulary // 39 - 1
    return arguments.Loss(input, weight, bias, target, *options, False, False, needs=0)


def cross_entropy_trial(
    samples: Samples,
    dtype: torch.dtype,
    capped: bool = False,
    training: bool = False,
    reduce: bool = True,
    vocabulary: int = 9001,
) -> list[Problem]:
    options = LossOptions(0.1, 0.7, _SOFTCAP * capped)

    def operands(call: arguments.Loss) -> tuple[Tensor, Tensor, Any, Tensor, LossOptions, bool]:
        return call.input, call.weight, call.bias, call.target, options, reduce

    problem = Problem(
        _loss_call(samples, dtype, vocabulary, options),
        lambda call: cross_entropy_gradients.with_kernel(*operands(call)),
        lambda call, source: cross_entropy_gradients.with_reference(*operands(call), source=source),
        ("input", "weight", "bias") if training else (),
    )
    return [problem]


def log_probs_trial(samples: Samples, dtype: torch.dtype) -> list[Problem]:
    options = LossOptions(logit_scale=2.0)

    def by_kernel(call: arguments.Loss) -> list[Tensor]:
        operands = call.input, call.weight, call.bias, call.target
        losses, statistics = cross_entropy_gradients.with_kernel(*operands, options, False, True)
        return [-losses, statistics[:, 0]]

    def by_source(call: arguments.Loss, source: Any) -> Any:
        return source.linear_log_probs(
            call.input, call.weight, call.target, bias=call.bias, temperature=0.5,
            return_entropy=True, ignore_index=-1,
        )  # fmt: skip

    call = _loss_call(samples, dtype, 9001, options)
    return [Problem(call, by_kernel, by_source, ("input", "weight", "bias"))]
