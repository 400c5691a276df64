"""Puts rewrites into a graph, so that the nodes around them meet what they met before."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from ..functions import words
from ..ir import graph_steps, steps
from ..ir.parts import part_of
from ..ir.plan import Value
from .graph import (
    has_effects,
    hints_of,
    memory_of,
    name_of,
    set_value,
    tensor_of,
    value_of,
)
from .rewrite import Rewrite

_PERMUTES = words("transpose permute mT movedim swapaxes")
_TAKE_ANY_STRIDES = words("linear matmul")


def laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Dense, with its axes in this order in memory."""
    if order == tuple(range(len(order))):
        return x.contiguous()
    return x.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _exposed(graph: fx.Graph) -> set[int]:
    """The storages that code may still write to, after a kernel has saved them."""
    found: set[int] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            found |= memory_of(node)
        elif has_effects(node):
            found.update(*map(memory_of, node.all_input_nodes))
    return found


def _saved_by_us_alone(rewrite: Rewrite) -> set[Value]:
    """The inputs that its kernel may save for the backward pass where torch's ops would not."""
    op = next((x.op for x in reversed(rewrite.steps) if part_of(x)), None)
    tokens = rewrite.inputs_behind(("x", "query", "key", "value")) - rewrite.weights
    if isinstance(op, (graph_steps.AttendSpelled, graph_steps.Sdpa)):
        learned = (x for x, node in rewrite.inputs.items() if _learns(node))
        return tokens.union(learned)  # attention copies any other mask itself
    if isinstance(op, graph_steps.Loss):
        return tokens | rewrite.inputs_behind(("bias",))
    if isinstance(op, graph_steps.RotaryOfAnyLayout):
        op = op.rotary if rewrite.weights else None
    if isinstance(op, steps.Rotary) or (isinstance(op, steps.Norm) and (op.spelled_out or op.rms)):
        return tokens | rewrite.weights if op.weight_offset else tokens
    # torch's product saves a copy of strided tokens.
    fakes = {x: value_of(rewrite.inputs[x]) for x in tokens}
    return {x for x, fake in fakes.items() if _order_of(fake) != tuple(range(fake.dim()))}


def _learns(node: fx.Node) -> bool:
    return getattr(value_of(node), "requires_grad", False)


def _guard_settings(rewrite: Rewrite) -> None:
    """Has the code compiled again for another value of a symbolic number that a rule has read."""
    replaced = set(rewrite.replaced)
    # An input is followed at one use, and any further use has been folded.
    reused = (x for x in rewrite.inputs.values() if len(replaced.intersection(x.users)) > 1)
    for value in value_of([*replaced, *reused]):
        if isinstance(value, torch.SymFloat):
            float(value)


def _order_of(x: Tensor) -> tuple[int, ...]:
    """Of its axes in memory. One of size 1 has no place there, and stays where it is."""
    sizes, strides = hints_of(x.shape), hints_of(x.stride())
    moving = iter(
        sorted((at for at in range(x.dim()) if sizes[at] != 1), key=lambda at: -strides[at])
    )
    return tuple(at if sizes[at] == 1 else next(moving) for at in range(x.dim()))


class Editor:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._exposed = graph, _exposed(graph)
        self._standing_for: dict[fx.Node, fx.Node] = {}  # new nodes, by the ones they replace
        self._fused: set[fx.Node] = set()
        self._replaced: set[fx.Node] = set()
        self._saved: set[fx.Node] = set()  # the results that their kernel saves

    def _add(self, function: Any, args: Any, value: Any, like: fx.Node) -> fx.Node:
        return set_value(self._graph.call_function(function, tuple(args)), value, like)

    def apply(self, rewrite: Rewrite) -> bool:
        """False if one of its inputs is computed from one of its outputs."""
        inputs = {x: self._standing_for.get(node, node) for x, node in rewrite.inputs.items()}
        outputs = [*rewrite.outputs.values()]
        if (early := _early_readers(outputs, inputs.values())) is None:
            return False
        _guard_settings(rewrite)
        values, last, learns = (
            tuple(map(value_of, outputs)),
            max(outputs),
            any(map(_learns, outputs)),
        )
        place = max(min(outputs), *inputs.values()).next
        with self._graph.inserting_before(place):
            for x in sorted(_saved_by_us_alone(rewrite), key=inputs.__getitem__) if learns else ():
                if memory_of(inputs[x]) & self._exposed:
                    inputs[x] = self._add(torch.clone, [inputs[x]], value_of(inputs[x]), last)
            fused = self._add(rewrite.function(), inputs.values(), values, last)
            for at, old in enumerate(outputs):
                new = self._add(operator.getitem, (fused, at), values[at], old)
                old.replace_all_uses_with(new)
                self._standing_for[old] = new
                is_saved = rewrite.part == "attention" or (rewrite.part.endswith("norm") and at)
                self._saved.update([new] if learns and is_saved else [])
        for node in early:
            place.prepend(node)
        self._fused.add(fused)
        self._replaced.update(rewrite.replaced)
        return True

    def finish(self) -> None:
        for node in sorted(self._replaced, reverse=True):
            if not node.users and node.op != "placeholder" and not has_effects(node):
                self._graph.erase_node(node)
        for node in self._standing_for.values():
            self._settle(node)

    def _settle(self, result: fx.Node) -> None:
        """Gives a result the strides that it had, as late as it can: by then it often has them."""
        node = result
        while len(node.users) == 1 and tensor_of(user := next(iter(node.users))) is not None:
            if name_of(user) not in _PERMUTES | {"reshape", "flatten", "contiguous"}:
                break
            node = user
        value, readers = value_of(node), list(node.users)
        must_copy = result in self._saved and memory_of(node) & self._exposed
        takes_any = (x in self._fused or name_of(x) in _TAKE_ANY_STRIDES for x in readers)
        if all(takes_any) and not must_copy:
            return
        with self._graph.inserting_before(node.next):
            own = self._add(torch.clone, [node], value, node) if must_copy else node
            settled = self._add(laid_out, (own, _order_of(value)), value, node)
        for reader in readers:
            reader.replace_input_with(node, settled)


def _early_readers(outputs: list[fx.Node], inputs: Iterable[fx.Node]) -> list[fx.Node] | None:
    """The nodes that need an output, and come before the last input. They must move behind it."""
    ends, node = set(inputs), min(outputs)
    last, depending, found = max(ends), set(outputs), []
    while node < last:
        node = node.next
        if node not in depending and depending.intersection(node.all_input_nodes):
            depending.add(node)
            found.append(node)
    return None if depending & ends else found
