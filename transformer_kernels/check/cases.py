"""The variants that `check` tries, commonest first. Their trials are the self-check's."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..backends.arguments import DecodeAttention, DecodeLinear, Dropout
from ..functional import moe_gradients, trial_weights, trials
from ..functional.decode import decode_attention_trial, decode_linear_trial
from ..functional.dropout import dropout_forward
from ..functional.problems import Problem, Samples, Trial
from ..reference.dropout import drop_rows

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
COMMON, USUAL, RARE = range(3)


class Case(NamedTuple):
    kernel: str
    variant: str
    dtype: str
    trial: Trial  # takes `Samples` alone
    ops: tuple[str, ...]  # each must be seen to run

    @property
    def name(self) -> str:
        return f"{self.kernel}, {self.variant}, {self.dtype}"


class _Row(NamedTuple):
    """A case in any dtype."""

    rank: int
    variant: str
    trial: Trial
    ops: tuple[str, ...]


def _row(rank: int, variant: str, trial: Trial, op: str, *others: str, **keywords: Any) -> _Row:
    """In training an op named `*_forward` brings its `*_backward`."""
    training = keywords.get("training", False)
    backward = [op.removesuffix("forward") + "backward"] if training else []
    ops = (op, *backward, *others)
    variant += " with gradients" * training
    return _Row(rank, variant, functools.partial(trial, **keywords), ops)


def _attention(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    def row(rank: int, variant: str, *ops: str, dim: int = 64, **keywords: Any) -> _Row:
        trial, name = trials.attention_trial, f"head size {dim} {variant}"
        return _row(rank, name, trial, "attention_forward", *ops, dtype=dtype, dim=dim, **keywords)

    padded: dict[str, Any] = {"causal": False, "has_key_mask": True, "key_heads": 2}
    scored: dict[str, Any] = {"bias_dtype": dtype, "has_mask": True, "training": True}
    # Each head size has a tile for each of these five.
    for rank, dim in ((COMMON, 64), (USUAL, 128), (RARE, 256)):
        yield row(rank, "causal and grouped", dim=dim, training=True)
        yield row(rank, "padding and dropout", dim=dim, **padded, dropout=True, training=True)
        yield row(max(rank, USUAL), "bias and mask", "summarise_mask", dim=dim, **scored)
        yield row(rank, "1 query", dim=dim, queries=1, keys=1100, has_key_mask=True)
        yield row(max(rank, USUAL), "13 queries", dim=dim, queries=13, keys=300)
    yield row(COMMON, "padding", **padded)
    yield row(COMMON, "mask", "summarise_mask", causal=False, has_mask=True)
    yield row(USUAL, "window", dim=32, causal=False, window=40, training=True)
    yield row(USUAL, "softcap and ALiBi", capped=True, alibi=True, training=True)
    yield row(USUAL, "sinks", sinks_dtype=dtype, window=128, training=True)
    yield row(USUAL, "sinks and 1 query", sinks_dtype=dtype, queries=1, keys=1100)
    yield row(USUAL, "odd lengths", dim=80, queries=131, keys=131, training=True)
    yield row(RARE, "narrower values", dim=40, value_dim=24, queries=77, keys=65, training=True)
    yield row(RARE, "odd lengths", dim=13, queries=33, keys=1031, dropout=True)


def _packed_attention(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    row = functools.partial(
        _row, trial=trials.packed_attention_trial, op="packed_attention_forward", dtype=dtype
    )
    yield row(COMMON, "head size 64")
    yield row(COMMON, "head size 64 dropout", dropout=True, training=True)
    yield row(USUAL, "head size 32 bias", dim=32, bias_dtype=dtype, training=True)
    yield row(RARE, "head size 64 sinks", value_dim=40, sinks_dtype=dtype, training=True)
    yield row(RARE, "head size 128 softcap and ALiBi", dim=128, capped=True, alibi=True)


def _norm(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    row = functools.partial(
        _row, trial=trials.norm_trial, op="add_norm_forward", dtype=dtype, weight_dtype=dtype
    )
    layer: dict[str, Any] = {"bias_dtype": dtype, "residual_dtype": dtype}
    rms: dict[str, Any] = {"rms": True, "training": True}
    yield row(COMMON, "layer 768", bias_dtype=dtype)
    yield row(COMMON, "layer 768 residual and dropout", **layer, dropout=True, training=True)
    yield row(COMMON, "RMS 4096 residual", **rms, width=4096, residual_dtype=dtype, rows=300)
    if dtype != torch.float32:
        wide: dict[str, Any] = dict.fromkeys([*layer, "weight_dtype"], torch.float32)
        yield row(COMMON, "layer 1024 under autocast", **wide, width=1024, training=True, rows=300)
        yield row(USUAL, "RMS 2048 rounded first", **rms, width=2048, round_first=True)
    yield row(USUAL, "layer 384 scaled", **layer, width=384, scale_dtype=dtype, training=True)
    # The CUDA kernel has a form for each count of 256-column chunks, and one for other rows.
    for width in (64, 1001, 1536, 3072, 8192, 16384, 20000):
        yield row(RARE, f"layer {width} residual", **layer, width=width, training=True)


def _feed_forward(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    row = functools.partial(
        _row, trial=trials.feed_forward_trial, op="feed_forward_forward", dtype=dtype
    )
    large: dict[str, Any] = {"tokens": 600, "features": 256, "units": 1024, "training": True}
    # The TMA cannot move such rows, so these take the general kernels on every GPU.
    odd: dict[str, Any] = {"tokens": 301, "features": 83, "units": 141, "training": True}
    yield row(COMMON, "GELU", activation="gelu", **large)
    yield row(COMMON, "gated SiLU", activation="silu", gated=True, **large)
    yield row(COMMON, "GELU 150 tokens", activation="gelu", tokens=150)
    yield row(USUAL, "gated SiLU 150 tokens", activation="silu", gated=True, tokens=150)
    yield row(USUAL, "tanh GELU on Conv1D", activation="gelu_tanh", conv1d=True, training=True)
    yield row(USUAL, "quick GELU odd sizes", activation="quick_gelu", **odd)
    yield row(USUAL, "gated GELU odd sizes", activation="gelu", gated=True, **odd)
    # ReLU's slope jumps at 0, where one rounding can change a gradient by more than any limit.
    yield row(USUAL, "ReLU and dropout", activation="relu", dropout=True)
    yield row(
        RARE, "squared ReLU and dropout", activation="relu_squared", dropout=True, training=True
    )
    yield row(RARE, "gated SiLU 3 tokens", activation="silu", gated=True, tokens=3, training=True)


def _experts(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    swiglu = moe_gradients.Options("silu", "concatenated", 0.0, 1.0, 0.0, weight_inputs=False)
    row = functools.partial(_row, trial=trials.moe_trial, op="moe_forward", dtype=dtype)
    clamped = swiglu._replace(gate="interleaved", limit=2.0, alpha=1.702, up_offset=1.0)
    gpt_oss: dict[str, Any] = {"options": clamped, "biased": True, "transposed": True}
    # A GPU has kernels for a few tokens, and tiles for short and for long groups of them.
    for rank, tokens in ((COMMON, 1), (USUAL, 60), (COMMON, 600)):
        name, training = f"{tokens} token{'s' * (tokens > 1)}", tokens > 1
        yield row(rank, f"gated SiLU {name}", options=swiglu, tokens=tokens, training=training)
        yield row(USUAL, f"clamped and transposed {name}", **gpt_oss, tokens=tokens)
    yield row(USUAL, "clamped and transposed 600 tokens", **gpt_oss, tokens=600, training=True)
    plain = swiglu._replace(activation="gelu", gate="", weight_inputs=True)
    odd: dict[str, Any] = {"options": plain, "biased": True, "features": 83, "units": 141}
    yield row(RARE, "weighted inputs odd sizes 13 tokens", **odd, tokens=13)
    yield row(RARE, "weighted inputs odd sizes 301 tokens", **odd, tokens=301, training=True)


def _projections(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    # The gradients are products of `linear_forward`'s on a CPU, and cuBLAS's on a GPU.
    trial = functools.partial(trials.linear_trial, dtype=dtype, training=not on_gpu)
    ops = {"qkv": "qkv_forward", "residual": "linear_forward"}
    for kind, op in (ops if on_gpu else ops | {"plain": "linear_forward"}).items():
        row = functools.partial(_row, trial=trial, op=op, kind=kind)
        yield row(COMMON, kind, features=384)
        yield row(USUAL, f"{kind} on Conv1D", tokens=150, conv1d=True)
        yield row(RARE, f"{kind} odd sizes", tokens=259, features=83)
        yield row(RARE, f"{kind} 3 tokens", tokens=3, features=400)
        yield row(RARE, f"{kind} 3 tokens on Conv1D", tokens=3, features=400, conv1d=True)


def _rotary(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    trial = functools.partial(trials.rotary_trial, dtype=dtype, table_dtype=dtype)
    row = functools.partial(_row, trial=trial, op="rotary_forward", training=True)
    yield row(COMMON, "head size 64")
    yield _row(COMMON, "head size 64 into a cache", trial, "rotary_into_cache", into_cache=True)
    yield row(USUAL, "head size 128 with a norm", dim=128, weight_dtype=dtype)
    yield row(USUAL, "head size 80 partial", dim=80, width=20, table_dtype=torch.float32)
    yield row(RARE, "head size 96 interleaved", dim=96, interleaved=True)


def _loss(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    trial = functools.partial(trials.cross_entropy_trial, dtype=dtype)
    learning = functools.partial(trial, training=True)
    ops = ("linear_cross_entropy_forward", "product_into", "cross_entropy_rows")
    yield _row(COMMON, "sum with gradients", learning, *ops)
    yield _row(
        USUAL, "each row with softcap", trial, *ops, capped=True, reduce=False, training=True
    )
    yield _row(USUAL, "log-probabilities and entropy", trials.log_probs_trial, *ops, dtype=dtype)
    yield _row(RARE, "sum over 50257 labels with gradients", learning, *ops, vocabulary=50257)
    yield _row(RARE, "each row of 101 labels", trial, *ops, vocabulary=101, reduce=False)


def _kinds(named: Any, dtype: torch.dtype, tensors: str, **options: Any) -> Any:
    """A decoding op's call with a dtype in place of each of `tensors`, as its trial takes it."""
    plain = {"eps": 1e-6, "weight_offset": 0.0, "round_first": False, "starts_early": False}
    plain |= {"interleaved": False, "rotary_start": 0} if named is DecodeAttention else {}
    given = plain | dict.fromkeys(tensors.split(), dtype) | options
    return named(**dict.fromkeys(named._fields) | given)


