"""Each feature through each interface that users call, at sizes that nothing was tuned to."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.verify.copies import model_copy

from .op_peers import compiled
from .workload import DEVICE, EAGER, OURS, Rival, Workload

INTERFACES = ("tk.functional", "tk.nn", "accelerate", "accelerate under compile")
HEAD_SIZE = 40

Run = Callable[[Tensor], Tensor]


class Feature(NamedTuple):
    stock: Callable[[int], nn.Module]  # of a width
    drop_in: Callable[[int], nn.Module]  # whose parameters come in the same order
    functional: Callable[[Any, Tensor], Tensor]  # on the stock module's weights
    call: Callable[[Any, Tensor], Tensor] = lambda module, x: module(x)


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))


def _attention(library: Any, width: int) -> nn.Module:
    return library.MultiheadAttention(width, width // HEAD_SIZE, batch_first=True)


def _layer(library: Any, width: int) -> nn.Module:
    heads = width // HEAD_SIZE
    return library.TransformerEncoderLayer(width, heads, 3 * width, 0.0, F.gelu, batch_first=True)


def _attend(m: Any, x: Tensor) -> Tensor:
    heads = tk.functional.linear(x, m.in_proj_weight, m.in_proj_bias).unflatten(
        2, (3, m.num_heads, -1)
    )
    mixed = tk.functional.attention(*heads.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    return tk.functional.linear(mixed, m.out_proj.weight, m.out_proj.bias)


def _encode(m: Any, x: Tensor) -> Tensor:
    x = tk.functional.add_norm(_attend(m.self_attn, x), x, m.norm1.weight, m.norm1.bias)
    branch = tk.functional.feed_forward(x, *m.linear1.parameters(), *m.linear2.parameters())
    return tk.functional.add_norm(branch, x, m.norm2.weight, m.norm2.bias)


FEATURES = {
    "LayerNorm": Feature(
        nn.LayerNorm,
        tk.nn.LayerNorm,
        lambda m, x: tk.functional.layer_norm(x, m.normalized_shape, m.weight, m.bias),
    ),
    "RMSNorm": Feature(
        nn.RMSNorm,
        tk.nn.RMSNorm,
        lambda m, x: tk.functional.rms_norm(x, m.normalized_shape, m.weight),
    ),
    "feed-forward": Feature(
        _mlp,
        lambda width: tk.nn.FeedForward(width, 3 * width),
        lambda m, x: tk.functional.feed_forward(x, m[0].weight, m[0].bias, m[2].weight, m[2].bias),
    ),
    "self-attention": Feature(
        functools.partial(_attention, nn),
        functools.partial(_attention, tk.nn),
        _attend,
        lambda m, x: m(x, x, x, need_weights=False)[0],
    ),
    "encoder layer": Feature(
        functools.partial(_layer, nn), functools.partial(_layer, tk.nn), _encode
    ),
}


def _through(interface: str, feature: Feature, stock: nn.Module, width: int) -> tuple[Any, Run]:
    """The module that holds the weights, and a call of it."""
    if interface == "tk.functional":
        return stock, functools.partial(feature.functional, stock)
    if interface == "tk.nn":
        module = feature.drop_in(width).to(next(stock.parameters())).train(stock.training)
        for own, given in zip(module.parameters(), stock.parameters(), strict=True):
            own.data = given.data
    else:
        module = tk.accelerate(model_copy(stock))
    run = compiled(module) if interface.endswith("compile") else module
    return module, functools.partial(feature.call, run)


def through(
    name: str, interface: str, dtype: torch.dtype, train: bool, shape: tuple[int, int, int]
) -> Workload:
    feature, width = FEATURES[name], shape[2]
    stock = feature.stock(width).to(DEVICE, dtype).train(train)
    x, upstream = torch.randn(2, *shape, device=DEVICE, dtype=dtype)
    x.requires_grad_(train)

    def entry(module: nn.Module, run: Run) -> Rival:
        leaves = [x, *module.parameters()]
        if train:
            return Rival(lambda: torch.autograd.grad(run(x), leaves, upstream))
        return Rival(torch.no_grad()(functools.partial(run, x)))

    rivals = {
        EAGER: lambda: entry(stock, functools.partial(feature.call, stock)),
        OURS: lambda: entry(*_through(interface, feature, stock, width)),
    }
    if interface.endswith("compile"):
        copy = model_copy(stock)
        rivals["compile"] = lambda: entry(copy, functools.partial(feature.call, compiled(copy)))
    return Workload(rivals, dtype, tolerance=3, weighed=())
