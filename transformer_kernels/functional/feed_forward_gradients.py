"""Autograd for the feed-forward block. Of the hidden layer it saves the pre-activation only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..backends.arguments import FeedForward
from ..reference.dropout import drop_rows
from ..reference.feed_forward import ACTIVATIONS
from . import gradients
from .linear_gradients import USUAL_DTYPES, product
from .products import Product, as_rows, weight_gradient

Dtypes = Sequence[torch.dtype | None]


def _save(ctx: Any, call: FeedForward, output: tuple[Tensor, Tensor]) -> None:
    if not call.keep_products:
        raise ValueError("keep_products must be True when gradients are needed")
    ctx.activation, ctx.dropout_p, ctx.input_shape = (
        call.activation,
        call.dropout_p,
        call.input.shape,
    )
    # As in torch, frozen weights keep no input, which the caller may then edit in place.
    needs = gradients.needs_of(ctx, FeedForward)
    input = call.input if needs.w_in or needs.w_gate else None
    ctx.save_for_backward(output[1], input, call.w_in, call.w_gate, call.w_out, call.seed)


def with_kernel(call: FeedForward) -> Tensor:
    return feed_forward_forward(*call)[0]


def with_reference(call: FeedForward, source: Any = reference) -> Tensor:
    """`source` is a module with `tk.reference`'s functions."""
    return source.feed_forward(
        call.input, call.w_in, call.b_in, call.w_out, call.b_out, activation=call.activation,
        w_gate=call.w_gate, b_gate=call.b_gate, dropout_p=call.dropout_p, residual=call.residual,
        seed=call.seed,
    )  # fmt: skip


def through_activation(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation in ("gelu", "gelu_tanh"):
        form = "none" if activation == "gelu" else "tanh"
        return torch.ops.aten.gelu_backward(grad, x, approximate=form)
    if activation in ("silu", "quick_gelu"):
        return torch.ops.aten.silu_backward(grad, x if activation == "silu" else 1.702 * x)
    return torch.where(x <= 0, 0, grad if activation == "relu" else grad * 2 * x)


def _first_layer_gradients(
    product: Product,
    needs: Sequence[bool],
    dtypes: Dtypes,
    grad_products: Tensor,
    grad_biases: Tensor,
    input: Any,
    weights: Sequence[Tensor | None],
    held: Tensor | None = None,
) -> list[Any]:
    """Of the input's rows, then of the weight and bias of the plain projection and of the gate."""
    grads: list[Any] = [None if held is None else as_rows(held), None, None, None, None]
    for index, weight in enumerate(weights):
        if weight is None:
            continue
        at = 1 + 2 * index
        grad: Any = grad_products[index] if needs[0] or needs[at] else None
        if needs[0]:
            grads[0] = product(grad, weight.T, grads[0], dtypes[0])
        if needs[at]:
            grads[at] = weight_gradient(product, grad, as_rows(input), weight, dtypes[at])
        if needs[at + 1]:
            grads[at + 1] = grad_biases[index]
    return grads


def from_kernel(
    kernel: gradients.Op,
    product: Product,
    activation: str,
    needs: Sequence[bool],
    dtypes: Dtypes,
    products: Tensor,
    input: Tensor | None,
    w_in: Tensor,
    w_gate: Tensor | None,
    w_out: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    grad_out: Tensor,
    held: Tensor | None = None,
) -> Sequence[Tensor | None]:
    """The gradients of the op's operands, where `needs` asks for them.

    The input's is added to `held` last of all, so that may be `grad_out` itself.
    """
    for_input, for_w_in, for_b_in, for_w_gate, for_b_gate, for_w_out, for_b_out, *_ = needs
    *_, w_out_dtype, b_out_dtype = dtypes[:7]
    wanted = (for_input or for_w_in or for_w_gate, for_w_out, for_b_in or for_b_gate)
    grad_rows = as_rows(grad_out.to(w_out.dtype))  # a residual may have widened the result
    grad_products, hidden, grad_biases = kernel(
        grad_rows, w_out, products, seed, activation, dropout_p, gradients.as_bits(wanted)
    )
    grad_w_out = (
        weight_gradient(product, grad_rows, hidden, w_out, w_out_dtype) if for_w_out else None
    )
    grad_b_out = grad_rows.sum(0, dtype=b_out_dtype) if for_b_out else None
    del hidden  # as large as the products, and the gradients below need room
    grad_input, *first = _first_layer_gradients(
        product, needs, dtypes, grad_products, grad_biases, input, (w_in, w_gate), held
    )
    if grad_input is not None:
        grad_input = grad_input.view(*grad_out.shape[:-1], w_in.shape[1])
    return grad_input, *first, grad_w_out, grad_b_out, grad_out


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
        grad, grad_w_out = gradients.through(second_layer, (products, w_out), as_rows(grad_out))
        assert grad is not None
        grad_products = grad if grad_products is None else grad_products + grad
        grad_b_out = as_rows(grad_out).sum(0)
    assert grad_products is not None
    grad_input, *first = _first_layer_gradients(
        product, ctx.needs_input_grad, USUAL_DTYPES, grad_products, grad_products.sum(1), input,
        (w_in, w_gate),
    )  # fmt: skip
    grad_input = None if grad_input is None else grad_input.view(ctx.input_shape)
    return grad_input, *first, grad_w_out, grad_b_out, grad_out


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_products: Tensor | None
) -> Sequence[Tensor | None]:
    if gradients.is_differentiated_again() or grad_out is None or grad_products is not None:
        return _differentiable(ctx, grad_out, grad_products)
    known = (feed_forward_backward, product, ctx.activation, ctx.needs_input_grad, USUAL_DTYPES)
    saved = ctx.saved_tensors
    with gradients.untracked_views():
        return from_kernel(*known, *saved, ctx.dropout_p, grad_out)  # type: ignore[call-arg]


feed_forward_forward = gradients.register("feed_forward_forward", _save, _backward)
feed_forward_backward = gradients.refuse("feed_forward_backward")
