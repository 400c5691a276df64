"""Reads what a layer does with keys and values that outlive it: in a cache, or in a shared dict."""

from typing import Any

import torch
from torch import Tensor

from ..ir import cache_steps
from ..ir.plan import Value
from .dummy import Unfit
from .layout import Tokens
from .recorder import Node


def _heads_first(batch: int, heads: int, length: int) -> Tensor:
    return torch.arange(batch * length * heads).view(batch, length, heads).transpose(1, 2)


def _written(parser: Any, nodes: tuple[Node, ...], cached: bool = False) -> list[Tokens]:
    both = [parser.operand(x, cached=cached) for x in nodes]
    for node, x in zip(nodes, both, strict=True):
        batch, heads = len(node.value), both[0].heads
        if node.ndim != 4 or not x.rows.equal(_heads_first(batch, heads, x.count // batch)):
            raise Unfit("it gives its cache keys in an unusual layout")
    return both


def _call(parser: Any, node: Node) -> tuple[tuple[Value, Value], Any]:
    """The keys and the values, and whose tokens they are."""
    emitter = parser.emitter
    if node.name != "update":
        op = cache_steps.ReadCache() if node.name == "read" else cache_steps.ReadShared()
        both = emitter.add(op, *parser.arguments(node), at=node)
        return both, "memory" if node.name == "read" else "input"
    key, value = fresh = _written(parser, node.args[1:3])
    values = {x: emitter.flat(y) for x, y in zip(node.args[1:3], fresh, strict=True)}
    update = cache_steps.UpdateCache(key.heads, key.dim, tuple(node.kwargs))
    return emitter.add(update, *parser.arguments(node, values), at=node), value.space


def parse(parser: Any, node: Node) -> Tokens:
    """Keys and values are two nodes of one call."""
    both, space = parser.once(node, _call)
    batch, heads, length, dim = node.value.shape
    rows = _heads_first(batch, heads, length)
    return Tokens(both[node.part], heads, dim, rows, space, batch * length, cached=True)


def share(parser: Any, node: Node) -> None:
    key, value = both = _written(parser, node.args[2:], cached=True)
    if key.cached != value.cached or key.space != "input":
        raise Unfit("it shares keys in an unusual layout")
    values = {
        x: y.value if y.cached else parser.emitter.flat(y)
        for x, y in zip(node.args[2:], both, strict=True)
    }
    parser.emitter.add(
        cache_steps.Share(key.heads, key.cached), *parser.arguments(node, values), at=node
    )
