"""Fits a recorded dataflow to the steps of a plan. One op left over refuses the layer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.norm import default_rms_eps
from ..ir import cache_steps, steps
from ..ir.plan import INPUT, Argument, Constant, Member, Plan, Value
from ..passes.flow import Facts
from ..passes.fuse import fuse
from ..runtime.operands import items_of
from . import attention, caches, child_calls, experts, row_wise
from .dummy import Unfit, as_product
from .layout import JOINED, Emitter, Tokens, joined, rearranged, select
from .names import LAYOUTS, ROW_WISE
from .recorder import Lengths, Node, Recorder, leaves_of, mapped
from .samples import Opaque

_EFFECTS = ("child", "update", "mark", "count", "batch_norm", "share", "report")


def _items_of(x: Any) -> Any:
    return x.values() if type(x) is dict else items_of(x)


def _cuts_a_varying_axis(split: Node) -> bool:
    whole, axis = split.args[0], split.kwargs.get("dim", split.args[2] if split.args[2:] else 0)
    is_fixed = not isinstance(split.args[1], Lengths)
    return is_fixed and whole.value.shape[axis] != whole.resized.value.shape[axis]


class Parser:
    """`second` is a run with other sizes, which shows the numbers that follow a size."""

    def __init__(self, first: Recorder, second: Recorder, called: Mapping[str, str]) -> None:
        self._first, self._called, self.nodes = first, called, first.nodes
        self.input = next(x for x in first.nodes if x.source == INPUT)
        self.emitter, self.facts = Emitter(), Facts(autocast=first.autocast, rank=self.input.ndim)
        self.has_cache = first.samples.has_cache
        self.routing = experts.routing_among(first.nodes)
        for path, module in first.dummy.named_modules():  # PEFT's layers
            if "base_layer" in dict(module.named_children()) and not getattr(module, "merged", 0):
                self.facts.adapted.add(Member(f"{path}.base_layer.weight".lstrip(".")))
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

    def plan(self, returned: Any) -> Plan:
        for node in self._first.nodes:
            if node.name in _EFFECTS:
                self.tokens(node) if node.has_tokens else self._effect(node)
        hidden: list[Value] = []
        returned = mapped(self._first.node_of, returned)
        is_unwanted = self._first.samples.declines_weights
        if omits_weights := is_unwanted and any(map(attention.are_weights, leaves_of(returned))):
            returned = mapped(lambda x: None if attention.are_weights(x) else x, returned)
        result = self._result(returned, hidden)
        if len(hidden) != 1:
            raise Unfit("it does not return one tensor of tokens")
        if self._called and any(x.name == "count" for x in self._first.nodes):
            raise Unfit("a child's surprise could make its batch norm count a batch twice")
        roles = self._first.samples.roles
        return Plan(
            steps=fuse(self.emitter.steps(), [result, *hidden], self.facts),
            result=result,
            hidden=hidden[0],
            token_arguments=tuple(Argument(i) for i, role in roles.items() if role == "tokens"),
            memories=tuple(Argument(i) for i, role in roles.items() if role == "memory"),
            mixes_tokens=self._mixes_tokens,
            called=tuple(self._called.items()),
            has_adapters=bool(self.facts.adapted),
            omits_weights=omits_weights,
        )

    def _result(self, x: Any, hidden: list[Value]) -> Value:
        if type(x) in (tuple, list):
            return self.emitter.add(steps.Collect(type(x)), *(self._result(y, hidden) for y in x))
        if not (isinstance(x, Node) and x.has_tokens):
            if not (x is None or isinstance(x, Node)):
                raise Unfit(f"it returns a {type(x).__name__}")
            return self.side(x, x and x.resized)
        found = self.operand(x)
        shapes = {"input": self.input.value.shape[:-1], JOINED: (found.count,)}
        if not (found.is_in_order() and x.value.shape[:-1] == shapes.get(found.space)):
            raise Unfit("it returns its tokens in another shape")
        hidden.append(found.value)
        return found.value

    # Values without tokens: weights, masks, positions, and whatever is computed from those.

    def side(self, x: Any, resized: Any) -> Value:
        if isinstance(x, Node):
            if x not in self._others:
                self._others[x] = x.source or self._side_step(x)
            return self._others[x]
        if isinstance(x, Lengths):
            raise Unfit("it computes with the lengths of its sequences")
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
            if node.has_tokens and node.name in ("source", "update", "read", "shared"):
                pairs = list(zip(node.value.shape, node.resized.value.shape, strict=True))
                if (size, resized) in pairs:
                    op = steps.Size(pairs.index((size, resized)))
                    return self.emitter.view(op, self.tokens(node).value)
        raise Unfit("it computes with its input's size")

    def _side_step(self, node: Node) -> Value:
        if node.has_tokens:
            raise Unfit(f"it hands tokens to {node.name} where it expects none", node.path)
        if node.name == "unpack":
            return self.emitter.view(steps.Unpack(*node.value.shape), node.args[0].source)
        if node.name == "length":
            return self.emitter.add(cache_steps.CacheLength(), *self.arguments(node), at=node)
        if node.name == "any" and node.args[0].has_tokens:
            self._mixes_tokens = "it tests all its tokens at once"
            return self.call(node, {node.args[0]: self.operand(node.args[0]).value})
        if node.name == "handed on":
            return self.once(node, child_calls.parse)[1][node.part]
        if node.name in ("dropout", "child"):
            raise Unfit(f"it calls a {node.name} on something other than tokens", node.path)
        return self.call(node)

    def arguments(
        self, node: Node, known: Mapping[Node, Value] = {}, changed: Mapping[Any, Any] = {}
    ) -> list[Value]:
        """The positional ones, and then the keywords'. `changed` has constants by place or name."""
        given, resized = (dict(enumerate(x.args)) | x.kwargs for x in (node, node.resized))
        return [
            Constant(changed[key])
            if key in changed
            else known[x]
            if isinstance(x, Node) and x in known
            else self.side(x, resized[key])
            for key, x in given.items()
        ]

    def once(self, node: Node, parse: Callable[["Parser", Node], Any]) -> Any:
        """A call with several results is as many nodes, which share their arguments."""
        if (key := id(node.args)) not in self._others:
            first = next(x for x in self.nodes if x.args is node.args)
            self._others[key] = parse(self, first)
        return self._others[key]

    def call(self, node: Node, *arguments: Mapping[Any, Any]) -> Value:
        """A step that makes the node's own call. See `arguments`."""
        name = node.function.__name__
        if name == "__get__":
            return self.emitter.add(steps.Get(node.name), *self.arguments(node, *arguments))
        function = name if getattr(Tensor, name, None) is node.function else node.function

        def add(parts: tuple[torch.dtype, ...]) -> Any:
            op = steps.Torch(
                function, tuple(node.kwargs), None if parts else node.value.dtype, parts
            )
            inputs = self.arguments(node, *arguments)
            return self.emitter.add(op, *inputs, at=node if node.has_tokens else None)

        if node.part is None:
            return add(())
        parts = tuple(x.value.dtype for x in self.nodes if x.args is node.args)
        results = self.once(node, lambda *_: add(parts))
        return results[node.part] if len(parts) > 1 else results

    def _effect(self, node: Node) -> None:
        if node.name == "share":
            caches.share(self, node)
        elif node.name == "report":
            if (x := self.operand(node.args[0])).heads > 1 or not x.is_in_order():
                raise Unfit("it reports its tokens in another order", node.path)
            # It comes last, since the layer's own code reports again after a child's surprise.
            report = steps.Report(node.function, node.args[0].ndim)
            self.emitter.add(report, x.value, at=self.nodes[-1])
        elif node.name in ("mark", "count"):
            op = cache_steps.MarkCache() if node.name == "mark" else steps.Count()
            self.emitter.add(op, *self.arguments(node), at=node)
        else:
            self.side(node, node.resized)

    # Values with tokens.

    def operand(
        self,
        node: Node,
        transposed: bool = False,
        last_axes: int = 1,
        repeats: bool = False,
        cached: bool = False,
    ) -> Tokens:
        """The node's tokens, past any views. Its `last_axes` are the features.

        If `transposed`, its last two axes are swapped. The caller takes rows that are repeated or
        left out if `repeats`, and a value as a cache holds it if `cached`.
        """
        views, dtype = [], node.value.dtype
        while node.name in LAYOUTS:
            views.append(node)
            node = node.args[0]
        found, path = self.tokens(node), (views[0] if views else node).path
        if found.cached and not cached:
            value = self.emitter.view(cache_steps.FromCache(dtype), found.value)
            value = self.emitter.with_heads(value, found.heads, found.dim)
            found = dataclasses.replace(found, value=value, cached=False)
        is_plain = node.name != "batch_norm" and node.value.shape == (*found.rows.shape, found.dim)
        if views or transposed or last_axes > 1 or not is_plain:
            index = found.index().mT if node.name == "batch_norm" else found.index()
            index = index.reshape(node.value.shape)
            for view in reversed(views):
                index = rearranged(view, index)
            index = index.mT if transposed else index.flatten(-last_axes)
            try:
                found = self._joined(found, index) or select(self.emitter, found, index)
            except Unfit as unfit:
                raise Unfit(str(unfit), path) from None
        if not (repeats or found.is_whole()):
            raise Unfit("it picks out or repeats tokens", path)
        self.facts.dtypes[found.value] = dtype
        self.facts.widths[found.value] = found.dim
        self.facts.tables.update([found.value] if found.heads == 1 else [])
        return found

    def _joined(self, base: Tokens, index: Tensor) -> Tokens | None:
        """Only where the input has no batch, since a group might reach over a sequence's end."""
        found = joined(self.emitter, base, index) if self.input.ndim == 2 else None
        self._mixes_tokens = "it joins neighbouring tokens" if found else self._mixes_tokens
        return found

    def tokens(self, node: Node) -> Tokens:
        if node not in self._tokens:
            try:
                found = self._tokens[node] = self._parse(node)
            except Unfit as unfit:
                unfit.path = node.path if unfit.path is None else unfit.path
                unfit.place = unfit.place or node.place or None
                raise
            self.facts.dtypes[found.value] = node.value.dtype
        return self._tokens[node]

    def _parse(self, node: Node) -> Tokens:
        add, shape = self.emitter.add, node.value.shape
        if isinstance(node.source, Argument):
            role, count = self._first.samples.roles[node.source.index], shape[:-1].numel()
            space = node.source if role == "memory" else "input"
            return Tokens(
                node.source, 1, shape[-1], torch.arange(count).view(shape[:-1]), space, count
            )
        if not node.has_tokens:
            raise Unfit("it has a constant where it should have tokens")
        if node.name in ("update", "read", "shared"):
            return caches.parse(self, node)
        if node.name == "child":
            given, results = self.once(node, child_calls.parse)
            is_lone_head = given.heads == 1 and node.ndim > self.input.ndim
            out = add(steps.MergeHeads(1), results[0]) if is_lone_head else results[0]
            return given.like(out, shape[-1])
        if (found := as_product(node.name, node.args, node.kwargs)) and not found[1].has_tokens:
            return self._product(node, *found)
        if node.name in ("scaled_dot_product_attention", "matmul"):
            mixed = attention.parse(self, node)
            self.attended.add(self.emitter.flat(mixed))
            return mixed
        if node.name == "experts" or experts.is_summed(node):
            return experts.parse(self, node)
        if node.name in ("layer_norm", "rms_norm"):
            return self._norm(node)
        if node.name == "batch_norm" and node.ndim == 3:
            return self._batch_norm(node)
        if node.name == "view_as_real":
            return row_wise.complex_product(self, node)
        if node.name in ROW_WISE:
            return row_wise.parse(self, node)
        raise Unfit(f"it calls {node.name} outside attention")

    def _product(
        self, node: Node, input: Node, matrix: Node, offset: Any, transposed: bool
    ) -> Tokens:
        x, weight, bias = self.operand(input), self._weight(matrix), self._weight(offset)
        if offset is not None and offset.value.shape != node.value.shape[-1:]:
            raise Unfit("it has a projection with an unusual bias")
        if transposed:
            weight = self.emitter.view(steps.Torch("t", dtype=matrix.value.dtype), weight)
        is_ours = x.heads == 1 and node not in self.routing
        op = steps.Linear() if is_ours else steps.Torch(F.linear, dtype=node.value.dtype)
        return x.like(self.emitter.add(op, x.value, weight, bias, at=node), node.value.shape[-1])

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
        return x.like(self.emitter.add(op, x.value, None, *weights, at=node)[0])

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
