"""What the ops' autograd formulas share."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends import ops
from ..backends.arguments import ARGUMENTS
from ..backends.torch_private import (
    BelowAutograd,
    BelowViewTracking,
    bare_apply,
    entry_of,
    under_transform,
)

Op = Callable[..., Any]

DIFFERENTIABLE: dict[str, Op] = {}  # what `register` has returned, by the op's name


def are_needed(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def as_bits(flags: Iterable[bool]) -> int:
    """The `needs` argument of a backward op."""
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def where_needed(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """One entry for each of the op's arguments, from the gradients of the leading ones."""
    padded = (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))
    return tuple(x if need else None for x, need in zip(padded, ctx.needs_input_grad, strict=True))


def needs_of(ctx: Any, named: Any) -> Any:
    """Which arguments need a gradient, by name. torch's registered formula has one of its own."""
    return named._make(ctx.needs_input_grad[: len(named._fields)])


def save_call(ctx: Any, call: Any, *others: Tensor) -> None:
    """Of an op's named arguments, whose tensors come first."""
    count = sum(x is None or isinstance(x, Tensor) for x in call)
    ctx.named, ctx.scalars = type(call), call[count:]
    ctx.save_for_backward(*call[:count], *others)


def saved_call(ctx: Any) -> tuple[Any, Sequence[Tensor]]:
    """What `save_call` was given."""
    saved, count = ctx.saved_tensors, len(ctx.named._fields) - len(ctx.scalars)
    return ctx.named(*saved[:count], *ctx.scalars), saved[count:]


def is_differentiated_again() -> bool:
    """In a backward pass: whether it was called with `create_graph=True`."""
    return torch.is_grad_enabled()


def untracked_views() -> Any:
    """A context for making gradients that share a buffer, so that each may be edited by itself.

    Saved tensors must be read before it, since that may rerun a checkpoint, which needs autograd.
    """
    return contextlib.nullcontext() if torch.compiler.is_compiling() else BelowViewTracking()


def through(
    reference: Callable[..., Any], inputs: Sequence[Any], *grad_outputs: Tensor | None
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, by way of ops that autograd follows.

    An input that no given gradient reaches gets None, as in torch.
    """
    keeps_graph = is_differentiated_again()
    learned = [isinstance(x, Tensor) and x.requires_grad for x in inputs]
    with torch.enable_grad():
        # Views, so that a tensor passed twice gets each of its two gradients once.
        inputs = [x.view_as(x) if learns else x for x, learns in zip(inputs, learned, strict=True)]
        outputs = reference(*inputs)
    pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], grad_outputs, strict=True)
    given = [(out, grad.to(out.dtype)) for out, grad in pairs if grad is not None]
    if not (given := [(out, grad) for out, grad in given if out.requires_grad]):
        return [None] * len(inputs)
    (outputs, grads), wanted = zip(*given, strict=True), [*compress(inputs, learned)]
    found = iter(
        torch.autograd.grad(outputs, wanted, grads, create_graph=keeps_graph, allow_unused=True)
    )
    return [next(found) if learns else None for learns in learned]


def _with_formula(name: str, setup_context: Callable[..., None], backward: Op) -> Op:
    """Registers the formula, and returns the op with a shorter way in for eager calls.

    The registered way passes through Python twice, which doubles the cost of a small call.
    """
    op = getattr(ops, name).default
    torch.library.register_autograd(op, backward, setup_context=setup_context)

    entry, tensors = entry_of(op)

    def forward(ctx: Any, *args: Any) -> Any:
        with BelowAutograd():
            output = entry(*args)
        setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    formula: Any = type(name, (torch.autograd.Function,), methods)
    apply = bare_apply(formula)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*args)
        if torch.is_grad_enabled() and are_needed(*args[:tensors]):
            return (formula.apply if under_transform() else apply)(*args)
        with BelowAutograd():
            return entry(*args)

    return call


def register(name: str, save: Callable[..., None], backward: Op) -> Op:
    """`save` takes the op's named arguments, and `backward` the gradients of its results.

    A result that has no gradient gets None.
    """
    named = ARGUMENTS[name]

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, tuple.__new__(named, inputs), output)

    def run(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = any(grad is not None for grad in grads)
        return where_needed(ctx, backward(ctx, *grads) if arrived else ())

    DIFFERENTIABLE[name] = _with_formula(name, setup_context, run)
    return DIFFERENTIABLE[name]


def refuse(name: str) -> Op:
    """For a backward op, which autograd would otherwise take for a constant."""

    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"{name} has no derivative: differentiate the op that it serves")

    return _with_formula(name, lambda ctx, inputs, output: None, backward)
