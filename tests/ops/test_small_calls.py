"""The smallest calls go to torch's own ops, and must behave as the larger ones do."""

import pytest
import torch

import transformer_kernels as tk

from .test_routing import kernels_of


def test_the_route_follows_the_size():
    query = torch.randn(1, 2, 1, 64)
    for length, kernels in ((8, []), (4096, ["add_norm_forward", "attention_forward"])):
        x = torch.randn(1, 2, length, 64)
        assert kernels == kernels_of(
            lambda x=x: tk.functional.attention(query, tk.functional.layer_norm(x, (64,)), x)
        )


def test_a_narrow_norm_keeps_its_gradients():
    x, bias = torch.randn(2000, 8).bfloat16().requires_grad_(), torch.zeros(8, requires_grad=True)
    tk.functional.layer_norm(x, (8,), None, bias).sum().backward()
    assert torch.equal(bias.grad, torch.full((8,), 2000.0))


@pytest.mark.parametrize("key", [(0, 2, 5, 8), (2, 2, 5, 0), (2, 0, 5, 8), (2, 3, 5, 8)], ids=str)
def test_bad_shapes_are_refused(key):
    with pytest.raises(ValueError, match=r"key|batch"):
        tk.functional.attention(torch.ones(2, 2, 1, 8), torch.ones(key), torch.ones(key))


def test_a_query_of_lower_rank_broadcasts():
    cache = torch.ones(1, 2, 5, 8)
    assert tk.functional.attention(torch.ones(3, 8), cache, cache, enable_gqa=True).shape == (
        1,
        2,
        3,
        8,
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_missing_dropout_rate_is_named(is_causal):
    x = torch.ones(1, 1, 2, 8)
    with pytest.raises(ValueError, match="dropout_p"):
        tk.functional.attention(x, x, x, None, None, is_causal)
