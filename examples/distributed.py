"""Trains a small Llama on several processes, with FSDP2 or with tensor parallelism.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--parallel tensor]

It learns to count. Each process takes a GPU if there are any, and otherwise some of the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import transformer_kernels as tk

VOCABULARY, BATCH, LENGTH = 256, 16, 64


def shard_weights(model: transformers.LlamaForCausalLM, mesh: DeviceMesh) -> None:
    """FSDP2 gathers a layer's weights before its call, so the whole layer is fused."""
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_projections(model: transformers.LlamaForCausalLM, mesh: DeviceMesh) -> None:
    """The projections are called as they are. Attention, rotary and the norms are fused."""
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", choices=["fsdp", "tensor"], default="fsdp")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=8,
    )
    model = tk.accelerate(transformers.LlamaForCausalLM(config).to(device))
    (shard_weights if options.parallel == "fsdp" else shard_projections)(model, mesh)

    # One call of the optimiser cannot take sharded and whole weights together.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for step in range(1, options.steps + 1):
        tokens = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH)) % VOCABULARY
        if options.parallel == "fsdp":  # under tensor parallelism, all take the same batch
            tokens = tokens.chunk(mesh.size())[dist.get_rank()]
        loss = model(tokens.to(device), labels=tokens.to(device), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        print(tk.explain(model))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
