import math

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.functional.cross_entropy import token_scores

from ..support.accuracy import check_op
from ..support.models import Kernels
from .test_cross_entropy import head, on, rows_per_chunk  # noqa: F401

pytestmark = pytest.mark.family("cross_entropy")
F32 = torch.float32


def check(backend, tensors, **options):
    return check_op(backend, "linear_log_probs", **tensors, **{"return_entropy": True} | options)


def test_a_temperature_over_several_chunks(backend, dtype, rows_per_chunk):  # noqa: F811
    rows_per_chunk(4)
    check(backend, head(dtype, (2, 5)), temperature=0.7)


def test_the_temperature_follows_the_scale_and_the_softcap(backend):
    check(backend, head(F32, (5,)), temperature=0.25, logit_scale=2.0, softcap=1.5)


def test_whole_blocks_and_a_tail(backend):
    tensors = head(F32, (3,), 8, 9001) | {"target": torch.tensor([0, 4100, 9000])}
    tensors["bias"] += torch.linspace(0, 9, 9001)  # so the maximum moves from block to block
    check(backend, tensors)


@pytest.mark.parametrize("return_entropy", [False, True])
def test_a_frozen_head(backend, return_entropy):
    check(backend, head(F32, (5,)), return_entropy=return_entropy, frozen=["weight", "bias"])


def test_a_frozen_head_makes_its_logits_once_unless_the_entropy_has_a_gradient():
    tensors = head(F32)
    tensors["input"].requires_grad_()
    for index, second_passes in enumerate((0, 1)):
        with Kernels() as kernels:
            results = [
                source.linear_log_probs(**tensors, return_entropy=True)[index]
                for source in (tk.functional, tk.reference)
            ]
            # What arrives for an ignored token must reach nothing.
            upstream = torch.randn(3, 7).masked_fill(tensors["target"] == -100, torch.nan)
            grads = [torch.autograd.grad(x, tensors["input"], upstream) for x in results]
        torch.testing.assert_close(*grads)
        assert kernels.calls["linear_cross_entropy_backward"] == second_passes


def test_forbidden_labels_add_nothing_to_the_entropy(backend):
    tensors = head(F32, (5,))
    tensors["bias"] = torch.cat([torch.full((11,), -torch.inf), tensors["bias"][11:] + 200])
    check(backend, tensors | {"target": torch.tensor([11, 100, -100, 50, 12])})


def test_the_steepest_entropy_does_not_overflow_float16(backend):
    """One label has half of the probability, and very many share the rest."""
    tensors = head(torch.float16, (1,), 8, 30000) | {"target": torch.tensor([1])}
    tensors["bias"] = torch.zeros(30000).index_fill(0, torch.tensor(0), math.log(30000)).half()
    tensors["weight"] *= 0.01

    check(backend, tensors, upstream=torch.ones_like)


def test_on_a_cpu_a_near_certain_token_keeps_its_digits():
    logits = torch.tensor([[30.0, 0, 0]], requires_grad=True)
    log_prob = tk.functional.linear_log_probs(logits, torch.eye(3), torch.tensor([0]))
    log_prob.backward()
    assert log_prob.item() == pytest.approx(-2 * math.exp(-30), rel=1e-5, abs=0)
    assert logits.grad[0, 0].item() == pytest.approx(2 * math.exp(-30), rel=1e-5, abs=0)


def test_the_mean_logit_and_whether_the_target_is_the_first_maximum(backend):
    logits = torch.zeros(5, 40).index_fill(1, torch.tensor([17, 39]), 4.0).to(backend.device)
    target = torch.tensor([17, 39, 0, -100, 20], device=backend.device)
    found = token_scores(logits, torch.eye(40, device=backend.device), None, target, 2.0, 1.0, None)
    assert found.is_top.tolist() == [True, False, False, False, False]
    assert found.mean_logits.tolist() == pytest.approx([0.1, 0.1, 0.1, 0, 0.1])


@pytest.mark.parametrize("mode", ["native", "reference"])
@pytest.mark.parametrize("tokens", [(8,), (0,), ()], ids=["all ignored", "no tokens", "a scalar"])
def test_nothing_to_score(device, mode, tokens):
    tensors = on(device, head(F32, tokens) | {"target": torch.full(tokens, -100)})
    with tk.backend(mode):
        results = tk.functional.linear_log_probs(**tensors, return_entropy=True)
    assert all(x.shape == tokens and not x.any() for x in results)
    sum(results).sum().backward()
    assert not any(tensors[name].grad.any() for name in ("input", "weight", "bias"))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("temperature", x) for x in (0, -1.0, torch.inf, torch.nan, "1", 1e-300)),
        ("target", torch.zeros(3, 6, dtype=torch.long)),
        ("target", torch.full((3, 7), 101)),
        ("weight", torch.zeros(101, 25)),
        ("bias", 1.0),
        ("softcap", 0),
    ],
)
def test_bad_input_is_named(name, bad):
    with pytest.raises((ValueError, TypeError), match=name):
        tk.functional.linear_log_probs(**head(F32) | {name: bad})
