"""Workloads of whole steps of fine-tuning, as a training loop makes them."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench import batches
from transformer_kernels.bench.batches import Shape

from . import trainers
from .model_cases import load, with_liger, with_lora
from .op_peers import compiled
from .workload import DEVICE, EAGER, ON_GPU, OURS, Rival, Workload

_STRIDE = 7  # between one pair's lengths and the next's, so that neighbours are far apart


def _rounds(model: Any, shape: Shape, changing: bool, labels: bool) -> list[list[dict]]:
    """Changing lengths come in pairs with one sum, so that every round is the same work."""
    spread = shape.length - shape.shortest
    moves = [_STRIDE * i % (spread // 2) for i in range(spread // 2)] if changing else [0]
    shapes = [
        [shape._replace(length=n) for n in (shape.length - move, shape.length - spread + move)]
        for move in moves
    ]
    extra = {"use_cache": False} if model.can_generate() else {}
    return [
        [batches.make_batch(model, x, labels) | extra for x in pair[: 1 + changing]]
        for pair in shapes
    ]


def _tokens(batches: list[dict]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)


def _makers(
    stock: Any, changing: bool, compiles: bool, **options: Any
) -> dict[str, Callable[[], Any]]:
    """Each rival has weights of its own, which its optimiser changes."""
    makers = {
        EAGER: lambda: copy.deepcopy(stock),
        OURS: lambda: tk.accelerate(copy.deepcopy(stock), **options),
    }
    if compiles:
        makers["compile"] = lambda: compiled(copy.deepcopy(stock), dynamic=changing)
    return makers


def _entry(step: Callable[[dict], Tensor], rounds: list[list[dict]]) -> Rival:
    turns: Iterator[list[dict]] = itertools.cycle(rounds)
    return Rival(lambda: [step(batch) for batch in next(turns)])


def steps(
    name: str,
    batch: str,
    autocast: bool = False,
    changing: bool = False,
    LoRA: bool = False,
    **options: Any,
) -> Workload:
    """Forward, backward and AdamW's step, on float32 weights."""
    stock = load(name, torch.float32).train()
    rounds = _rounds(stock, Shape.parse(batch), changing, labels=True)
    adapted = with_lora(stock) if LoRA else stock
    # On a CPU, compiling adds about a minute to a row, so only the plainest rows have that rival.
    compiles = ON_GPU or (name == "BERT-base" and not changing and not LoRA)
    makers = _makers(adapted, changing, compiles, **options)
    if name == "Llama of 1B":
        makers["Liger"] = lambda: with_liger(copy.deepcopy(adapted))

    def entry(make: Callable[[], Any]) -> Rival:
        model = make()
        weights = [x for x in model.parameters() if x.requires_grad]
        optimiser = torch.optim.AdamW(weights, lr=1e-6, fused=True)  # as Trainer's is

        def step(inputs: dict) -> Tensor:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
                loss = model(**inputs).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return _entry(step, rounds)

    rivals = {rival: lambda make=make: entry(make) for rival, make in makers.items()}
    return Workload(rivals, torch.float32, random=True, items=(_tokens(rounds[0]), "tokens"))


def trainer_steps(kind: str, name: str, batch: str, **settings: Any) -> Workload:
    """A step of a real trainer, on float32 weights. `kind` is one of TRL's, or else "sentences"."""
    stock, lengths = load(name, torch.float32), Shape.parse(batch).lengths

    def entry(prepare: Callable[[Any], Any]) -> Rival:
        with tempfile.TemporaryDirectory() as folder:
            if kind == "sentences":
                model = prepare(trainers.sentence_model(stock.base_model, folder))
                trainer = trainers.sentence_trainer(model, lengths, folder, max_steps=1)
            else:
                model = prepare(copy.deepcopy(stock))
                trainer = trainers.trl_trainer(
                    kind, model, lengths, folder, max_steps=1, **settings
                )
            trainer.train()  # which readies autocast, checkpointing and the optimiser
        inputs = next(iter(trainer.get_train_dataloader()))

        def step() -> Tensor:
            trainer.training_step(trainer.model_wrapped, copy.copy(inputs), None)
            weights = trainer.model.parameters()
            size = torch.nn.utils.clip_grad_norm_(weights, trainer.args.max_grad_norm)
            trainer.optimizer.step()
            trainer.model.zero_grad()
            return size

        return Rival(step)

    rivals = {EAGER: lambda: entry(lambda x: x), OURS: lambda: entry(tk.accelerate)}
    return Workload(rivals, torch.float32, random=True)


def changing_inference(name: str, dtype: torch.dtype, batch: str) -> Workload:
    stock = load(name, dtype)
    rounds = _rounds(stock, Shape.parse(batch), changing=True, labels=False)

    def entry(make: Callable[[], Any]) -> Rival:
        model = make()
        return _entry(torch.no_grad()(lambda inputs: model(**inputs).logits), rounds)

    makers = _makers(stock, changing=True, compiles=ON_GPU)
    rivals = {rival: lambda make=make: entry(make) for rival, make in makers.items()}
    return Workload(rivals, dtype, tolerance=10, items=(_tokens(rounds[0]), "tokens"), weighed=())
