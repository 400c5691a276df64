"""Code that `accelerate` does not read, under our backend of `torch.compile`."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from transformer_kernels.verify.copies import model_copy

from .model_cases import DEPTH
from .op_peers import compiled
from .own_code_cases import Block
from .workload import DEVICE, EAGER, OURS, Rival, Workload

HAS_DIFFUSERS = importlib.util.find_spec("diffusers") is not None


class SpelledNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.pow(2).mean(-1, keepdim=True)
        return self.weight * (centred / torch.sqrt(variance + self.eps)) + self.bias


class SpelledBlock(Block):
    """Its norms and its GELU are written out too."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__(width, length, spelled_out=True)
        self.norm1, self.norm2 = SpelledNorm(width), SpelledNorm(width)

    def activate(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _workload(
    stock: nn.Module, call: Callable[[Any], Tensor], dtype: torch.dtype, train: bool, tokens: int
) -> Workload:
    from transformer_kernels.engine.dynamo.backend import backend

    with torch.no_grad():
        upstream = torch.randn_like(call(stock))

    def step(run: Any, weights: list[Tensor]) -> Any:
        with torch.set_grad_enabled(train):
            out = call(run)
        return torch.autograd.grad(out, weights, upstream) if train else out

    def rival(wrap: Callable[[nn.Module], Any]) -> Rival:
        model = model_copy(stock)
        return Rival(functools.partial(step, wrap(model), [*model.parameters()]))

    wraps = {
        EAGER: lambda model: model,
        OURS: functools.partial(compiled, backend=backend),
        "compile": compiled,
        "ours without Inductor": functools.partial(
            compiled, backend=backend, options={"inductor": False}
        ),
    }
    rivals = {name: functools.partial(rival, wrap) for name, wrap in wraps.items()}
    return Workload(rivals, dtype, items=(tokens, "tokens"), tolerance=DEPTH, rounds=11)


def gpt(
    dtype: torch.dtype, train: bool, batch: int, length: int, layers: int = 6, width: int = 384
) -> Workload:
    with DEVICE:
        stock = nn.Sequential(*(SpelledBlock(width, length) for _ in range(layers))).to(dtype)
    x = torch.randn(batch, length, width, device=DEVICE, dtype=dtype)
    return _workload(stock, lambda model: model(x), dtype, train, batch * length)


def flux(dtype: torch.dtype, train: bool, batch: int, tokens: int) -> Workload:
    """Two blocks with a stream each for text and image and two with one, of width 512."""
    from diffusers import FluxTransformer2DModel

    with DEVICE:
        stock = FluxTransformer2DModel(
            num_layers=2, num_single_layers=2, attention_head_dim=64, num_attention_heads=8,
            joint_attention_dim=512, pooled_projection_dim=256, axes_dims_rope=(16, 24, 24),
        ).to(dtype)  # fmt: skip
        text, image = tokens // 8, tokens - tokens // 8
        inputs = {
            "hidden_states": torch.randn(batch, image, 64, dtype=dtype),
            "encoder_hidden_states": torch.randn(batch, text, 512, dtype=dtype),
            "pooled_projections": torch.randn(batch, 256, dtype=dtype),
            "timestep": torch.rand(batch, dtype=dtype),
            "img_ids": torch.randint(32, (image, 3)).float(),
            "txt_ids": torch.zeros(text, 3),
        }
    return _workload(stock, lambda model: model(**inputs).sample, dtype, train, batch * tokens)
