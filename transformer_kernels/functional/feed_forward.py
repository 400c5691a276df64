"""The feed-forward block, plain and gated."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..reference.dropout import draw_seed
from ..reference.feed_forward import ACTIVATIONS, hidden_layer
from . import autocast, gradients, routing, self_check, trials
from .feed_forward_gradients import with_kernel, with_reference


def _with_torch(tensors: Sequence[Any], activation: str, dropout_p: float) -> Tensor:
    input, w_in, b_in, w_gate, b_gate, w_out, b_out = tensors
    checks.feed_forward(input, w_in, b_in, w_gate, b_gate, w_out, b_out, activation)
    hidden = hidden_layer(input, w_in, b_in, w_gate, b_gate, activation)
    return F.linear(F.dropout(hidden, dropout_p) if dropout_p else hidden, w_out, b_out)


def route_of(tensors: Sequence[Any], activation: str, dropout_p: float) -> routing.Route:
    if (route := routing.choose("feed_forward", tensors)) != "either":
        return route
    input, gated, training = tensors[0], tensors[3] is not None, gradients.are_needed(*tensors)
    *leading, features = input.shape or (0,)
    tokens = math.prod(leading)
    if input.is_cpu:
        pays = routing.flag(tokens <= routing.FEW_ROWS)
    else:
        width = "narrow" if features <= 1024 else "medium" if features <= 2048 else "wide"
        kind = f"{width} {'gated' if gated else 'plain'}{' training' if training else ''}"
        pays = routing.pays_on_gpu("feed_forward", input, kind, tokens)
    if not (dropout_p or pays):
        return "torch"
    if activation not in ACTIVATIONS:  # the op's own checks name it
        return "native"
    variant = (activation, gated, dropout_p, training, tokens)
    return self_check.route(trials.feed_forward, input, *variant)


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
) -> Tensor:
    """`linear(dropout(hidden), w_out, b_out)`, with weights in `nn.Linear`'s layout.

    plain:  hidden = activation(linear(input, w_in, b_in))
    gated:  hidden = activation(linear(input, w_gate, b_gate)) * linear(input, w_in, b_in)

    `activation` is "gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared" or "silu".
    """
    checks.dropout_rate(dropout_p)
    checks.are_tensors(input=input, w_in=w_in, w_out=w_out)
    checks.are_tensors_or_none(b_in=b_in, b_out=b_out, w_gate=w_gate, b_gate=b_gate)
    tensors = autocast.narrow(input, w_in, b_in, w_gate, b_gate, w_out, b_out)
    route = route_of(tensors, activation, dropout_p)
    if route == "native":
        return with_kernel(*tensors, draw_seed(dropout_p, input.device), activation, dropout_p)
    if route == "reference":
        checks.feed_forward(*tensors, activation)  # type: ignore[call-arg]
        return with_reference(*tensors, None, activation, dropout_p)
    return _with_torch(tensors, activation, dropout_p)
