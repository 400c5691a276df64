"""Projections, and the feed-forward block, plain and gated."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from .dropout import drop_rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> Tensor:
    """See `tk.functional.linear`."""
    out = F.linear(input, weight, bias)
    return out if residual is None else out + residual


def project_qkv(
    input: Tensor,
    w_query: Tensor,
    b_query: Tensor | None,
    w_key: Tensor,
    b_key: Tensor | None,
    w_value: Tensor,
    b_value: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `tk.functional.project_qkv`."""
    return (
        linear(input, w_query, b_query),
        linear(input, w_key, b_key),
        linear(input, w_value, b_value),
    )


def hidden_layer(
    input: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    activation: str,
    project: Callable[..., Tensor] | None = None,
) -> Tensor:
    activate, project = ACTIVATIONS[activation], project or F.linear
    if w_gate is None:
        return activate(project(input, w_in, b_in))
    return activate(project(input, w_gate, b_gate)) * project(input, w_in, b_in)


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
    seed: Tensor | None = None,
) -> Tensor:
    """See `tk.functional.feed_forward`. `seed` pins the dropout mask."""
    hidden = hidden_layer(input, w_in, b_in, w_gate, b_gate, activation)
    return linear(drop_rows(hidden, dropout_p, seed), w_out, b_out, residual=residual)
