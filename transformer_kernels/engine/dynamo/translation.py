"""Writes a dataflow as a plan's steps, so that the passes which fuse a layer's can fuse these."""

import contextlib
from collections import defaultdict
from typing import Any

import torch

from ...reference.norm import default_rms_eps
from ..capture import spellings
from ..capture.dummy import Unfit, as_product
from ..capture.names import CASTS, LAYOUTS, POINTWISE
from ..capture.recorder import Node
from ..capture.row_wise import turn_pairs
from ..capture.scores import RESHAPES, is_over_last_axis
from ..ir import graph_steps, layouts, steps
from ..ir.plan import Argument, Builder, Constant, Value
from ..passes.flow import Facts
from . import attention, loss
from .dataflow import NUMBER, OUTSIDE, Dataflow, Setting, has_shape
from .graph import memory_of, sizes_of

_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


class Translation:
    """Each method gives the value of its node, or None for a call that no rule looks into."""

    def __init__(self, flow: Dataflow, chosen_kernels: set[Any]) -> None:
        self._flow, self._chosen_kernels = flow, chosen_kernels
        self.builder, self.facts = Builder(), Facts(keeps_roundings=False, joins_rotations=False)
        self.values: dict[Node, Value] = {}
        self.nodes: dict[Value, Node] = {}  # of the values that the graph has too
        self.refusals: dict[Node, str] = {}
        self.softmaxes: dict[Node, Node] = {}  # by their products with values
        readers = defaultdict(list)
        for node in flow.nodes:
            for x in node.inputs():
                readers[x].append(node)
        for node in (x for x in flow.nodes if x.name == "softmax"):
            with self._noting_refusal(node):
                self.softmaxes[attention.product_with_values(flow, node, readers)] = node
        for node in list(flow.nodes):
            self.value(node)

    @contextlib.contextmanager
    def _noting_refusal(self, node: Node) -> Any:
        try:
            yield
        except Unfit as unfit:
            self.refusals[node] = str(unfit)

    def value(self, x: Any) -> Value:
        if not isinstance(x := x.node if isinstance(x, Setting) else x, Node):
            return self._of_container(x)
        if x not in self.values:
            value = Argument(x.order) if x.name in (OUTSIDE, NUMBER) else self._step(x)
            if value is None:
                value = self._add(graph_steps.Unknown(), *x.inputs())
            self.values[x], self.nodes[value] = value, x
            self._note(value, x.value.dtype, x.value.shape)
        return self.values[x]

    def _of_container(self, x: Any) -> Value:
        bounds = (x.start, x.stop, x.step) if type(x) is slice else ()
        if any(isinstance(bound, Node) for bound in bounds):
            return self.builder.add(steps.Collect(slice), *map(self.value, bounds))
        return None if x is None else Constant(x)

    def _note(self, value: Value, dtype: Any, shape: tuple[Any, ...]) -> Value:
        self.facts.dtypes[value] = dtype
        if shape and isinstance(shape[-1], int):
            self.facts.widths[value] = shape[-1]
            # The kernel's tables are the same for every head.
            if len(shape) < 4 or (len(shape) == 4 and 1 in shape[:-1]):
                self.facts.tables.add(value)
        return value

    def _add(self, op: Any, *inputs: Any) -> Any:
        return self.builder.add(op, *map(self.value, inputs))

    def _step(self, node: Node) -> Value:
        if node.name == "unknown" or not node.value.dtype.is_floating_point:
            return None
        if node in self.softmaxes:
            with self._noting_refusal(self.softmaxes[node]):
                op, inputs = attention.parse(self._flow, node)
                return self._add(op, *inputs)
            return None
        if node.name == "scaled_dot_product_attention":
            return self._sdpa(node)
        if node.name in ("cross_entropy", "nll_loss"):
            return self._loss(node)
        if node.name in ("layer_norm", "rms_norm"):
            return self._norm(node)
        if node.name in LAYOUTS:
            return self._view(node)
        if node.name == "dropout" and not isinstance(node.kwargs["p"], Node):
            return self._add(steps.Dropout(float(node.kwargs["p"])), node.args[0])
        if node.name in CASTS:
            before, after = map(self._flow.fake, (node.args[0], node))
            is_cast = before.is_floating_point() and before.device == after.device
            return self._add(steps.Cast(after.dtype), node.args[0]) if is_cast else None
        if is_over_last_axis(node, "cat") and len(node.args[0]) == 2:
            parts = self._add(steps.Collect(tuple), *node.args[0])
            return self.builder.add(
                steps.Torch(torch.cat, dtype=node.value.dtype), parts, Constant(-1)
            )
        if node.name in POINTWISE:
            return self._pointwise(node)
        return self._linear(node)

    def _linear(self, node: Node, input: Node | None = None) -> Value:
        operands = self._projection(node, input)
        return None if operands is None else self.builder.add(steps.Linear(), *operands)

    def _projection(self, node: Node, input: Node | None = None) -> tuple[Value, ...] | None:
        """The input, the weight and the bias."""
        if (found := as_product(node.name, node.args, node.kwargs)) is None:
            return None
        x, matrix, bias, is_transposed = found
        if matrix.ndim != 2 or (bias is not None and bias.value.shape != node.value.shape[-1:]):
            return None
        weight = self._add(steps.Torch("t"), matrix) if is_transposed else self.value(matrix)
        return self.value(input or x), weight, self.value(bias)

    def _sdpa(self, node: Node) -> Value:
        given = dict(zip(_SDPA, node.args, strict=False)) | node.kwargs
        is_causal, mask = given.get("is_causal", False), given.get("attn_mask")
        if self._flow.origins[node] in self._chosen_kernels:
            self.refusals[node] = "the code chooses its kernel with sdpa_kernel"
        elif is_causal and mask is not None:
            self.refusals[node] = "torch's kernels differ on what a mask with is_causal means"
        elif isinstance(is_causal, bool):
            rate, scale, grouped = (given.get(x) for x in ("dropout_p", "scale", "enable_gqa"))
            op = graph_steps.Sdpa(
                float(rate or 0), is_causal, scale and float(scale), bool(grouped)
            )
            return self._add(op, given["query"], given["key"], given["value"], mask)
        return None

    def _loss(self, node: Node) -> Value:
        found = loss.parse(node)
        if found is None or (operands := self._projection(found.projection)) is None:
            return None
        x, *layer = operands
        for index in found.cuts:
            x = self.builder.add(graph_steps.Rows(), x, *map(self.value, index))
        return self.builder.add(found.op, x, *layer, self.value(found.target))

    def _norm(self, node: Node) -> Value:
        rms = node.name == "rms_norm"
        names = ("input", "normalized_shape", "weight", *(() if rms else ("bias",)), "eps")
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        width, eps = node.value.shape[-1], given.get("eps", None if rms else 1e-5)
        shape = given["normalized_shape"]
        if not (isinstance(shape, (tuple, list)) and len(shape) == 1 and isinstance(width, int)):
            return None
        op = steps.Norm(
            width, default_rms_eps(node.value.dtype) if eps is None else float(eps), rms
        )
        return self._add(op, given["input"], None, given.get("weight"), given.get("bias"))[0]

    def _spelled_norm(self, node: Node, found: spellings.SpelledNorm) -> Value:
        x, dtype, shape = self.value(found.input), node.value.dtype, node.value.shape
        if found.input.value.dtype != dtype:
            x = self._note(self.builder.add(steps.Cast(dtype), x), dtype, shape)
        out = self.builder.add(
            steps.Norm(shape[-1], float(found.eps), found.rms, spelled_out=True), x
        )[0]
        if found.weight is None:
            return out
        self.facts.vectors.add(weight := self.value(found.weight))
        return self.builder.add(steps.Multiply(dtype), self._note(out, dtype, shape), weight)

    def _pointwise(self, node: Node) -> Value:
        dtype, width = node.value.dtype, [None, *node.value.shape][-1]
        norm = spellings.norm(node) if isinstance(width, int) else None
        if norm and (norm.weight or node).value.dtype.is_floating_point:
            return self._spelled_norm(node, norm)
        if activation := spellings.activation(node):
            return self._add(steps.Activate(activation[1]), activation[0])
        if node.kwargs:
            return None
        if node.name in ("neg", "sub"):
            return self._add(steps.Torch(node.name, dtype=dtype), *node.args)
        if node.name == "div" and type(node.args[1]) in (int, float) and node.args[1]:
            return self._add(steps.Multiply(dtype), node.args[0], 1 / node.args[1])
        if node.name not in ("add", "mul"):
            return None
        x, other = node.args if has_shape(node.args[0], node.value.shape) else node.args[::-1]
        if not has_shape(x, node.value.shape):
            return None
        if has_shape(other, (width,)) and other.value.dtype.is_floating_point:
            self.facts.vectors.add(self.value(other))
        if node.name == "mul":
            return self._add(steps.Multiply(dtype), x, other)
        is_whole = has_shape(other, node.value.shape) and other.value.dtype is not None
        return self._add(steps.Add() if is_whole else steps.Torch("add", dtype=dtype), x, other)

    def _view(self, node: Node) -> Value:
        """The views that treat every row alike, and GPT-2's around its products."""
        before, rows = node.args[0], node.value.shape[:-1]
        if node.name in RESHAPES and before.value.shape[:-2] == rows:
            if before.name == "view_as_real":
                return self._complex_product(before, node.value.shape[-1])
            if is_over_last_axis(before, "stack") and len(before.args[0]) == 2:
                return self._add(layouts.Interleave(), *before.args[0])
        if node.name in RESHAPES and (found := as_product(before.name, before.args, before.kwargs)):
            tokens = found[0].past(RESHAPES)
            if tokens.value.shape == (*rows, found[0].value.shape[-1]):
                return self._linear(before, tokens)
        while before.name in LAYOUTS and before.value.shape[:-1] != rows:
            before = before.args[0]
        return self._features(before, node) if before.value.shape[:-1] == rows and rows else None

    def _features(self, whole: Node, part: Node) -> Value:
        """A run of a row's features, or every second one, as the strides show."""
        origins = self._flow.origins
        if memory_of(origins[whole]) != memory_of(origins[part]):
            return None
        (*strides, unit, first), (*own, step, start) = (
            sizes_of((*x.stride(), x.storage_offset())) for x in map(self._flow.fake, (whole, part))
        )
        moves = zip(strides, own, part.value.shape, strict=False)
        width, count, start = whole.value.shape[-1], part.value.shape[-1], start - first
        start = start if isinstance(start, int) or not start.is_number else int(start)
        is_static = all(isinstance(x, int) for x in (width, count, start, unit, step))
        if not (is_static and unit == 1 and step in (1, 2)):
            return None
        if any(one != other and size != 1 for one, other, size in moves):
            return None
        columns = steps.Columns(start - start % step, count * step, width)
        if not 0 <= columns.start <= width - columns.count:
            return None
        x, dtype = self.value(whole), part.value.dtype
        if step == 1 or columns.count < width:
            x = self._note(self.builder.add(columns, x), dtype, (columns.count,))
        return x if step == 1 else self.builder.add(layouts.Every(start % 2, 2), x)

    def _complex_product(self, node: Node, width: Any) -> Value:
        match node.args[0]:
            case Node(
                name="mul", args=(Node(name="view_as_complex", args=(pairs,)), Node() as table)
            ):
                x, dtype = pairs.past(RESHAPES | CASTS), node.value.dtype
            case _:
                return None
        is_table = table.value.dtype == torch.complex64 and table.value.shape[-1:] == (width // 2,)
        if not (
            is_table and isinstance(width, int) and x.value.shape == (*node.value.shape[:-2], width)
        ):
            return None
        cos, sin = (
            self._note(self._add(steps.Torch(part, dtype=dtype), table), dtype, table.value.shape)
            for part in (torch.real, torch.imag)
        )
        wide = self.value(x)
        if x.value.dtype != dtype:
            wide = self._note(self.builder.add(steps.Cast(dtype), wide), dtype, x.value.shape)
        return turn_pairs(self.builder.add, self.facts, wide, cos, sin, dtype, width // 2)
