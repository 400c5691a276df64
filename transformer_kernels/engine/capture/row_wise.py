"""Reads the calls that treat each token alone. Those that no rule knows stay calls of torch's."""

import functools
from typing import Any

import torch

from ..ir import layouts, steps
from ..ir.plan import Constant, Value
from ..passes.flow import Facts
from . import spellings
from .dummy import Unfit, as_product
from .layout import Tokens
from .names import ALONG_AN_AXIS, CASTS, ELEMENTWISE, LAST_AXIS_BY_DEFAULT, LAYOUTS
from .recorder import Node


def parse(parser: Any, node: Node) -> Tokens:
    emitter, dtype = parser.emitter, node.value.dtype
    # A router's arithmetic stays as it is written, so that it chooses the same experts.
    if node not in parser.routing and (spelled := spellings.norm(node)) and not spelled.weight:
        x = parser.operand(spelled.input)
        is_cast = spelled.input.value.dtype == dtype
        value = x.value if is_cast else emitter.add(steps.Cast(dtype), x.value)
        op = steps.Norm(x.dim, spelled.eps, spelled.rms, spelled_out=True)
        return x.like(emitter.add(op, value, None, None, None, at=node)[0])
    if node not in parser.routing and (found := spellings.activation(node)):
        x = parser.operand(found[0])
        # CUDA's autocast widens an activation that is spelled with `pow`, and not our step.
        widens = found[0].value.dtype != dtype and not _only_products_read(parser, node)
        value = emitter.add(steps.Cast(dtype), x.value) if widens else x.value
        return x.like(emitter.add(steps.Activate(found[1]), value, at=node))
    if node.name in CASTS:
        x = parser.operand(node.args[0], repeats=True)
        return x.like(emitter.view(steps.Cast(dtype), x.value))
    if node.name == "dropout":
        x = parser.operand(node.args[0])
        return x.like(emitter.add(steps.Dropout(node.kwargs["p"]), x.value, at=node))
    has_two = node.name in ("min", "max") and sum(1 for _ in node.inputs()) == 2
    if node.name in ALONG_AN_AXIS and not has_two:
        return _along_features(parser, node)
    assert node.name in ELEMENTWISE
    widest, values = _operands(parser, node, list(node.inputs()), node.value.shape[:-1])
    return widest.like(_elementwise(parser, node, values, widest), node.value.shape[-1])


def _only_products_read(parser: Any, node: Node) -> bool:
    """Perhaps after a gate or dropout. Under autocast they narrow it, whatever its dtype."""
    readers = [x for x in parser.nodes if node in x.inputs()]
    return bool(readers) and all(
        as_product(x.name, x.args, x.kwargs)
        or (x.name in (*LAYOUTS, "mul", "dropout") and _only_products_read(parser, x))
        for x in readers
    )


def _operands(
    parser: Any, node: Node, inputs: list[Node], rows: torch.Size
) -> tuple[Tokens, dict[Node, Value]]:
    """The one with the most heads, and the value of each, such that they broadcast as recorded."""
    operands = {x: parser.operand(x, repeats=True) for x in inputs if x.has_tokens}
    widest = max(operands.values(), key=lambda x: x.heads)
    fits = widest.rows.shape == rows and widest.is_whole()
    for x in operands.values() if fits else ():
        fits = fits and x.space == widest.space and bool((x.token == widest.token).all())
        fits = fits and (x.heads == 1 or (x.heads == widest.heads and x.rows.equal(widest.rows)))
    if not fits:
        raise Unfit(f"its {node.name} works across tokens")
    values = {}
    for x in inputs:
        if x.has_tokens:
            value, heads, dim = operands[x].value, operands[x].heads, operands[x].dim
        elif x.ndim <= 1 and x.value.shape == x.resized.value.shape:
            values[x] = parser.side(x, x.resized)
            continue
        else:
            value, heads, dim = _aligned(parser, node, x, widest)
        if heads < widest.heads:
            value = parser.emitter.view(steps.SplitHeads(1, dim), value)
        values[x] = value
    return widest, values


def _aligned(parser: Any, node: Node, side: Node, x: Tokens) -> tuple[Value, int, int]:
    """A tensor that is not computed from tokens in their layout, with its heads and its width."""
    shape, leading = side.value.shape, parser.input.value.shape[:-1]
    # The rows that one step along each of the tokens' axes passes, and the count of such steps.
    targets: list[Any] = [
        (x.heads * leading[at + 1 :].numel(), size) for at, size in enumerate(leading)
    ]
    targets = targets if x.space == "input" and x.count == leading.numel() else [None] * 2
    targets.append((1, x.heads))
    axes: list[int | None] = [*[None] * len(targets), -1]
    for axis in (at for at in range(-side.ndim, -1) if shape[at] > 1):
        moves = [(int(move), shape[axis]) for move in x.rows.diff(dim=axis + 1).unique()]
        if len(moves) != 1 or moves[0] not in targets:
            raise Unfit(f"its {node.name} works across tokens")
        axes[targets.index(moves[0])] = axis
    op = layouts.Align(tuple(axes))
    if shape[-1] != side.resized.value.shape[-1] or (op.is_positional and len(leading) > 2):
        raise Unfit(f"its {node.name} works across tokens")
    value = parser.emitter.view(op, parser.side(side, side.resized))
    heads = 1 if axes[-2] is None else x.heads
    parser.facts.dtypes[value], parser.facts.widths[value] = side.value.dtype, shape[-1]
    if heads == 1 and (axes[-3] is not None or leading[-1] == 1):
        parser.facts.tables.add(value)
    return parser.emitter.with_heads(value, heads, shape[-1]), heads, shape[-1]


