"""Greedy generation, stock against accelerated."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..swap import accelerate, verify
from ..swap.verify import twin
from . import timing
from .models import LoadError, Shape, longest_input, make_batch


@dataclass(frozen=True)
class Row:
    batch: str
    new_tokens: int
    tokens_per_second: dict[str, float]  # new ones, over the whole call
    first_token_ms: dict[str, float]
    speed_up: float
    same_answers: bool


def make_prompts(model: Any, shape: Shape) -> dict[str, Tensor]:
    """A decoder continues from the last token, so its padding goes on the left."""
    inputs = make_batch(model, shape)
    if inputs.pop("decoder_input_ids", None) is None:
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    return inputs


def generate(model: Any, prompts: dict[str, Tensor], new_tokens: int, **options: Any) -> Tensor:
    """Exactly this many tokens, so that every rival does the same work."""
    # An end that never comes: `min_new_tokens` would search the vocabulary at every step.
    lengths = {
        "eos_token_id": model.config.vocab_size,
        "pad_token_id": 0,
        "max_new_tokens": new_tokens,
    }
    with torch.inference_mode():
        return model.generate(**prompts, **lengths, do_sample=False, num_beams=1, **options)


def measure(stock: Any, shape: Shape, seconds: float, new_tokens: int, **options: Any) -> Row:
    if not stock.can_generate():
        raise LoadError(f"a {type(stock).__name__} cannot generate: choose a head with --head")
    if new_tokens < 1 or shape.length + new_tokens > longest_input(stock):
        room = longest_input(stock) - shape.length
        raise LoadError(f"--new-tokens must be from 1 to {room} after the batch {shape}")
    ours, prompts = accelerate(twin(stock), **options), make_prompts(stock, shape)
    runs = {
        "stock": functools.partial(generate, stock, prompts),
        "ours": functools.partial(generate, ours, prompts),
    }
    if stock.dtype == torch.float32:
        same = torch.equal(runs["ours"](new_tokens), runs["stock"](new_tokens))
    else:  # rounding decides between two near-equal logits, and the texts then part
        same = verify(ours, **make_batch(stock, shape)).ok
    whole, first = (
        timing.race({k: functools.partial(run, n) for k, run in runs.items()}, stock.device, time)
        for n, time in ((new_tokens, seconds), (1, seconds / 8))
    )
    return Row(
        str(shape),
        new_tokens,
        {name: shape.batch * new_tokens / time for name, time in whole.items()},
        {name: time * 1e3 for name, time in first.items()},
        whole["stock"] / whole["ours"],
        same,
    )


HEADER = (
    f"{'':14}{'tokens per second':>20}{'':10}{'first token, ms':>20}\n"
    f"{'prompts':14}{'stock':>10}{'ours':>10}{'speed-up':>10}{'stock':>10}{'ours':>10}  answers"
)


def format_row(row: Row) -> str:
    rates, waits = (
        "".join(f"{x:10.1f}" for x in pair.values())
        for pair in (row.tokens_per_second, row.first_token_ms)
    )
    answers = "same" if row.same_answers else "DIFFER"
    return f"{row.batch:14}{rates}{row.speed_up:9.2f}x{waits}  {answers}"
