"""The attention function that ours stands in for, and the calls that only it can answer."""

import functools
import sys
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...backends.torch_private import constant_when_compiling
from ..classes import author
from . import private

# They change the scores, and each stock function applies, ignores or refuses them in its own way.
_SCORE_KEYWORDS = ("softcap", "s_aux")


@functools.cache
def _find_home(cls: type) -> str:
    own = (base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
    return author(next(own, cls)).__module__


@constant_when_compiling
def _home(cls: type) -> str:
    """The Python module of the library's layer, beneath any subclass of a user's."""
    return _find_home(cls)


def function(stock: str, cls: type) -> Any:
    """Found as the layer's own code finds it. Each family has its own eager function."""
    home = sys.modules[_home(cls)]
    table = getattr(home, "ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS)
    return table.get_interface(stock, getattr(home, "eager_attention_forward", None))


@constant_when_compiling
def is_replaced(stock: str, cls: type) -> bool:
    """As context parallelism and tools that inspect attention do."""
    found = function(stock, cls)
    if stock == "sdpa":
        is_torchs = type(F.scaled_dot_product_attention) is BuiltinFunctionType
        return not (is_torchs and found is sdpa_attention_forward)
    written_in = getattr(found, "__globals__", {}).get("__name__", "")
    return found is not None and not written_in.startswith("transformers.")


@constant_when_compiling
def _eager_takes_bias(cls: type) -> bool:
    found = function("eager", cls)
    return found is None or "position_bias" in found.__code__.co_varnames


def is_needed(stock: str, module: nn.Module, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("output_attentions") or is_replaced(stock, type(module)):
        return True
    if torch.jit.is_tracing():  # it spreads grouped heads, as the TorchScript ONNX exporter needs
        return True
    for name in _SCORE_KEYWORDS:
        if name in kwargs and kwargs[name] is not None:
            return True
    if stock != "eager":
        return False
    if kwargs.get("position_bias") is not None and not _eager_takes_bias(type(module)):
        return True
    # Models that do not pass the request for weights down collect them with hooks.
    return any("attentions" in name for name in private.captured_outputs())
