"""The loop takes recent models, and those whose layers it has to trace or to call."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf

import transformer_kernels as tk
from benchmarks.recent_models import CLASSES, build
from transformer_kernels.engine.runtime import tapes
from transformer_kernels.engine.state import state_of
from transformer_kernels.huggingface.decoding import runner
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.models import Kernels, assert_same
from ..sweep.calls import named_tensors
from .test_decoding_check import as_library_code, lost_residual, unchecked_pair
from .test_decoding_children import subclassed
from .test_decoding_loop import (
    EVERYTHING,
    GRAPHS,
    SAMPLING,
    SLOW,
    TWELVE,
    cache_of,
    check_tokens,
    generated,
    refusal,
    spying_on,
)
from .test_generation import prompts_for


def pair_of(name, device="cpu", options=None, layers=2, **settings):
    if not hasattr(hf, CLASSES[name]):
        pytest.skip("this release of transformers lacks it")
    if name == "Gemma 4" and not hasattr(hf.cache_utils, "KVSharingDict"):
        settings["num_kv_shared_layers"] = 0  # in older releases such a layer has no plan
    torch.manual_seed(0)
    stock = build(name, width=128, layers=layers, vocab_size=50, **settings)
    for weight in stock.parameters():  # a fault would not show behind zeros and ones
        weight.data.add_(0.05 * torch.randn_like(weight))
    stock.to(device)
    return stock, tk.accelerate(copy.deepcopy(stock), **options or {})


def assert_same_cache(ours, expected):
    """With its recurrent states."""
    ours, expected = (named_tensors(x, "cache") for x in (ours, expected))
    assert ours.keys() == expected.keys()
    assert_same([*ours.values()], [*expected.values()], atol=1e-4)


def check_all(stock, fast, reason=None, inputs=None, **options):
    inputs, options = inputs or prompts_for(stock), TWELVE | EVERYTHING | options
    ours, expected = (generated(x, inputs, **options) for x in (fast, stock))
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert_same_cache(cache_of(ours), cache_of(expected))
    assert refusal(fast) is None if reason is None else reason in refusal(fast), refusal(fast)
    return ours, expected


QUICK = ("gpt-oss", "DeepSeek-V3", "Qwen3.5")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=SLOW) for x in CLASSES]
)
def test_recent_models_give_the_same_logits_and_cache_while_it_grows(monkeypatch, name):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 2)
    monkeypatch.setattr(runner, "_LEAST_STEPS", 0)
    windows = {"sliding_window": 6} if name in ("gpt-oss", "Gemma 4") else {}
    stock, fast = pair_of(name, layers=4 if name in ("Gemma 4", "Llama 4") else 2, **windows)
    with Kernels() as kernels:
        check_all(stock, fast)
    assert kernels.calls["decode_attention"]
    assert not any(x.called for x in state_of(fast).decoding.choices.values())


@pytest.mark.parametrize(
    "name", ["Qwen3-MoE", *(pytest.param(x, marks=SLOW) for x in ("DeepSeek-V3", "Gemma 4"))]
)
def test_finished_sequences_leave_the_batch(name):
    stock, fast = pair_of(name, layers=4 if name == "Gemma 4" else 2)
    options = {"eos_token_id": [2, 5, 8, 11, 14], "max_new_tokens": 14, **SAMPLING}
    with mock.patch.object(tapes, "_replay", side_effect=tapes._replay) as replay:
        check_tokens(stock, fast, prompts_for(stock, 6, 4), **options)
    assert replay.call_args.args[2] < 6


@SLOW
def test_chunked_attention_takes_real_masks_only_past_its_first_chunk():
    stock, fast = pair_of("Llama 4", attention_chunk_size=14)
    check_all(stock, fast, min_new_tokens=5, max_new_tokens=5)
    assert not state_of(fast).decoding.choices
    check_all(stock, fast)
    assert [x.why_real_masks is not None for x in state_of(fast).decoding.choices.values()] == [
        True
    ]


def test_a_wrong_step_leaves_a_recurrent_state_advanced_once():
    stock, fast = pair_of("Qwen3.5")
    with tk.backend("native"), lost_residual():
        check_all(stock, fast, "gave another result")


@SLOW
@pytest.mark.parametrize("call", [2, 7], ids=["in the check", "after it"])
def test_a_step_that_stops_half_way_leaves_a_recurrent_state_advanced_once(call):
    stock = pair_of("Qwen3.5")[0]
    after = lambda module, x, out: out[..., :1] if module.calls == call else out  # noqa: E731
    subclassed(stock.model.layers[1].mlp, after)
    check_all(stock, tk.accelerate(copy.deepcopy(stock)))


@SLOW
def test_an_interrupt_leaves_the_users_recurrent_state_after_a_whole_step():
    stock, fast = pair_of("Qwen3.5")
    inputs, cache = prompts_for(stock), hf.DynamicCache(config=stock.config)
    real, count = Stepper.advance, mock.Mock(side_effect=[None] * 4 + [KeyboardInterrupt])
    with (
        mock.patch.object(Stepper, "advance", lambda *args: count() or real(*args)),
        pytest.raises(KeyboardInterrupt),
    ):
        generated(fast, inputs, past_key_values=cache, **TWELVE)
    five = {"min_new_tokens": 5, "max_new_tokens": 5, "return_dict_in_generate": True}
    assert_same_cache(cache, cache_of(generated(stock, inputs, **five)))


@SLOW
def test_a_few_tokens_do_not_repay_a_slow_trace():
    stock, fast = pair_of("Qwen3.5")
    check_all(stock, fast)
    check_all(stock, fast, "so few tokens", min_new_tokens=4, max_new_tokens=4)
    check_all(stock, fast)


@SLOW
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3.5", "gpt-oss", "DeepSeek-V3", "Gemma 4"])
def test_later_calls_replay_a_graph(device, name):
    stock, fast = pair_of(name, device, GRAPHS, layers=4 if name == "Gemma 4" else 2)
    if name in ("gpt-oss", "DeepSeek-V3"):  # stock's default asks for a real card's bandwidth
        stock.set_experts_implementation("eager")
    kept = []
    for length in (8, 5):
        inputs = prompts_for(stock, 2, length)
        with spying_on(Stepper, "trace") as trace:
            kept.append(check_all(stock, fast, inputs=inputs, min_new_tokens=6, max_new_tokens=6))
        assert trace.called == (length == 8)
    assert "a graph for each step" in str(tk.explain(fast)).partition("Left alone")[0]
    assert_same_cache(*map(cache_of, kept[0]))  # the later call has not written to it


@SLOW
@pytest.mark.gpu
def test_a_step_that_ran_ahead_leaves_no_mark_on_a_recurrent_state(device):
    stock, fast = pair_of("Qwen3.5", device, GRAPHS)
    inputs, options = prompts_for(stock, 1), {"min_new_tokens": 0, **SAMPLING}
    tokens = generated(stock, inputs, **SAMPLING, max_new_tokens=12, eos_token_id=None)[0, 8:]
    end = next(x for at, x in enumerate(tokens.tolist()) if at > 3 and x not in tokens[:at])
    with spying_on(Stepper, "run") as run:
        ours, _ = check_all(stock, fast, inputs=inputs, eos_token_id=end, **options)
    assert run.call_count == len(ours.logits) < 12


UNPLANNED = """
def forward(self, hidden_states, *args, cache=None, past_key_values=None, **kwargs):
    kwargs["past_key_values" if cache is None else "cache"] = cache = cache or past_key_values
    lengths = [int(cache.get_seq_length(at)) for at in range(3)]
    hidden_states = hidden_states * (1 + (lengths[0] + 2 * lengths[1] + 4 * lengths[2]) % 5 / 9)
    {}
    return stock(self, hidden_states, *args, **kwargs)
