"""Workloads of greedy generation, in which every rival makes the same count of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench import batches, checkpoints
from transformer_kernels.bench.batches import Shape
from transformer_kernels.verify.copies import model_copy

from . import runtimes
from .model_cases import MODELS, load
from .workload import EAGER, ON_GPU, OURS, Rival, Workload

_WHISPER = "openai/whisper-tiny"


def _weights_of_a_step(model: Any) -> int:
    """The bytes that one token needs: a row of each table of embeddings, and its own experts."""
    tables = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    return sum(
        x[: model.config.num_experts_per_tok].nbytes if ".experts." in name else x.nbytes
        for name, x in model.named_parameters()
        if id(x) not in tables
    )


def _workload(
    stock: Any, entry: Callable[..., Rival], peer: Any, tokens: int, **facts: Any
) -> Workload:
    rivals = {EAGER: lambda: entry(stock)}
    if ON_GPU:
        rivals[OURS] = lambda: entry(tk.accelerate(model_copy(stock), cuda_graphs=True))
        rivals["ours without graphs"] = lambda: entry(
            tk.accelerate(model_copy(stock), cuda_graphs=False)
        )
        rivals["compile with graphs"] = lambda: entry(
            model_copy(stock), cache_implementation="static"
        )
    else:
        rivals[OURS] = lambda: entry(tk.accelerate(model_copy(stock)))
        rivals |= {"CTranslate2": peer} if peer and stock.dtype == torch.float32 else {}
    # In 16 bits, rounding decides between near-equal logits and the texts then part.
    random = stock.dtype != torch.float32
    return Workload(
        rivals,
        stock.dtype,
        items=(tokens, "tokens"),
        tolerance=0,
        random=random,
        weighed=(),
        **facts,
    )


def greedy(name: str, dtype: torch.dtype, batch: str, new_tokens: int) -> Workload:
    checkpoint = MODELS[name][0] or "google-t5/t5-small"
    stock = load(name, dtype) if ON_GPU else checkpoints.load(checkpoint, dtype)
    return of_model(stock, batch, new_tokens, checkpoint)


def of_model(stock: Any, batch: str, new_tokens: int, checkpoint: str | None = None) -> Workload:
    """With a checkpoint, CTranslate2 is a rival too."""
    shape = Shape.parse(batch)
    prompts = batches.make_prompts(stock, shape)

    @torch.no_grad()
    def read(tokens: Tensor) -> Tensor:
        """In 16 bits: how likely eager finds each token, beside the one that it finds likeliest."""
        if stock.dtype == torch.float32:
            return tokens[:, -new_tokens:]
        logits = stock(tokens[:, :-1]).logits[:, -new_tokens:].float()
        return (logits.gather(2, tokens[:, -new_tokens:, None])[..., 0] - logits.amax(2)).exp()

    def entry(model: Any, **options: Any) -> Rival:
        options |= batches.greedy_settings(stock, new_tokens)
        run = functools.partial(model.generate, **prompts, **options)
        return Rival(torch.inference_mode()(run), read)

    runtime = runtimes.translator if stock.config.is_encoder_decoder else runtimes.generator
    peer = checkpoint and functools.partial(runtime, checkpoint, prompts, new_tokens)
    facts: dict[str, Any] = {}
    if (shape.batch, shape.length) == (1, 32) and not stock.config.is_encoder_decoder:
        facts = {"bytes": new_tokens * _weights_of_a_step(stock), "only_reads": True, "rounds": 7}
    tokens = shape.batch * new_tokens
    return _workload(stock, entry, peer, tokens, **facts)


def transcription(new_tokens: int) -> Workload:
    """Thirty seconds of noise, with the end of the text forbidden."""
    import transformers

    stock = transformers.WhisperForConditionalGeneration.from_pretrained(_WHISPER)
    features, config = torch.randn(1, 80, 3000), stock.generation_config
    config.suppress_tokens, config.begin_suppress_tokens = [config.eos_token_id], None

    def entry(model: Any) -> Rival:
        run = functools.partial(model.generate, features, language="en", max_new_tokens=new_tokens)
        return Rival(torch.inference_mode()(run), lambda tokens: tokens[:, -new_tokens:])

    peer = functools.partial(runtimes.transcriber, _WHISPER, features, config, new_tokens)
    return _workload(stock, entry, peer, new_tokens)
