"""Pads a text encoder's short calls to a few sizes, so that changing lengths share graphs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.out_of_memory import is_out_of_memory
from ..backends.torch_private import tree_leaves
from ..engine.runtime.graphs.state import reachable_tensors, settings_of, substituted
from ..engine.runtime.signature import BY_VALUE
from ..functional.agreement import agree

SIZES = (16, 32, 48, 64, 96, 128, 192, 256)
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
# It is so short that a result which counts the padding is far off. Under a finite mask, a query
# that sees no key takes the mean of all, which the rows with padding of their own would show.
_TRIAL_MASK = ((1, 1, 1, 1, 1), (1, 1, 1, 0, 0), (0, 0, 1, 1, 1), (0, 0, 0, 0, 0))
_POSITION_OFFSET = 2  # RoBERTa's positions start there

Axes = list[list[int]]  # of each result, those that have the length


def _by_name(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(["input_ids"], args, strict=False)) | kwargs


def _padded(given: dict[str, Any], size: int, token: int) -> dict[str, Any]:
    ids = given["input_ids"]
    if given.get("attention_mask") is None:
        given = given | {"attention_mask": torch.ones_like(ids)}
    ends = (0, size - ids.shape[1])
    return given | {
        name: F.pad(x, ends, value=token if name == "input_ids" else 0)
        for name in _BY_TOKEN
        if (x := given.get(name)) is not None
    }


def _cropped(results: list[Tensor], axes: Axes, length: int) -> list[Tensor]:
    cropped = []
    for x, own in zip(results, axes, strict=True):
        for axis in own:
            x = x.narrow(axis, 0, length)
        cropped.append(x.contiguous())
    return cropped


def _trial(given: dict[str, Any], token: int, vocabulary: int) -> dict[str, Any]:
    """A short call of the same kind, with the model's pad token wherever `_TRIAL_MASK` is 0."""
    real = torch.tensor(_TRIAL_MASK, device=given["input_ids"].device)
    ids = (real.cumsum(1) + 4).remainder(vocabulary).masked_fill(real == 0, token)
    made = dict(zip(_BY_TOKEN, (ids, real, torch.zeros_like(real)), strict=True))
    return {k: made[k].to(x.dtype) if torch.is_tensor(x) else x for k, x in given.items()}


def _length_axes(forward: Callable[..., Any], given: dict[str, Any], token: int) -> Axes | None:
    """None unless padding changes no result of this call, whatever tokens it has."""
    length = given["input_ids"].shape[1]
    calls = (given, *(_padded(given, SIZES[0], x) for x in (token, int(token == 0))))
    outputs = [forward(**call) for call in calls]
    if not all(x is None or isinstance(x, Tensor) for x in tree_leaves(outputs)):
        return None
    expected, first, second = (list(reachable_tensors(x, set())) for x in outputs)
    sizes = [list(zip(x.shape, y.shape, strict=True)) for x, y in zip(expected, first, strict=True)]
    axes = [[axis for axis, pair in enumerate(own) if pair == (length, SIZES[0])] for own in sizes]
    first, second = _cropped(first, axes, length), _cropped(second, axes, length)
    return axes if all(map(torch.equal, first, second)) and agree(first, expected) else None


class Padder:
    def __init__(self, model: Any) -> None:
        config, self._vocabulary = model.config, getattr(model.config, "vocab_size", None) or 0
        is_encoder = not (config.is_encoder_decoder or model.can_generate())
        takes_text = is_encoder and model.main_input_name == "input_ids" and self._vocabulary > 1
        limit = getattr(config, "max_position_embeddings", None) or float("inf")
        token = getattr(config, "pad_token_id", None) or 0
        self._token = token if 0 <= token < self._vocabulary else 0
        self._sizes = [x for x in SIZES if takes_text and x + _POSITION_OFFSET <= limit]
        self._axes: dict[Any, Axes | None] = {}  # by the kind of call

    def run(self, forward: Any, replaying: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`replaying(args, kwargs)` gets the call, padded if that changes nothing."""
        if (size := self.size_for(args, kwargs)) is None:
            return replaying(args, kwargs)
        given = _by_name(args, kwargs)
        ids = given["input_ids"]
        kind = tuple((k, x.dtype if torch.is_tensor(x) else x) for k, x in given.items())
        if (key := (kind, settings_of(ids.device))) not in self._axes:
            try:
                trial = _trial(given, self._token, self._vocabulary)
                self._axes[key] = _length_axes(forward, trial, self._token)
            except Exception as error:  # the call raises any error that is not the trial's doing
                if not is_out_of_memory(error):  # which may pass, so a later call tries again
                    self._axes[key] = None
        if (axes := self._axes.get(key)) is None:
            return replaying(args, kwargs)
        outputs = replaying((), _padded(given, size, self._token))
        results = list(reachable_tensors(outputs, set()))
        return substituted(outputs, results, _cropped(results, axes, ids.shape[1]))

    def size_for(self, args: Any, kwargs: dict[str, Any]) -> int | None:
        """None for a call that needs no padding, or has an argument that could not be padded."""
        given = _by_name(args, kwargs)
        if len(given) != len(args) + len(kwargs) or torch.is_grad_enabled():
            return None
        if type(ids := given.get("input_ids")) is not Tensor or ids.dim() != 2 or not ids.numel():
            return None
        for name, x in given.items():
            is_by_token = name in _BY_TOKEN and type(x) is Tensor and x.shape == ids.shape
            if not (is_by_token or type(x) in BY_VALUE):
                return None
        size = next((x for x in self._sizes if x >= ids.shape[1]), None)
        return None if size == ids.shape[1] else size
