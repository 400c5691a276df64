"""Joins a plan's neighbouring steps into the steps that have kernels."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .plan import Builder, Constant, Step, Value, in_order
from .steps import (
    Activate,
    Add,
    Attend,
    Cast,
    Columns,
    Dropout,
    FeedForward,
    Linear,
    Multiply,
    Norm,
    Sections,
)


class _Fuser:
    """Each rule looks at one step, and may return another that also does its producers' work."""

    def __init__(self, steps: Sequence[Step], kept: Sequence[Value], facts: "Facts") -> None:
        self._kept, self._facts = kept, facts
        self._builder = Builder(steps)
        self._settle(steps)

    def _settle(self, steps: Sequence[Step]) -> None:
        self.steps = in_order([*self._builder.steps, *steps], self._kept)
        self._builder.steps.clear()
        self._producers: dict[Value, Step] = {x: step for step in self.steps for x in step.outputs}
        self._uses = Counter([*self._kept, *(x for step in self.steps for x in step.inputs)])

    def apply(self, rule: Any) -> None:
        steps = [rule(self, step) or step for step in self.steps]
        # A fused step takes over results, and of two steps that give one the later is the new.
        taken = {x: step for step in steps for x in step.outputs}
        self._settle([step for step in steps if all(taken[x] is step for x in step.outputs)])

    def only(self, x: Value, kind: type) -> Step | None:
        """The step of this kind that gives `x`, if nothing else reads it."""
        step = self._producers.get(x)
        fits = step is not None and isinstance(step.op, kind) and x == step.outputs[0]
        return step if fits and self._uses[x] == 1 else None

    def past_dropout(self, x: Value) -> tuple[Value, float]:
        dropout = self.only(x, Dropout)
        return (x, 0.0) if dropout is None else (dropout.inputs[0], dropout.op.dropout_p)

    def norm_weight(self, step: Step) -> Step | None:
        """A float32 norm's product with a vector. In 16 bits it is rounded first, and stays so."""
        if not isinstance(step.op, Multiply) or step.op.dtype not in (torch.float32, torch.float64):
            return None
        norm, weight = self.only(step.inputs[0], Norm), step.inputs[1]
        if norm is None or norm.inputs[2:] != (None, None) or weight not in self._facts.vectors:
            return None
        if self._facts.dtypes.get(norm.outputs[0]) != step.op.dtype:
            return None
        outputs = (*step.outputs, *self._builder.new_values(1))
        return Step(norm.op, (*norm.inputs[:2], weight, None), outputs)

    def norm_casts(self, step: Step) -> Step | None:
        """The kernel computes in float32 and rounds once, as casts on both sides of a norm do."""
        norm = self.only(step.inputs[0], Norm) if isinstance(step.op, Cast) else None
        widen = norm and self._producers.get(norm.inputs[0])
        if not (norm and widen and isinstance(widen.op, Cast) and widen.op.dtype == torch.float32):
            return None
        if self._facts.dtypes.get(widen.inputs[0]) != step.op.dtype:
            return None
        op = dataclasses.replace(norm.op, spelled_out=True)
        outputs = (*step.outputs, *self._builder.new_values(1))
        return Step(op, (widen.inputs[0], *norm.inputs[1:]), outputs)

    def residual_norm(self, step: Step) -> Step | None:
        add = self._producers.get(step.inputs[0]) if isinstance(step.op, Norm) else None
        if add is None or not isinstance(add.op, Add):
            return None
        if step is not next(
            x for x in self.steps if isinstance(x.op, Norm) and x.inputs[0] == step.inputs[0]
        ):
            return None
        branch, residual = add.inputs
        if self.only(residual, Dropout) or not self.only(branch, object):
            branch, residual = residual, branch
        branch, rate = self.past_dropout(branch)
        op = dataclasses.replace(step.op, dropout_p=rate)
        return Step(op, (branch, residual, *step.inputs[2:]), (step.outputs[0], add.outputs[0]))

    def query_scale(self, step: Step) -> Step | None:
        scaled = self.only(step.inputs[0], Multiply) if isinstance(step.op, Attend) else None
        if scaled is None or not isinstance(factor := scaled.inputs[1], Constant):
            return None
        op = dataclasses.replace(step.op, scale=step.op.scale * factor.value)
        return Step(op, (scaled.inputs[0], *step.inputs[1:]), step.outputs)

    def feed_forward(self, step: Step) -> Step | None:
        if not isinstance(step.op, Linear):
            return None
        hidden, rate = self.past_dropout(step.inputs[0])
        gated = self.only(hidden, Multiply)
        factors = (gated.inputs, gated.inputs[::-1]) if gated else [(hidden, None)]
        for active, other in factors:
            activate = self.only(active, Activate)
            layers = activate and self._first_layers(activate.inputs[0], other)
            if activate and layers:
                op = FeedForward(activate.op.name, rate)
                return Step(op, (*layers, *step.inputs[1:]), step.outputs)
        return None

    def _first_layers(self, active: Value, other: Value) -> tuple[Value, ...] | None:
        """The input, then the weight and bias of the plain projection and of the gate."""
        first, second = self.only(active, Linear), self.only(other, Linear)
        if other is None:
            return first and (*first.inputs, None, None)
        if first and second and first.inputs[0] == second.inputs[0]:
            return *second.inputs, *first.inputs[1:]
        # One projection may give both, as two halves.
        gate, value = self.only(active, Columns), self.only(other, Columns)
        both = gate and self._producers.get(gate.inputs[0])
        if not (gate and value and both and isinstance(both.op, Linear)):
            return None
        half = gate.op.count
        halves = {gate.op.start, value.op.start} == {0, half} and gate.op.width == 2 * half
        if not halves or value.inputs != gate.inputs or self._uses[both.outputs[0]] != 2:
            return None
        x, *whole = both.inputs
        split = Sections((half, half), axis=0)
        weights, biases = (
            (None, None) if w is None else self._builder.add(split, w) for w in whole
        )
        at = int(value.op.start > 0)
        return x, weights[at], biases[at], weights[1 - at], biases[1 - at]

    def sections(self) -> None:
        """Columns that tile a tensor are cut in one step, whose gradient is one copy."""
        groups = defaultdict(list)
        for step in self.steps:
            if isinstance(step.op, Columns):
                groups[step.inputs].append(step)
        steps = list(self.steps)
        for inputs, group in groups.items():
            group.sort(key=lambda step: step.op.start)
            ends = [step.op.start + step.op.count for step in group]
            if [step.op.start for step in group] + [group[0].op.width] == [0, *ends]:
                op = Sections(tuple(step.op.count for step in group))
                whole = Step(op, inputs, tuple(step.outputs[0] for step in group))
                steps = [whole if step in group else step for step in steps]
        self._settle(steps)


@dataclasses.dataclass
class Facts:
    """What a recording knows of its values, and a norm that is spelled out needs."""

    dtypes: dict[Value, torch.dtype] = dataclasses.field(default_factory=dict)
    vectors: set[Value] = dataclasses.field(default_factory=set)  # as wide as what they multiply


def fuse(
    steps: Sequence[Step], kept: Sequence[Value], facts: Facts | None = None
) -> tuple[Step, ...]:
    """`kept` are the values that the layer returns."""
    fuser = _Fuser(steps, kept, facts or Facts())
    for rule in (
        _Fuser.norm_weight,
        _Fuser.norm_casts,
        _Fuser.residual_norm,
        _Fuser.query_scale,
        _Fuser.feed_forward,
    ):
        fuser.apply(rule)
    fuser.sections()
    return fuser.steps
