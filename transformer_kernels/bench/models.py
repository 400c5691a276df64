"""Loads a Hugging Face model by hub name or folder, and makes batches for it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LoadError(Exception):
    """Its message is one line, for the user."""


HEADS = {
    "classifier": "AutoModelForSequenceClassification",
    "masked-lm": "AutoModelForMaskedLM",
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "none": "AutoModel",
}


def _cause(error: BaseException) -> str:
    """The error's first line, with the next if that one only leads up to it."""
    if isinstance(error, KeyError):
        return f"the setting {error} is unknown"
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [repr(error)]
    return f"{first} {rest[0]}" if first.endswith(":") and rest else first


def _config(transformers: Any, name: str, random_weights: bool) -> Any:
    folder = Path(name)
    if random_weights and not folder.exists() and name in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.for_model(name)
    if folder.is_file() and not (random_weights and folder.suffix == ".json"):
        raise LoadError(f"{name} is a file: give the folder that save_pretrained wrote")
    if folder.is_dir() and not (folder / "config.json").exists():
        raise LoadError(f"{name} has no config.json: give the folder that save_pretrained wrote")
    try:
        return transformers.AutoConfig.from_pretrained(name, return_dict=True)
    except Exception as error:  # the hub's client and the config classes raise many kinds
        if not folder.exists():
            raise LoadError(
                f"{name} is neither a folder nor a model that could be read from the Hugging Face "
                f"hub ({_cause(error)})"
            ) from error
        file = folder / "config.json" if folder.is_dir() else folder
        for cause in (error.__context__, error):
            if isinstance(cause, (json.JSONDecodeError, UnicodeDecodeError)):
                raise LoadError(f"{file} is not JSON in plain UTF-8: {cause}") from error
        raise LoadError(f"cannot read {file}: {_cause(error)}") from error


def _why_unloadable(transformers: Any, folder: Path) -> str | None:
    """Causes that the loader's own errors do not name."""
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
            return f"{file.name} is a Git LFS pointer: run git lfs pull"
    if (folder / "generation_config.json").is_file():
        try:
            transformers.GenerationConfig.from_pretrained(folder)
        except (TypeError, ValueError) as error:
            return f"generation_config.json has a bad value: {_cause(error)}"
        except OSError:  # the loader does without a file that it cannot parse
            pass
    return None


def _with_weights(auto: Any, name: str, config: Any, dtype: torch.dtype) -> Any:
    """A checkpoint may lack the head, but layers that it does not fit would silently be random."""
    model, report = auto.from_pretrained(
        name, config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
    )
    for key, saved, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} is {list(saved)} in the weights and {list(wanted)} by config.json")
    stacks = [m for m in model.base_model.modules() if isinstance(m, torch.nn.ModuleList)]
    in_layers = {id(x) for stack in stacks for x in stack.parameters()}
    for key, x in model.named_parameters():
        if key in report["missing_keys"] and id(x) in in_layers:
            raise ValueError(f"the weights lack {key}, which config.json calls for")
    return model


def _usual_head(transformers: Any, config: Any) -> str:
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq-lm"
    return "classifier" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "causal-lm"


def load(
    name: str, head: str | None, random_weights: bool, dtype: torch.dtype, device: torch.device
) -> Any:
    """With `random_weights` only the config is read, and `name` may also be a model type."""
    try:
        import transformers
    except ImportError as error:
        raise LoadError('this command needs transformers: pip install ".[transformers]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _config(transformers, name, random_weights)
    head = head or _usual_head(transformers, config)
    auto = getattr(transformers, HEADS[head])
    torch.manual_seed(0)  # for the weights that are random
    try:
        if random_weights:
            model = auto.from_config(config, dtype=dtype)
        else:
            model = _with_weights(auto, name, config, dtype)
    except Exception as error:
        found = None if random_weights else _why_unloadable(transformers, Path(name))
        raise LoadError(f"cannot load {name} with head {head}: {found or _cause(error)}") from error
    if model.main_input_name != "input_ids":
        raise LoadError(f"{name} does not take text, and this command makes only batches of tokens")
    return model.to(device).eval()


class Shape(NamedTuple):
    """A batch whose lengths are spread evenly from `shortest` to `length`."""

    batch: int
    length: int
    shortest: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """`8x128` is full, and `8x16-256` is ragged."""
        batch, lengths = text.lower().split("x")
        shortest, _, length = lengths.partition("-")
        shape = cls(int(batch), int(length or shortest), int(shortest))
        if shape.batch < 1 or not 1 <= shape.shortest <= shape.length:
            raise ValueError(text)
        return shape

    @property
    def lengths(self) -> list[int]:
        return torch.linspace(self.length, self.shortest, self.batch).round().int().tolist()

    def __str__(self) -> str:
        spread = f"{self.shortest}-" if self.shortest < self.length else ""
        return f"{self.batch} x {spread}{self.length}"


def longest_input(model: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or 1 << 20
    # RoBERTa counts its positions from after the padding index.
    reserved = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return positions if reserved is None else positions - reserved - 1


def make_batch(model: Any, shape: Shape, labels: bool = False) -> dict[str, Tensor]:
    if shape.length > longest_input(model):
        raise LoadError(
            f"the batch {shape} is longer than the model's {longest_input(model)} tokens"
        )
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    # The first ids are special tokens.
    ids = torch.randint(min(4, vocabulary - 1), vocabulary, shape[:2], generator=generator)
    mask = torch.arange(shape.length) < torch.tensor(shape.lengths)[:, None]
    pad = getattr(model.config, "pad_token_id", None) or 0
    ids = ids.masked_fill(~mask, pad if 0 <= pad < vocabulary else 0)  # some configs say -1
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    if labels:
        inputs["labels"] = _labels(model, ids, mask, generator)
    return {name: x.to(model.device) for name, x in inputs.items()}


def _labels(model: Any, ids: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
    kind = type(model).__name__
    if kind.endswith("SequenceClassification"):
        return ids[:, 0] % model.config.num_labels
    if model.get_output_embeddings() is None:
        raise LoadError("training needs a head with a loss: choose one with --head")
    if kind.endswith("MaskedLM"):
        mask = mask & (torch.rand(ids.shape, generator=generator) < 0.15)
        mask[:, 0] = True
    return ids.masked_fill(~mask, -100)


def forward_flops(model: Any, shape: Shape) -> float:
    """The arithmetic that the real tokens need. Zero for a model that is not counted."""
    config, head = model.config, model.get_output_embeddings()
    if getattr(config, "is_encoder_decoder", False) or type(model).__name__.endswith("MaskedLM"):
        return 0.0
    layers = [m for m in model.base_model.modules() if isinstance(m, torch.nn.ModuleList)][:1]
    weights = sum(x.numel() for m in layers for x in m.parameters() if x.dim() == 2)
    weights += 0 if head is None else head.weight.numel()
    # A language model is causal, and so needs half of the scores.
    per_score = (4 if head is None else 2) * config.num_hidden_layers * config.hidden_size
    return sum(2.0 * weights * n + per_score * n * n for n in shape.lengths)
