"""Reads a mixture of experts from a dataflow, in which `stand_ins` has made its module one node."""

import dataclasses
from typing import Any

import torch

from ..functions import words
from ..ir import steps
from ..ir.plan import Constant, Value
from .dummy import Unfit
from .layout import Tokens
from .names import CASTS, LAYOUTS, POINTWISE
from .recorder import Node

_CHOICES = words("topk sort argsort argmax max")


def routing_among(nodes: list[Node]) -> set[Node]:
    """Those that serve only to choose experts."""
    found: set[Node] = set()
    for node in (x for x in nodes if x.name == "experts"):
        if given := node.args if node.function.takes_choices else _every_expert(node):
            found |= given[1].ancestors() - given[0].ancestors()
    return found


def _every_expert(node: Node) -> tuple[Node, Node, Node] | None:
    """Where each expert gets all the tokens times its scores: the tokens, choices and scores.

    The scores are zero but for the chosen experts, and the others then give zeros too.
    """
    match node.args[0]:
        case Node(name="mul", args=(Node(name="repeat", args=(x, *_)), Node() as factor)):
            scores = source = factor.past(LAYOUTS)
        case _:
            return None
    while source.name in POINTWISE | CASTS and sum(1 for _ in source.inputs()) == 1:
        source = next(source.inputs())
    match source:
        case Node(name="scatter", args=(Node(name="full_like" | "zeros_like"), _, chosen, _)):
            is_sparse = not scores.value.scatter(-1, chosen.value, 0).any()
            return (
                (x, chosen, scores) if is_sparse and not any(node.kwargs["weights"][1::2]) else None
            )
    return None


def is_summed(node: Node) -> bool:
    """Whether it adds up the results of experts that each took all the tokens."""
    source = node.args[0].past(LAYOUTS) if node.name == "sum" else node
    return source is not node and source.name == "experts" and not source.function.takes_choices


def _check_choices(chosen: Node, count: int) -> None:
    """Stock skips an index past its experts, which some routers give on purpose."""
    source = chosen.past(LAYOUTS | CASTS | {"long", "int", "detach", "gather"})
    if source.name not in _CHOICES or source.args[0].value.shape[-1] > count:
        raise Unfit("its router may choose an expert that is not there")


def parse(parser: Any, result: Node) -> Tokens:
    """`result` is the node of the experts, or their sum."""
    node = result.args[0].past(LAYOUTS) if result.name == "sum" else result
    stacks, emitter = node.function, parser.emitter
    given = node.args if stacks.takes_choices else node is not result and _every_expert(node)
    if not given:
        raise Unfit("it gives its experts their tokens in an unusual way")
    _check_choices(given[1], stacks.experts)
    x, chosen, scores = operands = [parser.operand(y) for y in given]
    if not all(y.heads == 1 and y.space == x.space and y.rows.equal(x.rows) for y in operands):
        raise Unfit("it gives its experts their tokens in an unusual way")
    weights = scores.value
    op = dataclasses.replace(stacks.op, counts=(stacks.experts, chosen.dim, stacks.units))
    if not stacks.takes_choices:
        gather = steps.Torch("gather", dtype=given[2].value.dtype)
        weights = emitter.add(gather, weights, Constant(-1), chosen.value)
        op = dataclasses.replace(op, weight_inputs=True)
    stored = node.kwargs["weights"]
    dtype = (stacks.narrows and parser.facts.autocast) or stored[0].value.dtype

    def cast(value: Value, old: torch.dtype, new: torch.dtype) -> Value:
        return value if old == new else emitter.view(steps.Cast(new), value)

    members = [y and cast(y.source, y.value.dtype, dtype) for y in stored]
    tokens = cast(x.value, given[0].value.dtype, dtype)
    out = emitter.add(op, tokens, chosen.value, weights, *members, at=result)
    parser.facts.dtypes[out] = dtype
    return x.like(cast(out, dtype, result.value.dtype))
