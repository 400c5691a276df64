"""A mixture of experts on a GPU: its routes, graphs and replays, none of which waits."""

from types import SimpleNamespace

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda
from transformer_kernels.backends.arguments import Moe
from transformer_kernels.backends.triton import replay
from transformer_kernels.functional import moe_grouped, routing

from ..ops.test_fallbacks import fall_back
from ..ops.test_moe import CLAMPED, each_order, mixture
from ..support.accuracy import check_op, differentiate
from ..support.backends import FAMILIES, redirected
from . import journal, kernels

SLOW, BF16, CARD = pytest.mark.slow, torch.bfloat16, SimpleNamespace(device="cuda")
LARGE, GROUPED = (moe_grouped.LARGE_BATCH,), "cutlass::grouped_mm"
each_kind = pytest.mark.parametrize(
    "options",
    [CLAMPED, {"gate": "concatenated", "weight_inputs": True}, {"activation": "gelu"}],
    ids=["gpt-oss", "Llama 4", "plain"],
)


def on_card(given):
    return {name: x.cuda() if torch.is_tensor(x) else x for name, x in given.items()}


def ops_of(given):
    """Those of a forward and a backward pass, which must not wait for the card."""
    given = on_card(given)
    leaves = [given[name].requires_grad_() for name in Moe._fields[2:7]]
    for _ in range(2):  # the first has the self-check's trials
        with journal.recording() as entries:
            out = tk.functional.moe_feed_forward(**given)
            torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert not entries.names("sync")
    return set(entries.names("op"))


@pytest.mark.parametrize(
    ("sm", "dtype_", "tokens", "hidden", "is_torchs"),
    [
        (90, BF16, 512, 16, True),
        (100, BF16, 512, 16, True),
        (90, BF16, 511, 16, False),
        (90, BF16, 512, 20, False),  # torch's product takes only rows of whole 16 bytes
        (90, torch.float16, 512, 16, False),
        (80, BF16, 512, 16, False),
        (120, BF16, 512, 16, False),
    ],
    ids=str,
)
def test_large_batches_are_torchs_where_its_product_is_native(
    monkeypatch, sm, dtype_, tokens, hidden, is_torchs
):
    monkeypatch.setattr(cuda, "architecture", lambda index: sm)
    found = ops_of(mixture(dtype_, (tokens,), hidden=hidden))
    assert (GROUPED in found) == is_torchs
    assert ("transformer_kernels::moe_backward" in found) != is_torchs


def test_the_tuner_can_give_large_batches_to_our_kernel(monkeypatch):
    monkeypatch.setitem(routing.ROUTES, "90", {"moe": {"16bit narrow training": 1024}})
    assert GROUPED in ops_of(mixture(BF16, (1023,), hidden=16))
    assert GROUPED not in ops_of(mixture(BF16, (1024,), hidden=16))


@each_order
@each_kind
def test_the_grouped_route_is_accurate(order, options):
    given = mixture(BF16, (2, 256), hidden=16, order=order, **options)
    given |= {"expert_weights": given["expert_weights"].float(), "residual": given["input"] * 2}
    with journal.recording() as entries:
        check_op(CARD, "moe_feed_forward", **given)
    assert GROUPED in entries.names("op")


@each_order
@pytest.mark.parametrize("sm", [90, pytest.param(100, marks=[SLOW, pytest.mark.card(sm=100)])])
def test_the_grouped_route_gives_an_idle_expert_zeros_in_its_own_layout(order, sm):
    given = on_card(mixture(BF16, LARGE, hidden=16, order=order))
    found = differentiate(tk.functional.moe_feed_forward, given)
    for name in Moe._fields[3:7]:
        grad = found[f"gradient of {name}"]
        assert grad.stride() == given[name].stride() and grad[0].any() and not grad[-1].any()


def test_the_grouped_route_saves_no_gathered_tokens_and_refuses_a_wrong_index():
    given, saved = on_card(mixture(BF16, LARGE, hidden=16)), []
    given["w_in"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        tk.functional.moe_feed_forward(**given)
    assert [x.shape for x in saved if not any(x is y for y in given.values())] == [(1024, 16)]
    given["expert_indices"][3, 1] = 5
    with pytest.raises(RuntimeError, match="expert_indices must be"):
        tk.functional.moe_feed_forward(**given)


@SLOW
def test_the_grouped_route_compiles_whole():
    given = on_card(mixture(BF16, LARGE, hidden=16, **CLAMPED))
    compiled = torch.compile(tk.functional.moe_feed_forward, fullgraph=True, backend="aot_eager")
    found, expected = (differentiate(x, given) for x in (compiled, tk.functional.moe_feed_forward))
    torch.testing.assert_close(found, expected)


@each_kind
def test_what_replaces_a_failed_kernel_is_accurate_and_never_waits(options):
    given = mixture(torch.float16, (37,), experts=9, k=3, **options)
    with redirected(FAMILIES["moe"], fall_back, "CUDA"):
        assert "aten::index_add_" in ops_of(given)
        check_op(CARD, "moe_feed_forward", **given)


@SLOW
@pytest.mark.card(kernels="interpreter")
@pytest.mark.parametrize("tokens", [1, 16, 17])
class TestTritonKernels:
    def test_a_graph_follows_the_routing(self, tokens):
        given, graph = on_card(mixture(BF16, (tokens,), **CLAMPED)), torch.cuda.CUDAGraph()
        with tk.backend("native"):
            with journal.recording() as entries, torch.cuda.graph(graph):
                out = tk.functional.moe_feed_forward(**given)
            assert entries.names("op") == ["card::interpret"] * (2 if tokens <= 16 else 4)
            given["expert_indices"].copy_(4 - given["expert_indices"])
            graph.replay()
            assert torch.equal(out, tk.functional.moe_feed_forward(**given))

    def test_a_replay_on_other_addresses_gives_the_same_bits(self, tokens, request):
        """`check_op` makes the second call."""
        request.addfinalizer(replay.forget)
        given = mixture(BF16, (tokens,), **CLAMPED)
        with kernels.replayable(), tk.backend("native"):
            for frozen in (given.keys(), ()):
                check_op(CARD, "moe_feed_forward", frozen, **given)
        assert replay._plans
