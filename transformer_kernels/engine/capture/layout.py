"""Works out what a layer's views, transposes and slices amount to, by applying them to indices.

A plan keeps tokens in one layout. So a layer may spell its heads in any way, and only where each
element ends up has to fit.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import layouts, steps
from ..ir.plan import Builder, Constant, Step, Value
from .dummy import Unfit
from .recorder import Node, mapped

_REARRANGED = "it rearranges features in a way that no kernel reads"
JOINED = "joined"  # the space of tokens that are each made of several of the input's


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

    def like(self, value: Value, dim: int | None = None) -> "Tokens":
        """Another value with the same rows."""
        return dataclasses.replace(self, value=value, dim=self.dim if dim is None else dim)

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

    def view(self, op: Any, x: Value, *constants: Any) -> Value:
        """A step with next to no cost, which is made once and placed after its input."""
        undone = self._producers.get(x)
        if isinstance(op, steps.MergeHeads) and undone and isinstance(undone.op, steps.SplitHeads):
            return undone.inputs[0]
        if isinstance(op, steps.Columns) and op.count == op.width:
            return x
        if (key := (op, x, *constants)) not in self._views:
            self._views[key] = self.add(op, x, *map(Constant, constants))
        return self._views[key]

    def flat(self, x: Tokens) -> Value:
        return x.value if x.heads == 1 else self.view(steps.MergeHeads(x.heads), x.value)

    def with_heads(self, x: Value, heads: int, dim: int) -> Value:
        return x if heads == 1 else self.view(steps.SplitHeads(heads, dim), x)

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
    if not (evenly and starts[-1] + dim <= width):
        raise Unfit(_REARRANGED)
    return _Columns(starts[0], stride, len(starts), dim)


def select(emitter: Emitter, base: Tokens, index: Tensor) -> Tokens:
    """The part of `base` that a tensor with these indices holds, with its last axis as features."""
    if not index.numel() or index.dim() < 1:
        raise Unfit(_REARRANGED)
    dim, offsets = index.shape[-1], index - index[..., :1]
    if (offsets == torch.arange(dim)).all():
        return _select_neighbours(emitter, base, index)
    pattern = offsets.reshape(-1, dim)[0]
    if base.cached or (offsets != pattern).any() or not 0 <= pattern[1] < base.heads * base.dim:
        raise Unfit(_REARRANGED)
    step, run = int(pattern[1]), int((pattern == torch.arange(dim) * pattern[1]).cumprod(0).sum())
    if (
        step == 0
        and dim % run == 0
        and (index == index[..., ::run].repeat_interleave(run, -1)).all()
    ):
        x = select(emitter, base, index[..., ::run])
        value = emitter.view(steps.Torch("repeat_interleave"), x.value, run, -1)
    elif step > 1 and run == dim:
        start = int(index.flatten()[0]) % base.dim % step
        x = select(emitter, base, index[..., :1] - start + torch.arange(dim * step))
        value = emitter.view(layouts.Every(start, step), x.value)
    elif step == 1 and dim % run == 0:  # the same part of each head, or one part several times
        x, count = select(emitter, base, index.unflatten(-1, (-1, run))), dim // run
        if (x.rows == x.rows[..., :1]).all():
            value = emitter.view(steps.Torch("tile"), x.value, (count,))
            x = dataclasses.replace(x, rows=x.rows[..., 0])
        elif x.heads == count and (x.rows == x.token[..., :1] * count + torch.arange(count)).all():
            value, x = emitter.flat(x), dataclasses.replace(x, heads=1, rows=x.token[..., 0])
        else:
            raise Unfit(_REARRANGED)
    else:
        raise Unfit(_REARRANGED)
    return dataclasses.replace(x, value=value, dim=dim)


def joined(emitter: Emitter, base: Tokens, index: Tensor) -> Tokens | None:
    """If each row of a tensor with these indices is several of the input's tokens, end to end."""
    count, rest = divmod(index.shape[-1], base.dim)
    fits = count > 1 and not rest and index.dim() == 2 and (base.heads, base.space) == (1, "input")
    if not (fits and torch.equal(index.flatten(), torch.arange(base.count * base.dim))):
        return None
    value = emitter.view(layouts.JoinTokens(count), base.value)
    return Tokens(value, 1, index.shape[-1], torch.arange(len(index)), JOINED, len(index))


def _select_neighbours(emitter: Emitter, base: Tokens, index: Tensor) -> Tokens:
    width = base.heads * base.dim
    start, stride, heads, dim = _columns(index, width)
    rows = index[..., 0] // width * heads + (index[..., 0] % width - start) // stride
    if heads == base.heads and (heads == 1 or stride == base.dim) and start + dim <= base.dim:
        value = emitter.view(steps.Columns(start, dim, base.dim), base.value)
    elif stride == dim:
        value = emitter.view(steps.Columns(start, heads * dim, width), emitter.flat(base))
        value = emitter.with_heads(value, heads, dim)
    elif start % stride + dim <= stride and start - start % stride + heads * stride <= width:
        block = steps.Columns(start - start % stride, heads * stride, width)
        value = emitter.view(block, emitter.flat(base))
        value = emitter.view(steps.SplitHeads(heads, stride), value)
        value = emitter.view(steps.Columns(start % stride, dim, stride), value)
    else:
        raise Unfit(_REARRANGED)
    if base.cached and value != base.value:
        raise Unfit("it cuts the heads that its cache returns")
    return Tokens(value, heads, dim, rows, base.space, base.count, base.cached)
