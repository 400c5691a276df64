"""Workloads of mixtures of experts and other recent architectures, with default options."""

from typing import Any

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.verify.copies import model_copy

from . import generation_cases, op_cases
from .model_cases import DEPTH, eager_and_ours, gradients, infer
from .op_peers import compiled
from .recent_models import VOCABULARY, build
from .workload import DEVICE, EAGER, ON_GPU, OURS, Rival, Workload

# What a Qwen3-MoE needs to have the layers of Qwen3-30B-A3B.
A3B = {"width": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
A3B |= {"num_local_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}


def step(name: str, dtype: torch.dtype, train: bool, tokens: int, **sizes: Any) -> Workload:
    """A prompt, or forward and backward, on one sequence."""
    stock = build(name, dtype=dtype, **sizes).train(train)
    ids = torch.randint(3, VOCABULARY, (1, tokens), device=DEVICE)
    inputs = {"input_ids": ids, "use_cache": False} | ({"labels": ids} if train else {})
    run = gradients if train else lambda *args: infer(*args).logits
    rivals = eager_and_ours(stock, run, inputs)
    if ON_GPU:

        def with_compile() -> Rival:
            model = compiled(model_copy(stock))
            return Rival(lambda: run(model, inputs))

        rivals["compile"] = with_compile
    return Workload(rivals, dtype, items=(tokens, "tokens"), tolerance=DEPTH)


def generation(name: str, dtype: torch.dtype, **sizes: Any) -> Workload:
    return generation_cases.of_model(build(name, dtype=dtype, **sizes), "1x32", new_tokens=64)


def _experts(dtype: torch.dtype, **sizes: Any) -> Any:
    """transformers' own module, which is eager's rival."""
    return build("Qwen3-MoE", layers=1, dtype=dtype, **sizes).model.layers[0].mlp.experts


def _ours(x: Tensor, indices: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return tk.functional.moe_feed_forward(
        x, indices, weights, w_in, None, w_out, None, gate="concatenated"
    )


def experts(dtype: torch.dtype, train: bool, tokens: int, **sizes: Any) -> Workload:
    """Each token takes 8 experts at random."""
    stock = _experts(dtype, **sizes)
    count, width, hidden = stock.down_proj.shape
    weights, indices = torch.rand(tokens, count, device=DEVICE).topk(8)
    x = op_cases.normal(dtype, tokens, width)
    return op_cases.workload_of(
        lambda x, weights, *stacks: _ours(x, indices, weights, *stacks),
        lambda x, weights, *_: stock(x, indices, weights),
        {},
        [x, weights.to(dtype), stock.gate_up_proj, stock.down_proj],
        torch.randn_like(x) if train else None,
        flops=6 * indices.numel() * width * hidden * (3 if train else 1),
    )


def experts_of_a_token(dtype: torch.dtype) -> Workload:
    """Successive calls take other experts, which together overflow the caches."""
    stock = _experts(dtype).requires_grad_(False)
    stacks = stock.gate_up_proj, stock.down_proj
    choices = torch.randperm(len(stock.down_proj), device=DEVICE).view(-1, 1, 8).unbind()
    x, weights = op_cases.normal(dtype, 1, stock.down_proj.shape[1]), op_cases.normal(dtype, 1, 8)
    rivals = {
        name: lambda run=run: Rival(
            lambda: [run(x, indices, weights) for indices in choices], repeats=len(choices)
        )
        for name, run in ((EAGER, stock), (OURS, lambda *given: _ours(*given, *stacks)))
    }
    size = sum(x.nbytes for x in stacks) / len(choices)
    return Workload(rivals, dtype, bytes=size, weighed=(), only_reads=True)
