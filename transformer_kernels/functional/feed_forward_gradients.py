"""Autograd for the feed-forward block. Of the hidden layer it saves the pre-activation only."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import reference
from . import gradients
from .linear import as_rows, input_gradient, weight_gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, ctx.dropout_p, keep_products = inputs
    if not keep_products:
        raise ValueError("keep_products must be True when gradients are needed")
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *tensors)


def with_kernel(*args: Any) -> Tensor:
    """Takes the op's arguments, less the last."""
    return feed_forward_forward(*args, gradients.are_needed(*args[:7]))[0]


def with_reference(*args: Any) -> Tensor:
    """Takes the op's arguments, less the last."""
    input, w_in, b_in, w_gate, b_gate, w_out, b_out, seed, activation, dropout_p = args
    options = {"activation": activation, "dropout_p": dropout_p, "seed": seed}
    return reference.feed_forward(
        input, w_in, b_in, w_out, b_out, w_gate=w_gate, b_gate=b_gate, **options
    )


def _backward(ctx: Any, grad_out: Tensor, _: None) -> Sequence[Tensor | None]:
    if gradients.is_differentiated_again():
        _, *operands, seed = ctx.saved_tensors
        options = (seed, ctx.activation, ctx.dropout_p)
        return gradients.through(lambda *x: with_reference(*x, *options), operands, grad_out)
    products, input, w_in, _, w_gate, _, w_out, _, seed = ctx.saved_tensors
    for_input, for_w_in, for_b_in, for_w_gate, for_b_gate, for_w_out, for_b_out = (
        ctx.needs_input_grad[:7]
    )
    needs = (for_input or for_w_in or for_w_gate, for_w_out, for_b_in or for_b_gate)
    grad_products, hidden, grad_biases = feed_forward_backward(
        grad_out, w_out, products, seed, ctx.activation, ctx.dropout_p, gradients.as_bits(needs)
    )
    grad_w_out = weight_gradient(grad_out, hidden, w_out) if for_w_out else None
    del hidden  # as large as the products, and the gradients below need room

    grad_input = None
    if for_input:
        grad_input = input_gradient(grad_products[0], w_in)
        if w_gate is not None:
            grad_input += input_gradient(grad_products[1], w_gate)
        grad_input = grad_input.view(input.shape)
    return (
        grad_input,
        weight_gradient(grad_products[0], input, w_in) if for_w_in else None,
        grad_biases[0] if for_b_in else None,
        weight_gradient(grad_products[1], input, w_gate) if for_w_gate else None,
        grad_biases[1] if for_b_gate else None,
        grad_w_out,
        as_rows(grad_out).sum(0) if for_b_out else None,
    )


feed_forward_forward = gradients.register("feed_forward_forward", _save, _backward)
feed_forward_backward = gradients.refuse("feed_forward_backward")
