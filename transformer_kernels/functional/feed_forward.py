"""The feed-forward block, plain and gated."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..backends.arguments import FeedForward
from ..reference.dropout import draw_seed
from ..reference.feed_forward import hidden_layer
from . import autocast, gradients, routing
from .feed_forward_gradients import with_kernel, with_reference
from .linear import route_of as linear_route


def with_torch(*call: Any) -> Tensor:
    """Takes the op's arguments."""
    *first_layer, w_out, b_out, residual, _, activation, dropout_p, _ = call
    hidden = hidden_layer(*first_layer, activation)  # type: ignore[call-arg]
    out = F.linear(F.dropout(hidden, dropout_p) if dropout_p else hidden, w_out, b_out)
    return out if residual is None else out + residual


def route_of(call: FeedForward) -> routing.Route:
    input, weights = (
        call.input,
        (call.w_in, call.b_in, call.w_gate, call.b_gate, call.w_out, call.b_out),
    )
    if (route := routing.choose("feed_forward", (input, *weights, call.residual))) != "either":
        return route
    *leading, features = input.shape or (0,)
    tokens = math.prod(leading)
    if input.is_cpu:
        use = "training" if call.keep_products else "inference"
        pays = routing.pays_on_cpu("feed_forward", input, use, tokens)
    else:
        width = "narrow" if features <= 1024 else "medium" if features <= 2048 else "wide"
        kind = f"{width} {'plain' if call.w_gate is None else 'gated'}"
        pays = routing.pays_on_gpu(
            "feed_forward", input, kind + " training" * call.keep_products, tokens
        )
    return "native" if call.dropout_p or pays else "torch"


def takes_residual(call: FeedForward) -> bool:
    """Whether the op should add it. On a GPU that takes the second product from cuBLAS."""
    return call.input.is_cpu or linear_route("residual", (call.input, call.residual)) == "native"


def feed_forward(
    input: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    *,
    activation: str = "gelu",
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(dropout(hidden), w_out, b_out)`, with weights in `nn.Linear`'s layout.

    plain:  hidden = activation(linear(input, w_in, b_in))
    gated:  hidden = activation(linear(input, w_gate, b_gate)) * linear(input, w_in, b_in)

    `activation` is "gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared" or "silu".
    `residual` is added to the result, as in `linear`.
    """
    checks.dropout_rate(dropout_p)
    checks.are_tensors(input=input, w_in=w_in, w_out=w_out)
    checks.are_tensors_or_none(
        b_in=b_in, b_out=b_out, w_gate=w_gate, b_gate=b_gate, residual=residual
    )
    tensors = autocast.narrow(input, w_in, b_in, w_gate, b_gate, w_out, b_out)
    training = gradients.are_needed(*tensors, residual)
    call = FeedForward(*tensors, residual, None, activation, dropout_p, training)  # type: ignore[call-arg]
    route = route_of(call)
    if route == "native":
        call = call._replace(seed=draw_seed(dropout_p, input.device)) if dropout_p else call
        if residual is None or takes_residual(call):
            return with_kernel(call)
        checks.shapes(call)
        return with_kernel(call._replace(residual=None)) + residual
    checks.activation(activation)
    checks.shapes(call._replace(dropout_p=0.0))
    return with_reference(call) if route == "reference" else with_torch(*call)
