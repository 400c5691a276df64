"""One fused step, with the nodes of the graph that it would replace."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..capture.names import CASTS
from ..ir import graph_steps, steps
from ..ir.parts import part_of
from ..ir.plan import Constant, Step, Value, in_order
from .graph import name_of, tensor_of, value_of

_WEIGHTS = ("weight", "bias", "scale", "w_", "b_", "query_weight", "key_weight")


def run(sequence: Sequence[Step], given: dict[Value, Any]) -> dict[Value, Any]:
    """`given` has the inputs, and gets every result."""
    for op, inputs, outputs in sequence:
        operands = (x.value if type(x) is Constant else given.get(x) for x in inputs)
        results = op(*operands, *op.constants)
        given.update(zip(outputs, results if op.results > 1 else (results,), strict=True))
    return given


@dataclasses.dataclass(eq=False)
class Rewrite:
    part: str  # as `explain` calls it
    steps: tuple[Step, ...]
    inputs: dict[Value, fx.Node]
    outputs: dict[Value, fx.Node]

    @functools.cached_property
    def replaced(self) -> list[fx.Node]:
        """The nodes between its inputs and its outputs, in their order."""
        ends, found, waiting = set(self.inputs.values()), set(), list(self.outputs.values())
        while waiting:
            if (node := waiting.pop()) not in found and node not in ends:
                found.add(node)
                waiting += operands_of(node)
        return sorted(found)

    @functools.cached_property
    def leaves_no_use(self) -> set[fx.Node]:
        """Those of them that nothing would read any more."""
        unused = set(self.outputs.values())
        for node in reversed(self.replaced):
            unused.update([node] if unused.issuperset(node.users) else [])
        return unused

    def inputs_behind(self, names: tuple[str, ...]) -> set[Value]:
        """The inputs from which the steps' operands come whose names begin so."""
        found: set[Value] = set()
        for step in reversed(self.steps):
            if part_of(step):
                named = zip(step.inputs.names, step.inputs, strict=False)
                found |= {x for name, x in named if name.startswith(names)}
            elif found.intersection(step.outputs):
                found.update(step.inputs)
        return found.intersection(self.inputs)

    @property
    def weights(self) -> set[Value]:
        return self.inputs_behind(_WEIGHTS)

    def function(self) -> Callable[..., Any]:
        """It takes the inputs and gives the outputs, and holds no node."""
        sequence, inputs = self.steps, tuple(self.inputs)
        stock = {x: value_of(node) for x, node in self.outputs.items()}
        kinds = [(x, fake.dtype, fake.requires_grad) for x, fake in stock.items()]

        def fused(*operands: Any) -> Any:
            found = run(sequence, dict(zip(inputs, operands, strict=True)))
            return tuple(_like_stock(found[x], dtype, learns) for x, dtype, learns in kinds)

        fused.__name__ = fused.__qualname__ = re.sub(r"\W+", "_", f"fused {self.part}")
        return fused


def _like_stock(x: Tensor, dtype: torch.dtype, learns: bool) -> Tensor:
    """A kernel's results all need gradients if one does."""
    return (x.detach() if x.requires_grad and not learns else x).to(dtype)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values it reads. A size is only a number here, whatever it was asked of."""
    if tensor_of(node) is None and not isinstance(value_of(node), (tuple, list)):
        return []
    reads_only_the_first = name_of(node) in CASTS or name_of(node).endswith("_as")
    return node.all_input_nodes[: 1 if reads_only_the_first else None]


def rewrites_among(fused: Sequence[Step], origins: dict[Value, fx.Node]) -> Iterator[Rewrite]:
    """`origins` has the values that the graph has too. Any other is made where it is read."""
    producers = {x: step for step in fused for x in step.outputs if x not in origins}
    for last in fused:
        outputs = {x: origins[x] for x in last.outputs if x in origins}
        if not outputs or isinstance(last.op, graph_steps.Unknown):
            continue
        own, waiting = {id(last): last}, [last]
        while waiting:
            for step in filter(None, map(producers.get, waiting.pop().inputs)):
                waiting += [] if id(step) in own else [step]
                own[id(step)] = step
        sequence = in_order(own.values(), outputs)
        parts = [*filter(None, map(part_of, sequence))]
        parts += ["dropout"] * isinstance(last.op, steps.Dropout)
        # A kernel that gives another rewrite's result would run twice, and draw two dropout masks.
        is_shared = (part_of(x) and origins.keys() & x.outputs for x in sequence[:-1])
        if parts and not any(is_shared):
            made = {x for step in sequence for x in step.outputs}
            read = (x for step in sequence for x in step.inputs if x in origins and x not in made)
            inputs = {x: origins[x] for x in read}
            yield Rewrite(parts[-1], tuple(map(_for_any_layout, sequence)), inputs, outputs)


def _for_any_layout(step: Step) -> Step:
    is_rotary = isinstance(step.op, steps.Rotary)
    return step._replace(op=graph_steps.RotaryOfAnyLayout(step.op)) if is_rotary else step
