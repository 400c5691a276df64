"""torch's ops in the place of each Triton kernel give what the CPU's kernel gives."""

import pytest
import torch

from transformer_kernels.backends import cuda
from transformer_kernels.backends.arguments import ARGUMENTS
from transformer_kernels.functional import attention_fallback, fallbacks
from transformer_kernels.reference.feed_forward import ACTIVATIONS

from ..support import direct_calls
from ..support.backends import redirected

OPS = [op for op in cuda.TRITON_OPS if op != "product_into"]  # which only calls cuBLAS
PLAIN = {"bias": None, "alibi_slopes": None, "softcap": 0.0}
NO_GATE = {"w_gate": None, "b_gate": None}


def fall_back(op, *arguments):
    return fallbacks.run(op, ARGUMENTS[op](*arguments))


def compare(op, sizes=None, **changes):
    given = direct_calls.arguments(op, **sizes or {}) | changes
    if given.get("mask_blocks") is not None:
        given["mask_blocks"] = fall_back("summarise_mask", given["attn_mask"])[0]
    if "stats" in given:  # so the kernel's backward pass follows the fallback's forward pass
        forward = op.replace("backward", "forward")
        saved = fall_back(forward, *(given[name] for name in ARGUMENTS[forward]._fields))
        given["out"], given["stats"] = saved
    expected = direct_calls.results(op, given)
    with redirected([op], fall_back), torch.autocast("cpu", torch.bfloat16):
        found = direct_calls.results(op, given)
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.parametrize("op", OPS)
def test_every_option_at_once(op):
    compare(op)


@pytest.mark.parametrize("op", [op for op in OPS if op.startswith(("attention", "packed"))])
@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["scored", "plain"])
def test_attention_a_few_queries_at_a_time(monkeypatch, op, changes):
    monkeypatch.setattr(attention_fallback, "_SCORES_AT_ONCE", 300)
    compare(op, **changes, **{"needs": 7} if changes and "backward" in op else {})


@pytest.mark.parametrize("op", ["attention_backward", "packed_attention_backward"])
def test_joined_gradients(op):
    compare(op, {"k": 19, "e": 8}, joined=True)


@pytest.mark.parametrize("op", ["feed_forward_forward", "feed_forward_backward"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_without_a_gate(op, activation):
    plain = {"products": torch.randn(1, 5, 6)} if "backward" in op else NO_GATE
    compare(op, activation=activation, **plain)


def test_the_loss_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(fallbacks, "_LOGITS_AT_ONCE", 20)
    compare("cross_entropy_rows", target=torch.tensor([0, -1, 8, 9, 3]))
