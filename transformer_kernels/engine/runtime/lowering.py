"""Turns a plan into a program: on `tk.functional`, or on straight calls of the kernels."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.checks import DECODE_QUERIES
from ...functional.norm import autocast_widens
from ...reference.dropout import draw_seeds
from ..ir import steps
from ..ir.plan import INPUT, Argument, Builder, Call, Constant, Member, Plan, Step, Value, in_order
from ..kernels.choice import cast_kernel, kernel_for
from ..kernels.site import BARE, DIFFERENTIABLE, Kernel, OpFunctions, Row, Setting, Site
from ..kernels.static_cache import RotaryIntoCache, with_cache_writes
from ..passes.backward import folded
from ..passes.packing import Move, PackedMasks
from .autocast import cast_all
from .node import Node
from .program import Program, assemble

# For each op that autocast narrows: how many of its first inputs.
_NARROWED = {
    steps.Linear: 3,
    steps.Qkv: 7,
    steps.AddProduct: 3,
    steps.FeedForward: 7,
    steps.Attend: 3,
}
_VIEWS = (steps.Sections, steps.Cast, steps.SplitHeads, steps.MergeHeads)


def general_program(plan: Plan, arguments: int, members: Sequence[Any]) -> Program:
    """It takes any operands, and is what `torch.compile` traces."""
    return assemble([Call(*step) for step in plan.steps], plan.result, arguments, members)


def _row(
    step: Step,
    kernel: Kernel,
    inputs: Sequence[Value],
    outputs: Sequence[int],
    site: Site | None = None,
) -> Row:
    call = Call(kernel.run, (*inputs, *map(Constant, kernel.constants)), tuple(outputs))
    return Row(step, kernel, call, site)


class _Lowering:
    def __init__(self, plan: Plan, setting: Setting, given: dict[Value, Any]) -> None:
        self._plan, self._setting, self._input = plan, setting, given[INPUT]
        self.dtypes: dict[Value, torch.dtype | None] = {
            key: x.dtype for key, x in given.items() if isinstance(x, Tensor)
        }
        self._reads = Counter([plan.result, *(x for step in plan.steps for x in step.inputs)])
        self._sources: dict[Value, Value] = {}  # what each of autocast's casts is of
        # Packed, the layer's input is the result of a step.
        packs = [step for step in plan.steps_of(Move) if step.inputs[0] == INPUT]
        self._inputs: list[Value] = [INPUT, *(step.outputs[0] for step in packs)]
        for step in plan.steps:
            self.dtypes |= zip(step.outputs, self._result_dtypes(step), strict=False)

    def _operand_dtypes(self, step: Step) -> list[torch.dtype | None]:
        dtypes = [self.dtypes.get(x) for x in step.inputs]
        for index in range(_NARROWED.get(type(step.op), 0) if self._setting.autocast else 0):
            dtypes[index] = dtypes[index] and self._setting.autocast
        return dtypes

    def _result_dtypes(self, step: Step) -> Sequence[torch.dtype | None]:
        op, dtypes = step.op, self._operand_dtypes(step)
        if isinstance(op, (steps.Add, steps.Norm, steps.FeedForward)):
            terms = (dtypes[0], dtypes[7 if isinstance(op, steps.FeedForward) else 1])
            total = functools.reduce(torch.promote_types, filter(None, terms))
            if isinstance(op, steps.Norm) and self._is_only_narrowed(step.outputs[0]):
                return self._setting.autocast, total
            widens = isinstance(op, steps.Norm) and self._widens(op)
            return torch.float32 if widens else total, total
        if isinstance(op, (steps.Masks, PackedMasks)):
            return [dtypes[1] or (None if dtypes[0] == torch.bool else dtypes[0])]
        if isinstance(op, RotaryIntoCache):
            return dtypes[2], dtypes[3], dtypes[1]
        if isinstance(op, steps.UpdateCache):
            return dtypes[1:3]
        if isinstance(op, steps.ReadCache):
            return [self._input.dtype] * 2
        return [getattr(op, "dtype", None) or next(iter(dtypes), None)] * op.results

    def _widens(self, op: steps.Norm) -> bool:
        return autocast_widens(self._input, op.rms) and not op.spelled_out

    def _narrowed_reads(self) -> list[Value]:
        all_steps = self._plan.steps if self._setting.autocast else ()
        return [x for step in all_steps for x in step.inputs[: _NARROWED.get(type(step.op), 0)]]

    def _is_only_narrowed(self, x: Value) -> bool:
        """Then the step that makes it can round it, and no cast is needed."""
        return 0 < self._narrowed_reads().count(x) == self._reads[x]

    def _sites(self, entries: OpFunctions, triples: Sequence[Sequence[Value]]) -> list[Site]:
        fresh = {
            x
            for step in self._plan.steps
            if isinstance(step.op, (steps.Linear, steps.Qkv))
            for x in step.outputs
        }
        fresh |= {
            step.outputs[1]
            for step in self._plan.steps_of(steps.Norm)
            if step.inputs[1] is not None
        }
        spent = set() if self._setting.training else {x for x in fresh if self._reads[x] == 1}
        return [
            Site(
                setting=self._setting,
                entries=entries,
                dtypes=self._operand_dtypes(step),
                needs=[x is not None for x in step.inputs],
                read_results=[x in self._reads for x in step.outputs],
                result_dtype=self.dtypes.get(step.outputs[0]),
                width=self._input.shape[-1],
                is_last_reader=[x in spent for x in step.inputs],
                has_adjacent_weights=isinstance(step.op, steps.Qkv)
                and step.inputs[1::2] in triples,
            )
            for step in self._plan.steps
        ]

    def _early_casts(self) -> tuple[list[Value], list[tuple[Value, ...]]]:
        """The float32 weights that autocast narrows, and the input if it narrows that.

        The list starts with the triples that are to lie end to end, which it also returns.
        """
        known: set[Value] = {x for x in self.dtypes if isinstance(x, Member)}
        for step in self._plan.steps:
            if step.inputs and all(x in known for x in step.inputs):
                known.update(step.outputs)  # a transposed weight, or a part of one
        known.update(self._inputs)
        early = [
            x for x in self._narrowed_reads() if x in known and self.dtypes[x] == torch.float32
        ]
        triples: list[tuple[Value, ...]] = []
        for step in self._plan.steps_of(steps.Qkv):
            own = [x for x in (step.inputs[1::2], step.inputs[2::2]) if x != (None,) * 3]
            triples += own if all(early.count(x) == 1 for triple in own for x in triple) else []
        return list(dict.fromkeys([*(x for triple in triples for x in triple), *early])), triples

    def expand(self, entries: OpFunctions, casts_all: bool) -> list[Row]:
        """The plan's steps, with autocast's casts before them and one draw of all their seeds."""
        builder, rows = Builder(self._plan.steps), []
        early, triples = self._early_casts() if casts_all else ([], [])
        sites = zip(self._plan.steps, self._sites(entries, triples), strict=True)
        chosen = [(step, kernel_for(step.op, site), site) for step, site in sites]
        seeded = [step for step, kernel, _ in chosen if kernel.takes_seed and step.op.dropout_p]
        seeds = builder.new_values(len(seeded))
        if seeds:
            draw = functools.partial(draw_seeds, len(seeds), self._setting.device)
            run = draw if len(seeds) > 1 else lambda: draw()[0]
            rows.append(_row(Step(steps.Op(), (), seeds), Kernel(run), (), seeds))
        casts: dict[Value, int] = {}
        if len(early) > 1:
            narrow = builder.new_values(len(early))
            casts |= zip(early, narrow, strict=True)
            self.dtypes |= dict.fromkeys(narrow, self._setting.autocast)
            # The steps that make those values have to come first.
            first = in_order(self._plan.steps, early, with_effects=False)
            rows += [_row(x, k, x.inputs, x.outputs, site) for x, k, site in chosen if x in first]
            chosen = [x for x in chosen if x[0] not in first]
            run = functools.partial(cast_all, self._setting.autocast, len(triples))
            rows.append(_row(Step(steps.Op(), (), narrow), Kernel(run), early, narrow))
        for step, kernel, site in chosen:
            inputs = list(step.inputs)
            for index, (x, dtype) in enumerate(zip(step.inputs, site.dtypes, strict=True)):
                from_cache = (
                    isinstance(step.op, steps.Attend) and step.op.cached and index in (1, 2)
                )
                differs = dtype != self.dtypes.get(x) or (from_cache and self._setting.autocast)
                if dtype is None or not differs or (index and kernel.on_torch and not casts_all):
                    continue
                if x not in casts:
                    casts[x] = builder.add(steps.Cast(dtype), x)
                    self.dtypes[casts[x]] = dtype
                    rows.append(_row(builder.steps[-1], cast_kernel(dtype), (x,), (casts[x],)))
                inputs[index] = casts[x]
            if kernel.takes_seed:
                inputs.append(seeds[seeded.index(step)] if step in seeded else None)
            outputs = (*step.outputs, *builder.new_values(kernel.extras))
            rows.append(_row(step, kernel, inputs, outputs, site))
        self._sources = {narrow: x for x, narrow in casts.items()}
        return rows

    def in_nodes(self) -> list[Call]:
        """Each run of steps whose gradients are written out becomes one autograd node."""
        outer = self.expand(DIFFERENTIABLE, casts_all=True)
        bare = self.expand(BARE, casts_all=True)
        masks = (steps.Masks, PackedMasks)
        bands = [row.step.outputs[-1] for row in bare if isinstance(row.step.op, masks)]
        inputs = set(self._inputs)  # which a node may save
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
                rows = folded(rows, outputs, self._plan, self._sources, self.dtypes)
                node = Node(rows, again, outputs, self.dtypes, bands)
                calls.append(Call(node, node.inputs, outputs))
            calls.extend(outer[index].call for index in run[end:])
            run.clear()

        for index, (step, kernel, call, *_) in enumerate(bare):
            has_tokens = isinstance(step.op, (steps.Linear, steps.Qkv)) or tokens.intersection(
                call.inputs
            )
            if has_tokens and kernel.backward is not None:
                run.append(index)
            else:
                if {x for other in run for x in bare[other].call.outputs}.intersection(call.inputs):
                    end_run(bare[index:])
                calls.append(outer[index].call)
            tokens.update(
                [x for x in call.outputs if has_tokens and self._sources.get(x, INPUT) in tokens]
            )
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
        for step, kernel, call, *_ in rows[start:end]:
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
    plan = plan if setting.training else with_cache_writes(plan, given)
    lowering = _Lowering(plan, setting, given)
    if setting.training and trains_all:
        calls = lowering.in_nodes()
    else:
        entries = DIFFERENTIABLE if setting.training else BARE
        # Steps of generation gain more from autocast's own cache of weights than from one launch.
        casts_all = not setting.training and setting.batch * setting.queries > DECODE_QUERIES
        calls = [row.call for row in lowering.expand(entries, casts_all)]
    return assemble(calls, plan.result, len(arguments), list(members), not setting.training)
