"""A plan's steps as a graph, for the rules that join them."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir.plan import Builder, Step, Value, in_order


@dataclasses.dataclass
class Facts:
    """What a recording knows of its values."""

    dtypes: dict[Value, torch.dtype] = dataclasses.field(default_factory=dict)
    widths: dict[Value, int] = dataclasses.field(default_factory=dict)
    vectors: set[Value] = dataclasses.field(default_factory=set)  # as wide as what they multiply
    tables: set[Value] = dataclasses.field(default_factory=set)  # one row for each token, no heads
    joined: dict[Any, Value] = dataclasses.field(
        default_factory=dict
    )  # made by rules, to be shared
    autocast: torch.dtype | None = None
    keeps_roundings: bool = True  # those between two ops in 16 bits, which a compiler drops
    joins_rotations: bool = True  # which is right if the query and the key are of the same tokens
    rank: int = 3  # of the layer's input
    adapted: set[Value] = dataclasses.field(default_factory=set)  # weights with an adapter


class Flow:
    """A rule looks at one step, and may return another that also does its producers' work.

    `kept` are the values that the layer returns. A rule adds any further steps to `builder`.
    """

    def __init__(self, steps: Sequence[Step], kept: Sequence[Value], facts: Facts) -> None:
        self._kept, self.facts = kept, facts
        self.builder = Builder(steps)
        self.settle(steps)

    def settle(self, steps: Sequence[Step]) -> None:
        # A new step comes last here, and so is moved up to just before its first reader.
        self.steps = in_order([*steps, *self.builder.steps], self._kept)
        self.builder.steps.clear()
        self.producers: dict[Value, Step] = {x: step for step in self.steps for x in step.outputs}
        self.uses = Counter([*self._kept, *(x for step in self.steps for x in step.inputs)])

    def apply(self, *rules: Callable[["Flow", Step], Step | None]) -> None:
        for rule in rules:
            steps = [rule(self, step) or step for step in self.steps]
            # A fused step takes over results, and of two steps that give one the later is the new.
            taken = {x: step for step in steps for x in step.outputs}
            self.settle([step for step in steps if all(taken[x] is step for x in step.outputs)])

    def new_value(self) -> int:
        return self.builder.new_values(1)[0]

    def made_by(self, x: Value, kind: type | tuple[type, ...]) -> Step | None:
        step = self.producers.get(x)
        return step if step is not None and isinstance(step.op, kind) else None

    def only(self, x: Value, kind: type | tuple[type, ...]) -> Step | None:
        """The step of this kind whose first result is `x`, if nothing else reads that."""
        step = self.made_by(x, kind)
        return step if step is not None and x == step.outputs[0] and self.uses[x] == 1 else None

    def readers(self, x: Value) -> list[Step]:
        return [step for step in self.steps if x in step.inputs]

    def depends_on(self, x: Value, step: Step) -> bool:
        return any(other is step for other in in_order(self.steps, [x], with_effects=False))
