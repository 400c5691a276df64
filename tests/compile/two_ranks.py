"""Run by torchrun on two gloo ranks: each takes half a batch, and gets the whole's gradients."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import transformer_kernels as tk
from benchmarks.backend_cases import SpelledBlock

from ..support.compiling import WITH_INDUCTOR, WITHOUT_INDUCTOR

HOW = WITH_INDUCTOR if "inductor" in sys.argv else WITHOUT_INDUCTOR


def with_ddp(model):
    # Small buckets make Dynamo cut the graph, and give the backend each piece.
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), **HOW)


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        block.compile(**HOW)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(wrap):
    torch.manual_seed(0)
    stock = nn.Sequential(*(SpelledBlock(192, 32) for _ in range(2)))
    model, x = wrap(copy.deepcopy(stock)), torch.randn(4, 20, 192)
    with tk.backend("native"), torch.autograd.profiler.profile() as profile:
        model(x.chunk(2)[dist.get_rank()]).square().mean().backward()
    ran = [x.name for x in profile.function_events]
    assert ran.count("transformer_kernels::attention_backward") >= 2
    assert "attention" in tk.explain(model).verdict, tk.explain(model)
    stock(x).square().mean().backward()
    grads = [x.grad if wrap is with_ddp else x.grad.full_tensor() for x in model.parameters()]
    torch.testing.assert_close(grads, [x.grad for x in stock.parameters()])
    print(wrap.__name__, "matches", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check(with_ddp)
    check(with_fsdp2)
    dist.destroy_process_group()
