"""Workloads of whole models. A CPU loads real checkpoints, and a GPU needs no network."""

import functools
import random
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.bench import batches, checkpoints, families, memory
from transformer_kernels.bench.batches import Shape
from transformer_kernels.functional import routing
from transformer_kernels.verify.copies import model_copy

from . import runtimes
from .op_cases import only
from .op_peers import compiled
from .workload import DEVICE, EAGER, ON_GPU, OURS, Rival, Workload

# Each model's checkpoint, and what its family needs to be of that size.
_SMOL = {"vocab_size": 49152, "tie_word_embeddings": True, "layers": 30}
_LLAMA_1B = {"vocab_size": 128256, "tie_word_embeddings": True, "layers": 16, "hidden_size": 2048}
_LLAMA_1B |= {"intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_1B |= {"head_dim": 64, "max_position_embeddings": 8192}
_MINI_LM = {"vocab_size": 30522, "layers": 6, "hidden_size": 384, "intermediate_size": 1536}
MODELS = {
    "BERT-base": ("google-bert/bert-base-uncased", "BERT", {"vocab_size": 30522}),
    "RoBERTa-base": (None, "RoBERTa", {"vocab_size": 50265, "max_position_embeddings": 514}),
    "DistilBERT": (None, "DistilBERT", {"vocab_size": 30522, "layers": 6}),
    "ModernBERT-base": (None, "ModernBERT", {"vocab_size": 50368, "layers": 22}),
    "MPNet-base": (None, "MPNet", {"vocab_size": 30527}),
    "GPT-1": (None, "GPT-1", {"vocab_size": 40478}),
    "GPT-2": ("openai-community/gpt2", "GPT-2", {"vocab_size": 50257}),
    "ViT-base": (None, "ViT", {}),
    "T5-small": (None, "T5", {"vocab_size": 32128, "layers": 6}),
    "Llama of 1B": (None, "Llama", _LLAMA_1B),
    "all-MiniLM-L6-v2": ("sentence-transformers/all-MiniLM-L6-v2", "BERT", _MINI_LM),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "Llama", _SMOL),
}
DEPTH = 10  # a model's results may be this many times as far apart as one op's


def load(name: str, dtype: torch.dtype) -> Any:
    checkpoint, family, settings = MODELS[name]
    if checkpoint and not ON_GPU:
        return checkpoints.load(checkpoint, dtype, head="classifier" if family == "BERT" else None)
    with DEVICE:
        return families.build(family, **{"layers": 12, **settings}).to(dtype)


def infer(model: Any, inputs: dict[str, Any]) -> Any:
    with torch.inference_mode():
        return model(**inputs)


def gradients(model: Any, inputs: dict[str, Any]) -> tuple[Tensor, ...]:
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(families.loss_of(model(**inputs)), weights, materialize_grads=True)


def _batch(model: Any, shape: Shape, labels: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, and what the work amounts to."""
    if model.main_input_name != "input_ids":
        inputs = families.inputs_for(model, shape.batch, shape.length)
        pixels = {"pixel_values": inputs["pixel_values"]}
        return inputs if labels else pixels, {"items": (shape.batch, "images")}
    inputs: dict[str, Any] = batches.make_batch(model, shape, labels)
    if shape.shortest == shape.length and ON_GPU:
        del inputs["attention_mask"]  # compile could not leave out a mask that hides nothing
    if getattr(model.config, "use_cache", False) and model.can_generate():
        inputs["use_cache"] = False
    flops = batches.forward_flops(model, shape) * (3 if labels else 1)
    return inputs, {"items": (sum(shape.lengths), "tokens"), "flops": flops}


def with_liger(stock: nn.Module) -> nn.Module:
    """Liger rebinds transformers' own rotary function, which would reach the other rivals."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, before = model_copy(stock), dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=getattr(model, "get_base_model", lambda: model)())
    patched = {k: x for k, x in vars(modeling_llama).items() if x is not before.get(k)}
    vars(modeling_llama).update(before)
    model.forward = mock.patch.dict(vars(modeling_llama), patched)(model.forward)
    return model


def _torch_rivals(stock: nn.Module, train: bool, **options: Any) -> dict[str, Callable[[], Any]]:
    rivals = {EAGER: lambda: stock, OURS: lambda: tk.accelerate(model_copy(stock), **options)}
    if ON_GPU:
        rivals["compile"] = lambda: compiled(model_copy(stock))
        if not train:
            rivals["compile with graphs"] = lambda: compiled(
                model_copy(stock), mode="reduce-overhead"
            )
    elif not train:
        rivals["compile with freezing"] = lambda: compiled(
            model_copy(stock), options={"freezing": True}
        )
    return rivals


def _one_by_one(run: Callable[[dict], Tensor], inputs: dict[str, Tensor], shape: Shape) -> Rival:
    rows = [{k: x[i : i + 1, :n] for k, x in inputs.items()} for i, n in enumerate(shape.lengths)]
    return Rival(lambda: [run(row) for row in rows])


def inference(name: str, dtype: torch.dtype, batch: str, **options: Any) -> Workload:
    stock, shape = load(name, dtype), Shape.parse(batch)
    inputs, facts = _batch(stock, shape, labels=False)

    def in_torch(make: Callable[[], Any]) -> Callable[[dict], Tensor]:
        model = make()
        return torch.no_grad()(lambda given: model(**given).logits)

    makers = {
        k: functools.partial(in_torch, make)
        for k, make in _torch_rivals(stock, False, **options).items()
    }
    if name == "BERT-base" and not ON_GPU:
        makers |= runtimes.classifiers(name, dtype, functools.partial(load, name))
        facts["rounds"] = 11 if dtype == torch.float32 and shape.shortest == shape.length else 0
    makers = {rival: functools.cache(make) for rival, make in makers.items()}
    rivals = {
        k: lambda make=make: Rival(functools.partial(make(), inputs)) for k, make in makers.items()
    }
    if shape.shortest < shape.length:
        # compile would start again for each length, and CTranslate2 drops the padding itself.
        for rival in [k for k in makers if not k.startswith((OURS, "compile", "CTranslate2"))]:
            rivals[f"{rival}, unpadded"] = lambda k=rival: _one_by_one(makers[k](), inputs, shape)
    return Workload(rivals, dtype, tolerance=DEPTH, weighed=(EAGER, OURS), **facts)


def as_on_intel(name: str, batch: str) -> Workload:
    """With the plain products left to torch, as they are on any processor but AMD's."""
    workload = only((EAGER, OURS), inference, name, torch.float32, batch)
    usual = workload.rivals[OURS]
    workload.rivals[OURS] = lambda: Rival(routing.routed_as("intel")(usual().call))
    return workload


def with_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _under_autocast(model: Any, inputs: dict[str, Any]) -> Any:
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**inputs).loss
    return torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])


