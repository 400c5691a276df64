"""Compares a rewrite with the nodes that it replaces, on small tensors in float64."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...backends.compiler_private import hint_of
from ...functional import routing
from ..capture.dummy import CheapOps, noise, overlapping_noise
from ..capture.names import CASTS
from ..capture.scores import RESHAPES
from ..ir import graph_steps, steps
from ..ir.plan import Step
from .graph import call_of, hints_of, name_of, tensor_of, value_of
from .rewrite import Rewrite, operands_of, run

DIFFERS = "the fused form gave another result on a small input"
DOES_NOT_FIT = "the fused form does not take its operands"


def _shape(node: Any) -> tuple[int, ...]:
    return hints_of(value_of(node).shape)


def _moves_rows(node: fx.Node) -> bool:
    """Whether it regroups or cuts the leading axes, and leaves the features as they are."""
    if name_of(node) not in RESHAPES | {"getitem"} or tensor_of(node.args[0]) is None:
        return False
    before, after = _shape(node.args[0]), _shape(node)
    return before[-1:] == after[-1:] and before != after


def _reshaped(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """As a tensor of the shape `before` would be. The axes that stay keep their small sizes."""

    def common(*shapes: Sequence[int]) -> int:
        return len([*itertools.takewhile(lambda x: x[0] == x[1], zip(*shapes, strict=False))])

    last = common(before[::-1], after[::-1])
    first = common(before[: len(before) - last], after[: len(after) - last])
    middle, end = after[first : len(after) - last], x.shape[x.dim() - last :]
    is_whole = math.prod(middle) == math.prod(x.shape[first : x.dim() - last])
    return x.reshape((*x.shape[:first], *(middle if is_whole else [1] * len(middle)), *end))


class _Sample:
    """Attention keeps its batch and its heads, and any other rewrite its features and weights."""

    def __init__(self, rewrite: Rewrite) -> None:
        self.is_attention = rewrite.part == "attention"
        # No small size would suit both an axis and its parts, but 1.
        self.has_one_row = not self.is_attention and any(map(_moves_rows, rewrite.replaced))
        self._generator = torch.Generator().manual_seed(0)
        self._small: dict[int, int] = {}

    def _shrunk(self, sizes: Sequence[int]) -> list[int]:
        if self.has_one_row:
            return [1] * len(sizes)
        return [self._small.setdefault(x, min(x, 3 + len(self._small) % 4)) for x in sizes]

    def of(self, node: fx.Node, is_weight: bool) -> Any:
        if (fake := tensor_of(node)) is None:
            return hint_of(value_of(node))
        shape, generator = _shape(node), self._generator
        if is_weight:
            return overlapping_noise(shape, torch.float64, generator)
        if self.is_attention:
            shape = (*shape[:-2], *self._shrunk(shape[-2:]))
        elif fake.dtype == torch.int64:  # labels
            shape = (*self._shrunk(shape),)
        else:
            shape = (*self._shrunk(shape[:-1]), *shape[-1:])
        if fake.is_floating_point() or fake.is_complex():
            dtype = torch.promote_types(fake.dtype, torch.float64)
            return torch.randn(shape, generator=generator, dtype=dtype)
        flags = noise(shape, torch.float64, generator) > 0
        if fake.dtype == torch.bool and flags.dim() > 1 and flags.shape[-2] > 2:
            flags[..., 0, :], flags[..., 1, :] = True, False  # one of these rows sees no key
        return flags.to(fake.dtype)


class _Mode(CheapOps):
    def __init__(self, is_attention: bool) -> None:
        super().__init__(wide=True)
        self._is_attention = is_attention

    def compute(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if self._is_attention and name.strip("_") == "matmul":  # a matrix of keys is no weight
            return function(*args, **kwargs)
        return super().compute(function, name, args, kwargs)


def _replay(node: fx.Node, values: dict[fx.Node, Any], has_one_row: bool) -> Any:
    name = name_of(node)
    if not operands_of(node) and not isinstance(value_of(node), Tensor):
        return hint_of(value_of(node))
    if name in CASTS:
        x = values[node.all_input_nodes[0]]
        return x if value_of(node).is_floating_point() == x.is_floating_point() else x.double()
    if name in RESHAPES or (has_one_row and _moves_rows(node)):
        return _reshaped(values[node.all_input_nodes[0]], _shape(node.args[0]), _shape(node))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return call_of(node)(*args, **{key: x for key, x in kwargs.items() if key != "device"})


def _on_one_row(step: Step) -> Step:
    is_cut = isinstance(step.op, graph_steps.Rows)
    return Step(steps.Cast(torch.float64), [step.inputs.x], step.outputs) if is_cut else step


def why_unlike(rewrite: Rewrite) -> str | None:
    """To be called in a thread that has no modes of torch's."""
    sample, weights = _Sample(rewrite), rewrite.weights
    given = {x: sample.of(node, x in weights) for x, node in rewrite.inputs.items()}
    values = {node: given[x] for x, node in rewrite.inputs.items()}
    try:
        with torch.no_grad(), routing.on_torch(), _Mode(sample.is_attention):
            for node in rewrite.replaced:
                values[node] = _replay(node, values, sample.has_one_row)
            ours = run([*map(_on_one_row, rewrite.steps)], given)
    except Exception:  # a rule has taken the nodes for something that they are not
        return DOES_NOT_FIT
    pairs = ((ours[x], values[node]) for x, node in rewrite.outputs.items())
    agrees = all(
        x.shape == y.shape and torch.allclose(x.double(), y.double(), 1e-5, 1e-5, equal_nan=True)
        for x, y in pairs
    )
    return None if agrees else DIFFERS
