"""Chooses the rules for one module by what its code does, never by its name."""

import contextlib
import functools

import torch
from torch import nn

from ..backends.torch_private import child_names
from ..functional.routing import backend
from ..nn import children
from ..nn.drop_in import stock_type
from . import (
    dropout,
    feed_forward,
    inline_feed_forward,
    projections,
    residual_norm,
    rms_norm,
    source,
    torch_layers,
)
from .block import Block
from .rule import Method, Rule, Unfit
from .trace import trace

# Hugging Face layers that can cut their feed-forward into chunks keep it in one of these methods.
_CHUNK_METHODS = ("feed_forward_chunk", "ff_chunk")
_WIDTH = 8
_confirmed: dict[tuple[Method, Block, tuple[type, ...]], bool] = {}


def _miniature(module: nn.Module, generator: torch.Generator) -> nn.Module:
    """A stock copy in eval mode, with no hooks, in which every layer is _WIDTH wide."""
    small: nn.Module = object.__new__(stock_type(module))
    nn.Module.__init__(small)
    sizes = {"normalized_shape": (_WIDTH,), "nf": _WIDTH}
    vars(small).update({**vars(module), **vars(small), **sizes, "training": False})
    vars(small).pop("forward", None)
    for name in child_names(module):
        child = getattr(module, name)
        small.add_module(name, None if child is None else _miniature(child, generator))
    if children.is_linear(module) or children.is_norm(module):
        shape = [_WIDTH] * (2 if children.is_linear(module) else 1)
        for name, size in (("weight", shape), ("bias", shape[:1])):
            vars(small)[name] = torch.randn(size, generator=generator, dtype=torch.float64)
    return small


def _agrees_with_stock(rule: Block, module: nn.Module) -> bool:
    """Runs both on a small input. In float64 the comparison is sharp, and no kernel is involved."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.no_grad(), backend("auto"):
        small = _miniature(module, generator)
        shape = (len(rule.parameters), 3, _WIDTH)
        inputs = torch.randn(shape, generator=generator, dtype=torch.float64)
        stock = getattr(type(small), rule.method)
        return torch.allclose(rule.run(small, stock, *inputs), stock(small, *inputs), atol=1e-7)


def _block_rule(module: nn.Module, method: str) -> Block:
    traced = trace(module, method)
    rule = feed_forward.match(module, method, traced) or residual_norm.match(module, method, traced)
    if rule is None or sorted(traced.leaves) != sorted(Rule.covers(rule)):
        raise Unfit("it is not a feed-forward or residual-norm block")
    kinds = tuple(stock_type(children.find(module, path)) for path in rule.covers())
    key = (getattr(stock_type(module), method), rule, kinds)
    if key not in _confirmed:
        _confirmed[key] = _agrees_with_stock(rule, module)
    if not _confirmed[key]:
        raise Unfit("the fused form gave another result on a small input")
    return rule


def is_ours(module: nn.Module) -> bool:
    """Whether the module is one of `tk.nn`, and so fused as it is."""
    return any(cls.__module__.startswith("transformer_kernels.nn.") for cls in type(module).__mro__)


def rules_for(module: nn.Module) -> tuple[list[Rule], str | None]:
    """The module's rules, and why it is not fused as a whole if it has projections and is not."""
    if "forward" in vars(module):
        return [], f"it {children.why_not_plain(module)}"
    if stock_type(module) is nn.Dropout and not children.is_patched(nn.Dropout):
        return [dropout.Dropout()], None
    if obstacle := source.why_not_subclassable(stock_type(module)):
        return [], obstacle
    for kind in (torch_layers, rms_norm, inline_feed_forward):
        if rule := kind.match(module):
            return [rule], None
    rules: list[Rule] = []
    reason = None
    for method in filter(functools.partial(hasattr, module), _CHUNK_METHODS):
        with contextlib.suppress(Unfit):
            rules.append(_block_rule(module, method))
    if any(map(children.is_linear, module.children())) or isinstance(module, nn.Sequential):
        try:
            rules.append(_block_rule(module, "forward"))
        except Unfit as unfit:
            reason = str(unfit)
    return rules + projections.rules_for(module), None if rules else reason
