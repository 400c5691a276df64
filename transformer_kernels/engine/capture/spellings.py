"""Tells norms and activations in a dataflow, however they are spelled."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.feed_forward import ACTIVATIONS
from .names import CASTS, POINTWISE
from .recorder import Node, mapped

# Far enough out to meet a clamp, and close enough in to tell the two GELUs apart.
PROBE = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-1e5, 1e5])]).double()
_DEEPEST_ACTIVATION = 16  # in calls. GELU's tanh form has eight


class SpelledNorm(NamedTuple):
    input: Node
    eps: float
    rms: bool
    weight: Node | None = None  # if the code multiplies by it before it divides


def _either_order(node: Any, name: str) -> list[tuple[Any, ...]]:
    is_plain = isinstance(node, Node) and node.name == name and not node.kwargs
    return [node.args, node.args[::-1]] if is_plain and len(node.args) == 2 else []


def _over_features(node: Any, name: str) -> Node | None:
    """What the node reduces over its last axis, which it keeps."""
    if not (isinstance(node, Node) and node.name == name and node.args):
        return None
    return node.args[0] if node.value.shape == (*node.args[0].value.shape[:-1], 1) else None


def _mean_of(node: Any) -> Node | None:
    match node:
        case Node(name="div", args=(total, int() | float() as count)) if not node.kwargs:
            x = _over_features(total, "sum")
            return x if x is not None and x.value.shape[-1] == count else None
        case Node(name="var_mean", part=0):
            return None
    return _over_features(node, "mean") or _over_features(node, "var_mean")


def _centred(node: Node) -> Node | None:
    """The `x` of `x - mean(x)`."""
    is_centred = node.name == "sub" and not node.kwargs and _mean_of(node.args[1]) is node.args[0]
    return node.args[0] if is_centred else None


def _squared(node: Node | None) -> Node | None:
    match node:
        case Node(name="square", args=(x,)) | Node(name="pow", args=(x, 2)):
            return x
        case Node(name="mul", args=(x, other)) if x is other:
            return x
    return None


def _variance_of(node: Any) -> Node | None:
    """The `x` of the mean of the squares of `x - mean(x)`."""
    if (deviation := _squared(_mean_of(node))) is not None:
        return _centred(deviation)
    x = _over_features(node, "var") or _over_features(node, "var_mean")
    if x is None or node.part:
        return None
    correction = node.kwargs.get("correction", node.kwargs.get("unbiased", [*node.args[2:], 1][0]))
    return x if correction == 0 else None


def _under_root(node: Any, power: float) -> Any:
    """The `y` of `y ** power`, where that is a half or minus a half."""
    match node:
        case Node(name="pow", args=(y, float(exponent))) if exponent == power:
            return y
        case Node(name="sqrt" | "rsqrt", args=(y,)) if (node.name == "sqrt") == (power > 0):
            return y
        case Node(name="reciprocal", args=(y,)) | Node(name="rdiv", args=(y, 1)):
            return _under_root(y, -power)
        case Node(name="div", args=(1, y)) if not node.kwargs:
            return _under_root(y, -power)
    return None


def _statistic(x: Node, spread: Any, eps: float) -> SpelledNorm | None:
    if (whole := _centred(x)) is not None and _variance_of(spread) is whole:
        return SpelledNorm(whole, eps, rms=False)
    base = _squared(_mean_of(spread))
    return SpelledNorm(x, eps, rms=True) if base and base.past(CASTS) is x.past(CASTS) else None


def norm(node: Node) -> SpelledNorm | None:
    """`x / sqrt(mean(x ** 2) + eps)`, where `x` may have had its mean taken off."""
    quotients = [(x, _under_root(y, -0.5)) for x, y in _either_order(node, "mul")]
    quotients += [(x, _under_root(y, 0.5)) for x, y in _either_order(node, "div")[:1]]
    for top, total in quotients:
        for spread, eps in _either_order(total, "add"):
            for x, weight in [(top, None), *_either_order(top, "mul")]:
                is_plain = weight is None or (isinstance(weight, Node) and weight.ndim == 1)
                if is_plain and isinstance(x, Node) and isinstance(eps, float):
                    found = _statistic(x, spread, eps)
                    if found and (weight is None or weight.value.shape == x.value.shape[-1:]):
                        return found._replace(weight=weight)
    return None


def _as_function_of(node: Node, root: Node, depth: int = _DEEPEST_ACTIVATION) -> Tensor | None:
    """The node's values on the probe, if it is a pointwise function of `root` alone."""
    if node is root:
        return PROBE
    if node.name not in POINTWISE or node.order < root.order or not depth:
        return None
    operands = {}
    for x in node.inputs():
        if (values := _as_function_of(x, root, depth - 1)) is None:
            return None
        operands[x] = values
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
    # The bound keeps the search from running down a whole model's residual sums.
    for _ in range(_DEEPEST_ACTIVATION):
        if root.name not in POINTWISE or (root := next(root.inputs(), None)) is None:  # type: ignore[assignment]
            break
        if (values := _as_function_of(node, root)) is not None and (
            name := activation_with(values)
        ):
            return root, name
    return None
