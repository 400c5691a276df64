"""What the ops' autograd formulas share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends.extension import NAMESPACE


def are_needed(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def as_bits(flags: Iterable[bool]) -> int:
    """The `needs` argument of a backward op."""
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def where_needed(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """One entry for each of the op's arguments, from the gradients of the leading ones."""
    padded = (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))
    return tuple(x if need else None for x, need in zip(padded, ctx.needs_input_grad, strict=True))


def is_differentiated_again() -> bool:
    """In a backward pass: whether it was called with `create_graph=True`."""
    return torch.is_grad_enabled()


def through(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_out: Tensor
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, by way of the plain PyTorch op."""
    # Views, so that a tensor passed twice gets each of its two gradients once.
    inputs = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    out = reference(*inputs)
    grads = iter(
        torch.autograd.grad(
            out, wanted, grad_out.to(out.dtype), create_graph=True, materialize_grads=True
        )
    )
    return [next(grads) if x is not None and x.requires_grad else None for x in inputs]


def register(op: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`backward` takes the gradients of the op's results, None where there is none."""

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def run(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = any(grad is not None for grad in grads)
        return where_needed(ctx, backward(ctx, *grads) if arrived else ())

    torch.library.register_autograd(f"{NAMESPACE}::{op}", run, setup_context=setup_context)


def refuse(op: str) -> None:
    """For a backward op, which autograd would otherwise take for a constant."""

    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(f"{op} has no derivative: differentiate the op that it serves")

    torch.library.register_autograd(f"{NAMESPACE}::{op}", backward)
