"""In inference, BERT's layers are all read first, and then run with none of their own Python.

Each product streams its weights through the caches, so Python between two of them runs cold.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import functional
from ...backends.torch_private import child, is_compiled
from ...nn import children
from ...nn.drop_in import stock_type
from .. import source
from ..alias import alias
from ..block import Block
from ..classes import rules_of
from ..plan import Plan
from ..rule import Method, Parts, Rule
from . import configs, private
from .first_tokens import FirstTokens
from .library import has_cache

# Digests of the `forward`s that the tests have seen. RoBERTa's are the same.
_KNOWN = {
    "encoder": ("fa2d952e3657d6d4", "85235ecbbac71a86"),
    "layer": ("d6bf7d614f3f616e", "2f279cbeae83595e"),
    "attention": ("f5fff9db69eaf2e7", "c40cedfaa1346936"),
    "heads": ("7c354ba1bf6735cf", "8ad9869443602926"),
}


@functools.cache
def _is_known(role: str, cls: type, forward: Method) -> bool:
    """`forward` is here to be part of the cache's key."""
    in_library = cls.__module__.startswith("transformers.models.")
    return in_library and source.digest(cls, "forward") in _KNOWN[role]


def _is_diverted(module: nn.Module) -> bool:
    """Whether calling it would do more than run its `forward`."""
    if "forward" in module.__dict__ or is_compiled(module) or children.is_intercepted(type(module)):
        return True
    return private.has_foreign_hooks(module, besides=())


def _is_plain(role: str, module: Any) -> bool:
    cls: Any = stock_type(module)
    known = isinstance(module, nn.Module) and _is_known(role, cls, cls.forward)
    return known and not (module.training or _is_diverted(module))


def _read_block(module: Any, method: str) -> tuple[Block, Parts] | None:
    """The traced rule that runs the method, and what it would read."""
    rule = next((rule for rule in rules_of(module) if rule.method == method), None)
    if not isinstance(rule, Block) or method in module.__dict__:
        return None
    swapped_out = getattr(getattr(type(module), method), "__wrapped__", None)
    if swapped_out is not getattr(stock_type(module), method):
        return None  # a class has been patched since
    parts = rule.read(module)
    return None if isinstance(parts, str) or rule.mixes_dtypes(parts) else (rule, parts)


class _Layer(NamedTuple):
    """Stands in for a layer during its encoder's call."""

    heads: Any
    attend: Method
    projections: list[Any]
    output: tuple[Block, Parts]
    feed_forward: tuple[Block, Parts]
    first_tokens: FirstTokens | None

    def __call__(self, hidden: Tensor, mask: Any, _: Any, **kwargs: Any) -> Tensor:
        heads, attend, projections, output, feed_forward, first_tokens = self
        shape = (*hidden.shape[:-1], -1, heads.attention_head_size)
        operands = [functional.linear(hidden, *x).view(shape).transpose(1, 2) for x in projections]
        mixed = attend(heads, *operands, mask, dropout=0.0, scaling=heads.scaling, **kwargs)[0]
        mixed = mixed.flatten(-2)
        if first_tokens is not None:
            mixed, hidden = first_tokens.take(mixed), first_tokens.take(hidden)
        hidden = output[0].compute((mixed, hidden), output[1])
        return feed_forward[0].compute((hidden,), feed_forward[1])


def _read(layer: Any) -> _Layer | None:
    attention: Any = getattr(layer, "attention", None)
    first_tokens = None
    if isinstance(attention, FirstTokens):
        attention, first_tokens = attention.attention, attention
    heads, last = child(attention, "self"), child(attention, "output")
    if not all(map(_is_plain, ("layer", "attention", "heads"), (layer, attention, heads))):
        return None
    if layer.is_decoder or layer.chunk_size_feed_forward or attention.is_cross_attention:
        return None
    name = private.implementation(heads.config)
    projections = [children.read_linear(child(heads, x)) for x in ("query", "key", "value")]
    output, feed_forward = _read_block(last, "forward"), _read_block(layer, "feed_forward_chunk")
    if not (name in configs.STOCK and all(projections) and output and feed_forward):
        return None
    if _is_diverted(last) or len(output[0].parameters) != 2:
        return None
    attend = ALL_ATTENTION_FUNCTIONS[name]
    return _Layer(heads, attend, projections, output, feed_forward, first_tokens)


@dataclass(frozen=True)
class BertLayers(Rule):
    label = ""

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or module.training:
            return stock(module, *args, **kwargs)
        usual = len(args) == 1 and children.is_dense(args[0]) and not private.captured_outputs()
        cls: Any = stock_type(module)  # a pickle may bring the rule to another transformers
        if has_cache(kwargs) or not (usual and _is_known("encoder", cls, cls.forward)):
            return stock(module, *args, **kwargs)
        # All or none: a hook on one layer might change the next after it has been read.
        layers = list(itertools.takewhile(bool, map(_read, module.layer)))
        if len(layers) == len(module.layer):
            module = alias(module, {"layer": layers})
        return stock(module, *args, **kwargs)


def extend(plan: Plan) -> None:
    for module, rules in plan.rules.items():
        cls: Any = stock_type(module)
        if hasattr(module, "layer") and _is_known("encoder", cls, cls.forward):
            rules.append(BertLayers())
