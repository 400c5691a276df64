"""The feed-forward block, plain and gated."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks, ops
from ..reference.dropout import draw_seed
from ..reference.feed_forward import ACTIVATIONS, hidden_layer
from . import autocast, gradients, routing, self_check
from .feed_forward_gradients import with_reference


def _with_kernel(*args: Any) -> Tensor:
    """Takes the op's arguments, less the last."""
    return ops.feed_forward_forward.default(*args, gradients.are_needed(*args[:7]))[0]


def _trial(
    samples: self_check.Samples,
    dtype: torch.dtype,
    activation: str,
    gated: bool,
    dropout: bool,
    training: bool,
) -> self_check.Outcome:
    def layer(present: bool, rows: int, cols: int) -> list[Any]:
        kind = dtype if present else None
        return [samples.normal(kind, rows, cols, scale=0.1), samples.normal(kind, rows)]

    operands = [
        samples.normal(dtype, 150, 80),
        *layer(True, 144, 80),
        *layer(gated, 144, 80),
        *layer(True, 80, 144),
    ]
    options = (samples.seed, activation, 0.25 * dropout)
    return samples.compare(_with_kernel, with_reference, training, operands, *options)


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

    `activation` is "gelu", "gelu_tanh", "relu" or "silu".
    """
    checks.dropout_rate(dropout_p)
    tensors = autocast.narrow(input, w_in, b_in, w_gate, b_gate, w_out, b_out)
    input, w_in, b_in, w_gate, b_gate, w_out, b_out = tensors
    work = routing.Work(input.dtype, math.prod(input.shape[:-1]), checks.features(input))
    route = routing.choose("feed_forward", tensors, None if dropout_p else work)
    if self_check.is_needed(route, input) and activation in ACTIVATIONS:
        variant = (input.dtype, activation, w_gate is not None, routing.flag(dropout_p > 0))
        route = self_check.route_after(_trial, input, *variant, gradients.are_needed(*tensors))

    if route == "native":
        return _with_kernel(*tensors, draw_seed(dropout_p, input.device), activation, dropout_p)
    checks.feed_forward(input, w_in, b_in, w_gate, b_gate, w_out, b_out, activation)
    if route == "reference":
        return with_reference(*tensors, None, activation, dropout_p)
    hidden = hidden_layer(input, w_in, b_in, w_gate, b_gate, activation)
    return F.linear(F.dropout(hidden, dropout_p), w_out, b_out)
