"""Finds the projection behind a cross-entropy, whose logits then need never be held."""

from typing import Any, NamedTuple

import torch

from ..capture.dummy import as_product
from ..capture.names import CASTS
from ..capture.recorder import Node
from ..capture.scores import RESHAPES
from ..ir.graph_steps import Loss

_NAMES = "input target weight size_average ignore_index reduce reduction label_smoothing"
_DEFAULTS: dict[str, Any] = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}


class Spelled(NamedTuple):
    op: Loss
    projection: Node
    cuts: list[tuple[Any, ...]]  # the indices that pick the tokens, in their order
    target: Node


def _keeps_the_classes(node: Node) -> bool:
    return node.ndim > 1 and node.value.shape[-1] == node.args[0].value.shape[-1]


def _index_of_rows(node: Node) -> tuple[Any, ...] | None:
    """Of slices, which leave the last axis whole."""
    index = node.args[1] if type(node.args[1]) is tuple else (node.args[1],)
    if not (all(x is ... or type(x) in (slice, int) for x in index) and _keeps_the_classes(node)):
        return None
    reaches_classes = index[-1] is not ... and (... in index or len(index) == node.args[0].ndim)
    if not reaches_classes:
        return index
    return (*index[:-1], slice(None)) if type(index[-1]) is slice else None


def _with_classes_last(logits: Node) -> Node | None:
    """torch takes them on the second axis."""
    if logits.ndim == 2:
        return logits
    moved = logits.past(CASTS | {"contiguous"})
    if logits.ndim != 3 or moved.name not in ("transpose", "permute", "mT", "movedim", "swapaxes"):
        return None
    probe = moved.function(torch.empty(2, 3, 5, device="meta"), *moved.args[1:], **moved.kwargs)
    return moved.args[0] if probe.shape == (2, 5, 3) else None


def parse(node: Node) -> Spelled | None:
    given = _DEFAULTS | dict(zip(_NAMES.split(), node.args, strict=False)) | node.kwargs
    logits, target = given["input"], given["target"]
    if any(given.get(x) is not None for x in ("weight", "size_average", "reduce")):
        return None
    if target.value.dtype != torch.int64 or isinstance(given["label_smoothing"], Node):
        return None
    if node.name == "nll_loss":
        logits = logits.past(RESHAPES)
        axis = logits.kwargs.get("dim", [*logits.args[1:], None][0])
        if logits.name != "log_softmax" or axis not in (-1, logits.ndim - 1) or target.ndim != 1:
            return None
        logits = logits.args[0]
    else:
        logits = _with_classes_last(logits)
    scale, softcap = 1.0, None
    cuts: list[tuple[Any, ...]] = []
    while logits is not None and not as_product(logits.name, logits.args, logits.kwargs):
        match logits.name, logits.args:
            case "mul" | "div", (Node(), int() | float() as number) if number > 0:
                scale *= number if logits.name == "mul" else 1 / number
            case "tanh", _ if softcap is None:
                softcap = scale
            case "getitem", _ if index := _index_of_rows(logits):
                cuts.insert(0, index)
            case name, _ if name in RESHAPES and not cuts and _keeps_the_classes(logits):
                pass
            case name, _ if name in CASTS and logits.value.dtype in (torch.float32, torch.float64):
                pass
            case _:
                return None
        logits = logits.args[0]
    op = Loss(given["ignore_index"], given["reduction"], given["label_smoothing"], scale, softcap)
    return None if logits is None else Spelled(op, logits, cuts, target)
