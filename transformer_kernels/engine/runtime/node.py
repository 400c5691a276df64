"""Several kernels as one autograd node, which costs the host less than a node for each."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import (
    BelowAutograd,
    BelowViewTracking,
    backward_keeps_graph,
    bare_apply,
    checkpoint_context,
    version_of,
)
from ...functional import gradients
from ..ir.plan import INPUT, Call, Constant, Member, Value
from ..kernels.site import Row
from .program import Inline, generate, in_tuple
from .replay import Replay

_NONE = type(None)
_EDITED = (
    "a fused layer's input or one of its biases has been modified by an inplace operation, and "
    "this backward pass has to run the layer again: edit a copy, or edit it after that pass"
)


def _added(grad: Tensor | None, dtype: torch.dtype | None, held: Tensor | None) -> Tensor | None:
    if grad is None:
        return held
    grad = grad if dtype in (None, grad.dtype) else grad.to(dtype)
    return grad if held is None else held + grad


def _backward_calls(
    rows: Sequence[Row], grads: dict[Value, Value], dtypes: Mapping[Value, Any]
) -> list[Call]:
    """`grads` has the gradient of each of the node's results, and ends with those of its inputs."""
    numbers, calls = itertools.count(-1 - len(grads), -1), []
    for row in (row for row in reversed(rows) if row.targets):
        assert row.kernel.backward is not None
        given = (*row.saves, *(grads.pop(x, None) for x in row.reads))
        calls.append(Call(row.kernel.backward, given, (results := next(numbers),)))
        for index, x in enumerate(row.targets):
            if x is not None:
                grad, held = Inline(f"{{}}[{index}]", (results,)), grads.get(x)
                grads[x] = total = next(numbers)
                if held is None and dtypes.get(x) is None:
                    calls.append(Call(None, (grad,), (total,)))
                else:
                    calls.append(Call(_added, (grad, Constant(dtypes.get(x)), held), (total,)))
    return calls


class AutogradNode:
    """Takes the values that its rows read from outside, in the order of `inputs`.

    `differentiable` is the same calls through autograd, which serves a second derivative.
    `not_tensors` are the values that autograd cannot save: bands, dropout rates and quantised
    weights.

    No gradient depends on a projection's bias, nor on an input of which autocast has made a copy.
    Stock does not save these spare inputs, so a caller may edit them before the backward pass.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        differentiable: Sequence[Call],
        outputs: Sequence[int],
        dtypes: Mapping[Value, torch.dtype | None],
        not_tensors: Container[Value],
        device: torch.device,
    ) -> None:
        made = {x for row in rows for x in row.call.outputs}
        read = dict.fromkeys(x for row in rows for x in row.call.inputs if x is not None)
        outside = [x for x in read if x not in made and not isinstance(x, Constant)]
        saves = {x for row in rows for x in row.saves}
        others = [x for x in outside if x in not_tensors]
        tensors = [x for x in outside if x not in not_tensors]
        spare = [x for x in tensors if x not in saves and (x == INPUT or type(x) is Member)]
        saved = [x for x in tensors if x not in spare]
        outside = [*saved, *spare, *others]
        self.saved_count, self.tensor_count = len(saved), len(tensors)
        self.read_count = len(outside)
        # What autocast has cast before the node only takes a gradient, and is not saved either.
        targets = dict.fromkeys(x for row in rows for x in row.targets if x is not None)
        self.inputs = (*outside, *(x for x in targets if x not in made and x not in outside))

        inner = list(dict.fromkeys(x for row in rows for x in row.saves if x in made))
        self.inner_count = len(inner)
        calls, results = [row.call for row in rows], in_tuple([*inner, *outputs])
        self.forward = Replay(calls, outside, results, device)
        self.with_autograd = generate(differentiable, self.inputs, in_tuple(outputs))
        # torch's products return views, which autograd would not let anyone edit.
        views = {x for row in rows for x in row.step.outputs if row.kernel.on_torch} - {*inner}
        self.is_view = [x in views for x in outputs] if views.intersection(outputs) else None

        grads: dict[Value, Value] = {x: -1 - index for index, x in enumerate(outputs)}
        given = [*saved, *inner, *others, *grads.values()]
        # Autograd itself casts the gradients that leave the node.
        calls = _backward_calls(rows, grads, {x: dtypes.get(x) for x in made})
        self.backward = Replay(calls, given, in_tuple([None, *map(grads.get, self.inputs)]), device)

    def __call__(self, *inputs: Any) -> Any:
        return _apply(self, *inputs)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: AutogradNode, *inputs: Any) -> Any:
        with BelowAutograd():
            results = node.forward(*inputs[: node.read_count])
        saved = (*inputs[: node.saved_count], *results[: node.inner_count])
        spare = inputs[node.saved_count : node.tensor_count]
        # A checkpoint or an offloader must get every tensor, and autograd then allows any edit.
        if spare and checkpoint_context()[1]:
            saved, spare = saved + spare, ()
        ctx.save_for_backward(*saved)
        ctx.spare, ctx.edits = spare, sum(map(version_of, spare))
        ctx.node, ctx.others = node, inputs[node.tensor_count : node.read_count]
        outputs = results[node.inner_count :]
        if node.is_view:
            outputs = tuple(x.data if y else x for x, y in zip(outputs, node.is_view, strict=True))
        if len(outputs) == 1:
            return outputs[0]
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        node, saved, spare = ctx.node, ctx.saved_tensors, ctx.spare
        if not backward_keeps_graph():
            ctx.spare = ()  # autograd frees only what it has saved
        count = node.saved_count + node.inner_count
        if gradients.is_differentiated_again() or _NONE in map(type, grad_outputs):
            if sum(map(version_of, spare)) != ctx.edits:
                raise RuntimeError(_EDITED)
            unread = [None] * (len(node.inputs) - node.read_count)
            inputs = [*saved[: node.saved_count], *saved[count:], *spare, *ctx.others, *unread]
            return None, *gradients.through(node.with_autograd, inputs, *grad_outputs)
        with BelowViewTracking():  # gradients share buffers, and each may be edited by itself
            return node.backward(*saved[:count], *ctx.others, *grad_outputs)


_apply = bare_apply(_Kernels)
