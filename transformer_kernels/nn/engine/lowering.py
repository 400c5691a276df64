"""Turns a plan into a program: on `tk.functional`, or on straight calls of the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.checks import DECODE_QUERIES
from ...functional.norm import autocast_widens
from ...reference.dropout import draw_seeds
from . import steps
from .casts import cast_all
from .kernels import cast_kernel, kernel_for
from .node import Node, Row
from .plan import INPUT, Argument, Builder, Member, Plan, Step, Value, in_order
from .program import Call, Program, assemble
from .site import BARE, DIFFERENTIABLE, Entries, Kernel, Setting, Site
from .skipping import Move, PackedMasks

# For each op that autocast narrows: how many of its first inputs.
_NARROWED = {steps.Linear: 3, steps.AddProduct: 3, steps.FeedForward: 7, steps.Attend: 3}
_VIEWS = (steps.Sections, steps.Cast, steps.SplitHeads, steps.MergeHeads)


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

    def _weights_to_cast(self) -> tuple[Value, ...]:
        """The float32 ones that autocast narrows. They are known before any token is."""
        if self._setting.autocast is None:
            return ()
        known: set[Value] = {x for x in self.dtypes if isinstance(x, Member)}
        for step in self._plan.steps:
            if step.inputs and all(x in known for x in step.inputs):
                known.update(step.outputs)  # a transposed weight, or a part of one
        narrowed = (
            x for step in self._plan.steps for x in step.inputs[: _NARROWED.get(type(step.op), 0)]
        )
        return tuple(
            dict.fromkeys(x for x in narrowed if x in known and self.dtypes[x] == torch.float32)
        )

    def expand(self, entries: Entries, casts_all: bool) -> list[Row]:
        """The plan's steps, with autocast's casts before them and one draw of all their seeds."""
        builder, rows = Builder(self._plan.steps), []
        pairs = list(zip(self._plan.steps, self.kernels(entries), strict=True))
        seeded = [step for step, kernel in pairs if kernel.takes_seed and step.op.dropout_p]
        seeds = builder.new_values(len(seeded))
        if seeds:
            draw = functools.partial(draw_seeds, len(seeds), self._setting.device)
            run = draw if len(seeds) > 1 else lambda: draw()[0]
            rows.append(Row(Step(steps.Op(), (), seeds), Kernel(run), Call(run, (), seeds)))
        casts: dict[Value, int] = {}
        if casts_all and len(weights := self._weights_to_cast()) > 1:
            narrow = builder.new_values(len(weights))
            casts |= zip(weights, narrow, strict=True)
            self.dtypes |= dict.fromkeys(narrow, self._setting.autocast)
            # The steps that make those weights have to come first.
            first = in_order(self._plan.steps, weights, with_effects=False)
            rows += [Row(x, k, Call(k.run, x.inputs, x.outputs)) for x, k in pairs if x in first]
            pairs = [(step, kernel) for step, kernel in pairs if step not in first]
            run = functools.partial(cast_all, self._setting.autocast)
            rows.append(Row(Step(steps.Op(), (), narrow), Kernel(run), Call(run, weights, narrow)))
        for step, kernel in pairs:
            inputs = list(step.inputs)
            for index, (x, dtype) in enumerate(
                zip(step.inputs, self._operand_dtypes(step), strict=True)
            ):
                from_cache = (
                    isinstance(step.op, steps.Attend) and step.op.cached and index in (1, 2)
                )
                differs = dtype != self.dtypes.get(x) or (from_cache and self._setting.autocast)
                if dtype is None or not differs or (index and kernel.on_torch and not casts_all):
                    continue
                if x not in casts:
                    casts[x] = builder.add(steps.Cast(dtype), x)
                    self.dtypes[casts[x]] = dtype
                    cast, caster = builder.steps[-1], cast_kernel(dtype)
                    rows.append(Row(cast, caster, Call(caster.run, cast.inputs, cast.outputs)))
                inputs[index] = casts[x]
            if kernel.takes_seed:
                inputs.append(seeds[seeded.index(step)] if step in seeded else None)
            outputs = (*step.outputs, *builder.new_values(kernel.extras))
            rows.append(Row(step, kernel, Call(kernel.run, tuple(inputs), outputs)))
        return rows

    def in_nodes(self) -> list[Call]:
        """Each run of steps whose gradients are written out becomes one autograd node."""
        bare, outer = (self.expand(entries, casts_all=True) for entries in (BARE, DIFFERENTIABLE))
        masks = (steps.Masks, PackedMasks)
        bands = [row.step.outputs[-1] for row in bare if isinstance(row.step.op, masks)]
        # Packed, the layer's input is saved as it would be otherwise.
        packs = [row.step for row in bare if isinstance(row.step.op, Move)]
        inputs = {INPUT, *(step.outputs[0] for step in packs if step.inputs[0] == INPUT)}
        tokens: set[Value] = {INPUT}
        calls: list[Call] = []
        run: list[int] = []

        def end_run(later: list[Row]) -> None:
            """What cannot be in the node runs through autograd, before it or after it."""
            start, end = _node_within([bare[index] for index in run], tokens - inputs)
            calls.extend(outer[index].call for index in run[:start])
            if start < end:
                rows = [bare[index] for index in run[start:end]]
                readers = [*(bare[index] for index in run[end:]), *later]
                read = {self._plan.result, *(x for row in readers for x in row.call.inputs)}
                outputs = tuple(x for row in rows for x in row.step.outputs if x in read)
                again = [outer[index].call for index in run[start:end]]
                node = Node(rows, again, outputs, self.dtypes, bands)
                calls.append(Call(node, node.inputs, outputs))
            calls.extend(outer[index].call for index in run[end:])
            run.clear()

        for index, (step, kernel, call) in enumerate(bare):
            has_tokens = isinstance(step.op, steps.Linear) or tokens.intersection(call.inputs)
            if has_tokens and kernel.backward is not None:
                run.append(index)
            else:
                if {x for other in run for x in bare[other].call.outputs}.intersection(call.inputs):
                    end_run(bare[index:])
                calls.append(outer[index].call)
            tokens.update(call.outputs if has_tokens else ())
        end_run([])
        return calls


def _node_within(rows: Sequence[Row], tokens: set[Value]) -> tuple[int, int]:
    """A node saves its inputs, so it starts where all that it is given would be saved anyway.

    It returns no view, which autograd would not let anyone edit.
    """
    end = len(rows)
    while end and isinstance(rows[end - 1].step.op, _VIEWS):
        end -= 1
    for start in range(end - 1):
        kept: set[Value] = set()
        for step, kernel, call in rows[start:end]:
            if isinstance(step.op, steps.Attend):
                kept.update(call.inputs)  # as views, with their heads apart
            kept.update(call.outputs, (x for i, x in enumerate(call.inputs) if i in kernel.saves))
        if all(x in kept for row in rows[start:end] for x in row.call.inputs if x in tokens):
            return start, end
    return len(rows), len(rows)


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
    if setting.training and trains_all:
        calls = lowering.in_nodes()
    else:
        entries = DIFFERENTIABLE if setting.training else BARE
        # Steps of generation gain more from autocast's own cache of weights than from one launch.
        casts_all = not setting.training and setting.batch * setting.queries > DECODE_QUERIES
        calls = [call for _, _, call in lowering.expand(entries, casts_all)]
    return assemble(calls, plan.result, len(arguments), list(members), not setting.training)
