"""Fits a recorded dataflow to the steps of a plan. One op left over refuses the layer."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...reference.feed_forward import ACTIVATIONS
from ...reference.norm import default_rms_eps
from ..ir import steps
from ..ir.plan import INPUT, Argument, Constant, Member, Plan, Value
from ..passes.flow import Facts
from ..passes.fuse import fuse
from . import attention, child_calls
from .dummy import CASTS, Unfit, as_product
from .layout import Emitter, Tokens, rearranged, select
from .recorder import LAYOUTS, POINTWISE, ROW_WISE, Node, Recorder, mapped
from .samples import Opaque

_EFFECTS = ("child", "update", "mark", "count", "batch_norm")
# Far enough out to meet a clamp, and close enough in to tell the two GELUs apart.
_PROBE = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-1e5, 1e5])]).double()


def _items_of(x: Any) -> Any:
    return (x.start, x.stop, x.step) if type(x) is slice else x.values() if type(x) is dict else x


def _past_casts(node: Any) -> Any:
    while isinstance(node, Node) and node.name in CASTS:
        node = node.args[0]
    return node


def _cuts_a_varying_axis(split: Node) -> bool:
    whole, axis = split.args[0], split.kwargs.get("dim", split.args[2] if split.args[2:] else 0)
    return whole.value.shape[axis] != whole.resized.value.shape[axis]


def _rms_norm(node: Node) -> tuple[Node, float] | None:
    """The input and the epsilon of `x * rsqrt(mean(x ** 2) + eps)`."""
    for x, factor in (node.args, node.args[::-1]) if node.name == "mul" else ():
        match factor:
            case Node(
                name="rsqrt", args=(Node(name="add", args=(Node(name="mean") as mean, float(eps))),)
            ):
                square = mean.args[0]
                squares = square.name == "square" or (square.name == "pow" and square.args[1] == 2)
                over_features = mean.value.shape == (*square.value.shape[:-1], 1)
                if squares and over_features and _past_casts(square.args[0]) is _past_casts(x):
                    return x, eps
    return None


def _as_function_of(node: Node, root: Node) -> Tensor | None:
    """The node's values on the probe, if it is a pointwise function of `root` alone."""
    if node is root:
        return _PROBE
    if node.name not in POINTWISE:
        return None
    operands = {x: _as_function_of(x, root) for x in node.inputs()}
    if any(x is None for x in operands.values()):
        return None
    args, kwargs = mapped(
        lambda x: operands[x] if isinstance(x, Node) else x, (node.args, node.kwargs)
    )
    return node.function(*args, **kwargs)


def _activation(node: Node) -> tuple[Node, str] | None:
    """By its values and never by a name: GPT-1's config says "gelu" and runs the tanh form."""
    root = node
    while root.name in POINTWISE:
        root = next(root.inputs())
        values = _as_function_of(node, root)
        for name, function in ACTIVATIONS.items() if values is not None else ():
            if torch.allclose(values, function(_PROBE), rtol=1e-9, atol=1e-8):  # type: ignore[arg-type]
                return root, name
    return None


