"""Builds a small stock model of any architecture, and finds inputs on which it runs."""

import copy
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from . import batches, calls
from .configs import NEEDED_SETTINGS, shrink

# An architecture's first head gets the most checks, so those that run most of its code lead.
_HEADS = """masked_lm seq_to_seq_causal_lm speech_seq_2_seq image_text_to_text causal_lm ctc
image_classification audio_classification sequence_classification token_classification backbone
question_answering depth_estimation semantic_segmentation object_detection retrieval"""
_CLASS_NAMES = {
    head: getattr(modeling_auto, f"MODEL_FOR_{head.upper()}_MAPPING_NAMES")
    for head in _HEADS.split()
} | {"base": modeling_auto.MODEL_MAPPING_NAMES}
_MOST_PARAMETERS = 50_000_000

ARCHITECTURES = sorted({name for names in _CLASS_NAMES.values() for name in names})


class NoStockModel(Exception):
    """The stock model cannot be built or run at a small size, so there is nothing to compare."""


class Stock(NamedTuple):
    model: torch.nn.Module
    head: str
    right_padded: dict
    left_padded: dict


def heads_of(architecture):
    """A head runs the base model too, so that is tested alone only where there is none."""
    return [head for head in _HEADS.split() if architecture in _CLASS_NAMES[head]] or ["base"]


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def _class_and_config(architecture, head):
    names = _CLASS_NAMES[head][architecture]
    cls = getattr(transformers, names if isinstance(names, str) else names[0])
    config = transformers.AutoConfig.for_model(architecture)
    if head == "image_text_to_text" and vars(config).get("vision_config", True) is None:
        config = transformers.AutoConfig.for_model(architecture, vision_config={})
    # The text head of a multimodal model takes only the text's part of the config.
    parts = (config, *vars(config).values())
    return cls, next((x for x in parts if type(x) is cls.config_class), config)


@torch.no_grad()
def _randomise(module):
    """Stock weights start as zeros, ones or tiny values, behind which a fault would not show."""
    for weight in module.parameters(recurse=False):
        if not weight.is_floating_point() or not weight.numel():
            continue
        if weight.dim() < 2:
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            fan_in = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
            weight.normal_(std=max(fan_in, 8) ** -0.5)


def _fit_rotary_sections(module):
    """The sections for time, height and width must add up to the number of frequencies."""
    if len(getattr(module, "mrope_section", None) or ()) == 3:
        frequencies = next(module.buffers()).numel()
        third = frequencies // 3
        module.mrope_section = [frequencies - 2 * third, third, third]


def _build(cls, config, seed):
    with torch.device("meta"):
        count = sum(x.numel() for x in cls(copy.deepcopy(config)).parameters())
    if count > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(seed)
    model = cls(config).float().eval()
    for module in model.modules():
        _randomise(module)
        _fit_rotary_sections(module)
        if isinstance(module, torch.nn.Dropout):  # some rates are not in the config
            module.p = 0.0
    return model


def small_stock(architecture, head, settings, seed=0):
    """Raises `NoStockModel`, with the first few errors, if every guess fails."""
    settings = NEEDED_SETTINGS.get(architecture, {}) | settings
    if head == "causal_lm":
        settings["is_decoder"] = True
    errors = []
    # Some widths depend on each other in ways that their names do not tell. Those stay as they are.
    for narrow in (True, False):
        try:
            cls, config = _class_and_config(architecture, head)
            model = _build(cls, shrink(config, settings, narrow), seed)
            for right_padded, left_padded in batches.guesses(model):
                try:
                    calls.infer(model, right_padded)
                except Exception as error:
                    errors.append(describe(error))
                else:
                    return Stock(model, head, right_padded, left_padded)
        except Exception as error:
            errors.append(describe(error))
    raise NoStockModel(" | ".join(list(dict.fromkeys(errors))[:3]) or "its inputs are unknown")
