"""Autograd's nodes for lazy logits, and for a loss that was fused from them.

They join the graph before any logits exist, so hooks and `autograd.grad` find what they would in
stock. If the logits are computed later, each node is then told how to find its real gradients.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..backends import torch_private
from ..functional import gradients
from .logits import Logits

NOT_COMPUTED = (
    "fused_loss has not computed these logits, and this code goes around torch's ops, so it cannot "
    "ask for them: give it logits.clone()"
)


class Step(NamedTuple):
    """One op on the way from the hidden states to some lazy logits."""

    function: Callable[..., Tensor]
    operands: tuple[Any, ...]  # those that follow the result of the step before
    result: "weakref.ref[Any]"


def aliases_of(operands: Sequence[Any]) -> list[Any]:
    return [x.view_as(x) if isinstance(x, Tensor) else x for x in operands]


def follow(node: Any, real: Tensor, aliases: Sequence[Any]) -> None:
    """For a linear op: the node takes its gradients from the graph between these and `real`.

    They are aliases of its inputs, or a tied weight would enter that graph twice.
    """
    result = get_gradient_edge(real)
    edges = [get_gradient_edge(x) if getattr(x, "requires_grad", 0) else None for x in aliases]

    def differentiate(grad: Tensor) -> list[Tensor | None]:
        wanted, again = [x for x in edges if x], gradients.is_differentiated_again()
        found = iter(torch.autograd.grad([result], wanted, [grad], True, create_graph=again))
        return [x and next(found) for x in edges]

    node.differentiate = differentiate


def repeat(node: Any, function: Callable[..., Tensor], inputs: Sequence[Any]) -> None:
    """For any other op: the node runs it anew in each backward pass.

    A second derivative would enter a graph that was kept, and free it before the node had its turn.
    """
    copies = [x.clone() if isinstance(x, Tensor) else x for x in inputs]  # which no edit reaches
    node.differentiate = lambda grad: gradients.through(function, copies, grad)


def _real_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    found = ctx.differentiate(grad)
    if not torch_private.backward_keeps_graph():
        ctx.differentiate = None  # it may hold logits, and the graph lives as long as its loss
    return found


class Placeholder(torch.autograd.Function):
    """Makes a tensor of one NaN. An extension that asks for its address gets an error."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)  # or a fused loss would send the logits a tensor of zeros
        ctx.differentiate = None
        shape, dtype, device = logits.shape, logits.dtype, logits.device
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        torch_private.withhold_address(empty.fill_(torch.nan))
        return empty

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.differentiate is None:
            _ = ctx.saved_tensors  # raises torch's own error in a second pass
            raise RuntimeError(NOT_COMPUTED)  # an `autograd.Function` never read its input
        return None, *_real_gradients(ctx, grad)


class _EitherWay(torch.autograd.Function):
    """Hands a loss's gradient to the fused loss, or to the logits once those are real."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, *others: Any) -> Tensor:
        ctx.differentiate = None
        return fused.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.differentiate is None:
            return grad, *[None] * (len(ctx.needs_input_grad) - 1)
        return None, *_real_gradients(ctx, grad)


class FusedLoss:
    """Its `value` hangs on every step that led to it, yet it keeps none of their results alive."""

    def __init__(self, fused: Tensor, steps: Sequence[Step], target: Tensor, options: Any) -> None:
        # A bias that a later step adds needs a gradient even if that step's result is gone.
        self._operands = [x for step in steps[1:] for x in step.operands]
        self.value = _EitherWay.apply(fused, *(step.result() for step in steps), *self._operands)
        # The caller may go on to edit the loss or the labels in place.
        self._node, self._target = self.value.grad_fn, target.clone()
        self._steps, self._options = steps, options

    def unfuse(self) -> None:
        """From now on its gradient goes to the last result that is still held, which is real."""
        steps, target, options, dtype = self._steps, self._target, self._options, self.value.dtype
        # A result holds those that it came from, so the ones that are gone come last.
        last = sum(step.result() is not None for step in steps) - 1
        if last < 0:
            return

        def stock_loss(*inputs: Any) -> Tensor:
            logits, operands = inputs[last], iter(inputs[len(steps) :])
            for index, step in enumerate(steps[1:], start=1):
                own = [next(operands) for _ in step.operands]
                logits = step.function(logits, *own) if index > last else logits
            return F.cross_entropy(logits.to(dtype), target, **options)  # autocast widens them

        results = [step.result() if index == last else None for index, step in enumerate(steps)]
        repeat(self._node, stock_loss, [*results, *self._operands])
