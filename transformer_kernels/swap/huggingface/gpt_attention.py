"""GPT-1's attention, which does not go through transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import functional
from ...functional.routing import can_read
from ...nn import children
from ...nn.drop_in import stock_type
from .. import source
from ..plan import Plan
from ..rule import Method, Rule
from .private import GPT_ATTENTION

_KNOWN = "330cce5d1b0ebdf7"  # the digest of the code that the tests have seen


def _every_query_sees_a_key(mask: Tensor | None) -> bool:
    """The stock code gives later keys a score of -10,000. Only a real key outweighs that."""
    return mask is None or (can_read(mask) and bool((mask[..., 0] == 0).all()))


@dataclass(frozen=True)
class GPTAttention(Rule):
    label = "attention"

    @property
    def method(self) -> str:
        return GPT_ATTENTION

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        rate = children.read_dropout(module.attn_dropout)
        if kwargs or len(args) != 5 or rate is None:
            return stock(module, *args, **kwargs)
        query, transposed_key, value, mask, wants_weights = args
        if wants_weights or not _every_query_sees_a_key(mask):
            return stock(module, *args)
        scale = None if module.scale else 1.0
        return [
            functional.attention(query, transposed_key.mT, value, mask, rate, True, scale=scale)
        ]


def _is_causal(module: nn.Module) -> bool:
    pattern: Any = module.bias
    return not pattern.is_meta and torch.equal(pattern, torch.ones_like(pattern).tril())


def extend(plan: Plan) -> None:
    for module, rules in plan.rules.items():
        cls = stock_type(module)
        if (
            hasattr(cls, GPT_ATTENTION)
            and source.digest(cls, GPT_ATTENTION) == _KNOWN
            and _is_causal(module)
        ):
            rules.append(GPTAttention())