def _products(dtype: torch.dtype, tensors: str, **options: Any) -> Any:
    options = {"norm": "", "keep_stream": False, "activation": ""} | options
    return _kinds(DecodeLinear, dtype, f"input w_first {tensors}", **options)


def _decode_linear(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    def row(
        rank: int, variant: str, tensors: str, lone: bool, conv1d: bool = False, **options: Any
    ) -> _Row:
        kinds = _products(dtype, tensors, **options)
        variant += f" {'1 token' if lone else '5 tokens'}" + " on Conv1D" * conv1d
        sizes = {"features": 83, "units": 67} if rank == RARE else {}
        layout = {"tokens": 1 if lone else 5, "is_dense": not conv1d}
        op = "decode_linear"
        return _row(rank, variant, decode_linear_trial, op, kinds=kinds, **layout, **sizes)

    for rank, lone in ((COMMON, True), (USUAL, False)):
        yield row(rank, "norm and qkv", "norm_weight w_second w_third", lone, norm="rms")
        yield row(rank, "gated", "norm_weight w_second", lone, norm="rms", activation="silu")
        yield row(rank, "residual", "b_first residual", lone, conv1d=True)
        hidden = "norm_weight norm_bias b_first"
        yield row(USUAL, "hidden", hidden, lone, True, norm="layer", activation="gelu_tanh")
        branch = "norm_weight branch_weight branch_residual"
        yield row(RARE, "branch odd sizes", branch, lone, norm="rms", keep_stream=True)


def _quantised(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    def linear(rank: int, variant: str, kinds: Any, tokens: int, *formats: str) -> _Row:
        variant += f" {tokens} token{'s' * (tokens > 1)}"
        trial = functools.partial(trial_weights.linear_trial, kinds=kinds, formats=formats)
        return _row(rank, variant, trial, "quantised_linear", tokens=tokens, **sizes_of(*formats))

    def sizes_of(*formats: str) -> dict[str, int]:
        """A row takes more than one step of every tile, and ends within one."""
        features = 1216 if any(x.startswith("4 bits") for x in formats) else 1200
        return {"features": features, "units": 64 if "4 bits interleaved" in formats else 51}

    qkv = _products(dtype, "norm_weight w_second w_third", norm="rms")
    gated = _products(dtype, "norm_weight w_second", norm="rms", activation="silu")
    residual = _products(dtype, "b_first residual")
    ranks = {"4 bits nested": COMMON, "int8": COMMON, "4 bits": USUAL, "int8 per tensor": RARE}
    for format, rank in (ranks if on_gpu else ranks | {"4 bits interleaved": USUAL}).items():
        later = max(rank, USUAL)
        yield linear(rank, f"{format} norm and qkv", qkv, 1, *[format] * 3)
        yield linear(later, f"{format} gated", gated, 5, format, format)
        # A GPU widens the weight for more tokens, and for every gradient.
        yield linear(later, f"{format} residual", residual, 1 if on_gpu else 150, format)
        given: dict[str, Any] = {"dtype": dtype, "format": format, **sizes_of(format)}
        yield _row(rank, f"{format} widened", trial_weights.widening_trial, "widen_weight", **given)
        if not on_gpu:
            trial, op = trial_weights.backward_trial, "quantised_linear_backward"
            yield _row(later, f"{format} gradient of 50 tokens", trial, op, tokens=50, **given)
    for tokens in (1, 16):
        yield linear(RARE, "mixed formats", qkv, tokens, "4 bits nested", "int8")


def _decode_attention(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    def row(
        rank: int,
        variant: str,
        tensors: str,
        dim: int,
        group: int,
        value_dim: int = 0,
        **options: Any,
    ) -> _Row:
        options = {"scale": dim**-0.5, "softcap": 0.0} | options
        tensors += " query cached_keys cached_values"
        kinds = _kinds(DecodeAttention, dtype, tensors, **options)
        sizes = {"group": group, "dim": dim, "value_dim": value_dim or dim}
        name, op = f"head size {dim} {variant}", "decode_attention"
        return _row(rank, name, decode_attention_trial, op, kinds=kinds, **sizes)

    writes: dict[str, Any] = {"position": torch.int64}
    padded: dict[str, Any] = {"key_mask": torch.bool}
    turns = "key value cos sin"
    yield row(COMMON, "rotary", turns, 64, 4, **writes)
    yield row(USUAL, "padding and bias", "key value bias", 64, 1, **writes, **padded)
    yield row(USUAL, "cross-attention", "", 64, 1, **padded)
    yield row(USUAL, "rotary and norm", f"{turns} query_weight key_weight", 128, 2, **writes)
    yield row(USUAL, "sinks and interleaved", f"{turns} sinks", 64, 8, **writes, interleaved=True)
    yield row(USUAL, "latent", "key cos sin", 576, 16, 512, **writes, rotary_start=512)
    yield row(RARE, "narrower values", turns, 192, 1, 128, **writes)
    yield row(RARE, "shared keys", "cos sin query_weight", 512, 4, **writes)
    yield row(RARE, "rotary and softcap", turns, 256, 20, **writes, softcap=2.0)


def _dropout_trial(samples: Samples, dtype: torch.dtype) -> list[Problem]:
    problem = Problem(
        Dropout(samples.normal(dtype, 300, 1001), samples.seed, dropout_p=0.25),
        lambda call: dropout_forward(*call),
        lambda call, _: drop_rows(call.input, call.dropout_p, call.seed),
        learned=("input",),
    )
    return [problem]


def _dropout(dtype: torch.dtype, on_gpu: bool) -> Iterator[_Row]:
    if not on_gpu:  # where it is torch's own
        yield _row(COMMON, "with gradients", _dropout_trial, "dropout_forward", dtype=dtype)


KERNELS = {
    "attention": _attention,
    "packed attention": _packed_attention,
    "norm": _norm,
    "feed-forward": _feed_forward,
    "experts": _experts,
    "projection": _projections,
    "rotary": _rotary,
    "loss": _loss,
    "decode linear": _decode_linear,
    "decode attention": _decode_attention,
    "dropout": _dropout,
    "quantised": _quantised,
}


def for_device(device_type: str) -> list[Case]:
    """By rank and dtype. Within those the kernels take turns, so a short run reaches them all."""
    placed = []
    for dtype_index, (label, dtype) in enumerate(DTYPES.items()):
        for kernel, rows_of in KERNELS.items():
            turns = dict.fromkeys((COMMON, USUAL, RARE), 0)
            for row in rows_of(dtype, device_type == "cuda"):
                turns[row.rank] += 1
                case = Case(kernel, row.variant, label, row.trial, row.ops)
                placed.append(((row.rank, dtype_index, turns[row.rank]), case))
    return [case for _, case in sorted(placed, key=lambda x: x[0])]
