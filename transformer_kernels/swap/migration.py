"""Opens pickles of format version 1, which named a class for each rule of a swapped module."""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from ..engine.state import Options, options_of
from .accelerate import swap_in

_MODULES = """block classes dropout feed_forward inline_feed_forward projections residual_norm
rms_norm torch_layers graphs.rules huggingface.attention huggingface.bert_layers huggingface.configs
huggingface.gpt_attention huggingface.loss huggingface.padding"""
_ATTENTION_NAMES = {"transformer_kernels": "sdpa", "transformer_kernels_eager": "eager"}


class _Rule:
    """Takes any fields, as a dataclass or a named tuple would."""

    def __new__(cls, *fields: Any) -> "_Rule":
        return object.__new__(cls)


def _rebuild(base: type, rules: tuple[Any, ...] = ()) -> Any:
    """A config becomes a stock one. A module is accelerated anew once its state has been read."""
    if not issubclass(base, nn.Module):
        return object.__new__(base)
    names = {type(rule).__name__ for rule in rules}

    def __setstate__(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = base
        module.__setstate__(state)
        inner = [options_of(part) for part in module.modules()]
        zeroes = any(getattr(rule, "always", False) for rule in rules) or any(
            x.skip_padding is True for x in inner
        )
        options = Options(
            skip_padding=True if zeroes else "auto",
            fused_loss="FusedLoss" in names or any(x.fused_loss for x in inner),
            cuda_graphs="CudaGraphs" in names or any(x.cuda_graphs for x in inner),
        )
        for part in module.modules():
            settings = getattr(vars(part).get("config"), "__dict__", {})
            settings |= {
                k: _ATTENTION_NAMES[x]
                for k, x in settings.items()
                if "attn" in k and isinstance(x, str) and x in _ATTENTION_NAMES
            }
        swap_in(module, options)

    members = {"__setstate__": __setstate__, "__module__": base.__module__}
    metaclass: Any = type(base)
    return object.__new__(metaclass(base.__name__, (base,), members))


def _attribute(name: str) -> Any:
    if name.startswith("_") or not (name == "rebuild" or name[0].isupper()):
        raise AttributeError(name)
    return _rebuild if name == "rebuild" else type(name, (_Rule,), {})


for _name in _MODULES.split():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    _module.__getattr__ = _attribute  # type: ignore[method-assign]
