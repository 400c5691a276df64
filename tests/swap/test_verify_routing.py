"""`verify` on a mixture of experts, where rounding decides a router's near-ties."""

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.swap.generated import is_accelerated
from transformer_kernels.verify import runs

from ..support.models import batch, labelled, tiny


class Mixture(nn.Module):
    """Its last two experts are a `gap` apart. The other settings apply once it is accelerated."""

    def __init__(self, gap=2**-7, bias=0.0, scale=1.0, reorders=False):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4), nn.Parameter(torch.randn(4, 32, 32))
        self.gap, self.bias, self.scale, self.reorders = gap, bias, scale, reorders

    def forward(self, x):
        is_fast = is_accelerated(self)
        order = torch.arange(len(x)).flip(0) if is_fast and self.reorders else torch.arange(len(x))
        x = x[order]
        scores = self.router(x).sigmoid() / 8 + torch.tensor([1, 0, 0.5, 0.5]).to(x.dtype)
        third = scores[:, 2:3] * (1 - self.gap + self.bias * is_fast)
        indices = torch.cat([scores[:, :3], third], dim=1).topk(2).indices
        out = torch.einsum("tf,tkfo,tk->to", x, self.experts[indices], scores.gather(1, indices))
        return out[order] * (self.scale if is_fast else 1)


def verified(gradients=False, **faults):
    x = torch.randn(40, 32, dtype=torch.bfloat16)
    return tk.verify(Mixture(**faults).bfloat16(), x, gradients=gradients)


@pytest.mark.parametrize("reorders", [False, True], ids=["same rows", "other rows"])
def test_a_near_tie_may_go_to_either_expert(reorders, monkeypatch):
    assert verified(bias=2**-6, reorders=reorders, gradients=True).ok
    monkeypatch.setattr(runs, "has_experts", lambda model: False)
    assert not verified(bias=2**-6, reorders=reorders).ok


def test_another_expert_is_a_fault_where_there_was_no_tie():
    assert not verified(gap=0.125, bias=0.25).ok


def test_a_near_tie_hides_no_fault_in_the_experts():
    assert not verified(bias=2**-6, scale=1.03).ok


@pytest.mark.parametrize(
    "call", ["loss", *(pytest.param(x, marks=pytest.mark.slow) for x in ("forward", "generate"))]
)
def test_a_librarys_mixture_passes_and_a_wrong_expert_fails(call, monkeypatch):
    """The loss skips padding, and the decoding loop runs some steps twice."""
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny("Qwen3MoeForCausalLM", num_key_value_heads=2, pad_token_id=1, **sizes).bfloat16()
    model = tk.accelerate(model, fused_loss="always")

    def verify():
        if call == "generate":
            return tk.verify(model.generate, **batch(padding="left"), max_new_tokens=4)
        inputs = labelled("", batch()) if call == "loss" else batch()
        return tk.verify(model, **inputs, use_cache=False, gradients=call == "loss")

    assert (result := verify()).ok, result
    copy = tk.verify.__globals__["accelerated_copy"]

    def faulty(model):
        experts = (fast := copy(model)).model.layers[0].mlp.experts
        scales = torch.tensor([1.0] * 7 + [-1.0], dtype=torch.bfloat16)[:, None, None]
        experts.down_proj = nn.Parameter(experts.down_proj * scales)
        return fast

    monkeypatch.setitem(tk.verify.__globals__, "accelerated_copy", faulty)
    assert not verify().ok
