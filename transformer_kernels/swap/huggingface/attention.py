"""Attention, through transformers' own interfaces for attention and mask functions."""

import copy
import functools
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from ... import functional
from ...nn.packing import Packing
from ..classes import Method, Rule, author
from ..plan import Plan
from . import masks, private
from .library import is_stock_model

# The families whose masks and arguments the tests have seen. Another may compute with its mask, or
# pass an argument that changes the scores.
FAMILIES = frozenset(
    {"bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "llama", "bart", "marian", "t5"}
    | {"whisper", "vit", "patchtst", "time_series_transformer"}
)

# Eager attention masks with a finite number, so a row with no visible key differs from SDPA's.
OURS = {"sdpa": "transformer_kernels", "eager": "transformer_kernels_eager"}
STOCK = {ours: stock for stock, ours in OURS.items()}


def _wants_weights(kwargs: dict[str, Any]) -> bool:
    """Some models pass the request down, and the others collect the weights with hooks."""
    collected = any("attentions" in name for name in private.captured_outputs())
    return collected or bool(kwargs.get("output_attentions"))


def _attention(
    stock: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    tk_packing: Packing | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, length, dim]` and returns `[batch, length, heads, dim]`."""
    if tk_packing is not None:
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        return tk_packing.attend(q, k, v, dropout_p=dropout, scale=scaling).unsqueeze(0), None
    if stock == "eager" and _wants_weights(kwargs):
        attention_mask = masks.for_eager_code(attention_mask, query, key)
        eager = sys.modules[author(module).__module__].eager_attention_forward
        return eager(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs
        )

    is_causal = False
    if stock == "sdpa" and attention_mask is None and query.shape[2] > 1:
        asked = kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if asked is None else asked
    bias = kwargs.get("position_bias")
    mask, says_causal = masks.decode(stock, attention_mask, bias, query.dtype)
    out = functional.attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal or says_causal,
        scale=scaling,
        enable_gqa=True,
        bias=bias,
    )
    return out.transpose(1, 2).contiguous(), None


for _stock, _ours in OURS.items():
    AttentionInterface.register(_ours, functools.partial(_attention, _stock))
    AttentionMaskInterface.register(_ours, functools.partial(masks.encode, _stock))


def why_not_ours(config: PreTrainedConfig) -> str | None:
    name = private.implementation(config)
    return None if name in STOCK else f"the model's attention is set to {name}"


@dataclass(frozen=True)
class Attention(Rule):
    """Changes no code. Unpickling it imports this module, which registers our functions."""

    label = "attention"

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs)

    def obstacle(self, module: PreTrainedModel) -> str | None:
        return why_not_ours(module.config)


def why_unfit(config: PreTrainedConfig) -> str | None:
    name = private.implementation(config)
    if config.model_type not in FAMILIES:
        return f"it has not been tested on {config.model_type} models"
    if name not in OURS and name not in STOCK:
        return f"the model was loaded with {name}"
    if getattr(config, "reorder_and_upcast_attn", False) and name == "eager":
        return "config.reorder_and_upcast_attn asks for the model's own code"
    if config.output_attentions:
        return "config.output_attentions is set, and such a model saves only with eager attention"
    return None


def _configs(model: nn.Module) -> dict[nn.Module, PreTrainedConfig]:
    holders = {module: vars(module).get("config") for module in model.modules()}
    return {m: config for m, config in holders.items() if isinstance(config, PreTrainedConfig)}


def extend(plan: Plan, model: nn.Module) -> None:
    to_switch = []
    for module in plan.rules:
        if not isinstance(module, PreTrainedModel) or _wraps_another(module):
            continue
        reason = why_unfit(module.config)
        if not reason and not is_stock_model(module):
            reason = "its code is not the transformers library's own"
        if len({private.implementation(config) for config in _configs(module).values()}) > 1:
            reason = reason or "its layers are set to different kinds of attention"
        if module.config.model_type == "openai-gpt":
            continue  # it has a rule of its own
        if reason:
            plan.reasons[module].append(f"attention: {reason}")
            continue
        plan.rules[module].append(Attention())
        # EncoderDecoderModel leaves a model and its layers with two copies of one config.
        held = _configs(module).items()
        to_switch += [m for m, config in held if private.implementation(config) in OURS]
    if not to_switch:
        return
    # Models built from one config share it. One deepcopy keeps the links between the copies.
    configs = _configs(model)
    copies = dict(zip(configs, copy.deepcopy(list(configs.values())), strict=True))
    for module in to_switch:
        private.set_implementation(copies[module], OURS[private.implementation(module.config)])
    for module, config in copies.items():
        plan.steps.append(functools.partial(setattr, module, "config", config))


def _wraps_another(model: PreTrainedModel) -> bool:
    """Whether the model only holds others, which hold the attention layers."""
    return any(isinstance(child, PreTrainedModel) for child in model.children())


def restore(model: nn.Module) -> None:
    for config in _configs(model).values():
        if (name := private.implementation(config)) in STOCK:
            private.set_implementation(config, STOCK[name])
