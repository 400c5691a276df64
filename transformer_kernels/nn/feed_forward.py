from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..backends import checks
from ..reference.feed_forward import ACTIVATIONS
from . import children


def run_feed_forward(
    x: Tensor, first: Any, gate: Any, activation: Any, dropout: Any, last: Any
) -> Tensor:
    """`last(dropout(activation(first(x))))`, or gated. Fused if all of the modules are plain."""
    layers = [children.read_linear(layer) for layer in (first, last)]
    w_gate = None if gate is None else children.read_linear(gate)
    name = activation if isinstance(activation, str) else children.read_activation(activation)
    rate = children.read_dropout(dropout)
    if layers[0] and layers[1] and (w_gate or gate is None) and name and rate is not None:
        gating: dict[str, Any] = {"w_gate": w_gate.weight, "b_gate": w_gate.bias} if w_gate else {}
        return functional.feed_forward(
            x, *layers[0], *layers[1], activation=name, dropout_p=rate, **gating
        )
    activate = ACTIVATIONS[activation] if isinstance(activation, str) else activation
    return last(dropout(activate(first(x)) if gate is None else activate(gate(x)) * first(x)))


class FeedForward(nn.Module):
    """`linear2(dropout(activation(linear1(x))))`, named as in torch's Transformer layers.

    With `gated`, the hidden layer is `activation(gate(x)) * linear1(x)`: "silu" gives SwiGLU.
    """

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.0,
        activation: str = "gelu",
        gated: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.activation(activation)
        self.activation = activation
        self.linear1 = nn.Linear(d_model, dim_feedforward, bias, device, dtype)
        self.gate = nn.Linear(d_model, dim_feedforward, bias, device, dtype) if gated else None
        self.dropout = nn.Dropout(dropout)
        self.linear2 = nn.Linear(dim_feedforward, d_model, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return run_feed_forward(
            input, self.linear1, self.gate, self.activation, self.dropout, self.linear2
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
