"""A mixture of feed-forward blocks, one expert after another."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .feed_forward import ACTIVATIONS

Gate = Literal["concatenated", "interleaved"]


def activated(
    products: Tensor,
    activation: str,
    gate: str | None,
    limit: float | None,
    alpha: float,
    up_offset: float,
) -> Tensor:
    """An expert's hidden layer, from the outputs of its first weight."""

    def activate(x: Tensor) -> Tensor:
        return ACTIVATIONS[activation](x) if alpha == 1 else x * (alpha * x).sigmoid()

    if not gate:
        return activate(products)
    if gate == "interleaved":
        gates, ups = products[..., ::2], products[..., 1::2]
    else:
        gates, ups = products.tensor_split(2, dim=-1)
    if limit:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    return activate(gates) * (ups + up_offset if up_offset else ups)


def moe_feed_forward(
    input: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    *,
    activation: str = "silu",
    gate: Gate | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    weight_inputs: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """See `tk.functional.moe_feed_forward`. An index out of range adds nothing."""
    tokens, indices, weights = (
        x.unsqueeze(0).flatten(0, -2) for x in (input, expert_indices, expert_weights)
    )
    total = tokens.new_zeros(
        tokens.shape[0], w_out.shape[1], dtype=torch.promote_types(input.dtype, torch.float32)
    )
    dtype = input.dtype
    # Unbound at once, since each index would make a gradient as large as the whole stack.
    layers = [
        [None] * w_in.shape[0] if x is None else x.unbind() for x in (w_in, b_in, w_out, b_out)
    ]
    for expert, (first, first_bias, second, second_bias) in enumerate(zip(*layers, strict=True)):
        token, choice = torch.where(indices == expert)
        x, weight = tokens[token], weights[token, choice].unsqueeze(1)
        products = F.linear((x * weight).to(x.dtype) if weight_inputs else x, first, first_bias)
        hidden = activated(products, activation, gate, limit, alpha, up_offset)
        out = F.linear(hidden, second, second_bias)
        dtype = out.dtype  # which autocast may have narrowed
        total = total.index_add(0, token, (out if weight_inputs else out * weight).to(total.dtype))
    out = total.to(dtype).view(*input.shape[:-1], w_out.shape[1])
    return out if residual is None else out + residual
