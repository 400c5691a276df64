"""A mixture of experts' feed-forward blocks, once a router has chosen among them."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Moe
from ..reference.moe import Gate
from . import autocast, gradients, moe_grouped, routing
from .moe_gradients import Options, with_kernel, with_reference


def _choose(call: Moe) -> routing.Route:
    input, choices = call.input, (call.expert_indices, call.expert_weights)
    layers = (call.w_in, call.b_in, call.w_out, call.b_out)
    return routing.choose("feed_forward", (input, *choices, *layers, call.residual))


def with_torch(*arguments: Any) -> Tensor:
    """Takes the op's arguments."""
    call = Moe(*arguments)
    if call.input.is_cuda and _choose(call) == "either":
        return moe_grouped.with_grouped_products(call)
    indices, experts = call.expert_indices, call.w_in.shape[0]
    if routing.can_read(indices):
        checks.expert_indices(indices, experts)
    else:
        checks.expert_indices_on_device(indices, experts)
    return with_reference(call)


def route_of(call: Moe) -> routing.Route:
    if (route := _choose(call)) != "either":
        return route
    input = call.input
    if not input.is_cpu:
        return "torch" if moe_grouped.is_default_for(call) else "native"
    if torch.compiler.is_compiling():  # torch's form has shapes that depend on the indices
        return "native"
    # Each expert is a feed-forward block on its share of the tokens.
    tokens = call.expert_indices.numel() // max(call.w_in.shape[:1].numel(), 1)
    use = "training" if call.keep_products else "inference"
    return "native" if routing.pays_on_cpu("feed_forward", input, use, tokens) else "torch"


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
    """For each token, the weighted sum of its chosen experts' feed-forward blocks.

        hidden = activation(linear(input, w_in[e], b_in[e]))    for e = expert_indices[..., j]
        out += expert_weights[..., j] * linear(hidden, w_out[e], b_out[e])

    Weights are stacks in `nn.Linear`'s layout, `[experts, outputs, features]`. Pass a transposed
    stack as `.mT`, which copies nothing. `activation` and `residual` are as in `feed_forward`.

    gate: `w_in` has twice the rows, and `hidden = activation(gate) * (up + up_offset)`. With
        "concatenated" the gate's rows come first, and with "interleaved" they are the even ones.
    limit: first `gate = min(gate, limit)` and `up = clamp(up, -limit, limit)`.
    alpha: "silu" becomes `x * sigmoid(alpha * x)`.
    weight_inputs: `expert_weights` scale each expert's input, and not its output.
    """
    checks.are_tensors(
        input=input,
        expert_indices=expert_indices,
        expert_weights=expert_weights,
        w_in=w_in,
        w_out=w_out,
    )
    checks.are_tensors_or_none(b_in=b_in, b_out=b_out, residual=residual)
    checks.activation(activation)
    if gate not in (None, "concatenated", "interleaved"):
        raise ValueError(f"gate must be 'concatenated', 'interleaved' or None, not {gate!r}")
    bound = 0.0 if limit is None else checks.factor("limit", limit)
    options = Options(
        activation, gate or "", bound, checks.factor("alpha", alpha), up_offset, weight_inputs
    )
    input, *layers = autocast.narrow(input, w_in, b_in, w_out, b_out)
    training = gradients.are_needed(input, expert_weights, *layers, residual)
    call = Moe._make([input, expert_indices, expert_weights, *layers, residual, *options, training])
    if route_of(call) == "native":
        return with_kernel(call)
    checks.shapes(call)
    return with_torch(*call)
