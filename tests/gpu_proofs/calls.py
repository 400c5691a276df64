"""Calls of the real Triton launchers on CPU tensors, for a stand-in driver to compile."""

import torch

from transformer_kernels.backends.arguments import DecodeLinear
from transformer_kernels.backends.checks import DTYPE_NAMES
from transformer_kernels.backends.cuda import launch_triton
from transformer_kernels.functional.problems import Samples
from transformer_kernels.functional.quantised import with_scales
from transformer_kernels.functional.trial_weights import random_weight

from ..support.direct_calls import outputs

SEED = torch.zeros(1, dtype=torch.int64)
ALL = 0b1111  # gradients


def _heads(dtype, dim, length, value_dim):
    widths = (dim, dim, value_dim or dim)
    return [torch.empty(2, length, 4, width, dtype=dtype).transpose(1, 2) for width in widths]


def _attend(op, arguments, needs, joined=False):
    """With `needs`, launches the backward kernels alone."""
    if not needs:
        launch_triton(f"{op}_forward", *arguments)
        return
    out, stats = getattr(outputs, f"{op}_forward")(*arguments)
    launch_triton(f"{op}_backward", out, out, stats, *arguments, needs, joined)


def attention(dtype, dim, features=(), length=320, bias_dtype=None, needs=0, value_dim=None):
    def operand(name, operand_dtype, *shape):
        return torch.empty(shape, dtype=operand_dtype) if name in features else None

    mask = operand("mask", torch.bool, 2, 1, length, length)
    masks = (
        operand("bias", bias_dtype or dtype, 1, 4, length, length),
        operand("alibi", torch.float32, 1, 4),
        operand("sinks", dtype, 4),
        mask,
        None if mask is None else outputs.summarise_mask(mask)[0],
        operand("padding", torch.bool, 2, 1, 1, length),
    )
    options = (0.125, -1, 0, False, 0.1 * ("dropout" in features), 50.0 * ("softcap" in features))
    _attend(
        "attention",
        (*_heads(dtype, dim, length, value_dim), *masks, SEED, *options),
        needs,
        "joined" in features,
    )


def decode(dtype, dim, features=(), keys=320, queries=1, bias_dtype=None):
    query, cache = (
        torch.empty(2, 8, queries, dim, dtype=dtype),
        torch.empty(2, 2, keys, dim, dtype=dtype),
    )
    masks = {
        "bias": torch.empty(queries, keys, 8, dtype=bias_dtype or dtype).permute(2, 0, 1)[None],
        "alibi": torch.empty(1, 8),
        "sinks": torch.empty(8, dtype=dtype),
        "mask": torch.empty(2, 1, queries, keys, dtype=torch.bool),
        "blocks": None,
        "padding": torch.empty(2, 1, 1, keys, dtype=torch.bool),
    }
    given = (mask if name in features else None for name, mask in masks.items())
    launch_triton(
        "attention_forward",
        query,
        cache,
        cache,
        *given,
        None,
        0.125,
        -1,
        0,
        True,
        0.0,
        50.0 * ("softcap" in features),
    )


def packed_attention(dtype, dim, features=(), length=320, needs=0):
    x = torch.empty(length, 4, dim, dtype=dtype)
    starts = torch.tensor([0, 1, length], dtype=torch.int32)
    options = (0.125, -1, -1, False, 0.1 * ("dropout" in features), 50.0 * ("softcap" in features))
    bias = torch.empty(1, 4, length, length, dtype=dtype) if "bias" in features else None
    offsets = (starts, starts, SEED, length, length, "checked" not in features)
    _attend(
        "packed_attention",
        (x, x, x, bias, None, x[0, :, 0] if "sinks" in features else None, *offsets, *options),
        needs,
        "joined" in features,
    )


def summarise_mask(length=320):
    launch_triton("summarise_mask", torch.empty(2, 1, length, length, dtype=torch.bool))


def projections(dtype, length=320):
    x, weight = torch.zeros(length, 256, dtype=dtype), torch.zeros(256, 256, dtype=dtype)
    launch_triton("qkv_forward", x, weight, weight[0], *(weight[:64], weight[0, :64]) * 2)
    launch_triton("linear_forward", x, weight, weight[0], x.float())


def feed_forward(dtype, gated, activation="gelu", training=False, length=320, needs=0):
    x, weight = torch.zeros(length, 256, dtype=dtype), torch.zeros(256, 256, dtype=dtype)
    options = (SEED, activation, 0.1 * training)
    if needs:
        products = x.repeat(1 + gated, 1, 1)
        launch_triton("feed_forward_backward", x, weight, products, *options, needs)
        return
    layer = (weight, weight[0])
    layers = (*layer, *(layer if gated else (None, None)), *layer)
    launch_triton("feed_forward_forward", x, *layers, None, *options, training)


def add_norm(dtype, width, rms=False, training=False, length=320, needs=0):
    x = torch.empty(length, width, dtype=dtype)
    options = (SEED, 1e-5, rms, 0.1 * training, 0.5, 1.0)
    if needs:
        launch_triton("add_norm_backward", x, x, x, x[0], None, None, *options, "bfloat16", needs)
    else:
        launch_triton("add_norm_forward", x, x, x[0], x[0], x[0], *options, training, training, "")


