"""Reads the call of a child from a dataflow, so that it gets the tensors that stock's would."""

import dataclasses
from typing import Any

from ..ir import steps
from ..ir.children import CallChild
from ..ir.plan import Value
from .dummy import Unfit
from .layout import JOINED, Tokens
from .names import LAYOUTS
from .recorder import Node

_REORDERED = "it gives a child its tokens in another order"


def _tokens_for_child(parser: Any, node: Node, parent: str) -> tuple[Tokens, int]:
    """Its tokens, and how many of their leading dimensions the recorded tensor has merged."""
    x, shape, leading = parser.operand(node), node.value.shape, parser.input.value.shape[:-1]
    if is_lone_head := x.heads == 1 and node.ndim > parser.input.ndim:
        x = dataclasses.replace(x, value=parser.emitter.view(steps.SplitHeads(1, x.dim), x.value))
    natural = (*leading, *[x.heads] * (x.heads > 1 or is_lone_head), x.dim)
    if x.space not in ("input", JOINED):
        natural = (*shape[:2], *natural[len(leading) :])
    merged = len(natural) - len(shape)
    if not x.is_in_order() or merged < 0 or natural[merged + 1 :] != shape[1:]:
        raise Unfit(_REORDERED, parent)
    return x, merged


def _further_argument(parser: Any, x: Any, resized: Any, parent: str) -> Value:
    if type(x) is tuple:
        items = [_further_argument(parser, y, z, parent) for y, z in zip(x, resized, strict=True)]
        return parser.emitter.add(steps.Collect(tuple), *items)
    if not (isinstance(x, Node) and x.has_tokens) or x.source:
        return parser.side(x, resized)
    tokens, merged = _tokens_for_child(parser, x, parent)
    return (
        parser.emitter.view(steps.Torch("flatten"), tokens.value, 0, merged)
        if merged
        else tokens.value
    )


def parse(parser: Any, node: Node) -> tuple[Tokens, Any]:
    """The tokens that the child is given, and its results."""
    child, given, *others = *node.args, *node.kwargs.values()
    resized = [*node.resized.args, *node.resized.kwargs.values()][2:]
    parent = child.path.rpartition(".")[0]
    if not given.has_tokens:
        raise Unfit("it gives a child no tokens", parent)
    (x, merged), views = _tokens_for_child(parser, given, parent), given
    while views.name in LAYOUTS and views.name != "clone":
        views = views.args[0]
    op = CallChild(
        path=child.path,
        expected=node.function,
        keywords=tuple(node.kwargs),
        rank=given.ndim if merged else None,
        copies=views.name == "clone",
        is_saved=x.value in parser.attended,
        contiguous=given.value.is_contiguous(),
    )
    others = [_further_argument(parser, y, z, parent) for y, z in zip(others, resized, strict=True)]
    results = parser.emitter.add(op, child, x.value, *others, at=node)
    return x, results if op.results > 1 else (results,)
