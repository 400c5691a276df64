"""Autograd for the feed-forward block. Of the hidden layer it saves the pre-activation only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..reference.dropout import drop_rows
from ..reference.feed_forward import ACTIVATIONS
from . import gradients
from .linear import Product, as_rows, product, weight_gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, w_in, _, w_gate, _, w_out, _, seed, ctx.activation, ctx.dropout_p, keep_products = inputs
    if not keep_products:
        raise ValueError("keep_products must be True when gradients are needed")
    # As in torch, frozen weights keep no input, which the caller may then edit in place.
    ctx.input_shape, keeps_input = input.shape, ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
    ctx.save_for_backward(output[1], input if keeps_input else None, w_in, w_gate, w_out, seed)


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


def _first_layer_gradients(
    product: Product,
    needs: Sequence[bool],
    grad_products: Tensor,
    grad_biases: Tensor,
    input: Tensor,
    w_in: Tensor,
    w_gate: Any,
) -> list[Tensor | None]:
    """Of the input's rows, then of the weight and bias of the plain projection and of the gate."""
    grads: list[Any] = [None] * 5
    for index, weight in enumerate((w_in,) if w_gate is None else (w_in, w_gate)):
        if needs[0]:
            part = product(grad_products[index], weight.T, None)
            grads[0] = grads[0] + part if index else part
        if needs[1 + 2 * index]:
            grads[1 + 2 * index] = weight_gradient(product, grad_products[index], input, weight)
        if needs[2 + 2 * index]:
            grads[2 + 2 * index] = grad_biases[index]
    return grads


def from_kernel(
    kernel: gradients.Op,
    product: Product,
    activation: str,
    dropout_p: float,
    needs: Sequence[bool],
    products: Tensor,
    input: Tensor,
    w_in: Tensor,
    w_gate: Tensor | None,
    w_out: Tensor,
    seed: Tensor | None,
    grad_out: Tensor,
) -> Sequence[Tensor | None]:
    """The gradients of the op's seven tensors, where `needs` asks for them."""
    for_input, for_w_in, for_b_in, for_w_gate, for_b_gate, for_w_out, for_b_out = needs[:7]
    wanted = (for_input or for_w_in or for_w_gate, for_w_out, for_b_in or for_b_gate)
    grad_products, hidden, grad_biases = kernel(
        grad_out, w_out, products, seed, activation, dropout_p, gradients.as_bits(wanted)
    )
    grad_rows = as_rows(grad_out)
    grad_w_out = weight_gradient(product, grad_rows, hidden, w_out) if for_w_out else None
    del hidden  # as large as the products, and the gradients below need room
    grad_input, *first = _first_layer_gradients(
        product, needs, grad_products, grad_biases, input, w_in, w_gate
    )
    if grad_input is not None:
        grad_input = grad_input.view(*grad_out.shape[:-1], w_in.shape[1])
    return grad_input, *first, grad_w_out, grad_rows.sum(0) if for_b_out else None


def _differentiable(
    ctx: Any, grad_out: Tensor | None, grad_products: Tensor | None
) -> Sequence[Tensor | None]:
    """By way of the saved products, which autograd links to the input whether or not it is kept."""
    products, input, w_in, w_gate, w_out, seed = ctx.saved_tensors

    def second_layer(products: Tensor, w_out: Tensor) -> Tensor:
        hidden = ACTIVATIONS[ctx.activation](products[-1])
        hidden = hidden if w_gate is None else hidden * products[0]
        return F.linear(drop_rows(hidden, ctx.dropout_p, seed), w_out)

    grad_w_out = grad_b_out = None
    if grad_out is not None:
        with torch.enable_grad():
            grad, grad_w_out = gradients.through(second_layer, (products, w_out), as_rows(grad_out))
        assert grad is not None
        grad_products = grad if grad_products is None else grad_products + grad
        grad_b_out = as_rows(grad_out).sum(0)
    assert grad_products is not None
    grad_input, *first = _first_layer_gradients(
        product, ctx.needs_input_grad, grad_products, grad_products.sum(1), input, w_in, w_gate
    )
    grad_input = None if grad_input is None else grad_input.view(ctx.input_shape)
    return grad_input, *first, grad_w_out, grad_b_out


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_products: Tensor | None
) -> Sequence[Tensor | None]:
    if gradients.is_differentiated_again() or grad_out is None or grad_products is not None:
        return _differentiable(ctx, grad_out, grad_products)
    options = (ctx.activation, ctx.dropout_p, ctx.needs_input_grad)
    return from_kernel(feed_forward_backward, product, *options, *ctx.saved_tensors, grad_out)  # type: ignore[call-arg]


feed_forward_forward = gradients.register("feed_forward_forward", _save, _backward)
feed_forward_backward = gradients.refuse("feed_forward_backward")
