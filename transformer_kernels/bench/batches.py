"""Random batches for a model of transformers, with labels that suit its head."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import signals
from .errors import LoadError

USUAL_LENGTH = 128
_MASKED_SHARE = 0.15
_FRAMES_OF_SPEECH = 250  # for a model whose length is that of its text


class Shape(NamedTuple):
    """A batch whose lengths are spread evenly from `shortest` to `length`. 0 is no length."""

    batch: int
    length: int = 0
    shortest: int = 0

    @classmethod
    def parse(cls, text: str) -> "Shape":
        batch, has_length, lengths = text.lower().partition("x")
        shortest, is_ragged, length = (lengths if has_length else "0").partition("-")
        shape = cls(int(batch), int(length if is_ragged else shortest), int(shortest))
        if shape.batch < 1 or not bool(has_length) <= shape.shortest <= shape.length:
            raise ValueError(text)
        return shape

    @property
    def lengths(self) -> list[int]:
        return torch.linspace(self.length, self.shortest, self.batch).round().int().tolist()

    def __str__(self) -> str:
        spread = f"{self.shortest}-" if self.shortest < self.length else ""
        return f"{self.batch} x {spread}{self.length}" if self.length else str(self.batch)


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def has_tokens(model: Any) -> bool:
    return not _parameters(model).isdisjoint(("input_ids", "decoder_input_ids"))


def has_length(model: Any) -> bool:
    """Or else its config fixes the size of an input, as an image's is."""
    is_waveform = model.main_input_name == "input_values" and not hasattr(
        model.config, "num_mel_bins"
    )
    return has_tokens(model) or is_waveform or model.main_input_name == "input_features"


