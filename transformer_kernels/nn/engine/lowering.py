"""Turns a plan into a program: on `tk.functional`, or on straight calls of the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...functional.norm import autocast_widens
from ...reference.dropout import draw_seeds
from . import steps
from .kernels import BARE, DIFFERENTIABLE, Entries, Kernel, Setting, Site, kernel_for
from .node import Node
from .plan import INPUT, Argument, Builder, Plan, Step, Value
from .program import Call, Program, assemble
from .skipping import Move, PackedMasks

# For each op that autocast narrows: how many of its first inputs.
_NARROWED = {steps.Linear: 3, steps.FeedForward: 7, steps.Attend: 3}


def general_program(plan: Plan, arguments: int, members: Sequence[Any]) -> Program:
    """It takes any operands, and is what `torch.compile` traces."""
    return assemble([Call(*step) for step in plan.steps], plan.result, arguments, members)


class _Lowering:
    def __init__(self, plan: Plan, setting: Setting, given: dict[Value, Any]) -> None:
        self._plan, self._setting, self._input = plan, setting, given[INPUT]
        self.dtypes: dict[Value, torch.dtype | None] = {
            key: x.dtype for key, x in given.items() if isinstance(x, Tensor)
        }
        self._read = {plan.result, *(x for step in plan.steps for x in step.inputs)}
        for step in plan.steps:
            self.dtypes |= zip(step.outputs, self._result_dtypes(step), strict=False)

    def _operand_dtypes(self, step: Step) -> list[torch.dtype | None]:
        dtypes = [self.dtypes.get(x) for x in step.inputs]
        for index in range(_NARROWED.get(type(step.op), 0) if self._setting.autocast else 0):
            dtypes[index] = dtypes[index] and self._setting.autocast
        return dtypes

    def _result_dtypes(self, step: Step) -> Sequence[torch.dtype | None]:
        op, dtypes = step.op, self._operand_dtypes(step)
        if isinstance(op, (steps.Add, steps.Norm)):
            total = functools.reduce(torch.promote_types, filter(None, dtypes[:2]))
            widens = isinstance(op, steps.Norm) and self._widens(op)
            return torch.float32 if widens else total, total
        if isinstance(op, steps.Masks):
            return [dtypes[1] or (None if dtypes[0] == torch.bool else dtypes[0])]
        if isinstance(op, steps.UpdateCache):
            return dtypes[1:3]
        if isinstance(op, steps.ReadCache):
            return [self._input.dtype] * 2
        return [getattr(op, "dtype", None) or next(iter(dtypes), None)] * op.results

    def _widens(self, op: steps.Norm) -> bool:
        return autocast_widens(self._input, op.rms) and not op.spelled_out

    def kernels(self, entries: Entries) -> list[Kernel]:
        sites = [
            Site(
                self._setting,
                entries,
                self._operand_dtypes(step),
                [x is not None for x in step.inputs],
                [x in self._read for x in step.outputs],
                self._input.shape[-1],
            )
            for step in self._plan.steps
        ]
        return [
            kernel_for(step.op, site) for step, site in zip(self._plan.steps, sites, strict=True)
        ]

    def expand(self, entries: Entries, casts_all: bool) -> list[tuple[Step, Kernel, Call]]:
        """The plan's steps, with autocast's casts before them and one draw of all their seeds."""
        builder, rows = Builder(self._plan.steps), []
        pairs = list(zip(self._plan.steps, self.kernels(entries), strict=True))
        seeded = [step for step, kernel in pairs if kernel.takes_seed and step.op.dropout_p]
        seeds = builder.new_values(len(seeded))
        if seeds:
            draw = functools.partial(draw_seeds, len(seeds), self._setting.device)
            run = draw if len(seeds) > 1 else lambda: draw()[0]
            rows.append((Step(steps.Op(), (), seeds), Kernel(run), Call(run, (), seeds)))
        casts: dict[Value, int] = {}
        for step, kernel in pairs:
            inputs = list(step.inputs)
            for index, (x, dtype) in enumerate(
                zip(step.inputs, self._operand_dtypes(step), strict=True)
            ):
                from_cache = (
                    isinstance(step.op, steps.Attend) and step.op.cached and index in (1, 2)
                )
                differs = dtype != self.dtypes.get(x) or (from_cache and self._setting.autocast)
                if not differs or (index and kernel.on_torch and not casts_all):
                    continue
                if x not in casts:
                    casts[x] = builder.add(steps.Cast(dtype), x)  # type: ignore[arg-type]
                    self.dtypes[casts[x]] = dtype
                    cast = builder.steps[-1]
                    caster = kernel_for(cast.op, None)  # type: ignore[arg-type]
                    rows.append((cast, caster, Call(caster.run, cast.inputs, cast.outputs)))
                inputs[index] = casts[x]
            if kernel.takes_seed:
                inputs.append(seeds[seeded.index(step)] if step in seeded else None)
            outputs = (*step.outputs, *builder.new_values(kernel.extras))
            rows.append((step, kernel, Call(kernel.run, tuple(inputs), outputs)))
        return rows

    def as_one_node(self) -> list[Call] | None:
        """None unless every step between packing and unpacking has its gradients written out."""
        rows = self.expand(BARE, casts_all=True)
        tokens: set[Value] = {INPUT}
        before, inside, after = [], [], []
        for index, (step, kernel, call) in enumerate(rows):
            if not tokens.intersection(call.inputs) and not isinstance(step.op, steps.Linear):
                before.append(index)
                continue
            tokens.update(call.outputs)
            if kernel.backward is not None and not after:
                inside.append(index)
            elif isinstance(step.op, (Move, steps.Collect)):
                (after if inside else before).append(index)
            else:
                return None
        node_steps, kernels, calls = zip(*(rows[index] for index in inside), strict=True)
        leaving = {x for index in after for x in rows[index][2].inputs} | {self._plan.result}
        made = {x for call in calls for x in call.outputs}
        if leaving & made != {node_steps[-1].outputs[0]}:
            return None
        if any(made.intersection(rows[index][2].inputs) for index in before):
            return None
        outer = self.expand(DIFFERENTIABLE, casts_all=True)
        bands = [
            step.outputs[-1]
            for step, _, _ in rows
            if isinstance(step.op, (steps.Masks, PackedMasks))
        ]
        again = [outer[index][2] for index in inside]
        node = Node(node_steps, kernels, calls, again, self.dtypes, bands)
        ends = [[outer[index][2] for index in part] for part in (before, after)]
        return [*ends[0], Call(node, node.inputs, (node.output,)), *ends[1]]


def kernel_program(
    plan: Plan,
    setting: Setting,
    arguments: Sequence[Any],
    members: dict[Any, Any],
    trains_all: bool,
) -> Program:
    """For calls with operands like these. `trains_all` says that every weight takes a gradient.

    One node saves its input and computes every gradient, which would be waste for frozen weights.
    """
    given = {Argument(index): x for index, x in enumerate(arguments)} | members
    lowering = _Lowering(plan, setting, given)
    calls = lowering.as_one_node() if setting.training and trains_all else None
    if calls is None:
        entries = DIFFERENTIABLE if setting.training else BARE
        calls = [call for _, _, call in lowering.expand(entries, casts_all=False)]
    return assemble(calls, plan.result, len(arguments), list(members), not setting.training)
