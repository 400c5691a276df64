"""Tells norms and activations in a dataflow, however they are spelled."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.feed_forward import ACTIVATIONS
from .names import CASTS, POINTWISE
from .recorder import Node, mapped

# Far enough out to meet a clamp, and close enough in to tell the two GELUs apart.
PROBE = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-1e5, 1e5])]).double()


class SpelledNorm(NamedTuple):
    input: Node
    eps: float
    rms: bool


def _mean_of(node: Any) -> Node | None:
    """What the node is the mean of, over its features."""
    is_mean = isinstance(node, Node) and node.name == "mean"
    return (
        node.args[0]
        if is_mean and node.value.shape == (*node.args[0].value.shape[:-1], 1)
        else None
    )


def _centred(node: Node) -> Node | None:
    """The `x` of `x - mean(x)`."""
    is_centred = node.name == "sub" and not node.kwargs and _mean_of(node.args[1]) is node.args[0]
    return node.args[0] if is_centred else None


def _under_the_root(node: Node) -> list[tuple[Any, Any]]:
    """The `x` and the `y` of `x / sqrt(y)`."""
    match node.name, node.args:
        case "div", (x, Node(name="sqrt", args=(y,))) if not node.kwargs:
            return [(x, y)]
        case "mul", factors:
            return [
                (x, root.args[0])
                for x, root in (factors, factors[::-1])
                if isinstance(root, Node)
                and (root.name == "rsqrt" or (root.name == "pow" and root.args[1:] == (-0.5,)))
            ]
    return []


def norm(node: Node) -> SpelledNorm | None:
    """`x / sqrt(mean(x ** 2) + eps)`, where `x` may have had its mean taken off."""
    for x, total in _under_the_root(node):
        match x, total:
            case Node(), Node(name="add", args=(mean, float(eps))) if square := _mean_of(mean):
                if not (square.name == "square" or (square.name == "pow" and square.args[1] == 2)):
                    continue
                if (whole := _centred(x)) is not None and _centred(square.args[0]) is whole:
                    return SpelledNorm(whole, eps, rms=False)
                if square.args[0].past(CASTS) is x.past(CASTS):
                    return SpelledNorm(x, eps, rms=True)
    return None


def _as_function_of(node: Node, root: Node) -> Tensor | None:
    """The node's values on the probe, if it is a pointwise function of `root` alone."""
    if node is root:
        return PROBE
    if node.name not in POINTWISE:
        return None
    operands = {x: _as_function_of(x, root) for x in node.inputs()}
    if any(x is None for x in operands.values()):
        return None
    args, kwargs = mapped(
        lambda x: operands[x] if isinstance(x, Node) else x, (node.args, node.kwargs)
    )
    return node.function(*args, **kwargs)


def activation_with(values: Tensor) -> str | None:
    """By its values on the probe, and never by a name: GPT-1's "gelu" is the tanh form."""
    for name, function in ACTIVATIONS.items():
        if torch.allclose(values, function(PROBE), rtol=1e-9, atol=1e-8):
            return name
    return None


def activation(node: Node) -> tuple[Node, str] | None:
    root = node
    while root.name in POINTWISE:
        root = next(root.inputs())
        if (values := _as_function_of(node, root)) is not None and (
            name := activation_with(values)
        ):
            return root, name
    return None