def training(
    name: str,
    dtype: torch.dtype,
    batch: str,
    autocast: bool = False,
    LoRA: bool = False,
    **options: Any,
) -> Workload:
    """Forward and backward, with the model's own dropout. Autocast has float32 weights."""
    stock = load(name, torch.float32 if autocast else dtype).train()
    inputs, facts = _batch(stock, Shape.parse(batch), labels=True)
    if LoRA:
        stock = with_lora(stock)
        facts["flops"] = facts["flops"] * 2 / 3  # frozen weights need no product for a gradient
    makers = _torch_rivals(stock, True, **options)
    if name == "SmolLM2-135M":
        makers["compile"] = lambda: compiled(model_copy(stock))
    if name == "Llama of 1B":
        makers["Liger"] = lambda: with_liger(stock)
        facts["weighed"] = (EAGER, OURS, "Liger")
    makers = {k: functools.cache(make) for k, make in makers.items()}
    step = _under_autocast if autocast else gradients
    rivals = {
        rival: lambda make=make: Rival(functools.partial(step, make(), inputs))
        for rival, make in makers.items()
    }
    saved = {
        k: lambda k=k: memory.saved_bytes(lambda: makers[k]()(**inputs), stock.parameters())
        for k in (() if autocast else (EAGER, OURS))
    }
    return Workload(rivals, dtype, random=True, saved=saved, **facts)


def eager_and_ours(
    stock: nn.Module, step: Callable[..., Any], inputs: Any, **options: Any
) -> dict[str, Any]:
    ours = lambda: tk.accelerate(model_copy(stock), **options)  # noqa: E731
    return {
        EAGER: lambda: Rival(functools.partial(step, stock, inputs)),
        OURS: lambda: Rival(functools.partial(step, ours(), inputs)),
    }


def _decoder(name: str, dtype: torch.dtype) -> Any:
    """Four layers of SmolLM2-135M's width."""
    with DEVICE:
        return families.build(name, layers=4, max_position_embeddings=1 << 15).to(dtype).train()


def packed_documents(dtype: torch.dtype, documents: int, length: int) -> Workload:
    """One row, in which each document's positions start again from 0."""
    stock = _decoder("Qwen3", dtype)
    positions = torch.arange(length, device=DEVICE).repeat(1, documents)
    ids = torch.randint_like(positions, stock.config.vocab_size)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
    rivals = eager_and_ours(stock, gradients, inputs)
    return Workload(rivals, dtype, items=(ids.numel(), "tokens"), tolerance=DEPTH)


def lora(dtype: torch.dtype, batch: int, length: int) -> Workload:
    stock = with_lora(_decoder("Llama", dtype))
    ids = torch.randint(stock.config.vocab_size, (batch, length), device=DEVICE)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    rivals = eager_and_ours(stock, gradients, inputs)
    return Workload(rivals, dtype, items=(ids.numel(), "tokens"), tolerance=DEPTH)


def sentences(count: int) -> Workload:
    """sentence-transformers sorts the texts by length, and encodes 32 at a time."""
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    rng, words = (
        random.Random(0),
        ["a", "quick", "search", "for", "understandable", "documentation"],
    )
    texts = [" ".join(rng.choices(words, k=rng.randint(3, 60))) for _ in range(count)]
    rivals = eager_and_ours(stock, lambda model, given: model.encode(given), texts)
    return Workload(rivals, torch.float32, items=(count, "texts"), tolerance=DEPTH)


