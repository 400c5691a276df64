"""A whole layer as one autograd node, which costs the host less than a node for each kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import BelowAutograd
from ...functional import gradients
from .kernels import Kernel
from .plan import Argument, Step, Value
from .program import Call, Layout, execute


class Node:
    """Takes the values that `calls` read from outside, in the order of `inputs`.

    `differentiable` is the same calls through autograd, which serves a second derivative.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        kernels: Sequence[Kernel],
        calls: Sequence[Call],
        differentiable: Sequence[Call],
        dtypes: Mapping[Value, torch.dtype | None],
        bands: Sequence[Value],
    ) -> None:
        made = {x for call in calls for x in call.outputs}
        outside = [x for call in calls for x in call.inputs if x not in made and x is not None]
        # A band is no tensor, so it cannot be saved for the backward pass as the others are.
        self.inputs = tuple(sorted(dict.fromkeys(outside), key=bands.__contains__))
        self.output = steps[-1].outputs[0]
        self._tensor_count = sum(x not in bands for x in self.inputs)

        renamed = {x: Argument(index) for index, x in enumerate(self.inputs)}
        calls, differentiable = (
            [call._replace(inputs=tuple(renamed.get(x, x) for x in call.inputs)) for call in some]
            for some in (calls, differentiable)
        )
        saves = [
            [(*call.inputs, *call.outputs)[index] for index in kernel.saves]
            for call, kernel in zip(calls, kernels, strict=True)
        ]
        inner = list(dict.fromkeys(x for saved in saves for x in saved if x in made))
        layout = Layout(len(self.inputs), ())
        self._code = layout.code(calls, [*inner, self.output])
        self._differentiable = layout.code(differentiable, [self.output])
        self._saved = (*range(self._tensor_count), *layout.places(inner))
        self._result = layout.place(self.output)
        self._backward = [
            (
                kernel.backward,
                layout.places(saved),
                layout.places(step.outputs),
                layout.places(call.inputs),
                # Autograd itself casts the gradients that leave the node.
                [dtypes.get(x) if x in made else None for x in call.inputs],
            )
            for step, kernel, call, saved in zip(steps, kernels, calls, saves, strict=True)
        ][::-1]
        self._absent = layout.place(None)
        self._blank = layout.blank

    def __call__(self, *inputs: Any) -> Tensor:
        return _Layer.apply(self, *inputs)

    def forward(self, ctx: Any, inputs: tuple[Any, ...]) -> Tensor:
        values = [*inputs, *self._blank]
        with BelowAutograd():
            execute(self._code, values)
        ctx.save_for_backward(*map(values.__getitem__, self._saved))
        ctx.node, ctx.bands = self, inputs[self._tensor_count :]
        return values[self._result]

    def backward(self, ctx: Any, grad_out: Tensor) -> Sequence[Tensor | None]:
        saved, count = ctx.saved_tensors, self._tensor_count
        if gradients.is_differentiated_again():
            grads = gradients.through(
                lambda *x: self._again(*x, *ctx.bands), saved[:count], grad_out
            )
            return *grads, *[None] * len(ctx.bands)
        values = [*saved[:count], *ctx.bands, *self._blank]
        for place, x in zip(self._saved, saved, strict=True):
            values[place] = x
        grads = [None] * len(values)
        grads[self._result] = grad_out
        read, read_grad = values.__getitem__, grads.__getitem__
        with BelowAutograd():
            for backward, saves, outputs, inputs, dtypes in self._backward:
                results = backward(*map(read, saves), *map(read_grad, outputs))  # type: ignore[misc]
                for place in outputs:
                    grads[place] = None
                for place, grad, dtype in zip(inputs, results, dtypes, strict=False):
                    if grad is None or place == self._absent:
                        continue
                    if dtype is not None and grad.dtype is not dtype:
                        grad = grad.to(dtype)
                    grads[place] = grad if (held := grads[place]) is None else held + grad
        return grads[: len(self.inputs)]

    def _again(self, *inputs: Any) -> Tensor:
        values = [*inputs, *self._blank]
        execute(self._differentiable, values)
        return values[self._result]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, *inputs: Any) -> Tensor:
        return node.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.node.backward(ctx, grad_out)