def cross_entropy(dtype, vocabulary=50257, length=4, needs=0, softcap=0.0, entropy=False):
    logits = torch.empty(length, -(-vocabulary // 64) * 64, dtype=dtype)[:, :vocabulary]
    target, factors = torch.empty(length, dtype=torch.int64), torch.empty(length) if needs else None
    options = (factors, factors if entropy else None, 0.1, 0.5, softcap, entropy)
    launch_triton("cross_entropy_rows", logits, target, *options)


def rotary(
    dtype, dim=128, width=128, interleaved=False, heads=(32, 8), length=320, needs=0, normed=False
):
    query, key = (torch.empty(2, length, count, dim, dtype=dtype) for count in heads)
    table = torch.empty(1, length, width, dtype=dtype)
    weight = torch.empty(dim, dtype=dtype) if normed else None
    shared = (table, table, weight, weight)
    if needs:
        inputs = (query, key) if normed else (None, None)
        launch_triton(
            "rotary_backward", query, key, key, *inputs, *shared, 1e-6, 1.0, interleaved, "bfloat16"
        )
        return
    options = (1e-6, 1.0, normed, interleaved)
    launch_triton("rotary_forward", query, key, *shared, *options, "")
    cache = torch.empty(2, 2, heads[1], 512, dim, dtype=dtype)
    launch_triton("rotary_into_cache", query, key, key, *shared, *cache, torch.tensor(0), *options)


def _quantised(format, features):
    return random_weight(Samples(torch.device("cpu")), format, 512, features)


def widen(dtype, format, features=2048):
    launch_triton("widen_weight", *_quantised(format, features).tensors, DTYPE_NAMES[dtype])


def matvec(dtype, tokens=1, conv1d=False, early=False, features=2048, format=None, only=None):
    """A Llama's products, one of them after Gemma's norm of a branch. With `conv1d`, GPT-2's.

    They are QKV, the gated product and the one with a residual, of which `only` may pick one.
    """
    x, weight = (
        torch.empty(tokens, 1, features, dtype=dtype),
        torch.empty(512, features, dtype=dtype),
    )
    weight, vector = weight.T.contiguous().T if conv1d else weight, x[0, 0]
    weight = _quantised(format, features) if format else weight
    layer, absent = (weight, weight[:, 0].contiguous() if conv1d else None), (None, None)
    norm = (vector, vector if conv1d else None)
    options = ("layer" if conv1d else "rms", 1e-5, 0.0, not conv1d, conv1d)
    others = absent if conv1d else layer
    residual, plain = torch.empty(tokens, 1, 512, dtype=dtype), ("", 0.0, 0.0, False, False, "")
    gemmas, activation = (absent, "gelu_tanh") if conv1d else ((vector, x), "silu")
    products = (
        (*norm, *layer, *others, *others, None, *absent, *options, ""),
        (*norm, *layer, *others, *absent, None, *gemmas, *options, activation),
        (*absent, *layer, *absent, *absent, residual, *absent, *plain),
    )
    for arguments in products if only is None else [products[only]]:
        call = DecodeLinear(x, *arguments, early)
        if format:
            launch_triton("quantised_linear", *with_scales(call))
        else:
            launch_triton("decode_linear", *call)


def cache_attention(dtype, dim, features=(), slots=256, heads=(32, 8), early=False, value_dim=None):
    """With "latent" the values are the keys' first features, and rotary turns the others."""

    def operand(name, *shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype) if name in features else None

    value_dim, start = value_dim or dim, value_dim if "latent" in features else 0
    query, key = (torch.empty(2, 1, count, dim, dtype=dtype) for count in heads)
    keys, values = (torch.empty(2, heads[1], slots, x, dtype=dtype) for x in (dim, value_dim))
    value, values = (None, keys[..., :start]) if start else (key[..., :value_dim], values)
    table, weight = operand("rotary", 2, 1, dim - start), operand("norm", dim)
    key, value = (None, None) if "cross" in features or "shared" in features else (key, value)
    launch_triton(
        "decode_attention",
        *(query, key, value, table, table, weight, None if key is None else weight, keys, values),
        None if "cross" in features else torch.tensor(0),
        operand("bias", 1, heads[0], 1, slots),
        operand("padding", 2, 1, 1, slots, dtype=torch.bool),
        operand("sinks", heads[0]),
        *(0.125, 50.0 * ("softcap" in features), 1e-6, 1.0, True, "interleaved" in features),
        *(start, early),
    )


# Each model's layer: its choices, whether its stacks are transposed and have biases, its options.
MIXTURES = {
    "qwen": (8, False, False, ("silu", "concatenated", 0.0, 1.0, 0.0, False)),
    "gpt-oss": (4, True, True, ("silu", "interleaved", 7.0, 1.702, 1.0, False)),
    "llama4": (1, True, False, ("silu", "concatenated", 0.0, 1.0, 0.0, True)),
    "nllb": (2, False, True, ("relu", "", 0.0, 1.0, 0.0, False)),
}


def moe(dtype, model="qwen", tokens=320, training=False, needs=0, features=256, experts=4):
    choices, transposed, biased, options = MIXTURES[model]
    x = torch.zeros(tokens, features, dtype=dtype)
    routing = [torch.zeros(tokens, choices, dtype=kind) for kind in (torch.int64, dtype)]

    def layer(rows):
        shape = (experts, features, rows) if transposed else (experts, rows, features)
        weight, bias = torch.zeros(shape, dtype=dtype), torch.zeros(experts, rows, dtype=dtype)
        return weight.mT if transposed else weight, bias if biased else None

    (w_in, b_in), (w_out, b_out) = layer(features * (2 if options[1] else 1)), layer(features)
    if needs:
        products = torch.zeros(tokens * choices, w_in.shape[1], dtype=dtype)
        needs &= 0b111111 if biased else 0b010111
        launch_triton("moe_backward", x, products, x, *routing, w_in, w_out, b_out, *options, needs)
    else:
        launch_triton("moe_forward", x, *routing, w_in, b_in, w_out, b_out, x, *options, training)
