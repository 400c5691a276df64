"""Loads a model of transformers by hub name or folder, and names the cause where it cannot."""

import json
from pathlib import Path
from typing import Any

import torch

from ..backends.out_of_memory import is_out_of_memory
from .errors import LoadError, first_line

# Each head, and the tables of transformers that may have a class with it.
HEADS = {
    "classifier": tuple(
        f"MODEL_FOR_{kind}_CLASSIFICATION_MAPPING" for kind in ("SEQUENCE", "IMAGE", "AUDIO")
    ),
    "token-classifier": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",),
    "question-answering": ("MODEL_FOR_QUESTION_ANSWERING_MAPPING",),
    "masked-lm": ("MODEL_FOR_MASKED_LM_MAPPING",),
    "causal-lm": ("MODEL_FOR_CAUSAL_LM_MAPPING",),
    "seq2seq-lm": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING"),
    "none": ("MODEL_MAPPING",),
}


def cause_of(error: BaseException) -> str:
    return f"the setting {error} is unknown" if isinstance(error, KeyError) else first_line(error)


def quiet_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LoadError('this command needs transformers: pip install ".[transformers]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def config_of(name: str, random_weights: bool) -> Any:
    """With `random_weights`, `name` may also be a model type."""
    transformers = quiet_transformers()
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
                f"hub ({cause_of(error)})"
            ) from error
        file = folder / "config.json" if folder.is_dir() else folder
        for cause in (error.__context__, error):
            if isinstance(cause, (json.JSONDecodeError, UnicodeDecodeError)):
                raise LoadError(f"{file} is not JSON in plain UTF-8: {cause}") from error
        raise LoadError(f"cannot read {file}: {cause_of(error)}") from error


def _why_unloadable(transformers: Any, folder: Path) -> str | None:
    """Causes that the loader's own errors do not name."""
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
            return f"{file.name} is a Git LFS pointer: run git lfs pull"
    if (folder / "generation_config.json").is_file():
        try:
            transformers.GenerationConfig.from_pretrained(folder)
        except (TypeError, ValueError) as error:
            return f"generation_config.json has a bad value: {cause_of(error)}"
        except OSError:  # the loader does without a file that it cannot parse
            pass
    return None


def _with_weights(cls: Any, name: str, config: Any, dtype: torch.dtype) -> Any:
    """A checkpoint may lack the head, but layers that it does not fit would silently be random."""
    model, report = cls.from_pretrained(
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


def _class_with(transformers: Any, config: Any, head: str) -> Any:
    for mapping in (getattr(transformers, name) for name in HEADS[head]):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return None


def _own_class(transformers: Any, config: Any) -> Any:
    """The one that was saved. A bare config names none, and gets the usual head of its kind."""
    for name in config.architectures or ():
        cls = getattr(transformers, name, None)
        if getattr(cls, "config_class", None) is type(config):
            return cls
    heads = ["causal-lm", "classifier", "none"]
    if getattr(config, "is_encoder_decoder", False):
        heads = ["seq2seq-lm", "none"]
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        heads = heads[1:]
    return next(filter(None, (_class_with(transformers, config, x) for x in heads)), None)


def load(
    name: str,
    dtype: torch.dtype,
    *,
    head: str | None = None,
    random_weights: bool = False,
    **settings: Any,
) -> Any:
    """In eval mode. With `random_weights` only the config is read. `settings` replace its own."""
    transformers, config = quiet_transformers(), config_of(name, random_weights)
    config.update(settings)
    cls = _class_with(transformers, config, head) if head else _own_class(transformers, config)
    if cls is None:
        raise LoadError(f"transformers has no {config.model_type} model with the head {head}")
    if (
        cls.__name__.endswith("SequenceClassification")
        and getattr(config, "pad_token_id", 0) is None
    ):
        config.pad_token_id = 0  # a decoder finds each text's last token by it, and GPT-2 has none
    torch.manual_seed(0)  # for the weights that are random
    try:
        if random_weights:
            return cls.from_pretrained(None, config=config, state_dict={}, dtype=dtype)
        return _with_weights(cls, name, config, dtype)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        found = None if random_weights else _why_unloadable(transformers, Path(name))
        raise LoadError(
            f"cannot load {name} as {cls.__name__}: {found or cause_of(error)}"
        ) from error
