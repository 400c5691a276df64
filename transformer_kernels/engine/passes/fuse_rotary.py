"""Finds `x * cos + cat(-x2, x1) * sin` among a plan's steps, and makes it one for query and key."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..ir.plan import Argument, Step, Value
from ..ir.steps import (
    Add,
    Attend,
    Cast,
    Collect,
    Columns,
    MergeHeads,
    Multiply,
    Norm,
    Op,
    Rotary,
    SplitHeads,
    Torch,
)
from .flow import Flow


@dataclass(frozen=True)
class _Turn(Op):
    """What the first rules find: the rotation of one operand. It ends as a `Rotary`."""

    input_names = ("x", "cos", "sin")

    dim: int
    width: int


class _Span(NamedTuple):
    whole: Value
    start: int
    size: int
    width: int  # of the whole


def _span(flow: Flow, x: Value) -> _Span | None:
    step = flow.made_by(x, Columns)
    return _Span(step.inputs.x, step.op.start, step.op.count, step.op.width) if step else None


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
    return (split.inputs.x, True) if split is not None and split.op.heads == 1 else (x, False)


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
    fits = is_whole or _span(flow, x) == span
    if not fits or widths != {span.size} or dtypes[cos] != dtypes[sin]:
        return None
    add, dtype = flow.builder.add, products[0].op.dtype
    if dtypes[x] != dtype:
        x = add(Cast(dtype), x)
        dtypes[x] = dtype
    op = _Turn(dim=span.size, width=span.size)
    if has_heads:
        return Step(op, (x, cos, sin), step.outputs)
    out = add(op, add(SplitHeads(1, span.size), x), cos, sin)
    dtypes[out] = dtype
    return Step(MergeHeads(1), (out,), step.outputs)


def _uncast(flow: Flow, x: Value) -> Value:
    """The kernel computes in float32 whatever it is given."""
    cast = flow.only(x, Cast)
    return cast.inputs.x if cast is not None and cast.op.dtype == torch.float32 else x


def _part_of_heads(flow: Flow, step: Step) -> Step | None:
    """`cat(rotary(x[..., :width]), x[..., width:])`."""
    parts = _joined(flow, step)
    rotary = flow.only(parts[0], _Turn) if len(parts) == 2 else None
    if rotary is None:
        return None
    x = _uncast(flow, rotary.inputs.x)
    first, rest = _span(flow, x), _span(flow, parts[1])
    if not (first and rest and (rest.whole, rest.start) == (first.whole, first.start + first.size)):
        return None
    head, dim = first.whole, first.size + rest.size
    if dim < first.width:
        head = flow.builder.add(Columns(first.start, dim, first.width), head)
    flow.facts.dtypes[head] = flow.facts.dtypes[x]
    head = head if x == rotary.inputs.x else flow.builder.add(Cast(torch.float32), head)
    return Step(_Turn(dim, rotary.op.width), rotary.inputs.replace(x=head), step.outputs)


def _between_casts(flow: Flow, step: Step) -> Step | None:
    rotary = flow.only(step.inputs.x, _Turn) if isinstance(step.op, Cast) else None
    x = rotary and _uncast(flow, rotary.inputs.x)
    if rotary is None or flow.facts.dtypes.get(x) != step.op.dtype:
        return None
    return Step(rotary.op, rotary.inputs.replace(x=x), step.outputs)


def _only_attention_reads(flow: Flow, x: Value) -> bool:
    return all(
        isinstance(step.op, Attend)
        or (isinstance(step.op, MergeHeads) and _only_attention_reads(flow, step.outputs.out))
        for step in flow.readers(x)
    )


class _Operand(NamedTuple):
    heads: Value
    weight: Value
    op: Rotary
    dtype: torch.dtype | None  # of `heads`


def _operand(flow: Flow, turn: Step, narrows: bool) -> _Operand:
    """What is turned, from before its casts and its own RMSNorm."""
    facts, x = flow.facts, _uncast(flow, turn.inputs.x)
    result = facts.autocast if narrows else facts.dtypes.get(turn.outputs.out)
    weight, settings = None, (0.0, 0.0, False)
    # A lone head gets its axis only after its casts and its norm.
    split = flow.only(x, SplitHeads)
    lone = split if split is not None and split.op.heads == 1 else None
    x = x if lone is None else _uncast(flow, lone.inputs.x)
    # A float32 weight is still a step of its own after a 16-bit norm.
    weighting = flow.only(x, Multiply)
    is_late = weighting is not None and weighting.inputs.factor in facts.vectors
    norm = flow.only(weighting.inputs.x if weighting and is_late else x, Norm)
    if norm is not None and norm.op.rms and (norm.op.spelled_out or not facts.autocast):
        is_plain = norm.inputs.residual is norm.inputs.bias is None and norm.op.width == turn.op.dim
        if is_plain and (norm.inputs.weight is None) == is_late:
            x = norm.inputs.x
            weight = weighting.inputs.factor if weighting and is_late else norm.inputs.weight
            settings = (norm.op.eps, norm.op.weight_offset, norm.op.round_first or is_late)
    dtype = facts.dtypes.get(x)
    op = Rotary(turn.op.dim, turn.op.width, None if result == dtype else result, *settings)
    return _Operand(x if lone is None else flow.builder.add(lone.op, x), weight, op, dtype)


def _as_rotary(flow: Flow) -> None:
    """The query's and the key's become one step if they are alike."""
    turns = [step for step in flow.steps if isinstance(step.op, _Turn)]
    # Under autocast the tables widen the results. Attention narrows them again, and a cache not.
    narrows = bool(flow.facts.autocast) and all(
        _only_attention_reads(flow, x.outputs.out) for x in turns
    )
    operands = [_operand(flow, turn, narrows) for turn in turns]
    found: dict[int, Step] = {}
    for turn, x in zip(turns, operands, strict=True):
        inputs: tuple[Value, ...] = (x.heads, None, turn.inputs.cos, turn.inputs.sin, x.weight)
        found[id(turn)] = Step(x.op, inputs, (*turn.outputs, *flow.builder.new_values(1)))
    tables = {(turn.inputs.cos, turn.inputs.sin) for turn in turns}
    if len(turns) == 2 and len(tables) == 1:
        # The key is the one that a cache or attention takes second.
        pairs = sorted(
            zip(turns, operands, strict=True), key=lambda x: _is_key(flow, x[0].outputs.out)
        )
        (of_query, query), (of_key, key) = pairs
        alike = (query.op, query.dtype) == (key.op, key.dtype)
        if alike and not flow.depends_on(turns[1].inputs.x, turns[0]):
            inputs = (query.heads, key.heads, *tables.pop(), query.weight, key.weight)
            found = dict.fromkeys(found, Step(query.op, inputs, of_query.outputs + of_key.outputs))
    flow.settle([found.get(id(step), step) for step in flow.steps])


def _is_key(flow: Flow, x: Value) -> bool:
    return any(
        _is_key(flow, step.outputs.out)
        if isinstance(step.op, MergeHeads)
        else getattr(step.inputs, "key", None) == x
        for step in flow.readers(x)
    )


def fuse_rotary(flow: Flow) -> None:
    flow.apply(_whole_heads, _between_casts, _part_of_heads)
    _as_rotary(flow)
