"""Makes a program of a plan's kernels: replays for inference, and autograd nodes for training."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...backends.torch_private import BelowAutograd
from ..ir import cache_steps, layouts, steps
from ..ir.plan import INPUT, Call, Plan, Value
from ..kernels.site import BARE, DIFFERENTIABLE, Row, Setting
from ..passes.backward import folded
from .lowering import MASKS, PROJECTIONS, Lowering, lowering_for
from .node import AutogradNode
from .program import Program, generate
from .replay import as_one

_VIEWS = (
    steps.Sections,
    steps.Cast,
    steps.SplitHeads,
    steps.MergeHeads,
    steps.Torch,
    layouts.InBatch,
)


def _runs(rows: Sequence[Row], belongs: Callable[[Row], bool]) -> Iterator[tuple[bool, list[int]]]:
    """The longest runs of rows that belong. Another row goes first, unless it reads the run."""
    run: list[int] = []
    for index, row in enumerate(rows):
        if belongs(row):
            run.append(index)
            continue
        if {x for other in run for x in rows[other].call.outputs}.intersection(row.call.inputs):
            yield True, run
            run = []
        yield False, [index]
    yield True, run


def _read_outside(run: Sequence[Row], rows: Sequence[Row], plan: Plan) -> tuple[int, ...]:
    """The results of a run of these rows that any of the others reads, or the layer returns."""
    inside = set(map(id, run))
    read = {plan.result, *(x for row in rows if id(row) not in inside for x in row.call.inputs)}
    return tuple(x for row in run for x in row.step.outputs if x in read)


def _in_replays(lowering: Lowering) -> list[Call]:
    """Each run of kernels that look only at layouts becomes one replay."""
    rows, calls = lowering.for_inference(), []
    for is_run, indices in _runs(rows, lambda row: row.kernel.replays):
        run = [rows[index] for index in indices]
        if is_run and len(run) > 1:
            outputs = _read_outside(run, rows, lowering.plan)
            calls.append(as_one([row.call for row in run], outputs, lowering.setting.device))
        else:
            calls += [row.call for row in run]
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


def _frozen_beside_learned(lowering: Lowering) -> set[Value]:
    """The values that only seem to learn, since their step has another result that does.

    All of a node's results require gradients, which a cache would show of a frozen key.
    """
    frozen: set[Value] = set()
    plan, learned = lowering.plan, lowering.learned
    for op, inputs, outputs in plan.steps:
        for at, x in enumerate(outputs):
            read = inputs.replace(**dict.fromkeys(op.unread_by(at)))
            if x in learned and learned.intersection(read) <= frozen:
                frozen.add(x)
    kept = plan.steps_of((cache_steps.UpdateCache, cache_steps.Share))
    return frozen if any(frozen.intersection(step.inputs) for step in kept) else set()


def _in_nodes(lowering: Lowering) -> list[Call]:
    """Each run of steps whose gradients are written out becomes one autograd node."""
    outer, bare = (lowering.expand(entries, casts_all=True) for entries in (DIFFERENTIABLE, BARE))
    plan, sources, learned = lowering.plan, lowering.sources, lowering.learned
    not_tensors = [*(step.outputs.band for step in plan.steps_of(MASKS)), *plan.rates]
    not_tensors += [step.outputs.out for step in plan.steps_of(steps.Unpack)]
    tokens: set[Value] = {INPUT}
    for step, _, call, *_ in bare:
        if isinstance(step.op, PROJECTIONS) or tokens.intersection(call.inputs):
            tokens.update([x for x in call.outputs if sources.get(x, INPUT) in tokens])
    # Any node may save the layer's input if one of the steps would.
    saved = {sources.get(x, x) for y in bare if learned & {*y.call.inputs} for x in y.saves}
    saved.update(step.inputs.x for step in plan.steps_of(steps.BatchNorm))
    costly = tokens if saved.isdisjoint(lowering.inputs) else tokens - {*lowering.inputs}
    frozen = _frozen_beside_learned(lowering)

    def belongs(row: Row) -> bool:
        if any(sources.get(x, x) in frozen for x in row.step.outputs):
            return False
        is_needed = tokens.intersection(row.call.outputs) or type(row.step.op) is steps.Torch
        return bool(is_needed and row.kernel.backward and learned.intersection(row.call.inputs))

    calls: list[Call] = []
    for is_run, run in _runs(bare, belongs):
        # What cannot be in the node runs through autograd, before it or after it.
        start, end = _node_within([bare[index] for index in run], costly) if is_run else (0, 0)
        calls += [outer[index].call for index in run[:start]]
        if rows := [bare[index] for index in run[start:end]]:
            outputs, dtypes = _read_outside(rows, bare, plan), lowering.dtypes
            again = [outer[index].call for index in run[start:end]]
            rows = folded(rows, outputs, plan, sources, dtypes, learned)
            node = AutogradNode(rows, again, outputs, dtypes, not_tensors, lowering.setting.device)
            calls.append(Call(node, node.inputs, outputs))
        calls += [outer[index].call for index in run[end:]]
    return calls


@torch.enable_grad()  # so that the stand-ins alone tell the routes whether to expect gradients
def kernel_program(plan: Plan, setting: Setting, given: dict[Any, Any]) -> Program:
    """It takes operands like those `given`, in their order."""
    lowering = lowering_for(plan, setting, given)
    if setting.training:
        return generate(_in_nodes(lowering), [*given], plan.result)
    return generate(_in_replays(lowering), [*given], plan.result, within=BelowAutograd)
