"""Gives planned layers a `Mask` where the model would build one element for each score.

transformers' own rules still decide what the mask is. Only its last step is put off.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, masking_utils

from ..backends import capture
from ..engine.ir.masks import Band, Mask
from ..engine.ir.packing import Padding
from ..engine.passes.decoding import Unsuited
from ..engine.redirect import without_redirect
from ..engine.runtime.current import current
from ..functional.routing import flag
from . import private

_NAME = "transformer_kernels"
_STOCK = {"sdpa": masking_utils.sdpa_mask, "eager": masking_utils.eager_mask}
MAKERS = (
    masking_utils.create_causal_mask,
    masking_utils.create_bidirectional_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
    masking_utils.create_chunked_causal_mask,
    masking_utils.create_masks_for_generate,  # which gives a dict of them, by the kind of layer
)


class _Request:
    """The arguments that the stock mask function would have been given."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments


AttentionMaskInterface.register(_NAME, _Request)


class _Asking:
    """The config as the mask's maker sees it, which picks `_Request` by its name."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def __getattr__(self, name: str) -> Any:
        return _NAME if name == private.IMPLEMENTATION else getattr(self.config, name)

    def get_text_config(self) -> "_Asking":
        return _Asking(self.config.get_text_config())


class _Pattern(NamedTuple):
    """Which keys a query sees, padding apart. A negative reach is endless."""

    left: int
    right: int
    documents: Tensor | None = None
    chunk: int = 0  # if not 0, it sees only its own run of so many positions


def _pattern_of(function: Any) -> _Pattern | None:
    if function is masking_utils.causal_mask_function:
        return _Pattern(-1, 0)
    if function is masking_utils.bidirectional_mask_function:
        return _Pattern(-1, -1)
    if torch.compiler.is_dynamo_compiling():
        return None
    found = list(private.conditions_of(function))
    conditions = dict(found)
    if len(found) != len(conditions):
        return None
    left = right = conditions.pop("sliding_window_bidirectional_overlay", -1)
    if "sliding_window_overlay" in conditions:
        left = conditions.pop("sliding_window_overlay") - 1
    documents = conditions.pop("packed_sequence_mask_function", None)
    chunk = conditions.pop("chunked_overlay", 0) if documents is None else 0
    if conditions.keys() == {"causal_mask_function"}:
        return _Pattern(left, 0, documents, chunk)
    is_bidirectional = conditions.keys() == {"bidirectional_mask_function"} and not chunk
    return _Pattern(left, right, documents) if is_bidirectional else None


def _described(name: str, asked: dict[str, Any], padding_of: Callable[[Tensor], Padding]) -> Any:
    """None where a band and a row of padding do not say all."""
    found = _pattern_of(asked["mask_function"])
    queries, keys, real = asked["q_length"], asked["kv_length"], asked["attention_mask"]
    first_query, first_key = asked["q_offset"], asked["kv_offset"]
    if found is None or isinstance(first_key, Tensor):
        return None
    left, right, documents, chunk = found
    if 0 < chunk <= first_key + keys:  # within the first chunk, nothing more is hidden
        return None
    # A static cache's last query does not line up with its last key.
    lines_up = not isinstance(first_query, Tensor) and first_query - first_key == keys - queries
    if (left >= 0 or right >= 0) and not lines_up:
        return None
    if real is not None:
        if (
            real.dim() != 2
            or real.shape[0] != asked["batch_size"]
            or real.shape[1] < first_key + keys
        ):
            return None
        real = real if real.shape[1] == keys else real[:, first_key : first_key + keys]
    causal, several = right == 0, flag(queries > 1)
    band = Band(left, right if several or not causal else -1, flag(queries != keys))
    dtype = torch.bool if name == "sdpa" else asked["dtype"]
    padding = None if real is None else padding_of(real)
    mask = Mask(functools.partial(_STOCK[name], **asked), dtype, padding, band, queries)
    mask.documents = documents
    if several and documents is None and (name == "sdpa" or not causal):
        mask.implied_causal = causal
    if name == "sdpa" and several and documents is None and not torch.compiler.is_compiling():
        skips = asked.get("allow_is_causal_skip" if causal else "allow_is_bidirectional_skip")
        has_window = 0 <= left < max(queries, keys) - 1  # a longer one hides nothing
        mask.may_vanish = bool(skips) and not has_window and (queries == keys or not causal)
    return mask


def _as_when_captured(asked: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A capture hides from transformers that a mask is full, or a row one document."""
    if asked["attention_mask"] is not None:
        return asked | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    found, positions = _pattern_of(asked["mask_function"]), given.get("position_ids")
    has_cache = any(hasattr(x, "get_seq_length") for x in given.values())
    if positions is None or has_cache or found is None:
        return asked
    if found.right != 0 or found.documents is not None:
        return asked
    documents = positions.new_zeros(asked["batch_size"], asked["q_length"])
    pattern = masking_utils.packed_sequence_mask_function(documents)
    pattern = masking_utils.and_masks(asked["mask_function"], pattern)
    return asked | {"mask_function": pattern, "allow_is_causal_skip": False}


