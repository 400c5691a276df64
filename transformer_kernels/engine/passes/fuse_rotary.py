"""Finds rotary embedding among a plan's steps, and makes it one step for query and key."""

import dataclasses
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, NamedTuple

import torch

from ..ir.layouts import Every, InBatch, Interleave
from ..ir.plan import Constant, Step, Value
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
    interleaved: bool
    is_lone: bool = False  # its operand is one head, which has no axis of its own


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


def _calls(step: Step | None, name: str) -> bool:
    spellings = (name, f"__{name}__", getattr(torch, name))
    function = getattr(step and step.op, "function", None)
    return step is not None and function in spellings and not step.op.keywords


def _pair(flow: Flow, step: Step | None) -> tuple[tuple[Value, ...], bool]:
    """The two parts that a step joins, and whether it interleaves them."""
    interleaves = step is not None and isinstance(step.op, Interleave)
    parts = tuple(step.inputs) if step and interleaves else _joined(flow, step)
    return parts if len(parts) == 2 else (), interleaves


def _halved(flow: Flow, first: Value, second: Value, interleaved: bool) -> _Span | None:
    """What these are the halves of, or the even and the odd features."""
    if interleaved:
        even, odd = (flow.made_by(x, Every) for x in (first, second))
        if not (even and odd) or (even.op, odd.op, even.inputs) != (
            Every(0, 2),
            Every(1, 2),
            odd.inputs,
        ):
            return None
        width = 2 * flow.facts.widths[first]
        return _span(flow, even.inputs.x) or _Span(even.inputs.x, 0, width, width)
    span = _span(flow, first)
    if span is None or _span(flow, second) != span._replace(start=span.start + span.size):
        return None
    return span._replace(size=2 * span.size)


def _table(flow: Flow, x: Value) -> tuple[Value, bool]:
    """The table that `x` is, and whether it has been given an axis for the heads."""
    split = flow.made_by(x, SplitHeads)
    return (split.inputs.x, True) if split is not None and split.op.heads == 1 else (x, False)


def _tables(flow: Flow, cos: Value, sin: Value, width: int) -> tuple[Value, Value, bool] | None:
    (cos, has_heads), (sin, _), facts = _table(flow, cos), _table(flow, sin), flow.facts
    if facts.rank > 3 or not all(
        x in facts.tables and facts.widths[x] == width for x in (cos, sin)
    ):
        return None
    return (cos, sin, has_heads) if facts.dtypes[cos] == facts.dtypes[sin] else None


def _turn(flow: Flow, step: Step, op: _Turn, x: Value, tables: Any, dtype: torch.dtype) -> Step:
    (cos, sin, has_heads), add, dtypes = tables, flow.builder.add, flow.facts.dtypes
    if dtypes[x] != dtype:
        x = add(Cast(dtype), x)
        dtypes[x] = dtype
    return Step(dataclasses.replace(op, is_lone=not has_heads), (x, cos, sin), step.outputs)


def _with_a_head(flow: Flow, step: Step) -> Step | None:
    if not (isinstance(step.op, _Turn) and step.op.is_lone):
        return None
    add, dtypes = flow.builder.add, flow.facts.dtypes
    out = add(step.op, *step.inputs.replace(x=add(SplitHeads(1, step.op.dim), step.inputs.x)))
    dtypes[out] = dtypes[step.outputs.out]
    return Step(MergeHeads(1), (out,), step.outputs)


def _products(flow: Flow, step: Step | None) -> list[Step]:
    """The two that a sum or a difference is of."""
    found = [flow.only(x, Multiply) for x in step.inputs] if step else []
    return [*filter(None, found)] if len(found) == 2 and all(found) else []


def _whole_heads(flow: Flow, step: Step) -> Step | None:
    """`x * cos + join(-second, first) * sin`, with the terms and their factors in any order."""
    products = _products(flow, step) if isinstance(step.op, Add) else []
    for straight, crossed in permutations(products, 2):
        for (x, cos), (turned, sin) in product(
            *map(permutations, (straight.inputs, crossed.inputs))
        ):
            parts, interleaved = _pair(flow, flow.only(_uncast(flow, turned), (Torch, Interleave)))
            negated = flow.only(parts[0], Torch) if parts else None
            if negated is None or not _calls(negated, "neg"):
                continue
            span = _halved(flow, parts[1], negated.inputs[0], interleaved)
            if span and any(_covers(flow, span, y) for y in (x, _uncast(flow, x))):
                tables = _tables(flow, cos, sin, span.size)
                op = _Turn(span.size, span.size, interleaved)
                return tables and _turn(flow, step, op, x, tables, straight.op.dtype)
    return None


def _covers(flow: Flow, span: _Span, x: Value) -> bool:
    return span in (_span(flow, x), _Span(x, 0, span.width, span.width))


