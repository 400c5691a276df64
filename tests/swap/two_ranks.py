"""Run by torchrun on two gloo ranks: each takes half a batch, and gets the whole's gradients."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import transformer_kernels as tk

from ..support.models import NO_DROPOUT, Kernels, assert_same, batch, labelled, tiny


def shard(model, head_apart=False):
    mesh = init_device_mesh("cpu", (2,))
    for module in model.modules():
        if type(module).__name__ in ("BertLayer", "GPT2Block"):
            fully_shard(module, mesh=mesh)
    if head_apart:
        fully_shard(model.get_output_embeddings() or model.classifier, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WAYS = {
    "DDP": lambda model, fast: DistributedDataParallel(fast(model)),
    "FSDP2": lambda model, fast: shard(fast(model)),
    "FSDP2, head apart": lambda model, fast: shard(fast(model), head_apart=True),
    "FSDP2, then accelerate": lambda model, fast: fast(shard(model)),
}


def check(name, way):
    torch.manual_seed(0)
    stock = tiny(name, tie_word_embeddings="apart" not in way, **NO_DROPOUT).train()
    model = WAYS[way](copy.deepcopy(stock), lambda m: tk.accelerate(m, fused_loss="GPT2" in name))
    inputs = labelled(name, batch(lengths=(21, 5, 21, 5)))  # equal halves, so the means agree
    half = {key: x.chunk(2)[dist.get_rank()] for key, x in inputs.items()}
    with Kernels() as kernels:
        loss = model(**half).loss
        loss.backward()
    assert kernels.calls["feed_forward_backward"] == 2, kernels.calls
    assert kernels.calls["packed_attention_backward"] == (2 if "Bert" in name else 0)
    assert kernels.calls["linear_cross_entropy_forward"] == ("GPT2" in name and "apart" not in way)

    expected = stock(**inputs).loss
    expected.backward()
    dist.all_reduce(loss := loss.detach())
    assert_same(loss / 2, expected)
    grads = [x.grad if way == "DDP" else x.grad.full_tensor() for x in model.parameters()]
    assert_same(grads, [x.grad for x in stock.parameters()])
    print(name, way, "matches", flush=True)


def check_dtensor_weights():
    """With no hooks to give them away."""
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(5, 8)
    stock = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    stock = nn.Sequential(stock, nn.LayerNorm(8))
    model = distribute_module(tk.accelerate(copy.deepcopy(stock)), mesh)
    out = model(distribute_tensor(x, mesh, [Replicate()])).full_tensor()
    assert_same(out, stock(x))
    for result in (out, stock(x)):
        (result * x).sum().backward()
    grads = [p.grad.full_tensor() for p in model.parameters()]
    assert_same(grads, [p.grad for p in stock.parameters()])
    assert "sharded weight" in str(tk.explain(model))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for model_name in ("BertForSequenceClassification", "GPT2LMHeadModel"):
        for way_name in WAYS:
            check(model_name, way_name)
    check_dtensor_weights()
    dist.destroy_process_group()
