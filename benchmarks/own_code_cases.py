"""Models with a user's own code in them, which is called as written and never read."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertPreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP

from transformer_kernels.bench import batches
from transformer_kernels.bench.batches import Shape

from .model_cases import DEPTH, eager_and_ours, gradients, infer, load
from .workload import DEVICE, Workload


class OwnMLP(LlamaMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class MeanHead(BertPreTrainedModel):
    def __init__(self, classifier: Any) -> None:
        super().__init__(classifier.config)
        self.bert, self.classifier = classifier.bert, classifier.classifier

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden, real = self.bert(input_ids, attention_mask)[0], attention_mask[..., None]
        return self.classifier((hidden * real).sum(1) / real.sum(1))


class Block(nn.Module):
    """A layer of a small GPT, with its attention written out or as a call of SDPA."""

    def __init__(self, width: int, length: int, spelled_out: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.spelled_out, self.width = spelled_out, width
        self.register_buffer("visible", torch.ones(length, length).tril())

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        heads = self.qkv(self.norm1(x)).view(batch, length, 3, self.width // 64, 64)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if self.spelled_out:
            scores = (query @ key.mT / 8).masked_fill(
                self.visible[:length, :length] == 0, -math.inf
            )
            mixed = scores.softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.activate(self.up(self.norm2(x))))

    def activate(self, x: Tensor) -> Tensor:
        return F.gelu(x)


def subclassed_mlp(name: str, dtype: torch.dtype, batch: str, work: str) -> Workload:
    """`work` is "inference", "training" or "generation", of 64 tokens."""
    stock, shape = load(name, dtype).train(work == "training"), Shape.parse(batch)
    for layer in stock.model.layers:
        layer.mlp.__class__ = OwnMLP
    if work == "generation":
        inputs = batches.make_prompts(stock, shape) | batches.greedy_settings(stock, 64)
        step = torch.inference_mode()(lambda model, given: model.generate(**given))
        rivals, is_exact = eager_and_ours(stock, step, inputs), dtype == torch.float32
        return Workload(
            rivals, dtype, items=(64, "tokens"), tolerance=0, random=not is_exact, weighed=()
        )
    inputs = batches.make_batch(stock, shape, labels=stock.training) | {"use_cache": False}
    step = gradients if stock.training else lambda *args: infer(*args).logits
    items = (sum(shape.lengths), "tokens")
    return Workload(eager_and_ours(stock, step, inputs), dtype, items=items, tolerance=DEPTH)


def own_head(dtype: torch.dtype, batch: str, skip_padding: Any) -> Workload:
    classifier, shape = load("BERT-base", dtype), Shape.parse(batch)
    given = batches.make_batch(classifier, shape, labels=False)
    inputs = {name: given[name] for name in ("input_ids", "attention_mask")}
    rivals = eager_and_ours(MeanHead(classifier).eval(), infer, inputs, skip_padding=skip_padding)
    return Workload(rivals, dtype, items=(sum(shape.lengths), "tokens"), tolerance=DEPTH)


def own_gpt(
    dtype: torch.dtype, train: bool, batch: int, length: int, spelled_out: bool
) -> Workload:
    """Six layers of width 384."""
    with DEVICE:
        stock = nn.Sequential(*(Block(384, length, spelled_out) for _ in range(6))).to(dtype)
    x, upstream = torch.randn(2, batch, length, 384, device=DEVICE, dtype=dtype)

    def step(model: nn.Module, x: Tensor) -> Any:
        with torch.set_grad_enabled(train):
            out = model(x)
        return torch.autograd.grad(out, [*model.parameters()], upstream) if train else out

    items = (batch * length, "tokens")
    return Workload(eager_and_ours(stock, step, x), dtype, items=items, tolerance=DEPTH)