class Parser:
    """`second` is a run with other sizes, which shows the numbers that follow a size."""

    def __init__(self, first: Recorder, second: Recorder, called: Mapping[str, str]) -> None:
        self.emitter, self._facts = Emitter(), Facts(autocast=first.autocast)
        self._first, self._called = first, called
        for path, module in first.dummy.named_modules():  # PEFT's layers
            if "base_layer" in dict(module.named_children()) and not getattr(module, "merged", 0):
                self._facts.adapted.add(Member(f"{path}.base_layer.weight".lstrip(".")))
        self._tokens: dict[Node, Tokens] = {}
        self._others: dict[Any, Any] = {}
        self.attended: set[Value] = set()
        self._mixes_tokens: str | None = None
        if [x.name for x in first.nodes] != [x.name for x in second.nodes]:
            raise Unfit("what it does depends on its input's size")
        for node, resized in zip(first.nodes, second.nodes, strict=True):
            node.resized = resized
            if node.name == "split" and _cuts_a_varying_axis(node):
                raise Unfit("it cuts its input into pieces of a fixed length", node.path)
            if node.has_tokens and str(getattr(node.value, "dtype", "")).startswith("torch.float8"):
                raise Unfit("it rounds its tokens to float8", node.path)
        self.input = next(x for x in first.nodes if x.source == INPUT)

    def plan(self, returned: Any) -> Plan:
        for node in self._first.nodes:
            if node.name in _EFFECTS:
                self.tokens(node) if node.has_tokens else self._effect(node)
        hidden: list[Value] = []
        result = self._result(mapped(self._first.node_of, returned), hidden)
        if len(hidden) != 1:
            raise Unfit("it does not return one tensor of tokens")
        if self._called and any(x.name == "count" for x in self._first.nodes):
            raise Unfit("a child's surprise could make its batch norm count a batch twice")
        roles = self._first.samples.roles
        return Plan(
            steps=fuse(self.emitter.steps(), [result, *hidden], self._facts),
            result=result,
            hidden=hidden[0],
            token_arguments=tuple(Argument(i) for i, role in roles.items() if role == "tokens"),
            memories=tuple(Argument(i) for i, role in roles.items() if role == "memory"),
            mixes_tokens=self._mixes_tokens,
            called=tuple(self._called.items()),
            has_adapters=bool(self._facts.adapted),
        )

    def _result(self, x: Any, hidden: list[Value]) -> Value:
        if type(x) in (tuple, list):
            return self.emitter.add(steps.Collect(type(x)), *(self._result(y, hidden) for y in x))
        if not (isinstance(x, Node) and x.has_tokens):
            if not (x is None or isinstance(x, Node)):
                raise Unfit(f"it returns a {type(x).__name__}")
            return self.side(x, x and x.resized)
        found = self.operand(x)
        same_shape = x.value.shape[:-1] == self.input.value.shape[:-1]
        if not (found.is_in_order() and found.space == "input" and same_shape):
            raise Unfit("it returns its tokens in another shape")
        hidden.append(found.value)
        return found.value

    # Values without tokens: weights, masks, positions, and whatever is computed from those.

    def side(self, x: Any, resized: Any) -> Value:
        if isinstance(x, Node):
            if x not in self._others:
                self._others[x] = x.source or self._side_step(x)
            return self._others[x]
        if isinstance(x, (tuple, list, dict, slice)):
            kind = next(kind for kind in (tuple, list, dict, slice) if isinstance(x, kind))
            items = list(map(self.side, _items_of(x), _items_of(resized)))
            if all(item is None or isinstance(item, Constant) for item in items):
                return Constant(x)
            return self.emitter.add(
                steps.Collect(kind, tuple(x) if isinstance(x, dict) else ()), *items
            )
        if isinstance(x, Opaque):
            return x.source
        if isinstance(x, Member) or x is None:
            return x
        if isinstance(x, torch.device):
            return self.emitter.view(steps.Get("device"), INPUT)
        if isinstance(source := getattr(x, "__dict__", {}).get("source"), tuple):  # a cache
            return self.emitter.view(steps.Get(source[1]), source[0]) if source[1:] else source[0]
        return Constant(x) if x == resized else self._size(x, resized)

    def _size(self, size: Any, resized: Any) -> Value:
        for node in self._first.nodes:
            if node.has_tokens and node.name in ("source", "update", "read"):
                pairs = list(zip(node.value.shape, node.resized.value.shape, strict=True))
                if (size, resized) in pairs:
                    op = steps.Size(pairs.index((size, resized)))
                    return self.emitter.view(op, self.tokens(node).value)
        raise Unfit("it computes with its input's size")

    def _side_step(self, node: Node) -> Value:
        if node.has_tokens:
            raise Unfit(f"it hands tokens to {node.name} where it expects none", node.path)
        if node.name == "length":
            return self.emitter.add(steps.CacheLength(), *self.sides(node, node.args), at=node)
        if node.name == "any":
            self._mixes_tokens = "it tests all its tokens at once"
            return self._replay(node, [self.operand(node.args[0]).value])
        if node.name == "handed on":
            return self._call_child(node)[1][node.part]
        if node.name in ("dropout", "child"):
            raise Unfit(f"it calls a {node.name} on something other than tokens", node.path)
        return self._replay(node, self.sides(node, node.args))

    def sides(self, node: Node, args: tuple[Any, ...]) -> list[Value]:
        """Of the node's last positional arguments."""
        return list(map(self.side, args, node.resized.args[len(node.args) - len(args) :]))

    def _keywords(self, node: Node) -> list[Value]:
        return list(map(self.side, node.kwargs.values(), node.resized.kwargs.values()))

    def _replay(self, node: Node, args: list[Value]) -> Value:
        name = node.function.__name__
        if name == "__get__":
            return self.emitter.add(steps.Get(node.name), *args)
        function = name if getattr(Tensor, name, None) is node.function else node.function
        op = steps.Torch(function, tuple(node.kwargs), node.value.dtype, node.part)
        return self.emitter.add(
            op, *args, *self._keywords(node), at=node if node.has_tokens else None
        )

    def _effect(self, node: Node) -> None:
        if node.name not in ("mark", "count"):
            self.side(node, node.resized)
        op = steps.MarkCache() if node.name == "mark" else steps.Count()
        self.emitter.add(op, *self.sides(node, node.args), at=node)

    # Values with tokens.

    def operand(self, node: Node, transposed: bool = False, whole: bool = True) -> Tokens:
        """The node's tokens, past any views. If `transposed`, its last two axes are swapped."""
        views = []
        while node.name in LAYOUTS:
            views.append(node)
            node = node.args[0]
        found = self.tokens(node)
        if views or transposed or node.name == "batch_norm":
            index = found.index().mT if node.name == "batch_norm" else found.index()
            for view in reversed(views):
                index = rearranged(view, index)
            try:
                found = select(self.emitter, found, index.mT if transposed else index)
            except Unfit as unfit:
                raise Unfit(str(unfit), views[0].path if views else node.path) from None
        if whole and (found.cached or not found.is_whole()):
            raise Unfit("it picks out or repeats tokens", views[0].path if views else node.path)
        self._facts.dtypes[found.value] = node.value.dtype
        self._facts.widths[found.value] = found.dim
        return found

    def tokens(self, node: Node) -> Tokens:
        if node not in self._tokens:
            try:
                found = self._tokens[node] = self._parse(node)
            except Unfit as unfit:
                unfit.path = node.path if unfit.path is None else unfit.path
                unfit.place = unfit.place or node.place or None
                raise
            self._facts.dtypes[found.value] = node.value.dtype
        return self._tokens[node]

    def _parse(self, node: Node) -> Tokens:
        add, shape = self.emitter.add, node.value.shape
        if isinstance(node.source, Argument):
            role, count = self._first.samples.roles[node.source.index], shape[:-1].numel()
            space = node.source if role == "memory" else "input"
            return Tokens(
                node.source, 1, shape[-1], torch.arange(count).view(shape[:-1]), space, count
            )
        if node.name in ("update", "read"):
            return self._cached(node)
        if node.name == "child":
            given, results = self._call_child(node)
            is_lone_head = given.heads == 1 and node.ndim > self.input.ndim
            out = add(steps.MergeHeads(1), results[0]) if is_lone_head else results[0]
            return self._like(given, out, node)
        if (found := as_product(node.name, node.args, node.kwargs)) and not found[1].has_tokens:
            x, weight, bias = self.operand(found[0]), self._weight(found[1]), self._weight(found[2])
            if x.heads > 1 or (found[2] is not None and found[2].value.shape != shape[-1:]):
                raise Unfit("it has a projection of single heads, or with an unusual bias")
            weight = (
                self.emitter.view(steps.Torch("t", dtype=found[1].value.dtype), weight)
                if found[3]
                else weight
            )
            return self._like(x, add(steps.Linear(), x.value, weight, bias, at=node), node)
        if node.name in ("scaled_dot_product_attention", "matmul"):
            mixed = attention.parse(self, node)
            self.attended.add(self.emitter.flat(mixed))
            return mixed
        if node.name in ("layer_norm", "rms_norm"):
            return self._norm(node)
        if node.name == "batch_norm" and node.ndim == 3:
            return self._batch_norm(node)
        if node.name in ROW_WISE:
            return self._row_wise(node)
        raise Unfit(f"it calls {node.name} outside attention")

    def _like(self, x: Tokens, value: Value, node: Node) -> Tokens:
        return dataclasses.replace(x, value=value, dim=node.value.shape[-1])

    def _weight(self, node: Node | None) -> Value:
        if node is not None and (node.has_tokens or node.value.shape != node.resized.value.shape):
            raise Unfit("it has a weight that depends on its input")
        return self.side(node, node and node.resized)

    def _norm(self, node: Node) -> Tokens:
        rms = node.name == "rms_norm"
        names = ("input", "normalized_shape", "weight", *(() if rms else ("bias",)), "eps")
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if len(given["normalized_shape"]) != 1:
            raise Unfit("it has a norm over several dimensions")
        x, eps = self.operand(given["input"]), given.get("eps", None if rms else 1e-5)
        op = steps.Norm(x.dim, default_rms_eps(node.value.dtype) if eps is None else eps, rms)
        weights = (self._weight(given.get(name)) for name in ("weight", "bias"))
        return self._like(x, self.emitter.add(op, x.value, None, *weights, at=node)[0], node)

    def _batch_norm(self, node: Node) -> Tokens:
        """Its input and its result have their features before their tokens."""
        x, given = self.operand(node.args[0], transposed=True), node.kwargs
        if x.heads > 1:
            raise Unfit("it has a batch norm of single heads")
        if given["training"]:
            self._mixes_tokens = "its batch norm is in training mode"
        op = steps.BatchNorm(given["training"], given["momentum"], given["eps"])
        tensors = map(self._weight, (*node.args[1:3], given["weight"], given["bias"]))
        return dataclasses.replace(x, value=self.emitter.add(op, x.value, *tensors, at=node))

    def _row_wise(self, node: Node) -> Tokens:
        add, dtype = self.emitter.add, node.value.dtype
        if spelled := _rms_norm(node):
            x = self.operand(spelled[0])
            value = x.value if spelled[0].value.dtype == dtype else add(steps.Cast(dtype), x.value)
            op = steps.Norm(x.dim, spelled[1], rms=True, spelled_out=True)
            return self._like(x, add(op, value, None, None, None, at=node)[0], node)
        if found := _activation(node):
            x = self.operand(found[0])
            # CUDA's autocast widens an activation that is spelled with `pow`, and not our step.
            widens = found[0].value.dtype != dtype and not self._only_products_read(node)
            value = add(steps.Cast(dtype), x.value) if widens else x.value
            return self._like(x, add(steps.Activate(found[1]), value, at=node), node)
        if node.name in CASTS or node.name == "dropout":
            x = self.operand(node.args[0])
            if node.name in CASTS:
                return self._like(x, self.emitter.view(steps.Cast(dtype), x.value), node)
            return self._like(x, add(steps.Dropout(node.kwargs["p"]), x.value, at=node), node)

        # Even a `cat` of one piece counts, since a longer input may be cut into more, as in CANINE.
        if node.name in ("mean", "cat"):
            axis = node.kwargs.get("dim", node.args[1] if node.args[1:] else None)
            if axis not in (-1, node.ndim - 1, [-1], (-1,)):
                raise Unfit(f"its {node.name} works across tokens")
        if node.name == "cat":  # a rotary that covers the whole head appends no features
            node.args = ([x for x in node.args[0] if x.value.numel()], *node.args[1:])
            if len(node.args[0]) == 1 and node.args[0][0].value.dtype == dtype:
                return self.operand(node.args[0][0])
        operands = {x: self.operand(x) for x in node.inputs() if x.has_tokens}
        widest = max(operands.values(), key=lambda x: x.heads)
        if node.value.shape[:-1] != widest.rows.shape or not all(
            self._aligned(node, widest, operands)
        ):
            raise Unfit(f"its {node.name} works across tokens")
        values = {
            x: self.emitter.view(steps.SplitHeads(1, y.dim), y.value)
            if y.heads < widest.heads
            else y.value
            for x, y in operands.items()
        }
        return self._like(widest, self._pointwise(node, values, widest), node)

    def _only_products_read(self, node: Node) -> bool:
        """Perhaps after a gate or dropout. Under autocast they narrow it, whatever its dtype."""
        readers = [x for x in self._first.nodes if node in x.inputs()]
        return bool(readers) and all(
            as_product(x.name, x.args, x.kwargs)
            or (x.name in (*LAYOUTS, "mul", "dropout") and self._only_products_read(x))
            for x in readers
        )

    def _aligned(self, node: Node, widest: Tokens, operands: dict[Node, Tokens]) -> Iterator[bool]:
        for x in node.inputs():
            if x not in operands:
                yield x.ndim <= 1 and x.value.shape == x.resized.value.shape
                continue
            other = operands[x]
            yield other.space == widest.space and bool((other.token == widest.token).all())
            yield other.heads == 1 or (
                other.heads == widest.heads and torch.equal(other.rows, widest.rows)
            )

    def _pointwise(self, node: Node, values: dict[Node, Value], widest: Tokens) -> Value:
        add = self.emitter.add
        if node.name == "cat":
            parts = add(steps.Collect(tuple), *map(values.__getitem__, node.args[0]))
            return add(steps.Torch(torch.cat, dtype=node.value.dtype), parts, Constant(-1), at=node)
        if node.name == "mean":
            op = steps.Torch("mean", dtype=node.value.dtype)
            return add(op, values[node.args[0]], Constant(-1), Constant(True), at=node)
        args = [
            values[x] if isinstance(x, Node) and x in values else self.side(x, resized)
            for x, resized in zip(node.args, node.resized.args, strict=True)
        ]
        if node.name == "mul" and len(args) == 2 and not node.kwargs:
            first, second = node.args if node.args[0] in values else node.args[::-1]
            x, factor = args if first is node.args[0] else args[::-1]
            if isinstance(second, Node) and second.value.shape == (widest.dim,):
                self._facts.vectors.add(factor)
            return add(steps.Multiply(node.value.dtype), x, factor, at=node)
        same = [x.value.shape == node.value.shape for x in node.args if isinstance(x, Node)]
        if node.name == "add" and same == [True, True] and not node.kwargs:
            return add(steps.Add(), *args, at=node)
        return self._replay(node, args)

    def _call_child(self, node: Node) -> tuple[Tokens, Any]:
        """A child's results are several nodes of one call, which share their arguments."""
        if (key := ("child", id(node.args))) not in self._others:
            self._others[key] = child_calls.parse(self, node)
        return self._others[key]

    def _cached(self, node: Node) -> Tokens:
        """Keys and values are two nodes of one call."""
        first = self._first.nodes[node.order - (node.part or 0)]
        batch, heads, length, dim = node.value.shape
        if (first, "both") not in self._others:
            cache = self.side(node.args[0], node.resized.args[0])
            if node.name == "read":
                both = self.emitter.add(steps.ReadCache(), *self.sides(node, node.args), at=first)
                space = "memory"
            else:
                fresh = [self.operand(x) for x in node.args[1:3]]
                for x in fresh:
                    if x.dim != dim or not torch.equal(
                        x.rows, _heads_first(batch, heads, x.count // batch)
                    ):
                        raise Unfit("it gives its cache keys in an unusual layout")
                op = steps.UpdateCache(heads, dim, tuple(node.kwargs))
                others = (*self.sides(node, node.args[3:]), *self._keywords(node))
                both = self.emitter.add(
                    op, cache, *map(self.emitter.flat, fresh), *others, at=first
                )
                space = fresh[0].space
            self._others[first, "both"] = both, space
        both, space = self._others[first, "both"]
        rows = _heads_first(batch, heads, length)
        return Tokens(both[node.part], heads, dim, rows, space, batch * length, cached=True)


def _heads_first(batch: int, heads: int, length: int) -> Tensor:
    return torch.arange(batch * length * heads).view(batch, length, heads).transpose(1, 2)
