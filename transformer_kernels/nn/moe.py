import torch
from torch import Tensor, nn

from ..backends import checks
from ..functional import moe_feed_forward


class MoEFeedForward(nn.Module):
    """A mixture of feed-forward blocks. Each token takes the `top_k` that `router` likes best.

    Their weights are the router's probabilities, which with `normalize` are scaled to sum to 1.
    With `gated`, the first half of an expert's rows of `w_in` is the gate: "silu" gives SwiGLU.
    """

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        num_experts: int,
        top_k: int,
        activation: str = "silu",
        gated: bool = True,
        bias: bool = False,
        normalize: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.activation(activation)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be 1 to num_experts, which is {num_experts}, not {top_k}")
        self.top_k, self.activation = top_k, activation
        self.gated, self.normalize = gated, normalize

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        rows = 2 * dim_feedforward if gated else dim_feedforward
        self.router = nn.Linear(d_model, num_experts, False, device, dtype)
        self.w_in, self.b_in = stack(rows, d_model), stack(rows) if bias else None
        self.w_out, self.b_out = stack(d_model, dim_feedforward), stack(d_model) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as `nn.Linear`s do."""
        for weight, bias in ((self.w_in, self.b_in), (self.w_out, self.b_out)):
            bound = max(weight.shape[2], 1) ** -0.5
            for x in (weight,) if bias is None else (weight, bias):
                nn.init.uniform_(x, -bound, bound)

    def forward(
        self, input: Tensor, return_router_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The logits, `[..., num_experts]`, are for a loss that balances the experts' loads."""
        logits = self.router(input)
        wide = torch.promote_types(logits.dtype, torch.float32)
        weights, indices = logits.softmax(-1, dtype=wide).topk(self.top_k)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        out = moe_feed_forward(
            input, indices, weights, self.w_in, self.b_in, self.w_out, self.b_out,
            activation=self.activation, gate="concatenated" if self.gated else None,
        )  # fmt: skip
        return (out, logits) if return_router_logits else out

    def extra_repr(self) -> str:
        sizes = f"dim_feedforward={self.w_out.shape[2]}, top_k={self.top_k}"
        return f"{sizes}, activation={self.activation!r}, gated={self.gated}"