"""


def pair_with_unplanned_layer(line="", **names):
    """The second of three reads the lengths of a layer before it, of its own and of a later one."""
    layer = hf.models.mistral.modeling_mistral.MistralDecoderLayer
    forward = as_library_code(UNPLANNED.format(line), stock=layer.forward, **names)

    def prepare(model):
        members = {"forward": forward, "__module__": "transformers.x"}
        model.model.layers[1].__class__ = type("Unplanned", (layer,), members)
        model.model.layers[1].register_buffer("count", torch.zeros(()))

    return unchecked_pair("Mistral", prepare, layers=3)


def test_a_layer_with_no_plan_is_called_with_true_lengths_and_masks():
    stock, fast = pair_with_unplanned_layer()
    for _ in range(2):
        with Kernels() as kernels:
            check_all(stock, fast)
        assert kernels.calls["decode_attention"]


@SLOW
@pytest.mark.parametrize("line", ["self.count.add_(1)", "self.count = self.count + 1"])
def test_a_layer_that_keeps_a_state_of_its_own_runs_once_for_each_token(line):
    stock, fast = pair_with_unplanned_layer(line)
    check_all(stock, fast, "keeps a state outside its cache")
    assert fast.model.layers[1].count == 12


@SLOW
def test_a_users_function_in_a_layer_runs_once_for_each_token():
    calls = []
    stock, fast = pair_with_unplanned_layer("note()", note=lambda: calls.append(1))
    check_all(stock, fast, "which is not from torch")
    assert len(calls) == 2 * 12