def _elementwise(parser: Any, node: Node, values: dict[Node, Value], widest: Tokens) -> Value:
    add = parser.emitter.add
    if len(node.args) == 2 and not node.kwargs:
        args = parser.arguments(node, values)
        if node.name == "mul":
            is_first = isinstance(node.args[0], Node) and node.args[0].has_tokens
            (x, factor), second = args if is_first else args[::-1], node.args[is_first]
            if isinstance(second, Node) and second.value.shape == (widest.dim,):
                parser.facts.vectors.add(factor)
            return add(steps.Multiply(node.value.dtype), x, factor, at=node)
        is_whole = [
            x in values and x.has_tokens and _has_every_row(parser, x, node) for x in node.args
        ]
        if node.name == "add" and all(is_whole):
            return add(steps.Add(), *args, at=node)
    return parser.call(node, values)


def _has_every_row(parser: Any, x: Node, result: Node) -> bool:
    return x.value.shape == result.value.shape and parser.operand(x, repeats=True).is_whole()


def _along_features(parser: Any, node: Node) -> Tokens:
    emitter, at = parser.emitter, ALONG_AN_AXIS[node.name]
    name = next((x for x in ("dim", "axis") if x in node.kwargs), None)
    default = -1 if node.name in LAST_AXIS_BY_DEFAULT else None
    axis: Any = node.kwargs[name] if name else node.args[at] if node.args[at:] else default
    inputs = list(node.inputs())
    # Even a `cat` of one piece counts, since a longer input may be cut into more, as in CANINE.
    last = inputs[0].ndim - (node.name != "stack")
    if (list(axis) if type(axis) in (tuple, list) else [axis]) not in ([-1], [last]):
        raise Unfit(f"its {node.name} works across tokens")
    if node.name == "cat":  # a rotary that covers the whole head appends no features
        inputs = [x for x in inputs if x.value.numel()]
        if len(inputs) == 1 and inputs[0].value.dtype == node.value.dtype:
            return parser.operand(inputs[0])
    rows = inputs[0].value.shape[:-1]
    if not all(x.has_tokens and x.value.shape[:-1] == rows for x in inputs):
        raise Unfit(f"its {node.name} works across tokens")
    widest, values = _operands(parser, node, inputs, rows)
    for x in values:
        if not parser.operand(x, repeats=True).is_whole():  # one head stands for all
            values[x] = emitter.view(layouts.RepeatHead(widest.heads), values[x])
    if node.name == "stack":
        value = emitter.add(layouts.Interleave(), *map(values.__getitem__, inputs), at=node)
        return widest.like(value, node.value.shape[-2:].numel())
    if node.name == "cat":
        parts = emitter.add(steps.Collect(tuple), *map(values.__getitem__, inputs))
        op = steps.Torch(torch.cat, dtype=node.value.dtype)
        return widest.like(emitter.add(op, parts, Constant(-1), at=node), node.value.shape[-1])
    # The plan's tokens may have more axes or fewer, and the features are the last in both.
    changed = {name: -1} if name else {at: -1} if node.args[at:] else {}
    value = parser.call(node, values, changed)
    if node.ndim == len(rows):
        return widest.like(emitter.view(steps.Torch("unsqueeze"), value, -1), 1)
    return widest.like(value, node.value.shape[-1])


def complex_product(parser: Any, node: Node) -> Tokens:
    """`view_as_real(view_as_complex(x) * table)`, in real numbers, as other rotations are."""
    match node.args[0]:
        case Node(name="mul", args=(Node(name="view_as_complex", args=(pairs,)), Node() as table)):
            x = parser.operand(pairs, last_axes=2)
        case _:
            raise Unfit("it computes with complex numbers")
    emitter, dtype, half = parser.emitter, node.value.dtype, x.dim // 2
    if table.has_tokens:
        found = parser.operand(table, repeats=True)
        fits = found.heads == 1 and found.space == x.space and (found.token == x.token).all()
        value, width = found.value, found.dim if fits else None
    else:
        value, heads, width = _aligned(parser, node, table, x)
        width = width if heads == 1 else None
    if width != half or not table.value.is_complex() or table.value.real.dtype != dtype:
        raise Unfit("it computes with complex numbers")
    cos, sin = (
        emitter.view(steps.Torch(part, dtype=dtype), value) for part in (torch.real, torch.imag)
    )
    for part in (cos, sin):
        parser.facts.dtypes[part], parser.facts.widths[part] = dtype, half
        parser.facts.tables.update([part] if value in parser.facts.tables else [])
    if x.heads > 1:
        cos, sin = (emitter.view(steps.SplitHeads(1, half), part) for part in (cos, sin))
    add = functools.partial(emitter.add, at=node)
    return x.like(turn_pairs(add, parser.facts, x.value, cos, sin, dtype, half))


def turn_pairs(
    add: Any, facts: Facts, x: Value, cos: Value, sin: Value, dtype: torch.dtype, pairs: int
) -> Value:
    """The steps of a complex product, where `x` has real and imaginary parts side by side."""
    real, imaginary = (add(layouts.Every(at, 2), x) for at in range(2))
    for part in (real, imaginary):
        facts.dtypes[part], facts.widths[part] = dtype, pairs
    times = functools.partial(add, steps.Multiply(dtype))
    parts = (
        add(steps.Torch("sub", dtype=dtype), times(real, cos), times(imaginary, sin)),
        add(steps.Add(), times(imaginary, cos), times(real, sin)),
    )
    return add(layouts.Interleave(), *parts)
