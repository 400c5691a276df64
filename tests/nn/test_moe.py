import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk

from ..support.models import Kernels


def every_expert_on_every_token(module, x):
    probabilities = module.router(x).softmax(-1)
    weights = probabilities * (probabilities >= probabilities.topk(module.top_k).values[..., -1:])
    weights = weights / weights.sum(-1, keepdim=True) if module.normalize else weights
    hidden = torch.einsum("btf,euf->bteu", x, module.w_in)
    if module.gated:
        gate, up = hidden.chunk(2, -1)
        outs = torch.einsum("bteu,efu->btef", F.silu(gate) * up, module.w_out)
    else:
        hidden = F.silu(hidden + module.b_in)
        outs = torch.einsum("bteu,efu->btef", hidden, module.w_out) + module.b_out
    return (outs * weights[..., None]).sum(-2)


@pytest.mark.parametrize(
    "options", [{}, {"gated": False, "bias": True, "normalize": False}], ids=str
)
def test_values_and_gradients(options):
    module, x = tk.nn.MoEFeedForward(16, 24, 6, 2, **options), torch.randn(2, 9, 16)
    with Kernels() as kernels:
        out, logits = module(x, return_router_logits=True)
        grads = torch.autograd.grad(out.square().sum(), [*module.parameters()])
    assert kernels.calls == {"moe_forward": 1, "moe_backward": 1}
    expected = every_expert_on_every_token(module, x)
    torch.testing.assert_close((out, logits), (expected, module.router(x)))
    torch.testing.assert_close(
        grads, torch.autograd.grad(expected.square().sum(), [*module.parameters()])
    )


def test_it_trains_under_autocast():
    module = tk.nn.MoEFeedForward(16, 24, 6, 2)
    with torch.autocast("cpu", torch.bfloat16):
        out = module(torch.randn(5, 16))
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and all(x.grad.any() for x in module.parameters())


@pytest.mark.slow
def test_an_export_holds_for_another_routing():
    module = tk.nn.MoEFeedForward(16, 24, 3, 2)
    exported, x = torch.export.export(module, (torch.randn(5, 16),)).module(), torch.randn(5, 16)
    torch.testing.assert_close(exported(x), module(x))


def test_top_k_is_checked():
    with pytest.raises(ValueError, match="top_k must be 1 to num_experts"):
        tk.nn.MoEFeedForward(16, 24, 2, 3)
