"""Attention, through transformers' own interfaces for attention and mask functions."""

import functools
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
from ..plan import Plan
from ..rule import Method, Rule
from . import configs, masks, private, stock_attention
from .library import is_stock_model

# The families whose masks and arguments the tests have seen. Another may compute with its mask, or
# pass an argument that changes the scores.
FAMILIES = frozenset(
    {"bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "llama", "bart", "marian", "t5"}
    | {"whisper", "vit", "patchtst", "time_series_transformer"}
)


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
    if stock_attention.is_needed(stock, module, kwargs):
        attention_mask = masks.for_stock_code(stock, attention_mask, query, key)
        return stock_attention.function(stock, type(module))(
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


for _stock, _ours in configs.OURS.items():
    AttentionInterface.register(_ours, functools.partial(_attention, _stock))
    AttentionMaskInterface.register(_ours, functools.partial(masks.encode, _stock))


def why_not_ours(module: Any) -> str | None:
    """Why the attention layers under a model or an encoder now run other code than ours."""
    name = private.implementation(module.config)
    if name not in configs.STOCK:
        return f"the model's attention is set to {name}"
    stock = configs.STOCK[name]
    replaced = stock_attention.is_replaced(stock, type(module))
    return f"the {stock} function has been replaced" if replaced else None


@dataclass(frozen=True)
class Attention(Rule):
    """Changes no code. Unpickling it imports this module, which registers our functions."""

    label = "attention"

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs)

    def obstacle(self, module: PreTrainedModel) -> str | None:
        return why_not_ours(module)


@dataclass(frozen=True)
class HandBackAttention(Rule):
    """Continuous batching keeps its cache inside the stock functions, and picks one by name."""

    label = ""

    @property
    def method(self) -> str:
        return "init_continuous_batching"

    def run(self, module: nn.Module, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        configs.restore(module)
        return stock(module, *args, **kwargs)


def why_unfit(config: PreTrainedConfig) -> str | None:
    name = private.implementation(config)
    if config.model_type not in FAMILIES:
        return f"it has not been tested on {config.model_type} models"
    if name not in configs.OURS and name not in configs.STOCK:
        return f"the model was loaded with {name}"
    if getattr(config, "reorder_and_upcast_attn", False) and name == "eager":
        return "config.reorder_and_upcast_attn asks for the model's own code"
    if config.output_attentions:
        return "config.output_attentions is set, and such a model saves only with eager attention"
    return None


def extend(plan: Plan, model: nn.Module) -> None:
    to_switch = []
    for module in plan.rules:
        if not isinstance(module, PreTrainedModel) or _wraps_another(module):
            continue
        if module.config.model_type == "openai-gpt":
            continue  # it has a rule of its own
        # EncoderDecoderModel leaves a model and its layers with two copies of one config.
        names = {m: private.implementation(x) for m, x in configs.held_in(module).items()}
        reason = why_unfit(module.config)
        if not reason and not is_stock_model(module):
            reason = "its code is not the transformers library's own"
        if not reason and len(set(names.values())) > 1:
            reason = "its layers are set to different kinds of attention"
        if reason:
            plan.reasons[module].append(f"attention: {reason}")
            continue
        plan.rules[module].append(Attention())
        to_switch += [m for m, name in names.items() if name in configs.OURS]
    for module, rules in plan.rules.items():
        if hasattr(type(module), HandBackAttention().method) and any(
            Attention() in plan.rules.get(inner, ()) for inner in module.modules()
        ):
            rules.append(HandBackAttention())
    if to_switch:
        plan.steps += configs.switch(model, to_switch)


def _wraps_another(model: PreTrainedModel) -> bool:
    """Whether the model only holds others, which hold the attention layers."""
    return any(isinstance(child, PreTrainedModel) for child in model.children())
