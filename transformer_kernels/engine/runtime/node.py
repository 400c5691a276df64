"""Several kernels as one autograd node, which costs the host less than a node for each."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import BelowAutograd, BelowViewTracking, bare_apply
from ...functional import gradients
from ..ir.plan import Argument, Call, Constant, Value
from ..kernels.site import Row
from .program import Layout, execute

_NONE = type(None)


class AutogradNode:
    """Takes the values that its rows read from outside, in the order of `inputs`.

    `differentiable` is the same calls through autograd, which serves a second derivative.
    `not_tensors` are the values that autograd cannot save: bands and dropout rates.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        differentiable: Sequence[Call],
        outputs: Sequence[int],
        dtypes: Mapping[Value, torch.dtype | None],
        not_tensors: Container[Value],
    ) -> None:
        made = {x for row in rows for x in row.call.outputs}
        read = dict.fromkeys(x for row in rows for x in row.call.inputs if x is not None)
        outside = [x for x in read if x not in made and not isinstance(x, Constant)]
        self.inputs: tuple[Value, ...] = tuple(sorted(outside, key=not_tensors.__contains__))
        self._tensor_count = sum(x not in not_tensors for x in outside)
        self._read_count = len(outside)
        # What autocast has cast before the node only takes a gradient, and is not saved either.
        targets = dict.fromkeys(x for row in rows for x in row.targets if x is not None)
        self.inputs += tuple(x for x in targets if x not in made and x not in self.inputs)

        renamed: dict[Value, Value] = {x: Argument(index) for index, x in enumerate(self.inputs)}
        calls, differentiable = (
            [call._replace(inputs=tuple(renamed.get(x, x) for x in call.inputs)) for call in some]
            for some in ([row.call for row in rows], differentiable)
        )
        inner = list(dict.fromkeys(x for row in rows for x in row.saves if x in made))
        layout = Layout(len(self.inputs), ())
        self._code = layout.code(calls, [*inner, *outputs])
        self._differentiable = layout.code(differentiable, outputs)
        self._inner, self._outputs = layout.places(inner), layout.places(outputs)
        self._backward = [
            (
                row.kernel.backward,
                layout.places(renamed.get(x, x) for x in row.saves),
                layout.places(renamed.get(x, x) for x in row.reads),
                # Autograd itself casts the gradients that leave the node.
                [
                    (index, layout.place(renamed.get(x, x)), dtypes.get(x) if x in made else None)
                    for index, x in enumerate(row.targets)
                    if x is not None
                ],
            )
            for row in reversed(rows)
            if row.targets
        ]
        self._blank = layout.blank

    def __call__(self, *inputs: Any) -> Any:
        return _apply(self, *inputs)

    def forward(self, ctx: Any, inputs: tuple[Any, ...]) -> Any:
        values, count = [*inputs, *self._blank], self._tensor_count
        with BelowAutograd():
            execute(self._code, values)
        ctx.save_for_backward(*inputs[:count], *map(values.__getitem__, self._inner))
        ctx.node, ctx.others = self, inputs[count : self._read_count]
        outputs = tuple(map(values.__getitem__, self._outputs))
        if len(outputs) == 1:
            return outputs[0]
        ctx.set_materialize_grads(False)
        return outputs

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        saved, count = ctx.saved_tensors, self._tensor_count
        inputs = [*saved[:count], *ctx.others, *[None] * (len(self.inputs) - self._read_count)]
        if gradients.is_differentiated_again() or _NONE in map(type, grad_outputs):
            return gradients.through(self._with_autograd, inputs, *grad_outputs)
        values = [*inputs, *self._blank]
        grads: list[Any] = [None] * len(values)
        for place, x in zip(self._inner, saved[count:], strict=True):
            values[place] = x
        for place, x in zip(self._outputs, grad_outputs, strict=True):
            grads[place] = x
        read, read_grad = values.__getitem__, grads.__getitem__
        with BelowViewTracking():  # gradients share buffers, and each may be edited by itself
            for backward, saves, outputs, targets in self._backward:
                results = backward(*map(read, saves), *map(read_grad, outputs))
                for place in outputs:
                    grads[place] = None
                for index, place, dtype in targets:
                    if (grad := results[index]) is not None:
                        if dtype is not None and grad.dtype is not dtype:
                            grad = grad.to(dtype)
                        grads[place] = grad if (held := grads[place]) is None else held + grad
        return grads[: len(self.inputs)]

    def _with_autograd(self, *inputs: Any) -> tuple[Tensor, ...]:
        values = [*inputs, *self._blank]
        execute(self._differentiable, values)
        return tuple(values[place] for place in self._outputs)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: AutogradNode, *inputs: Any) -> Any:
        return node.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.node.backward(ctx, grad_outputs)


_apply = bare_apply(_Kernels)
