"""Finds `x * cos + cat(-x2, x1) * sin` among a plan's steps, and makes it one for query and key."""

from typing import NamedTuple

import torch

from .flow import Flow
from .plan import Argument, Step, Value
from .steps import (
    Add,
    Attend,
    Cast,
    Collect,
    Columns,
    MergeHeads,
    Multiply,
    Rotary,
    SplitHeads,
    Torch,
)


class _Span(NamedTuple):
    whole: Value
    start: int
    size: int
    width: int  # of the whole


def _span(flow: Flow, x: Value) -> _Span | None:
    step = flow.made_by(x, Columns)
    return (
        None if step is None else _Span(step.inputs[0], step.op.start, step.op.count, step.op.width)
    )


def _joined(flow: Flow, step: Step | None) -> tuple[Value, ...]:
    """The parts of a concatenation of features."""
    is_cat = step is not None and isinstance(step.op, Torch) and step.op.function is torch.cat
    parts = flow.only(step.inputs[0], Collect) if step and is_cat else None
    return () if parts is None else parts.inputs


def _turned(flow: Flow, x: Value) -> _Span | None:
    """What `x` is the halves of, as `cat(-second, first)`."""
    parts = _joined(flow, flow.only(x, Torch))
    negated = flow.only(parts[0], Torch) if len(parts) == 2 else None
    if negated is None or negated.op.function not in ("neg", "__neg__", torch.neg):
        return None
    first, second = _span(flow, parts[1]), _span(flow, negated.inputs[0])
    if first is None or second != first._replace(start=first.start + first.size):
        return None
    return first._replace(size=2 * first.size)


def _table(flow: Flow, x: Value) -> tuple[Value, bool]:
    """The argument that `x` is, and whether it has been given an axis for the heads."""
    split = flow.made_by(x, SplitHeads)
    return (split.inputs[0], True) if split is not None and split.op.heads == 1 else (x, False)


def _whole_heads(flow: Flow, step: Step) -> Step | None:
    products = [flow.only(x, Multiply) for x in step.inputs] if isinstance(step.op, Add) else [None]
    if products[0] is None or products[1] is None:
        return None
    (x, cos), (turned, sin) = products[0].inputs, products[1].inputs
    (cos, has_heads), (sin, _), span = _table(flow, cos), _table(flow, sin), _turned(flow, turned)
    dtypes = flow.facts.dtypes
    if span is None or not all(isinstance(table, Argument) for table in (cos, sin)):
        return None
    is_whole = x == span.whole and span.size == span.width
    widths = {flow.facts.widths.get(table) for table in (cos, sin)}
    if (
        not (is_whole or _span(flow, x) == span)
        or widths != {span.size}
        or dtypes[cos] != dtypes[sin]
    ):
        return None
    add, dtype = flow.builder.add, products[0].op.dtype
    if dtypes[x] != dtype:
        x = add(Cast(dtype), x)
    op = Rotary(dim=span.size, width=span.size)
    if has_heads:
        return Step(op, (x, None, cos, sin), (*step.outputs, *flow.builder.new_values(1)))
    out = add(op, add(SplitHeads(1, span.size), x), None, cos, sin)[0]
    dtypes[out] = dtype
    return Step(MergeHeads(1), (out,), step.outputs)


def _uncast(flow: Flow, x: Value) -> Value:
    """The kernel computes in float32 whatever it is given."""
    cast = flow.only(x, Cast)
    return cast.inputs[0] if cast is not None and cast.op.dtype == torch.float32 else x


def _part_of_heads(flow: Flow, step: Step) -> Step | None:
    """`cat(rotary(x[..., :width]), x[..., width:])`."""
    parts = _joined(flow, step)
    rotary = flow.only(parts[0], Rotary) if len(parts) == 2 else None
    if rotary is None:
        return None
    x = _uncast(flow, rotary.inputs[0])
    first, rest = _span(flow, x), _span(flow, parts[1])
    if not (first and rest and (rest.whole, rest.start) == (first.whole, first.start + first.size)):
        return None
    head, dim = first.whole, first.size + rest.size
    if dim < first.width:
        head = flow.builder.add(Columns(first.start, dim, first.width), head)
    flow.facts.dtypes[head] = flow.facts.dtypes[x]
    head = head if x == rotary.inputs[0] else flow.builder.add(Cast(torch.float32), head)
    outputs = (*step.outputs, *flow.builder.new_values(1))
    return Step(Rotary(dim, rotary.op.width), (head, *rotary.inputs[1:]), outputs)


def _between_casts(flow: Flow, step: Step) -> Step | None:
    rotary = flow.only(step.inputs[0], Rotary) if isinstance(step.op, Cast) else None
    x = rotary and _uncast(flow, rotary.inputs[0])
    if rotary is None or flow.facts.dtypes.get(x) != step.op.dtype:
        return None
    return Step(rotary.op, (x, *rotary.inputs[1:]), (*step.outputs, *flow.builder.new_values(1)))


def _only_attention_reads(flow: Flow, x: Value) -> bool:
    return all(
        isinstance(step.op, Attend)
        or (isinstance(step.op, MergeHeads) and _only_attention_reads(flow, step.outputs[0]))
        for step in flow.readers(x)
    )


def _pair(flow: Flow) -> None:
    both = [step for step in flow.steps if isinstance(step.op, Rotary)]
    if len(both) != 2 or both[0].op != both[1].op or both[0].inputs[2:] != both[1].inputs[2:]:
        return
    operands, outputs = [step.inputs[0] for step in both], tuple(step.outputs[0] for step in both)
    if (
        flow.depends_on(operands[1], both[0])
        or len({flow.facts.dtypes.get(x) for x in outputs}) > 1
    ):
        return
    # Under autocast the tables widen the results. Attention narrows them again, and a cache not.
    if flow.facts.autocast and all(_only_attention_reads(flow, x) for x in outputs):
        narrow = [_uncast(flow, x) for x in operands]
        if all(flow.facts.dtypes.get(x) == flow.facts.autocast for x in narrow):
            operands = narrow
    paired = Step(both[0].op, (*operands, *both[0].inputs[2:]), outputs)
    flow.settle([paired if step is both[1] else step for step in flow.steps if step is not both[0]])


def fuse_rotary(flow: Flow) -> None:
    for rule in (_whole_heads, _between_casts, _part_of_heads):
        flow.apply(rule)
    _pair(flow)
