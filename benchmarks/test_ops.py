"""Each op beside torch's own, on the GPU if there is one. Run with `make bench-ops`."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.bench import ops


@pytest.mark.benchmark(max_time=0.3, warmup=True, warmup_iterations=1)
@pytest.mark.parametrize("rival", ["ours", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("train", [False, True], ids=["forward", "train"])
@pytest.mark.parametrize("workload", ops.WORKLOADS)
def test_op(benchmark, device, workload, train, dtype, rival):
    def run():
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{workload}, {'train' if train else 'forward'}, {dtype}"
    with tk.backend("native"):
        call = ops.rivals(ops.WORKLOADS[workload], dtype, device, train)[rival]
        benchmark(run)
