"""Whole models on a second device, on other architectures, and on the Triton kernels."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for

from ..support.models import assert_same
from ..swap.test_cuda_graphs import captured
from ..swap.test_decoding_loop import GRAPHS, TWELVE, check_tokens
from ..swap.test_families import family_pair, tensors_of
from ..swap.test_generation import prompts_for
from ..swap.test_training import step
from . import journal
from .test_routes import check_gradient

SLOW = pytest.mark.slow


def ours_in(entries):
    return {name for name in entries.names("op") if name.startswith("transformer_kernels::")}


def is_graphed(model):
    return "a graph for each step" in str(tk.explain(model)).partition("Left alone")[0]


@pytest.mark.parametrize(
    "name", ["Llama", *(pytest.param(x, marks=SLOW) for x in ("GPT-2", "T5", "Whisper"))]
)
def test_a_model_on_the_second_device_leaves_the_first_alone(name):
    stock, fast = family_pair(name, "cuda:1", options=GRAPHS)
    inputs, prompts = inputs_for(stock, 3, 14), prompts_for(stock)
    with journal.recording() as entries:
        assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
        check_tokens(stock, fast, prompts, **TWELVE)
    assert is_graphed(fast) and ours_in(entries) and torch.cuda.current_device() == 0
    # An event is waited for, whatever device is current.
    assert {entry.device for entry in entries if entry.name != "event"} == {1}


@torch.no_grad()
def test_a_model_follows_its_weights_from_device_to_device():
    stock, fast = family_pair("BERT", "cpu", options=GRAPHS)
    for device in ("cuda:0", "cuda:1", "cpu"):
        inputs = inputs_for(stock.to(device), 3, 14)
        del inputs["labels"]
        fast = fast.cpu() if device == "cpu" else captured(fast.to(device), **inputs)
        assert_same(tensors_of(fast(**inputs)), tensors_of(stock(**inputs)), atol=1e-4)


@SLOW
def test_a_model_that_is_spread_over_both_devices():
    accelerate = pytest.importorskip("accelerate")
    models = family_pair("Llama", "cpu", tie_word_embeddings=False)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0)
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), 1)
    stock, fast = (accelerate.dispatch_model(model, places) for model in models)
    inputs, prompts = inputs_for(stock, 3, 14), prompts_for(stock)
    with journal.recording() as entries:
        assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
    assert {x.device for x in entries if x.name in ours_in(entries)} == {0, 1}
    assert torch.equal(*(model.generate(**prompts, **TWELVE) for model in (fast, stock)))


@SLOW
@pytest.mark.card(sm=75)
@pytest.mark.filterwarnings("ignore:transformer_kernels")
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "T5"])
def test_a_card_before_sm_80_runs_on_torchs_ops(name):
    stock, fast = family_pair(name, "cuda", options={"fused_loss": name in ("GPT-2", "Llama")})
    with journal.recording() as entries:
        check_gradient(stock, fast, inputs_for(stock, 4, 32), torch.float16)
        if stock.can_generate():
            prompts = prompts_for(stock)
            assert torch.equal(*(model.generate(**prompts, **TWELVE) for model in (fast, stock)))
    assert not ours_in(entries)


@SLOW
@pytest.mark.filterwarnings("error:transformer_kernels")
@pytest.mark.parametrize(
    "sm", [pytest.param(x, marks=pytest.mark.card(sm=x, kernels="launcher")) for x in (86, 90, 120)]
)
def test_a_models_kernels_compile_and_load_for_each_architecture(sm):
    """The driver refuses a kernel that needs more shared memory than the card has."""
    assert torch.cuda.get_device_capability() == divmod(sm, 10)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    stock, fast = family_pair("Llama", "cuda:1", initializer_range=0.02, **sizes)
    with journal.recording() as entries:
        check_gradient(stock, fast, inputs_for(stock, 4, 160), torch.bfloat16)
        fast.bfloat16().generate(**prompts_for(stock), **TWELVE)
    launched = " ".join(set(entries.names("triton")))
    assert all(kernel in launched for kernel in ("attention", "rotary", "matvec")), launched
    # Triton launches on the current device, wherever its tensors are.
    assert {entry.device for entry in entries if entry.kind == "triton"} == {1}


@SLOW
@pytest.mark.card(kernels="interpreter")
class TestTritonKernels:
    @pytest.mark.parametrize("name", ["BERT", "Llama", "T5"])
    def test_training(self, name):
        stock, fast = family_pair(name, "cuda", options={"fused_loss": name == "Llama"}, layers=1)
        inputs = inputs_for(stock, 2, 14)
        with tk.backend("native"), journal.recording() as entries:
            ours = step(fast, inputs)
        assert_same(ours, step(stock, inputs), atol=1e-4)
        assert "card::interpret" in entries.names("op") and not ours_in(entries)

    def test_training_under_autocast(self):
        stock, fast = family_pair("Qwen3", "cuda", layers=1)
        with tk.backend("native"):
            check_gradient(stock, fast, inputs_for(stock, 2, 14), torch.bfloat16)

    @pytest.mark.parametrize("name", ["GPT-2", "Llama"])
    def test_generation_with_graphs(self, name):
        stock, fast = family_pair(name, "cuda", options=GRAPHS, layers=1)
        with tk.backend("native"):
            check_tokens(stock, fast, prompts_for(stock, 2), min_new_tokens=6, max_new_tokens=6)
        assert is_graphed(fast)
