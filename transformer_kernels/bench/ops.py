"""Op workloads: ours beside torch's own, on the same operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional

Make = Callable[..., Tensor]  # a random operand of a shape


class Workload(NamedTuple):
    ours: Callable[[], Tensor]
    torch: Callable[[], Tensor]
    random: bool = False  # then the two results cannot be compared


def attention(
    make: Make, batch: int, length: int, padded: bool = False, **options: Any
) -> Workload:
    q, k, v = (make(batch, length, 12, 64).transpose(1, 2) for _ in range(3))
    if padded:
        lengths = torch.linspace(1, length, batch, device=q.device).view(-1, 1, 1, 1)
        options["attn_mask"] = torch.arange(length, device=q.device) < lengths
    return Workload(
        lambda: functional.attention(q, k, v, **options),
        lambda: F.scaled_dot_product_attention(q, k, v, **options),
        "dropout_p" in options,
    )


def layer_norm(make: Make, tokens: int) -> Workload:
    x, weight, bias = make(tokens, 768), make(768), make(768)
    return Workload(
        lambda: functional.layer_norm(x, (768,), weight, bias),
        lambda: F.layer_norm(x, (768,), weight, bias),
    )


def add_norm(make: Make, tokens: int, p: float = 0.0) -> Workload:
    x, residual, weight, bias = make(tokens, 768), make(tokens, 768), make(768), make(768)
    return Workload(
        lambda: functional.add_norm(x, residual, weight, bias, dropout_p=p),
        lambda: F.layer_norm(F.dropout(x, p) + residual, (768,), weight, bias),
        p > 0,
    )


def feed_forward(make: Make, tokens: int) -> Workload:
    x = make(tokens, 768)
    w_in, w_out = make(3072, 768, scale=0.03), make(768, 3072, scale=0.02)
    b_in, b_out = make(3072), make(768)
    return Workload(
        lambda: functional.feed_forward(x, w_in, b_in, w_out, b_out),
        lambda: F.linear(F.gelu(F.linear(x, w_in, b_in)), w_out, b_out),
    )


def loss(make: Make, tokens: int) -> Workload:
    x, weight = make(tokens, 768), make(50257, 768, scale=0.03)
    target = torch.randint(50257, (tokens,), device=x.device)
    return Workload(
        lambda: functional.linear_cross_entropy(x, weight, target),
        lambda: F.cross_entropy(F.linear(x, weight).float(), target),
    )


# The names give the CPU's sizes. A GPU takes `n` = 8 times the batch, to be kept busy.
WORKLOADS: dict[str, Callable[[Make, int], Workload]] = {
    "attention 4x12x512x64": lambda make, n: attention(make, 4 * n, 512),
    "attention 4x12x512x64, dropout": lambda make, n: attention(make, 4 * n, 512, dropout_p=0.1),
    "attention 4x12x512x64, half padding": lambda make, n: attention(make, 4 * n, 512, padded=True),
    "attention 1x12x2048x64, causal": lambda make, n: attention(make, n, 2048, is_causal=True),
    "layer_norm 8192x768": lambda make, n: layer_norm(make, 8192 * n),
    "add_norm 8192x768": lambda make, n: add_norm(make, 8192 * n),
    "add_norm 8192x768, dropout": lambda make, n: add_norm(make, 8192 * n, p=0.1),
    "feed_forward 1024x768x3072": lambda make, n: feed_forward(make, 1024 * n),
    "loss 512x768x50257": lambda make, n: loss(make, 512 * n),
}


def rivals(
    build: Callable[[Make, int], Workload], dtype: torch.dtype, device: torch.device, train: bool
) -> dict[str, Callable[[], object]]:
    """One call of each, with its backward pass if `train`. Their results are compared first."""
    leaves: list[Tensor] = []

    def make(*shape: int, scale: float = 1.0) -> Tensor:
        leaves.append(
            torch.randn(shape, dtype=dtype, device=device).mul_(scale).requires_grad_(train)
        )
        return leaves[-1]

    workload = build(make, 8 if device.type == "cuda" else 1)
    with torch.no_grad():
        ours, theirs = workload.ours(), workload.torch()
    error = (ours - theirs).float().norm() / theirs.float().norm()
    if not (workload.random or error < (1e-5 if dtype == torch.float32 else 2e-2)):
        raise RuntimeError(f"our result differs from torch's by {error:.2g}")
    if not train:
        return {"ours": workload.ours, "torch": workload.torch}
    upstream = torch.randn_like(ours)
    return {
        "ours": lambda: torch.autograd.grad(workload.ours(), leaves, upstream),
        "torch": lambda: torch.autograd.grad(workload.torch(), leaves, upstream),
    }
