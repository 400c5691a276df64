"""Run by torchrun on two gloo ranks, which share each projection and must match one process."""

import copy
import sys

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import transformer_kernels as tk

from ..support.models import NO_DROPOUT, Kernels, assert_same, batch, labelled, tiny

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
# For each model: its layers, their projections that are cut by column, and those cut by row.
SHARDED = {
    "LlamaForCausalLM": (
        "model.layers",
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj",
        "self_attn.o_proj mlp.down_proj",
    ),
    "BertForSequenceClassification": (
        "bert.encoder.layer",
        "attention.self.query attention.self.key attention.self.value intermediate.dense",
        "attention.output.dense output.dense",
    ),
}


def by_torch(stock, model):
    layers, columns, rows = SHARDED[type(stock).__name__]
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.get_submodule(layers):
        plan = {x: ColwiseParallel() for x in columns.split()}
        parallelize_module(layer, mesh, plan | {x: RowwiseParallel() for x in rows.split()})
    return model


def by_transformers(stock):
    folder = f"{sys.argv[1]}/{type(stock).__name__}"
    stock.save_pretrained(folder)
    dist.barrier()
    sharded = hf.distributed.DistributedConfig(tp_size=2)
    return type(stock).from_pretrained(folder, distributed_config=sharded)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check(name, make, **settings):
    torch.manual_seed(0)
    stock = tiny(name, **NO_DROPOUT, **settings).train()
    model, inputs = make(stock).train(), labelled(name, batch())
    assert sum(isinstance(x, DTensor) for x in model.parameters()) >= 2 * 4
    expected = stock(**inputs)
    expected.loss.backward()
    for _ in range(2):
        model.zero_grad()
        with Kernels() as kernels:
            outputs = model(**inputs)
            outputs.loss.backward()
        assert_same(outputs.logits, expected.logits, atol=1e-4)
        grads = {path: whole(x.grad) for path, x in model.named_parameters()}
        assert_same(grads, {path: x.grad for path, x in stock.named_parameters()}, atol=1e-4)
    # A first call may have to see what the projections return.
    assert kernels.calls["attention_backward"] == 2, kernels.calls
    assert kernels.calls["add_norm_backward"] >= 4, kernels.calls

    seen = []
    watched = [x for x in model.modules() if isinstance(x, torch.nn.Linear)][1]
    with watched.register_forward_hook(lambda *_: seen.append(1)), torch.no_grad():
        assert_same(model.eval()(**inputs).logits, expected.logits, atol=1e-4)
    assert seen == [1] and "has no plan" not in str(tk.explain(model)), tk.explain(model)
    if stock.can_generate():
        prompts = batch(padding="left") | {"max_new_tokens": 5, "do_sample": False}
        assert torch.equal(model.generate(**prompts), stock.eval().generate(**prompts))
    print(name, "matches", flush=True)


def after_a_call(stock):
    model = tk.accelerate(copy.deepcopy(stock))
    model(**batch())
    return by_torch(stock, model)


def with_checkpoints(stock):
    model = tk.accelerate(by_torch(stock, copy.deepcopy(stock)))
    model.gradient_checkpointing_enable()
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check("LlamaForCausalLM", lambda x: tk.accelerate(by_torch(x, copy.deepcopy(x))), **GROUPED)
    check("LlamaForCausalLM", with_checkpoints, **GROUPED)
    check("BertForSequenceClassification", after_a_call)
    # Qwen3's head norms sum their gradients over the ranks, and Phi-3 gathers its one projection.
    for model_name in ("LlamaForCausalLM", "Qwen3ForCausalLM", "Phi3ForCausalLM"):
        check(model_name, lambda x: tk.accelerate(by_transformers(x)), pad_token_id=1, **GROUPED)
    dist.destroy_process_group()