def _signed_products(flow: Flow, x: Value) -> dict[frozenset[Value], tuple[int, Step]]:
    """Of a sum or a difference of two products: by their factors, the sign and the step of each."""
    total, found = flow.only(x, (Add, Torch)), {}
    subtracts = total is not None and isinstance(total.op, Torch)
    for at, step in enumerate(_products(flow, total) if _calls(total, "sub") == subtracts else []):
        sign, factors = -1 if subtracts and at else 1, []
        for factor in step.inputs:
            if (negated := flow.made_by(factor, Torch)) and _calls(negated, "neg"):
                sign, factor = -sign, negated.inputs[0]
            factors.append(factor)
        found[frozenset(factors)] = sign, step._replace(inputs=factors)
    return found


def _by_halves(flow: Flow, step: Step) -> Step | None:
    """`join(first * cos - second * sin, second * cos + first * sin)`, with tables half as wide.

    The terms and their factors may come in any order, and the sines may have the other signs.
    """
    (parts, interleaved), facts = _pair(flow, step), flow.facts
    upper, lower = (_signed_products(flow, x) for x in parts or (None, None))
    readings = []
    for (sign, straight), (turn, crossed) in permutations(upper.values(), 2):
        for (first, cos), (second, sin) in product(
            *map(permutations, (straight.inputs, crossed.inputs))
        ):
            wanted = {frozenset((second, cos)): 1, frozenset((first, sin)): -turn}
            if sign == 1 and wanted == {factors: x[0] for factors, x in lower.items()}:
                readings.append((first, second, cos, sin, turn, straight.op.dtype))
    if not readings:
        return None
    # The formula is the same with the tables for the halves, so what was cut in two is the input.
    first, second, cos, sin, turn, dtype = max(
        readings, key=lambda x: _halved(flow, x[0], x[1], interleaved) is not None
    )
    half = facts.widths.get(first, 0)
    tables = _tables(flow, cos, sin, half)
    if tables is None or (facts.dtypes[first], half) != (
        facts.dtypes[second],
        facts.widths[second],
    ):
        return None
    if turn == 1:
        negated = flow.builder.add(Torch("neg", dtype=facts.dtypes[tables[1]]), tables[1])
        facts.dtypes[negated], tables = facts.dtypes[tables[1]], (tables[0], negated, tables[2])

    def join(*both: Value) -> Value:
        """Once for the query and the key, which can be one step only if they share their tables."""
        if (key := (*both, interleaved)) not in facts.joined:
            add, dtype = flow.builder.add, facts.dtypes[both[0]]
            if interleaved:
                out = add(Interleave(), *both)
            else:
                out = add(Torch(torch.cat, dtype=dtype), add(Collect(tuple), *both), Constant(-1))
            facts.joined[key], facts.dtypes[out] = out, dtype
        return facts.joined[key]

    if (span := _halved(flow, first, second, interleaved)) is None:
        x = join(first, second)
    else:
        columns = Columns(span.start, span.size, span.width)
        x = span.whole if span.size == span.width else flow.builder.add(columns, span.whole)
        facts.dtypes[x] = facts.dtypes[first]
    tables = (join(tables[0], tables[0]), join(tables[1], tables[1]), tables[2])
    return _turn(flow, step, _Turn(2 * half, 2 * half, interleaved), x, tables, dtype)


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
    return Step(
        dataclasses.replace(rotary.op, dim=dim), rotary.inputs.replace(x=head), step.outputs
    )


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
    op = Rotary(
        turn.op.dim,
        turn.op.width,
        None if result == dtype else result,
        *settings,
        turn.op.interleaved,
    )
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
    if len(turns) == 2 and len(tables) == 1 and flow.facts.joins_rotations:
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


def _in_a_batch(flow: Flow, step: Step) -> Step | None:
    """The op takes a batch of sequences, and these tokens are one sequence alone."""
    if not isinstance(step.op, Rotary):
        return None
    add, names = flow.builder.add, ("query", "key", "cos", "sin")
    given = {x: getattr(step.inputs, x) for x in names if getattr(step.inputs, x) is not None}
    inputs = step.inputs.replace(**{name: add(InBatch(True), x) for name, x in given.items()})
    query, key = add(step.op, *inputs)
    if "key" in given:
        flow.builder.steps.append(Step(InBatch(False), [key], [step.outputs.key]))
    return Step(InBatch(False), [query], [step.outputs.query])


def fuse_rotary(flow: Flow) -> None:
    flow.apply(_whole_heads, _by_halves, _between_casts, _part_of_heads, _with_a_head)
    _as_rotary(flow)
    flow.apply(*[_in_a_batch] * (flow.facts.rank == 2))
