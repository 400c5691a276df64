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


def _release(ctx: Any) -> None:
    """A node may hold logits, and it lives for as long as the caller keeps the loss."""
    if not torch_private.backward_keeps_graph():
        ctx.differentiate, ctx.computed = None, []


@torch_private.noting_hooks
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
        if grad is not None and ctx.differentiate is None:
            _ = ctx.saved_tensors  # raises torch's own error in a second pass
            raise RuntimeError(NOT_COMPUTED)  # an `autograd.Function` never read its input
        found = [None] * len(ctx.needs_input_grad[1:]) if grad is None else ctx.differentiate(grad)
        _release(ctx)
        return None, *found


def _is_looked_at(computed: Sequence[tuple[Tensor, int]]) -> bool:
    """Whether this backward pass may show anyone the gradient of these logits.

    Each comes with its version. After an edit, a tensor no longer tells of its earlier hooks.
    """
    if gradients.is_differentiated_again() or not torch_private.backward_is_whole():
        return True
    return any(
        torch_private.is_gradient_hooked(x) or torch_private.version_of(x) != version
        for x, version in computed
    )


class _EitherWay(torch.autograd.Function):
    """Hands a loss's gradient to the fused loss, or to real logits if anyone is looking."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, *others: Any) -> Tensor:
        ctx.differentiate, ctx.computed, ctx.insists = None, [], False
        return fused.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        found = grad, *[None] * (len(ctx.needs_input_grad) - 1)
        if ctx.computed and (ctx.insists or _is_looked_at(ctx.computed)):
            found = None, *ctx.differentiate(grad)
        _release(ctx)
        return found


class FusedLoss:
    """Its `value` hangs on every step that led to it, yet it keeps none of their results alive."""

    def __init__(self, fused: Tensor, steps: Sequence[Step], target: Tensor, options: Any) -> None:
        # A bias that a later step adds needs a gradient even if that step's result is gone.
        self._operands = [x for step in steps[1:] for x in step.operands]
        self.value = _EitherWay.apply(fused, *(step.result() for step in steps), *self._operands)
        # The caller may go on to edit the loss or the labels in place.
        self._node, self._target = self.value.grad_fn, target.clone()
        self._steps, self._options = steps, options

    def insist(self) -> None:
        """Its gradient takes stock's way if there is one, for a reason that no tensor shows."""
        self._node.insists = True

    def add_stocks_way(self) -> None:
        """That leads to the last of its steps' results that is still held, which is real now."""
        steps, target, options, dtype = self._steps, self._target, self._options, self.value.dtype
        # A result holds those that it came from, so the ones that are gone come last.
        held = [x for step in steps if (x := step.result()) is not None]
        if self._node.computed or not held:
            return
        last = len(held) - 1

        def stock_loss(*inputs: Any) -> Tensor:
            logits, operands = inputs[last], iter(inputs[len(steps) :])
            for index, step in enumerate(steps[1:], start=1):
                own = [next(operands) for _ in step.operands]
                logits = step.function(logits, *own) if index > last else logits
            return F.cross_entropy(logits.to(dtype), target, **options)  # autocast widens them

        results = [held[last] if index == last else None for index in range(len(steps))]
        repeat(self._node, stock_loss, [*results, *self._operands])
        self._node.computed = [(x, torch_private.version_of(x)) for x in held]
