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
from ..ir.plan import INPUT, Argument, Builder, Call, Member, Named, Plan, Step, Value, in_order
from ..kernels.choice import cast_kernel, kernel_for
from ..kernels.site import BARE, DIFFERENTIABLE, Kernel, Row, Setting, Site, general_kernel, row_of
from ..passes.backward import folded
from ..passes.packing import Move, PackedMasks
from .autocast import cast_all
from .node import AutogradNode
from .program import Program, assemble

_PROJECTIONS = (steps.Linear, steps.Qkv)
_WEIGHTS, _BIASES = ("w_query", "w_key", "w_value"), ("b_query", "b_key", "b_value")
_VIEWS = (steps.Sections, steps.Cast, steps.SplitHeads, steps.MergeHeads)


def general_program(plan: Plan, arguments: int, members: Sequence[Any]) -> Program:
    """It takes any operands, and is what `torch.compile` traces."""
    calls = [row_of(step, general_kernel(step.op)).call for step in plan.steps]
    return assemble(calls, plan.result, arguments, members)


class _Lowering:
    def __init__(self, plan: Plan, setting: Setting, given: dict[Value, Any]) -> None:
        self._plan, self._setting, self._input = plan, setting, given[INPUT]
        self.dtypes: dict[Value, torch.dtype | None] = {
            key: x.dtype for key, x in given.items() if isinstance(x, Tensor)
        }
        self._reads = Counter([plan.result, *(x for step in plan.steps for x in step.inputs)])
        self._sources: dict[Value, Value] = {}  # what each of autocast's casts is of
        # Packed, the layer's input is the result of a step.
        packs = [step for step in plan.steps_of(Move) if step.inputs.x == INPUT]
        self._inputs: list[Value] = [INPUT, *(step.outputs.out for step in packs)]
        narrowing = plan.steps if setting.autocast else ()
        self._narrowed = [x for op, inputs, _ in narrowing for x in inputs.pick(*op.narrowed)]
        fresh = [x for step in plan.steps_of(_PROJECTIONS) for x in step.outputs]
        norms = plan.steps_of(steps.Norm)
        fresh += [step.outputs.total for step in norms if step.inputs.residual is not None]
        self._spent = {x for x in fresh if self._reads[x] == 1 and not setting.training}
        for step in plan.steps:
            self.dtypes |= zip(step.outputs, self._result_dtypes(step), strict=False)

    def _operand_dtypes(self, step: Step) -> Named:
        dtypes, autocast = step.inputs.map(self.dtypes.get), self._setting.autocast
        narrowed = [name for name in step.op.narrowed if autocast and getattr(dtypes, name)]
        return dtypes.replace(**dict.fromkeys(narrowed, autocast))

    def _result_dtypes(self, step: Step) -> Sequence[torch.dtype | None]:
        op, dtypes, out = step.op, self._operand_dtypes(step), step.outputs[0]
        if isinstance(op, (steps.Add, steps.Norm, steps.FeedForward)):
            terms = dtypes if isinstance(op, steps.Add) else (dtypes.x, dtypes.residual)
            total = functools.reduce(torch.promote_types, filter(None, terms))
            if not isinstance(op, steps.Norm):
                return [total]
            if 0 < self._narrowed.count(out) == self._reads[out]:  # so it needs no cast
                return self._setting.autocast, total
            widens = autocast_widens(self._input, op.rms) and not op.spelled_out
            return torch.float32 if widens else total, total
        if isinstance(op, (steps.Masks, PackedMasks)):
            return [dtypes.bias or (None if dtypes.mask == torch.bool else dtypes.mask)]
        if isinstance(op, steps.UpdateCache):
            return dtypes.key, dtypes.value
        if isinstance(op, steps.Attend):
            return [dtypes.value or dtypes.query]  # that of a cache's contents is not known
        return [getattr(op, "dtype", None) or next(iter(dtypes), None)] * op.results

    def _site(self, step: Step, entries: Any, triples: Sequence[Sequence[Value]]) -> Site:
        op, inputs, outputs = step
        # One product for all three may sum in another order than the three of a training pass.
        may_join = isinstance(op, steps.Qkv) and not self._plan.has_adapters
        return Site(
            setting=self._setting,
            entries=entries,
            dtypes=self._operand_dtypes(step),
            result_dtype=self.dtypes.get(outputs[0]),
            width=self._input.shape[-1],
            unread=[name for name in outputs.names if getattr(outputs, name) not in self._reads],
            spent=[name for name in inputs.names if getattr(inputs, name) in self._spent],
            needs=inputs.map(lambda x: x is not None),
            has_adjacent_weights=may_join and inputs.pick(*_WEIGHTS) in triples,
        )

    def _early_casts(self) -> tuple[list[Value], list[tuple[Value, ...]]]:
        """The float32 weights that autocast narrows, and the input if it narrows that.

        The list starts with the triples that are to lie end to end, which it also returns.
        """
        known: set[Value] = {x for x in self.dtypes if isinstance(x, Member)}
        for step in self._plan.steps:
            if step.inputs and all(x in known for x in step.inputs):
                known.update(step.outputs)  # a transposed weight, or a part of one
        known.update(self._inputs)
        early = [x for x in self._narrowed if x in known and self.dtypes[x] == torch.float32]
        triples: list[tuple[Value, ...]] = []
        for step in self._plan.steps_of(steps.Qkv):
            both = (step.inputs.pick(*_WEIGHTS), step.inputs.pick(*_BIASES))
            own = [triple for triple in both if triple != (None,) * 3]
            triples += own if all(early.count(x) == 1 for triple in own for x in triple) else []
        return list(dict.fromkeys([*(x for triple in triples for x in triple), *early])), triples

    def _inputs_to_cast(self, step: Step, autocast_casts_weights: bool) -> list[str]:
        names, autocast = step.op.narrowed if self._setting.autocast else (), self._setting.autocast
        dtypes = step.inputs.map(self.dtypes.get)
        if getattr(step.op, "cached", False):  # a cache may hold any dtype
            dtypes = dtypes.replace(key=torch.float32, value=torch.float32)
        names = names[:1] if autocast_casts_weights else names
        return [name for name in names if getattr(dtypes, name) not in (None, autocast)]

    def expand(self, entries: Any, casts_all: bool) -> list[Row]:
        """The plan's steps, with autocast's casts before them and one draw of all their seeds."""
        builder, rows = Builder(self._plan.steps), []
        early, triples = self._early_casts() if casts_all else ([], [])
        sites = [(step, self._site(step, entries, triples)) for step in self._plan.steps]
        chosen = [(step, kernel_for(step.op, site), site) for step, site in sites]
        seeded = [step for step, kernel, _ in chosen if kernel.takes_seed and step.op.dropout_p]
        seeds = builder.new_values(len(seeded))
        if seeds:
            draw = functools.partial(draw_seeds, len(seeds), self._setting.device)
            run = draw if len(seeds) > 1 else lambda: draw()[0]
            rows.append(row_of(Step(steps.Op(), (), seeds), Kernel(run)))
        casts: dict[Value, int] = {}
        dtype: Any = self._setting.autocast
        if len(early) > 1:
            narrow = builder.new_values(len(early))
            casts |= zip(early, narrow, strict=True)
            self.dtypes |= dict.fromkeys(narrow, dtype)
            # The steps that make those values have to come first.
            first = in_order(self._plan.steps, early, with_effects=False)
            rows += [row_of(step, kernel) for step, kernel, _ in chosen if step in first]
            chosen = [x for x in chosen if x[0] not in first]
            run = functools.partial(cast_all, dtype, len(triples))
            rows.append(row_of(Step(steps.Op(), early, narrow), Kernel(run)))
        for step, kernel, site in chosen:
            narrow_inputs = {}
            for name in self._inputs_to_cast(step, kernel.on_torch and not casts_all):
                if (x := getattr(step.inputs, name)) not in casts:
                    casts[x] = builder.add(steps.Cast(dtype), x)
                    self.dtypes[casts[x]] = dtype
                    rows.append(row_of(builder.steps[-1], cast_kernel(dtype)))
                narrow_inputs[name] = casts[x]
            seed = seeds[seeded.index(step)] if step in seeded else None
            cast = step._replace(inputs=step.inputs.replace(**narrow_inputs))
            row = row_of(cast, kernel, seed, builder.new_values(len(kernel.extras)))
            rows.append(row._replace(site=site))
        self._sources = {narrow: x for x, narrow in casts.items()}
        return rows

    def in_nodes(self) -> list[Call]:
        """Each run of steps whose gradients are written out becomes one autograd node."""
        outer = self.expand(DIFFERENTIABLE, casts_all=True)
        bare = self.expand(BARE, casts_all=True)
        bands = [step.outputs.band for step in self._plan.steps_of((steps.Masks, PackedMasks))]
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
                node = AutogradNode(rows, again, outputs, self.dtypes, [*bands, *self._plan.rates])
                calls.append(Call(node, node.inputs, outputs))
            calls.extend(outer[index].call for index in run[end:])
            run.clear()

        for index, (step, kernel, call, *_) in enumerate(bare):
            has_tokens = isinstance(step.op, _PROJECTIONS) or tokens.intersection(call.inputs)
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
        for row in rows[start:end]:
            kept.update(row.call.outputs, row.saves)
            if isinstance(row.step.op, steps.Attend):
                kept.update(row.call.inputs)  # as views, with their heads apart
        if all(x in kept for row in rows[start:end] for x in row.call.inputs if x in tokens):
            return start, end
    return len(rows), len(rows)


@torch.enable_grad()  # so that the stand-ins alone tell the routes whether to expect gradients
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
        calls = [row.call for row in lowering.expand(entries, casts_all)]
    return assemble(calls, plan.result, len(arguments), list(members), not setting.training)
