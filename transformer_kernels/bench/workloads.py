"""The calls that the command makes of a loaded model."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ..backends import out_of_memory
from ..engine.structure import is_pretrained
from ..verify.copies import copied, fresh, stock_copy
from ..verify.invocation import Invocation
from . import batches, memory
from .batches import Shape
from .errors import LoadError, first_line
from .loading import Loaded
from .steps import Amount, amount_of

Purpose = Literal["cpu", "cuda", "generate", "verify"]  # the first two are for timing

_TEXT = {
    "cpu": "1x32 8x128 8x16-256",
    "cuda": "1x128 32x512 32x102-512",
    "generate": "1x32 4x8-32",
    "verify": "2x64 4x5-96",
}
_SPEECH = {"cpu": "1x64 2x128", "cuda": "1x64 16x256", "generate": "1x1 4x1", "verify": "2x32"}
_FIXED = {"cpu": "1 4", "cuda": "1 64", "generate": "1", "verify": "2"}
_WORDS = ("time", "people", "water", "house", "city", "music", "light", "world")  # a token each


def _embeds_sentences(model: Any) -> bool:
    return hasattr(model, "encode") and hasattr(model, "max_seq_length")


def _described(model: Any) -> Any:
    """The model whose config and signature tell what a batch holds."""
    if (found := next(filter(is_pretrained, model.modules()), None)) is None:
        raise LoadError(
            f"no batch can be made for a {type(model).__name__}: have the function return "
            "(model, inputs)"
        )
    return found


def shapes_for(loaded: Loaded, given: list[Shape] | None, purpose: Purpose) -> list[Shape | None]:
    """None stands for the model's own inputs."""
    if loaded.inputs is not None:
        if given:
            raise LoadError("--batch does not apply to a function that returns its own inputs")
        return [None]
    model = _described(loaded.model)
    if not batches.has_length(model):
        return list(given or map(Shape.parse, _FIXED[purpose].split()))
    limit = batches.longest_input(model)
    limit = min(limit, loaded.model.max_seq_length) if _embeds_sentences(loaded.model) else limit  # type: ignore[type-var, assignment]
    usual = min(batches.USUAL_LENGTH, limit)
    if given:
        return [x if x.length else Shape(x.batch, usual, usual) for x in given]
    defaults = (_TEXT if model.main_input_name == "input_ids" else _SPEECH)[purpose]
    fitted = [
        Shape(b, min(n, limit), min(m, limit)) for b, n, m in map(Shape.parse, defaults.split())
    ]
    return list(dict.fromkeys(fitted))


def _sentences(model: Any, shape: Shape, train: bool) -> Invocation:
    if shape.length > model.max_seq_length:
        raise LoadError(
            f"the batch {shape} is longer than the model's {model.max_seq_length} tokens"
        )
    if train:
        features = batches.make_batch(_described(model), shape)
        return Invocation(model, "__call__", (features,), {})
    rng = random.Random(0)
    # The tokenizer adds a token at each end.
    texts = [" ".join(rng.choices(_WORDS, k=max(n - 2, 1))) for n in shape.lengths]
    return Invocation(
        model, "encode", (texts,), {"batch_size": shape.batch, "convert_to_tensor": True}
    )


def _generation(model: Any, shape: Shape, new_tokens: int) -> Invocation:
    described = _described(model)
    if not described.can_generate():
        name = type(described).__name__
        raise LoadError(f"a {name} cannot generate: choose a head with --head")
    used = 0 if getattr(described.config, "is_encoder_decoder", False) else shape.length
    if not 1 <= new_tokens <= (room := batches.longest_input(described) - used):
        raise LoadError(f"--new-tokens must be from 1 to {room} after the batch {shape}")
    inputs = batches.make_prompts(described, shape) | batches.greedy_settings(described, new_tokens)
    return Invocation(model, "generate", (), inputs)


def call_for(
    loaded: Loaded, shape: Shape | None, labels: bool, new_tokens: int | None
) -> tuple[Invocation, Amount]:
    """With `new_tokens`, a call of `generate`."""
    model = loaded.model
    if shape is None:
        assert loaded.inputs is not None
        call = Invocation(model, "__call__", *loaded.inputs)
        if new_tokens is not None:
            settings = batches.greedy_settings(_described(model), new_tokens)
            call = call._replace(method="generate", kwargs=settings | call.kwargs)
        return call, amount_of(call)
    flops = 0.0
    if new_tokens is not None:
        call = _generation(model, shape, new_tokens)
    elif _embeds_sentences(model):
        call = _sentences(model, shape, labels)
    else:
        call = Invocation(
            model, "__call__", (), batches.make_batch(_described(model), shape, labels)
        )
        flops = batches.forward_flops(model, shape) if is_pretrained(model) else 0.0
    return call, amount_of(call)._replace(batch=str(shape), flops=flops)


def placed(loaded: Loaded, device: torch.device, dtype: torch.dtype | None) -> Loaded:
    def place(x: Tensor) -> Tensor:
        moved = x.detach().to(device, dtype if x.is_floating_point() else None)
        return moved.requires_grad_(x.requires_grad)

    return Loaded(loaded.model.to(device, dtype).eval(), fresh(loaded.inputs, place))


@contextlib.contextmanager
def fitting(what: str, device: torch.device, advice: str) -> Iterator[None]:
    """Turns a lack of memory into one line."""
    try:
        with memory.within_what_is_free() if device.type == "cpu" else contextlib.nullcontext():
            yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory.is_out_of_memory(error):
            raise
        where = "the GPU's memory" if device.type == "cuda" else "memory"
        raise LoadError(f"{what} does not fit in {where}: {advice}") from error


def run_briefly(call: Invocation, autocast: torch.dtype | None, new_tokens: int = 4) -> None:
    args, kwargs = copied((call.args, call.kwargs))
    kwargs |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens} if call.generates else {}
    with torch.no_grad(), torch.autocast(call.device.type, autocast, autocast is not None):
        getattr(call.model, call.method)(*args, **kwargs)


def try_out(call: Invocation, batch: str, autocast: torch.dtype | None) -> None:
    """On the stock model, so that a batch which does not suit it is not taken for our fault."""
    stock = call._replace(model=stock_copy(call.model))
    try:
        run_briefly(stock, autocast, new_tokens=1)
    except Exception as error:
        if out_of_memory.is_out_of_memory(error):
            raise
        raise LoadError(
            f"the stock model cannot run the batch {batch}: {first_line(error)}"
        ) from error
