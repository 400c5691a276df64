"""Autograd for a mixture of experts. Of the hidden layer it saves the pre-activation only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from ..backends.arguments import Moe
from . import gradients

_TENSORS = Moe._fields.index("activation")


class Options(NamedTuple):
    """What both ops take after their tensors."""

    activation: str
    gate: str  # empty for none
    limit: float  # 0 stands for none
    alpha: float
    up_offset: float
    weight_inputs: bool


def options_in(call: Moe) -> Options:
    return Options._make(call[_TENSORS:-1])


def with_kernel(call: Moe) -> Tensor:
    return moe_forward(*call)[0]


def with_reference(call: Moe, source: Any = reference) -> Tensor:
    """`source` is a module with `tk.reference`'s functions."""
    return source.moe_feed_forward(
        call.input, call.expert_indices, call.expert_weights, call.w_in, call.b_in, call.w_out,
        call.b_out, activation=call.activation, gate=call.gate or None, limit=call.limit or None,
        alpha=call.alpha, up_offset=call.up_offset, weight_inputs=call.weight_inputs,
        residual=call.residual,
    )  # fmt: skip


def from_kernel(
    kernel: gradients.Op,
    options: Sequence[Any],
    needs: Sequence[bool],
    products: Tensor,
    input: Tensor | None,
    expert_indices: Tensor,
    expert_weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_out: Tensor | None,
    grad_out: Tensor,
) -> Sequence[Tensor | None]:
    """The gradients of the op's tensors, where `needs` asks for them."""
    wanted = (needs[0], *needs[2:7])
    grads: Sequence[Any] = [None] * len(wanted)
    if any(wanted):
        grads = kernel(
            grad_out.to(w_out.dtype),  # a residual may have widened the result
            products, input, expert_indices, expert_weights, w_in, w_out, b_out, *options,
            gradients.as_bits(wanted),
        )  # fmt: skip
    grad_input, *others = (x if need else None for x, need in zip(grads, wanted, strict=True))
    return grad_input, None, *others, grad_out


def save(ctx: Any, call: Moe, products: Tensor) -> None:
    gradients.save_call(ctx, call._replace(residual=None), products)


def _save(ctx: Any, call: Moe, output: tuple[Tensor, Tensor]) -> None:
    if not call.keep_products:
        raise ValueError("keep_products must be True when gradients are needed")
    ctx.mark_non_differentiable(output[1])
    save(ctx, call, output[1])


def differentiate(kernel: gradients.Op, ctx: Any, grad_out: Tensor) -> Sequence[Tensor | None]:
    call, (products,) = gradients.saved_call(ctx)
    if gradients.is_differentiated_again():

        def plain(*tensors: Any) -> Tensor:
            return with_reference(Moe._make([*tensors, *call[len(tensors) :]]))

        return *gradients.through(plain, call[: _TENSORS - 1], grad_out), grad_out
    return from_kernel(
        kernel, options_in(call), ctx.needs_input_grad, products, call.input,
        call.expert_indices, call.expert_weights, call.w_in, call.w_out, call.b_out, grad_out,
    )  # fmt: skip


def _backward(ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    return differentiate(moe_backward, ctx, grad_out)


moe_forward = gradients.register("moe_forward", _save, _backward)
moe_backward = gradients.refuse("moe_backward")
