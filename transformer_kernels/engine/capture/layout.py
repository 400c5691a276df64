"""Works out what a layer's views, transposes and slices amount to, by applying them to indices.

A plan keeps tokens in one layout. So a layer may spell its heads in any way, and only where each
element ends up has to fit.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import steps
from ..ir.plan import Builder, Step, Value
from .dummy import Unfit
from .recorder import Node, mapped


@dataclass(frozen=True)
class Tokens:
    """A value of the plan, and how a recorded tensor lies in it."""

    value: Value
    heads: int  # with more than one, the value has an axis for them
    dim: int
    rows: Tensor  # for each row of the recorded tensor: its token times `heads`, plus its head
    space: Any  # whose tokens they are
    count: int  # of those tokens
    cached: bool = False  # the value is as a cache holds it, heads first

    @property
    def token(self) -> Tensor:
        return self.rows // self.heads

    @property
    def head(self) -> Tensor:
        return self.rows % self.heads

    def index(self) -> Tensor:
        return self.rows[..., None] * self.dim + torch.arange(self.dim)

    def is_whole(self) -> bool:
        """Whether the recorded tensor has every row once."""
        return torch.equal(self.rows.flatten().sort().values, torch.arange(self.count * self.heads))

    def is_in_order(self) -> bool:
        return torch.equal(self.rows.flatten(), torch.arange(self.count * self.heads))


def rearranged(node: Node, index: Tensor) -> Tensor:
    """What the node's op does to its input, done to `index`."""
    args, kwargs = mapped(
        lambda x: x.value if isinstance(x, Node) else x, (node.args[1:], node.kwargs)
    )
    result = node.function(index.contiguous(), *args, **kwargs)
    return result if node.part is None else result[node.part]


class Emitter:
    """Adds steps in any order, and gives them back in the order in which the layer ran them."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._order: dict[Value, int] = {}
        self._views: dict[Any, Value] = {}
        self._producers: dict[Value, Step] = {}

    def add(self, op: Any, *inputs: Value, at: Node | None = None) -> Any:
        result = self._builder.add(op, *inputs)
        step = self._builder.steps[-1]
        order = max([-1 if at is None else at.order, *(self._order.get(x, -1) for x in inputs)])
        self._order |= dict.fromkeys(step.outputs, order)
        self._producers |= dict.fromkeys(step.outputs, step)
        return result

    def view(self, op: Any, x: Value) -> Value:
        """A step with no cost of its own, which is made once and placed after its input."""
        undone = self._producers.get(x)
        if isinstance(op, steps.MergeHeads) and undone and isinstance(undone.op, steps.SplitHeads):
            return undone.inputs[0]
        if isinstance(op, steps.Columns) and op.count == op.width:
            return x
        if (op, x) not in self._views:
            self._views[op, x] = self.add(op, x)
        return self._views[op, x]

    def flat(self, x: Tokens) -> Value:
        return x.value if x.heads == 1 else self.view(steps.MergeHeads(x.heads), x.value)

    def steps(self) -> list[Step]:
        return sorted(self._builder.steps, key=lambda step: self._order[step.outputs[0]])


class _Columns(NamedTuple):
    """Where the heads lie among a token's features."""

    start: int
    stride: int
    heads: int
    dim: int


def _columns(index: Tensor, width: int) -> _Columns:
    dim, first = index.shape[-1], index[..., 0] % width
    starts = first.unique().tolist()
    stride = starts[1] - starts[0] if len(starts) > 1 else dim
    evenly = starts == list(range(starts[0], starts[-1] + 1, stride)) and stride >= dim
    dense = torch.equal(index, index[..., :1] + torch.arange(dim)) and starts[-1] + dim <= width
    if not (evenly and dense):
        raise Unfit("it rearranges features in a way that no kernel reads")
    return _Columns(starts[0], stride, len(starts), dim)


def select(emitter: Emitter, base: Tokens, index: Tensor) -> Tokens:
    """The part of `base` that a tensor with these indices holds, with its last axis as features."""
    width = base.heads * base.dim
    start, stride, heads, dim = _columns(index, width)
    rows = index[..., 0] // width * heads + (index[..., 0] % width - start) // stride
    if heads == base.heads and (heads == 1 or stride == base.dim) and start + dim <= base.dim:
        value = emitter.view(steps.Columns(start, dim, base.dim), base.value)
    elif stride == dim:
        value = emitter.view(steps.Columns(start, heads * dim, width), emitter.flat(base))
        value = value if heads == 1 else emitter.view(steps.SplitHeads(heads, dim), value)
    elif start % stride + dim <= stride and start - start % stride + heads * stride <= width:
        block = steps.Columns(start - start % stride, heads * stride, width)
        value = emitter.view(block, emitter.flat(base))
        value = emitter.view(steps.SplitHeads(heads, stride), value)
        value = emitter.view(steps.Columns(start % stride, dim, stride), value)
    else:
        raise Unfit("it rearranges features in a way that no kernel reads")
    if base.cached and value != base.value:
        raise Unfit("it cuts the heads that its cache returns")
    return Tokens(value, heads, dim, rows, base.space, base.count, base.cached)
