"""Reads spelled-out attention from a dataflow: what is done to the scores, and to their softmax.

It only says what the code does. The recorder and the compile backend each judge that by what they
know of the operands.
"""

from typing import Any, Literal, NamedTuple

from ..functions import words
from .dummy import Unfit
from .names import CASTS
from .recorder import Node

PRODUCTS = ("matmul", "baddbmm")
RESHAPES = words("view reshape flatten unflatten contiguous view_as reshape_as")
HIDDEN = -1e4  # a score that leaves a key no weight, in every dtype


class Edit(NamedTuple):
    """One call between the product and the softmax. "keep" fills where its mask is false."""

    kind: Literal["add", "sub", "mul", "div", "fill", "keep", "tanh"]
    node: Node
    scores: Node  # before it
    operand: Any = None  # the term, the factor or the mask
    fill: Any = None


class Spelled(NamedTuple):
    product: Node
    edits: list[Edit]  # from the last to the first
    sinks: Node | None  # one more column of scores
    softmax: Node
    dropout_p: float


def past_reshapes(node: Node) -> Node:
    """Past casts, and past views that only join or part the batch and the heads."""
    while node.name in CASTS or (
        node.name in RESHAPES and node.value.shape[-2:] == node.args[0].value.shape[-2:]
    ):
        node = node.args[0]
    return node


def is_over_last_axis(node: Node, name: str) -> bool:
    axis = node.kwargs.get("dim", node.kwargs.get("axis", node.args[1] if node.args[1:] else None))
    return node.name == name and axis in (-1, node.ndim - 1)


def _are_scores(x: Any) -> bool:
    return isinstance(x, Node) and x.has_tokens


def _edit(node: Node) -> Edit | None:
    match node.name, node.args:
        case _ if node.kwargs:
            return None
        case "masked_fill", (scores, mask, fill):
            return Edit("fill", node, scores, mask, fill)
        case "where", (mask, scores, fill) if _are_scores(scores):
            return Edit("keep", node, scores, mask, fill)
        case "where", (mask, fill, scores) if _are_scores(scores):
            return Edit("fill", node, scores, mask, fill)
        case "tanh", (scores,):
            return Edit("tanh", node, scores)
        case ("add" | "sub" | "mul" | "div") as kind, (scores, other) if _are_scores(scores):
            return Edit(kind, node, scores, other)
        case ("add" | "mul") as kind, (other, scores) if _are_scores(scores):
            return Edit(kind, node, scores, other)
    return None


def _without_maximum(node: Node) -> Node:
    """Taking each row's maximum off changes no softmax."""
    if (node := past_reshapes(node)).name == "sub" and isinstance(top := node.args[1], Node):
        top = top.past(("detach",))
        is_top = is_over_last_axis(top, "amax") or (is_over_last_axis(top, "max") and top.part == 0)
        if is_top and top.args[0].past(("detach",)) is node.args[0] and top.ndim == node.ndim:
            return past_reshapes(node.args[0])
    return node


def read(weights: Node) -> Spelled:
    """`weights` is what the values are multiplied by."""
    node, dropout_p, sinks = past_reshapes(weights), 0.0, None
    if node.name == "dropout":
        dropout_p, node = node.kwargs["p"], past_reshapes(node.args[0])
    has_sinks = node.name == "getitem" and node.args[1] == (..., slice(None, -1))
    softmax = past_reshapes(node.args[0]) if has_sinks else node
    if softmax.name != "softmax":
        raise Unfit(f"its attention weights come from {softmax.name}")
    if not is_over_last_axis(softmax, "softmax"):
        raise Unfit("its softmax does not name the last axis")
    node = _without_maximum(softmax.args[0])
    if has_sinks:
        if not (is_over_last_axis(node, "cat") and len(node.args[0]) == 2):
            raise Unfit("it leaves out some of its attention weights")
        node, sinks = node.args[0]
    edits = []
    while edit := _edit(node := past_reshapes(node)):
        edits.append(edit)
        node = edit.scores
    if node.name not in PRODUCTS:
        raise Unfit(f"its attention scores go through {node.name}")
    return Spelled(node, edits, sinks, softmax, dropout_p)


def operands_of(product: Node) -> dict[str, Any]:
    """As `baddbmm` names them."""
    names = ("batch1", "batch2") if product.name == "matmul" else ("input", "batch1", "batch2")
    absent = {"beta": int(product.name == "baddbmm"), "alpha": 1}
    return absent | dict(zip(names, product.args, strict=False)) | product.kwargs
