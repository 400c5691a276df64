"""A stretch of Dynamo's graph as the recorder's dataflow, so that the same rules can read it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...backends.compiler_private import expression_of, hint_of
from ..capture.names import CASTS, ELEMENTWISE, POINTWISE
from ..capture.recorder import Node, leaves_of
from ..capture.scores import PRODUCTS, RESHAPES
from ..functions import words
from .graph import (
    call_of,
    dropout_rate,
    is_seen_elsewhere,
    memory_of,
    name_of,
    sizes_of,
    tensor_of,
    value_of,
)

OUTSIDE = "source"  # the name of a value that was made before the stretch
NUMBER = "number"  # and of one that follows a size or a setting

# The arguments that the rules read by position.
_POSITIONS = dict.fromkeys(words("add sub mul div matmul"), "input other") | {
    "pow": "input exponent",
    "masked_fill": "input mask value",
    "where": "condition input other",
    "scaled_dot_product_attention": "query key value",
    "cat": "tensors dim",
    "stack": "tensors dim",
}
# The calls that make a constant, and the place of its value among their arguments.
_FILLED = {"tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1, "new_tensor": 1}
_FILLED |= {"new_full": 2}
_MAY_BE_SKIPPED = POINTWISE | CASTS
_KEEP_SCORES = ELEMENTWISE | CASTS | RESHAPES


class TensorType(NamedTuple):
    """What the rules ask of a value. A size is a number or an expression."""

    shape: tuple[Any, ...]
    dtype: torch.dtype | None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Setting(float):
    """A symbolic number, with the value that it has now.

    A step may take its `node`, and so follow it. If a rewrite has relied on the value, the code is
    compiled again for another.
    """

    node: Node


def _is_number(x: Any) -> bool:
    return type(x) in (int, float, Setting)


class Dataflow:
    """A node's `has_tokens` says here that it holds a product's result, and so may be scores."""

    def __init__(self, stretch: Sequence[fx.Node]) -> None:
        self.nodes: list[Node] = []
        self.origins: dict[Node, fx.Node] = {}
        self._by_origin: dict[fx.Node, Any] = {}
        self._constants: dict[Node, float] = {}
        self.seen_elsewhere: list[Node] = []  # which their readers take for inputs
        self._graph = stretch[0].graph
        for origin in stretch:
            self._by_origin[origin] = self._read(origin)
            # A hook on it must see every reader's gradient, so no kernel may skip this tensor.
            learns = getattr(value_of(origin), "requires_grad", False)
            if learns and name_of(origin) in _MAY_BE_SKIPPED and is_seen_elsewhere(origin):
                self.seen_elsewhere.append(self._by_origin.pop(origin))

    def node_of(self, x: Any) -> Any:
        if not isinstance(x, fx.Node):
            return x
        if x not in self._by_origin:
            number = self._as_number(x)
            self._by_origin[x] = self._add(x, OUTSIDE) if number is None else number
        return self._by_origin[x]

    def fake(self, node: Any) -> Any:
        """Its fake value, if it is an ordinary tensor."""
        is_known = isinstance(node, Node) and node.value.dtype is not None
        return value_of(self.origins[node]) if is_known else None

    @functools.cached_property
    def _sizes(self) -> dict[Any, fx.Node]:
        nodes = (x for x in reversed(self._graph.nodes) if isinstance(value_of(x), torch.SymInt))
        return {expression_of(value_of(x)): x for x in nodes}

    def size(self, size: Any, before: Node) -> Any:
        """As `reshape` can be given it there: a number, the node that has it, or else -1."""
        if isinstance(size, int):
            return size
        is_known = size in self._sizes and self._sizes[size] < self.origins[before]
        return self.node_of(self._sizes[size]) if is_known else -1

    def _as_number(self, origin: fx.Node) -> Any:
        """None for a node that gives no number."""
        if not isinstance(value := value_of(origin), (torch.SymInt, torch.SymFloat)):
            return None
        if _is_number(number := expression_of(value)):
            return number
        node = self._add(origin, NUMBER)
        if isinstance(value, torch.SymInt) or hint_of(value) is None:
            return node
        setting = Setting(hint_of(value))
        setting.node = node
        return setting

    def _add(self, origin: fx.Node, name: str, **fields: Any) -> Node:
        fake = tensor_of(origin)
        value = (
            TensorType((), None) if fake is None else TensorType(sizes_of(fake.shape), fake.dtype)
        )
        node = Node(name, value, "", len(self.nodes), **fields)
        inherits = name in _KEEP_SCORES and any(x.has_tokens for x in node.inputs())
        node.has_tokens = name in PRODUCTS or inherits
        self.nodes.append(node)
        self.origins[node] = origin
        return node

    def _read(self, origin: fx.Node) -> Any:
        if (number := self._as_number(origin)) is not None:
            return number
        call, part = origin, None
        if name_of(origin) == "getitem" and isinstance(value_of(origin.args[0]), (tuple, list)):
            is_own = origin.args[0] in self._by_origin and type(origin.args[1]) is int
            if is_own and self._by_origin[origin.args[0]].name != OUTSIDE:  # type: ignore[index]
                call, part = origin.args  # type: ignore[assignment]
        name = name_of(call)
        args, kwargs = fx.node.map_arg((call.args, call.kwargs), self.node_of)
        operands = [x for x in leaves_of((args, kwargs)) if isinstance(x, Node)]
        is_plain = all(x.value.dtype is not None or x.name == NUMBER for x in operands)
        if not is_plain or tensor_of(origin) is None:
            return self._add(origin, "unknown", args=tuple(operands))
        args, kwargs = _by_position(name, args, kwargs)
        if name == "where" and call.op == "call_method":
            args = (args[1], args[0], *args[2:])
        if name == "dropout":
            args, kwargs = args[:1], {"p": self.node_of(dropout_rate(call))}
        if args and self._changes_nothing(origin, name, args[0], kwargs):
            return args[0]
        if not args:
            return self._add(origin, "unknown", args=tuple(operands))
        constant = self._constant(call, name, args, kwargs)
        args = self._with_numbers(origin, name, args)
        node = self._add(origin, name, function=call_of(call), args=args, kwargs=kwargs, part=part)
        if constant is not None:
            overflows = abs(constant) > torch.finfo(value_of(origin).dtype).max
            self._constants[node] = constant * torch.inf if overflows else constant
        return node

    def _changes_nothing(self, origin: fx.Node, name: str, x: Any, kwargs: Any) -> bool:
        if name == "dropout":
            return kwargs["p"] == 0
        before, after = self.fake(x), value_of(origin)
        # A copy may be there to keep the original from being saved for the backward pass.
        is_same_memory = before is not None and memory_of(origin) == memory_of(self.origins[x])
        if not (is_same_memory and (name in CASTS or name in RESHAPES)):
            return False
        same_type = (before.dtype, before.device) == (after.dtype, after.device)
        return same_type and sizes_of(before.shape) == sizes_of(after.shape)

    def _constant(self, call: fx.Node, name: str, args: Any, kwargs: Any) -> float | None:
        """The one value of a tensor that is made of numbers alone, as exact as Python has it."""
        if not (isinstance(value := value_of(call), Tensor) and value.is_floating_point()):
            return None
        if name in _FILLED:
            given = [*args[_FILLED[name] :], kwargs.get("fill_value")][0]
            given = given[0] if type(given) in (list, tuple) and len(given) == 1 else given
            return float(given) if _is_number(given) and not kwargs.get("requires_grad") else None
        if name in CASTS:
            return self._constants.get(args[0])
        if name not in POINTWISE or kwargs:
            return None
        if not all(_is_number(x) or x in self._constants for x in args):
            return None
        wide = [
            x if _is_number(x) else torch.tensor(self._constants[x], dtype=torch.float64)
            for x in args
        ]
        return float(call_of(call)(*wide))

    def _with_numbers(self, origin: fx.Node, name: str, args: Any) -> tuple[Any, ...]:
        """Numbers take the place of constant tensors."""
        if name not in POINTWISE and name not in ("where", "masked_fill"):
            return tuple(args)
        shape = sizes_of(value_of(origin).shape)
        first_is_bound = origin.op == "call_method" and name != "where"
        if not any(has_shape(x, shape) and x not in self._constants for x in args):
            return tuple(args)
        numbers = (self._constants.get(x, x) if isinstance(x, Node) else x for x in args)
        return (*args[:first_is_bound], *[*numbers][first_is_bound:])


def has_shape(x: Any, shape: tuple[Any, ...]) -> bool:
    return isinstance(x, Node) and x.value.shape == shape


def _by_position(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    names, kwargs = _POSITIONS.get(name, "input").split(), dict(kwargs)
    while len(args) < len(names) and names[len(args)] in kwargs:
        args = (*args, kwargs.pop(names[len(args)]))
    return args, {key: x for key, x in kwargs.items() if key != "out"}
