import torch
from torch import Tensor, nn

from ..backends import checks
from ..engine.plain import is_dense
from ..reference.feed_forward import ACTIVATIONS
from . import planned
from .drop_in import __getstate__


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
        if is_dense(input) and (out := planned.run(self, input)) is not None:
            return out
        hidden, activate = self.linear1(input), ACTIVATIONS[self.activation]
        hidden = activate(hidden) if self.gate is None else activate(self.gate(input)) * hidden
        return self.linear2(self.dropout(hidden))

    __getstate__ = __getstate__

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