def longest_input(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings")
    limits = (getattr(config, name, None) or 0 for name in names)
    positions = next((x for x in limits if x > 0), 1 << 20)  # XLNet says -1 for no limit
    # RoBERTa counts its positions from after the padding index.
    reserved = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return positions if reserved is None else positions - reserved - 1


def _tokens(model: Any, shape: Shape) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are real."""
    if shape.length > (longest := longest_input(model)):
        raise LoadError(f"the batch {shape} is longer than the model's {longest} tokens")
    config = model.config.get_text_config(decoder=True)
    vocabulary = config.vocab_size
    ids = torch.randint(min(4, vocabulary - 1), vocabulary, shape[:2])  # the first ids are special
    real = torch.arange(shape.length) < torch.tensor(shape.lengths)[:, None]
    if getattr(model.config, "is_encoder_decoder", False) and _classifies(model):
        # These classify by the hidden state at the one token that ends each text.
        ids.masked_fill_(ids == config.eos_token_id, 0)
        ids[torch.arange(shape.batch), real.sum(1) - 1] = config.eos_token_id
    pad = getattr(config, "pad_token_id", None) or 0
    return ids.masked_fill(~real, pad if 0 <= pad < vocabulary else 0), real  # some configs say -1


def _classifies(model: Any) -> bool:
    name = type(model).__name__
    return "Classification" in name and not name.endswith(
        ("TokenClassification", "FrameClassification")
    )


def _classes(config: Any, shape: tuple[int, ...]) -> Tensor:
    if (count := getattr(config, "num_targets", config.num_labels)) < 1:
        raise LoadError(f"no labels suit a classifier with num_labels={count}: mend config.json")
    return torch.randint(count, shape)


def _class_labels(config: Any, batch: int) -> Tensor:
    count, problem = config.num_labels, getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        return torch.randint(2, (batch, count)).float()
    if problem == "regression" or count == 1:
        return torch.randn(batch, count).squeeze(1)
    return _classes(config, (batch,))


def _labels(model: Any, shape: Shape, tokens: tuple[Tensor, Tensor] | None) -> dict[str, Any]:
    """None for a model whose loss we know no labels for. It is trained on its outputs instead."""
    kind, accepted = type(model).__name__, _parameters(model)
    if _classifies(model):
        name = "target_values" if "target_values" in accepted else "labels"
        return {name: _class_labels(model.config, shape.batch)}
    if "return_loss" in accepted and "pixel_values" in accepted:
        return {"return_loss": True}
    if kind.endswith("CTC"):
        return {
            "labels": torch.randint(
                1, model.config.vocab_size, (shape.batch, shape.length // 4 + 1)
            )
        }
    if tokens is None:
        return {}
    ids, real = tokens
    if "start_positions" in accepted:
        return {"start_positions": real.sum(1) // 2, "end_positions": real.sum(1) - 1}
    if kind.endswith("TokenClassification"):
        return {"labels": _classes(model.config, ids.shape).masked_fill(~real, -100)}
    if "labels" not in accepted or model.get_output_embeddings() is None:
        return {}
    if kind.endswith("MaskedLM"):
        real = real & (torch.rand(ids.shape) < _MASKED_SHARE)
        real[:, 0] = True
    return {"labels": ids.masked_fill(~real, -100)}


def _inputs(model: Any, shape: Shape, labels: bool) -> dict[str, Any]:
    config, main, accepted = model.config, model.main_input_name, _parameters(model)
    tokens = _tokens(model, shape) if has_tokens(model) else None
    frames = _FRAMES_OF_SPEECH if tokens else shape.length
    inputs: dict[str, Any]
    if main == "input_ids" and tokens:
        inputs = {"input_ids": tokens[0], "attention_mask": tokens[1].long()}
        # A model like CLIP needs both. One that writes text would need tokens for the image.
        if "pixel_values" in accepted and not model.can_generate():
            inputs |= signals.images(config, shape.batch)
    elif main == "pixel_values":
        inputs = signals.images(config, shape.batch)
    elif main == "input_features":
        inputs = signals.spectrograms(config, shape.batch, frames)
    elif main == "input_values":
        inputs = signals.sound(config, shape.batch, frames)
    elif main == "past_values":
        future = labels and "future_values" in accepted and hasattr(config, "prediction_length")
        inputs = signals.series(config, shape.batch, future)
    else:
        raise LoadError(
            f"no batch of {main} can be made for a {type(model).__name__}: give a function that "
            "returns the model and its inputs, as module:function"
        )
    if tokens and "decoder_input_ids" in accepted and not _classifies(model):
        inputs["decoder_input_ids"] = tokens[0]
    elif tokens and main != "input_ids":  # a caption
        inputs["input_ids"] = tokens[0]
    if type(model).__name__.endswith("MultipleChoice"):  # the batch is one question's answers
        return {name: x[None] for name, x in inputs.items()}
    return inputs | (_labels(model, shape, tokens) if labels else {})


def make_batch(model: Any, shape: Shape, labels: bool = False) -> dict[str, Any]:
    if shape.length and not has_length(model):
        raise LoadError(
            f"the config fixes the size of this model's {model.main_input_name}: give the batch as "
            f"{shape.batch}, not {shape}"
        )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        inputs = _inputs(model, shape, labels)
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        if isinstance(x, Tensor)
        else x
        for name, x in inputs.items()
    }


def make_prompts(model: Any, shape: Shape) -> dict[str, Tensor]:
    """A decoder continues from the last token, so its padding goes on the left."""
    inputs = make_batch(model, shape)
    if inputs.pop("decoder_input_ids", None) is None:
        inputs |= {k: inputs[k].flip(1) for k in ("input_ids", "attention_mask") if k in inputs}
    return inputs


def greedy_settings(model: Any, new_tokens: int) -> dict[str, Any]:
    """For exactly this many tokens from `generate`, so that every rival does the same work."""
    return {
        # An end that never comes: `min_new_tokens` would search the vocabulary at every step.
        "eos_token_id": model.config.get_text_config(decoder=True).vocab_size,
        "pad_token_id": 0,
        "max_new_tokens": new_tokens,
        "do_sample": False,
        "num_beams": 1,
    }


def forward_flops(model: Any, shape: Shape) -> float:
    """The arithmetic that the real tokens need. Zero for a model that is not counted."""
    config, head = model.config, model.get_output_embeddings()
    layers = [m for m in model.base_model.modules() if isinstance(m, torch.nn.ModuleList)][:1]
    is_one_stack = model.main_input_name == "input_ids" and hasattr(config, "num_hidden_layers")
    is_one_stack &= not getattr(config, "is_encoder_decoder", False)
    # Experts are not all used, and layers that are shared are used many times.
    is_dense = all(x.dim() < 3 for m in layers for x in m.parameters())
    is_dense &= is_one_stack and [len(m) for m in layers] == [config.num_hidden_layers]
    if not is_dense or type(model).__name__.endswith("MaskedLM"):
        return 0.0
    weights = sum(x.numel() for m in layers for x in m.parameters() if x.dim() == 2)
    weights += 0 if head is None else head.weight.numel()
    # A language model is causal, and so needs half of the scores.
    per_score = (4 if head is None else 2) * config.num_hidden_layers * config.hidden_size
    return sum(2.0 * weights * n + per_score * n * n for n in shape.lengths)