def _needs_whole_mask() -> Tensor:
    raise Unsuited("its layers need a whole mask")


def _for_a_step(name: str, asked: dict[str, Any], most_tokens: int) -> Mask:
    """In the decoding loop the lengths change from step to step, and only the pattern counts."""
    found, real = _pattern_of(asked["mask_function"]), asked["attention_mask"]
    if found is None or found.documents is not None or 0 < found.chunk < most_tokens:
        raise Unsuited("its mask is more than causality, a window and padding")
    dtype = torch.bool if name == "sdpa" else asked["dtype"]
    return Mask(_needs_whole_mask, dtype, None if real is None else Padding(real), Band(*found[:2]))


def _summarised(stock: Any) -> Any:
    """A dense mask, which the layers will then look through once and not once each."""
    if not (isinstance(stock, Tensor) and stock.dtype == torch.bool and stock.dim() == 4):
        return stock
    mask = Mask(lambda: stock, torch.bool)
    mask.is_described = False
    return mask


def mask_function_of(config: Any) -> Any:
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(private.implementation(config))


def _light(request: Any, call: Any, config: Any, given: dict[str, Any]) -> Any:
    """What the model's code gets in place of one mask. `given` are the arguments of its maker."""
    if not isinstance(request, _Request):
        return _summarised(request)
    name, asked = private.implementation(config), {**request.arguments, "config": config}
    if call.trace is not None:
        return _for_a_step(name, asked, call.most_tokens)
    if not torch.compiler.is_compiling() and capture.hides_values():
        asked = _as_when_captured(asked, given)
    mask = _described(name, asked, lambda real: call.padding_of(given.get("attention_mask"), real))
    if mask is None:
        return _summarised(_STOCK[name](**asked))
    if given.get("encoder_hidden_states") is None:
        call.on_own_mask(mask)
    return mask


def stand_in_for(make: Callable[..., Any]) -> Callable[..., Any]:
    reads_text_config = make is masking_utils.create_masks_for_generate

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        call = current.call
        if args or kwargs.get("config") is None or call is None or not call.has_light_masks:
            return make(*args, **kwargs)
        return without_redirect(make_light, call, kwargs)

    def make_light(call: Any, kwargs: dict[str, Any]) -> Any:
        config = kwargs["config"].get_text_config() if reads_text_config else kwargs["config"]
        name = private.implementation(config)
        if name not in _STOCK or mask_function_of(config) is not _STOCK[name]:
            return make(**kwargs)
        made = make(**{**kwargs, "config": _Asking(config)})
        if type(made) is dict:
            return {kind: _light(x, call, config, kwargs) for kind, x in made.items()}
        return _light(made, call, config, kwargs)

    return stand_in


def handed_masks(kwargs: dict[str, Any]) -> list[Mask]:
    """Those that an outer model has made for this one's layers, as a multimodal model does."""
    given = kwargs.get("attention_mask")
    masks = given.values() if type(given) is dict else ()
    return [x for x in masks if type(x) is Mask and x.is_described]


class RowMask:
    """For a model that turns its padding into `[batch, 1, 1, length]` floats by itself."""

    def __init__(self, padding: Padding, prepare: Callable[[Mask], None]) -> None:
        self._padding, self._prepare = padding, prepare
        self._shape = (padding.real.shape[0], 1, 1, padding.real.shape[1])
        self._mask: Mask | None = None
        self._stock: Tensor | None = None  # what a layer gets back if it needs the row itself

    def among(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A layer's arguments, with a `Mask` in the place of that row."""
        for index, row in enumerate(args):
            if type(row) is Tensor and row.shape == self._shape and row is not self._stock:
                return *args[:index], self._mask or self._mask_for(row), *args[index + 1 :]
        return args

    def _mask_for(self, row: Tensor) -> Mask:
        stock = self._stock = row.detach()
        self._mask = Mask(lambda: stock, row.dtype, self._padding, queries=row.shape[-1])
        self._prepare(self._mask)
        return self._mask