def host_time(name: str, train: bool) -> Workload:
    """24 layers of width 16, on 8 tokens: the arithmetic is next to nothing."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8} if name == "Llama" else {}
    with DEVICE:
        stock = families.build(name, layers=24, **sizes, use_cache=False).train(train)
    inputs = families.inputs_for(stock, 1, 8)
    inputs = {key: inputs[key] for key in ("input_ids", *["labels"] * train)}
    step = gradients if train else lambda *args: infer(*args).logits
    rivals = eager_and_ours(stock, step, inputs)
    return Workload(rivals, torch.float32, tolerance=DEPTH, random=train, weighed=())


def _step(model: nn.Module, loss: Callable[[Any], Tensor]) -> Rival:
    return Rival(lambda: torch.autograd.grad(loss(model), list(model.parameters())))


def reference_transformer(dtype: torch.dtype, train: bool, batch: int, length: int) -> Workload:
    """The base model of "Attention is all you need", in plain PyTorch and on our ops."""
    config = tk.reference.TransformerConfig(8000)
    tokens = torch.randint(1, 8000, (batch, length), device=DEVICE)

    def entry(ops: Any, wrap: Callable[[Any], Any] = lambda run: run) -> Rival:
        torch.manual_seed(0)
        with DEVICE:
            model = tk.reference.Transformer(config, ops).to(dtype).train(train)
        if train:
            loss = wrap(model.loss)
            return _step(model, lambda _: loss(tokens, tokens))
        return Rival(torch.no_grad()(functools.partial(wrap(model), tokens, tokens)))

    rivals = {"plain PyTorch": lambda: entry(None), OURS: lambda: entry(tk.functional)}
    return Workload(rivals, dtype, items=(tokens.numel(), "tokens"), tolerance=DEPTH, random=train)


def torch_transformer(dtype: torch.dtype, train: bool, batch: int, length: int) -> Workload:
    stock = nn.Transformer(batch_first=True, device=DEVICE, dtype=dtype).train(train)
    x, target = torch.randn(2, batch, length, 512, device=DEVICE, dtype=dtype)
    causal = {"tgt_mask": stock.generate_square_subsequent_mask(length, DEVICE, dtype)}
    inputs = {"src": x, "tgt": x, "tgt_is_causal": True, **causal}

    def entry(make: Callable[[], Any]) -> Rival:
        if train:
            return _step(make(), lambda model: (model(**inputs) * target).sum())
        return Rival(functools.partial(infer, make(), inputs))

    makers = {EAGER: lambda: stock, OURS: lambda: tk.accelerate(model_copy(stock))}
    rivals = {name: functools.partial(entry, make) for name, make in makers.items()}
    return Workload(rivals, dtype, items=(batch * length, "tokens"), tolerance=DEPTH, random=train)


def beside_lstm(dtype: torch.dtype, tokens: int, length: int) -> Workload:
    """A training step of four layers of width 512, each with as many weights as an LSTM's."""
    where = {"batch_first": True, "device": DEVICE, "dtype": dtype}
    layer = nn.TransformerEncoderLayer(512, 8, 1024, dropout=0.0, **where)
    stock = nn.TransformerEncoder(layer, 4)
    x, target = torch.randn(2, tokens // length, length, 512, device=DEVICE, dtype=dtype)
    encode = lambda model: (model(x) * target).sum()  # noqa: E731
    rivals = {
        EAGER: lambda: _step(stock, encode),
        OURS: lambda: _step(tk.accelerate(model_copy(stock)), encode),
        "LSTM": lambda: _step(nn.LSTM(512, 512, 4, **where), lambda m: (m(x)[0] * target).sum()),
    }
    return Workload(rivals, dtype, items=(tokens, "tokens"), tolerance=100, unlike=("LSTM",))


def family(name: str, dtype: torch.dtype, train: bool, batch: int, length: int) -> Workload:
    """Two layers at a real width, on a padded batch."""
    with DEVICE:
        stock = families.build(name).train(train)
    # The stock forecaster runs in bfloat16 only under autocast.
    cast = name != "TimeSeriesTransformer"
    inputs = families.inputs_for(stock.to(dtype) if cast else stock, batch, length)
    autocast = torch.autocast(DEVICE.type, dtype, enabled=not cast and dtype != torch.float32)

    def entry(model: Any) -> Rival:
        run = autocast(gradients if train else lambda *args: families.loss_of(infer(*args)))
        return Rival(functools.partial(run, model, inputs))

    rivals = {EAGER: lambda: entry(stock), OURS: lambda: entry(tk.accelerate(model_copy(stock)))}
    weighed = (EAGER, OURS) if (batch > 1 and dtype == torch.float32) or ON_GPU else ()
    return Workload(rivals, dtype, tolerance=DEPTH, random=train, weighed=weighed)
