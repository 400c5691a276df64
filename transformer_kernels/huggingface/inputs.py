"""The kind of a whole model's call, and a small call of that kind."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.capture.dummy import Unfit, noise
from ..engine.libraries import is_trusted_module
from ..engine.runtime.signature import BY_VALUE
from ..functional.autocast import autocast_dtype
from .reads import LABELLED, PAD_TOKENS, REAL

_OF_TOKENS = ("embeds", "hidden_state", "encoder_outputs")  # names of [batch, length, features]
# These change from call to call, and no library's code takes another path by their size.
_COUNTS = ("num_items_in_batch", "logits_to_keep", "max_length_q", "max_length_k")
_MOST_ELEMENTS = 1 << 22  # of a sample. A larger one would make the first call slow.


class ModelSignature(NamedTuple):
    arguments: tuple[tuple[str, Any], ...]  # each name, and `inputs.kind_of` its value
    device: torch.device
    autocast: torch.dtype | None
    fuses_loss: bool
    grad: bool  # a model that checkpoints keeps no cache while gradients are on


def kind_of(name: str, x: Any) -> Any:
    """It leaves out the batch size and the count of tokens."""
    kind = type(x)
    if kind in BY_VALUE or (kind is int and (x <= 1 or name not in _COUNTS)):
        return "value", x
    if kind is Tensor:
        if not x.is_floating_point() or "mask" in name:
            return "tokens", x.dtype, x.dim()
        of_tokens = any(word in name for word in _OF_TOKENS)
        sizes = x.shape[2:] if of_tokens else x.shape[1:] if x.dim() > 2 or "label" in name else ()
        return "floats", x.dtype, x.dim(), tuple(map(operator.index, sizes))
    if kind in (tuple, list):
        return "items", kind, tuple(kind_of(name, item) for item in x)
    if kind is dict or (isinstance(x, dict) and is_trusted_module(kind.__module__)):
        return "mapping", kind, tuple((key, kind_of(name, item)) for key, item in x.items())
    return "cache" if hasattr(kind, "get_seq_length") else "other", kind


def signature_for(model: Any, arguments: dict[str, Any], first: Tensor, fuses_loss: bool) -> Any:
    """A `ModelSignature`, as a plain tuple for speed."""
    kinds = tuple([(name, kind_of(name, x)) for name, x in arguments.items()])
    grad = model.training and torch.is_grad_enabled()
    return kinds, first.device, autocast_dtype(first), fuses_loss, grad


def _tokens(name: str, config: Any, ignored: int) -> Tensor:
    if "mask" in name:
        return REAL
    if "label" in name:
        return torch.where(LABELLED.roll(2 * ("shift" in name), 1), 0, ignored)
    if "position" in name:
        return torch.arange(REAL.shape[1]).expand(REAL.shape)
    if name == "token_type_ids" and getattr(config, "type_vocab_size", 0) > 1:
        return (torch.arange(REAL.shape[1]) > 2).expand(REAL.shape)
    if "input_ids" not in name:
        return torch.zeros(REAL.shape)
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    if not isinstance(pad, int) or pad < 0:  # some configs say -1
        return torch.full(REAL.shape, 3)
    return torch.where(PAD_TOKENS, pad, 4 if pad == 3 else 3)


def _sample(name: str, kind: Any, config: Any, given: Mapping[str, Any], wide: bool) -> Any:
    """The name is only a hint. If it misleads, the model raises and is left unread."""
    batch, length = REAL.shape
    match kind:
        case "value", value:
            return value
        case "tokens", dtype, rank:
            if rank < 2:
                return torch.full((batch,)[:rank], int(rank == 0), dtype=dtype)
            tokens = _tokens(name, config, given.get("ignore_index", (0, -100))[1])
            # The axes between are a multiple choice's, or a whole mask's heads and queries.
            return tokens.to(dtype)[(slice(None), *[None] * (rank - 2))].contiguous()
        case "floats", dtype, rank, sizes:
            shape = (*(batch, length)[: rank - len(sizes)], *sizes)
            if math.prod(shape) > _MOST_ELEMENTS:
                raise Unfit(f"its argument {name} is too large to try its code on", place="")
            dtype = torch.float64 if wide else dtype
            return noise(shape, dtype, torch.Generator().manual_seed(3)).abs()
        case "items", cls, items:
            return cls(_sample(name, item, config, given, wide) for item in items)
        case "mapping", cls, items:
            return cls(**{key: _sample(name, item, config, given, wide) for key, item in items})
        case "cache", _:
            return None  # the model makes one of its own
        case "other", cls if cls is int:
            return 2
    raise Unfit(f"its argument {name} is a {kind[1].__name__}", place="")


def samples(kinds: Mapping[str, Any], config: Any, wide: bool) -> dict[str, Any]:
    return {name: _sample(name, kind, config, kinds, wide) for name, kind in kinds.items()}
