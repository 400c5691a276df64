"""The feed-forward block, plain and gated."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..backends import checks, ops
from ..reference.dropout import draw_seed, drop_rows
from ..reference.feed_forward import ACTIVATIONS, hidden_layer
from . import autocast, routing, self_check


def _trial(
    samples: self_check.Samples, dtype: torch.dtype, activation: str, gated: bool, dropout: bool
) -> tuple[list[Tensor], list[Tensor]]:
    x = samples.normal(dtype, 150, 80)
    w_in, w_gate = (
        samples.normal(d, 144, 80, scale=0.1) for d in (dtype, dtype if gated else None)
    )
    b_in, w_out = samples.normal(dtype, 144), samples.normal(dtype, 80, 144, scale=0.1)
    p, seed = 0.25 * dropout, samples.seed
    ours, _ = ops.feed_forward_forward(
        x, w_in, b_in, w_gate, None, w_out, None, seed, activation, p, False
    )
    expected = reference.feed_forward(
        x, w_in, b_in, w_out, None, activation=activation, w_gate=w_gate, dropout_p=p, seed=seed
    )
    return [ours], [expected]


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
        variant = (input.dtype, activation, w_gate is not None, dropout_p > 0)
        route = self_check.route_after(_trial, input, *variant)

    if route == "native":
        seed = draw_seed(dropout_p, input.device)
        return ops.feed_forward_forward.default(*tensors, seed, activation, dropout_p, False)[0]
    checks.feed_forward(input, w_in, b_in, w_gate, b_gate, w_out, b_out, activation)
    hidden = hidden_layer(input, w_in, b_in, w_gate, b_gate, activation)
    hidden = (
        F.dropout(hidden, dropout_p) if route == "torch" else drop_rows(hidden, dropout_p, None)
    )
    return F.linear(hidden, w_out, b_out)
