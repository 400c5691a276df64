"""Finds out what the command's MODEL names, and loads it."""

import importlib.util
import json
import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.out_of_memory import is_out_of_memory
from . import checkpoints
from .errors import LoadError, first_line

_FUNCTION = re.compile(r"(.+):([^\W\d][\w.]*)")
_HEADS_OF_TASKS = {
    "SEQ_CLS": "classifier",
    "TOKEN_CLS": "token-classifier",
    "QUESTION_ANS": "question-answering",
    "CAUSAL_LM": "causal-lm",
    "SEQ_2_SEQ_LM": "seq2seq-lm",
    "FEATURE_EXTRACTION": "none",
}


class Loaded(NamedTuple):
    model: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # if it came with its own


def names_a_function(name: str) -> bool:
    return bool(_FUNCTION.fullmatch(name)) and not Path(name).exists()


def from_function(name: str) -> Loaded:
    """`module:function` or `file.py:function`. It returns a model, or a model and its inputs."""
    module, _, function = name.rpartition(":")
    is_file = module.endswith(".py")
    # An installed command, unlike `python -m`, does not look in the current folder.
    sys.path.insert(0, str(Path(module).resolve().parent) if is_file else os.getcwd())
    try:
        make = runpy.run_path(module)[function] if is_file else pkgutil.resolve_name(name)
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise LoadError(f"cannot import {name}: {cause}") from error
    torch.manual_seed(0)
    try:
        made = make()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise LoadError(f"{name} raised {type(error).__name__}: {first_line(error)}") from error
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise LoadError(f"{name} must return (model, inputs), and gave a {type(model).__name__}")
    if inputs is None:
        return Loaded(model)
    if isinstance(inputs, Mapping):
        return Loaded(model, ((), dict(inputs)))
    return Loaded(model, (inputs if isinstance(inputs, tuple) else (inputs,), {}))


def _settings(name: str, file: str) -> Any:
    """The contents of one JSON file of a checkpoint, or None if it has no such file."""
    try:
        path = checkpoints.quiet_transformers().utils.cached_file(name, file)
    except (OSError, ValueError):  # a name that leads nowhere is reported with its config
        return None
    try:
        return path and json.loads(Path(path).read_text(encoding="utf-8"))
    except ValueError as error:
        raise LoadError(f"{path} is not JSON in plain UTF-8: {error}") from error


def _with_adapter(name: str, dtype: torch.dtype, head: str | None, random_weights: bool) -> Any:
    if not importlib.util.find_spec("peft"):
        raise LoadError(f"{name} is a PEFT adapter: pip install peft")
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    if not (base_name := config.base_model_name_or_path):
        raise LoadError(f"the adapter_config.json of {name} gives no base_model_name_or_path")
    # The base's config does not know the size of a classifier that was trained with the adapter.
    sizes = [
        len(x)
        for key, x in peft.load_peft_weights(name, device="cpu").items()
        if re.search(r"\.(classifier|score|out_proj)\.weight$", key)
    ]
    base = checkpoints.load(
        base_name,
        dtype,
        head=head or _HEADS_OF_TASKS.get(config.task_type),
        random_weights=random_weights,
        **({"num_labels": sizes[-1]} if sizes else {}),
    )
    return peft.PeftModel.from_pretrained(base, name, is_trainable=not config.is_prompt_learning)


def _embeds_sentences(name: str) -> bool:
    parts = _settings(name, "modules.json") or ()
    return any(isinstance(x, dict) and str(x.get("type")).endswith("Pooling") for x in parts)


def from_checkpoint(
    name: str, dtype: torch.dtype, head: str | None, random_weights: bool
) -> Loaded:
    """A sentence-transformers checkpoint is also a plain one, which `head` may ask for."""
    is_type = random_weights and name in checkpoints.quiet_transformers().CONFIG_MAPPING
    try:
        if not is_type and _settings(name, "adapter_config.json") is not None:
            return Loaded(_with_adapter(name, dtype, head, random_weights))
        wants_own = not (head or random_weights) and importlib.util.find_spec(
            "sentence_transformers"
        )
        if wants_own and _embeds_sentences(name):
            from sentence_transformers import SentenceTransformer

            return Loaded(SentenceTransformer(name, device="cpu").to(dtype))
    except LoadError:
        raise
    except Exception as error:  # these libraries raise many kinds
        raise LoadError(f"cannot load {name}: {checkpoints.cause_of(error)}") from error
    return Loaded(checkpoints.load(name, dtype, head=head, random_weights=random_weights))
