"""Each op beside torch's own, on the GPU if there is one. Run with `make bench-ops`."""

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk


def attention(make, batch, length, fill=1.0, **options):
    q, k, v = (make(batch, length, 12, 64).transpose(1, 2) for _ in range(3))
    if fill < 1:
        lengths = torch.linspace(2 * fill - 1, 1, batch, device=q.device) * length + 1
        options["attn_mask"] = torch.arange(length, device=q.device) < lengths.view(-1, 1, 1, 1)
    return {
        "ours": lambda: tk.functional.attention(q, k, v, **options),
        "torch": lambda: F.scaled_dot_product_attention(q, k, v, **options),
    }


def add_norm(make, tokens):
    x, residual, weight, bias = make(tokens, 768), make(tokens, 768), make(768), make(768)
    return {
        "ours": lambda: tk.functional.add_norm(x, residual, weight, bias),
        "torch": lambda: F.layer_norm(x + residual, (768,), weight, bias),
    }


def layer_norm(make, tokens):
    arguments = (make(tokens, 768), (768,), make(768), make(768))
    return {
        "ours": lambda: tk.functional.layer_norm(*arguments),
        "torch": lambda: F.layer_norm(*arguments),
    }


def feed_forward(make, tokens):
    x = make(tokens, 768)
    first, last = (make(3072, 768) / 28, make(3072)), (make(768, 3072) / 55, make(768))
    return {
        "ours": lambda: tk.functional.feed_forward(x, *first, *last),
        "torch": lambda: F.linear(F.gelu(F.linear(x, *first)), *last),
    }


# A GPU needs `n` times the work to be busy.
WORKLOADS = {
    "attention": lambda make, n: attention(make, 4 * n, 512),
    "attention causal": lambda make, n: attention(make, n, 2048, is_causal=True),
    "attention half padding": lambda make, n: attention(make, 4 * n, 512, fill=0.5),
    "layer_norm": lambda make, n: layer_norm(make, 8192 * n),
    "add_norm": lambda make, n: add_norm(make, 8192 * n),
    "feed_forward": lambda make, n: feed_forward(make, 1024 * n),
}


@pytest.mark.benchmark(max_time=0.5, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("rival", ["ours", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_forward(benchmark, device, workload, dtype, rival):
    def make(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    def run():
        rivals[rival]()
        if device.type == "cuda":
            torch.cuda.synchronize()

    rivals = WORKLOADS[workload](make, 8 if device.type == "cuda" else 1)
    benchmark.group = f"{workload}, {dtype}"
    with tk.backend("native"):
        ours, theirs = rivals["ours"]().float(), rivals["torch"]().float()
        assert (ours - theirs).norm() / theirs.norm() < (1e-5 if dtype == torch.float32 else 2e-2)
        benchmark(run)
