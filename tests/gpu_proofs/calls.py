"""Calls of the real Triton launchers on CPU tensors, for a stand-in driver to compile."""

import torch

from transformer_kernels.backends.cuda import launch_triton

SEED = torch.zeros(1, dtype=torch.int64)


def _heads(dtype, dim, length):
    return [torch.empty(2, length, 4, dim, dtype=dtype).transpose(1, 2) for _ in range(3)]


def attention(dtype, dim, features=(), length=320, bias_dtype=None):
    def operand(name, operand_dtype, *shape):
        return torch.empty(shape, dtype=operand_dtype) if name in features else None

    masks = (
        operand("bias", bias_dtype or dtype, 1, 4, length, length),
        operand("mask", torch.bool, 2, 1, length, length),
        operand("padding", torch.bool, 2, 1, 1, length),
    )
    options = (0.125, -1, 0, False, 0.1 * ("dropout" in features))
    launch_triton("attention_forward", *_heads(dtype, dim, length), *masks, SEED, *options)


def packed_attention(dtype, dim, features=(), length=320):
    x = torch.empty(length, 4, dim, dtype=dtype)
    starts = torch.tensor([0, 1, length], dtype=torch.int32)
    options = (0.125, -1, -1, False, 0.1 * ("dropout" in features))
    launch_triton(
        "packed_attention_forward", x, x, x, starts, starts, SEED, length, length, *options
    )


def feed_forward(dtype, gated, activation="gelu", training=False, length=320):
    x, weight = torch.zeros(length, 256, dtype=dtype), torch.zeros(256, 256, dtype=dtype)
    layer = (weight, weight[0])
    layers = (*layer, *(layer if gated else (None, None)), *layer)
    launch_triton("feed_forward_forward", x, *layers, SEED, activation, 0.1 * training, training)


def add_norm(dtype, width, rms=False, training=False, length=320):
    x = torch.empty(length, width, dtype=dtype)
    options = (1e-5, rms, 0.1 * training, training, False)
    launch_triton("add_norm_forward", x, x, x[0], x[0], SEED, *options)
