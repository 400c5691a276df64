"""Steps of generation that replay a CUDA graph give what the model's own steps do."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3

import transformer_kernels as tk
from transformer_kernels.engine.state import state_of
from transformer_kernels.huggingface.decoding import runner
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.models import assert_same
from .test_decoding_loop import (
    EVERYTHING,
    FAMILIES,
    GRAPHS,
    SAMPLING,
    TWELVE,
    assert_same_cache,
    cache_of,
    check_tokens,
    generated,
    spying_on,
)
from .test_families import family_pair
from .test_generation import prompts_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FAMILIES)
def test_with_graphs_later_calls_replay_the_first_ones(device, name):
    stock, fast = family_pair(name, device, options=GRAPHS)
    options, kept = {"eos_token_id": [2, 5], "max_new_tokens": 12, **SAMPLING}, []
    for length in (8, 11, 5):
        inputs = prompts_for(stock, 3, length)
        with spying_on(Stepper, "_execute") as execute:
            check_tokens(stock, fast, inputs, **options)
        assert execute.call_count == (0 if kept else 2)
        kept.append([generated(x, inputs, **options, **EVERYTHING) for x in (fast, stock)])
    assert len(state_of(fast).decoding.graphs.kept) == 1
    assert "a graph for each step" in str(tk.explain(fast)).partition("Left alone")[0]
    for ours, expected in kept:  # no later call has written to what an earlier one returned
        assert_same(ours.logits, expected.logits, atol=1e-4)
        assert_same_cache(cache_of(ours), cache_of(expected))


def test_a_step_that_ran_ahead_leaves_no_mark(device):
    stock, fast = family_pair("Gemma 3", device, options=GRAPHS)
    inputs, options = prompts_for(stock, 1), {"max_new_tokens": 12, **SAMPLING}
    tokens = generated(stock, inputs, **options, eos_token_id=None)[0, 8:].tolist()
    end = next(x for at, x in enumerate(tokens) if at > 3 and x not in tokens[:at])
    options |= {"eos_token_id": end, **EVERYTHING}
    with spying_on(Stepper, "run") as run:
        ours, expected = (generated(x, inputs, **options) for x in (fast, stock))
    # The prompt gave the first token, and one more step was thrown away.
    assert run.call_count == len(ours.logits) and 3 < len(ours.logits) < 12
    assert_same_cache(cache_of(ours), cache_of(expected))


def test_a_graph_that_replays_wrongly_is_not_used(device, monkeypatch):
    stock, fast = family_pair("Llama", device, options=GRAPHS)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    check_tokens(stock, fast, prompts_for(stock), **TWELVE)
    assert "its replay gave another result" in str(tk.explain(fast))


def test_graphs_follow_new_weights(device):
    stock, fast = family_pair("Gemma 3", device, options=GRAPHS)
    inputs = prompts_for(stock)
    check_tokens(stock, fast, inputs, **TWELVE)
    for model in (stock, fast):
        model.load_state_dict({k: x.flip(0) for k, x in model.state_dict().items()})
    check_tokens(stock, fast, inputs, **TWELVE)
    for model in (stock, fast):
        model.model.norm.weight.data = model.model.norm.weight.flip(0)
    check_tokens(stock, fast, inputs, **TWELVE)


@pytest.mark.parametrize("kind", ["a global", "a base class"])
def test_graphs_and_refusals_follow_patched_code(device, kind):
    stock, fast = family_pair("Gemma 3", device, options=GRAPHS)
    inputs, embed = prompts_for(stock), torch.nn.Embedding.forward
    patch = mock.patch.object(torch.nn.Embedding, "forward", lambda *x: embed(*x).flip(-1))
    if kind == "a global":
        patch = mock.patch.object(modeling_gemma3, "rotate_half", lambda x: x.flip(-1).sin())
    before = check_tokens(stock, fast, inputs, **TWELVE, **SAMPLING)
    with patch:
        ours, expected = (generated(x, inputs, **TWELVE, **SAMPLING) for x in (fast, stock))
    assert torch.equal(ours, expected) and not torch.equal(ours, before)
    check_tokens(stock, fast, inputs, **TWELVE, **SAMPLING)


@pytest.mark.parametrize("given", ["input_ids", "inputs_embeds", "position_ids"])
def test_no_step_runs_ahead_past_the_last_position(device, given):
    stock, fast = family_pair("GPT-2", device, options=GRAPHS, max_position_embeddings=12)
    ids = torch.randint(3, 50, (1, 8), device=device)
    inputs = {
        "input_ids": {"input_ids": ids},
        "inputs_embeds": {"inputs_embeds": stock.transformer.wte(ids)},
        "position_ids": {"input_ids": ids[:, :5], "position_ids": torch.arange(3, 8).to(ids)[None]},
    }[given]
    check_tokens(
        stock, fast, inputs, min_new_tokens=4, max_new_tokens=9, sequence_bias=[[[2], 1e4]]
    )


def test_graphs_keep_one_cache_for_a_kind_of_call_and_no_weight(device, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 2)
    stock, fast = family_pair("Llama", device, options=GRAPHS)
    inputs = prompts_for(stock, length=4)
    check_tokens(stock, fast, inputs, max_new_tokens=2)
    assert "no call has made enough tokens" in str(tk.explain(fast))
    check_tokens(stock, fast, inputs, min_new_tokens=28, max_new_tokens=28)
    with spying_on(Stepper, "trace") as trace:
        check_tokens(stock, fast, inputs, min_new_tokens=28, max_new_tokens=28)
    (stepper,) = state_of(fast).decoding.graphs.kept.values()
    assert not trace.called and stepper.sizes.capacity == 32
    weight = weakref.ref(fast.lm_head.weight.untyped_storage())
    fast.load_state_dict(copy.deepcopy(fast.state_dict()), assign=True)
    gc.collect()
    assert weight() is None
    with torch.no_grad():
        fast(**inputs)
    assert state_of(fast).decoding is None
