"""The decoding loop as a trainer meets it: under autocast, and in training mode."""

import contextlib
import copy
import types

import peft
import pytest
import torch
import transformers as hf
from accelerate.utils import convert_outputs_to_fp32

import transformer_kernels as tk
from transformer_kernels.engine.state import state_of
from transformer_kernels.huggingface.decoding import runner
from transformer_kernels.huggingface.decoding.cache import parts_of
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.accuracy import assert_accurate
from ..support.models import NO_DROPOUT, batch, tiny
from .test_decoding_loop import (
    EVERYTHING,
    SAMPLING,
    SLOW,
    TWELVE,
    cache_of,
    check_tokens,
    generated,
    refusal,
    spying_on,
)
from .test_families import family_pair
from .test_generation import prompts_for

BF16 = torch.bfloat16


class Forced(hf.LogitsProcessor):
    """Every run takes the same tokens, so that all of their logits can be compared."""

    def __call__(self, input_ids, scores):
        token = torch.arange(scores.shape[1], device=scores.device) == 3 + input_ids.shape[1] % 20
        return scores.masked_fill(~token, -torch.inf)


def forced(model, inputs, **options):
    inputs = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
    return generated(model, inputs, logits_processor=[Forced()], **TWELVE, **EVERYTHING, **options)


def check_under_autocast(stock, fast, wide, autocast):
    inputs = prompts_for(stock)
    with autocast, spying_on(Stepper, "advance") as advance:
        ours, theirs = forced(fast, inputs), forced(stock, inputs)
    assert refusal(fast) is None and advance.call_count == 11
    runs = (ours, theirs, forced(wide, inputs))
    assert_accurate(
        *(torch.stack(x.logits).to(BF16) for x in runs[:2]), torch.stack(runs[2].logits)
    )
    for parts in zip(*(parts_of(cache_of(x)) for x in runs), strict=True):
        for layers in zip(*(x.layers for x in parts), strict=True):
            for name in ("keys", "values"):
                found, expected, exact = (getattr(x, name) for x in layers)
                assert found.dtype == expected.dtype
                assert_accurate(found.to(BF16), expected.to(BF16), exact, name)


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("Llama", torch.float32),
        *(pytest.param(x, torch.float32, marks=SLOW) for x in ("GPT-2", "Gemma 3", "T5", "BART")),
        *(pytest.param(x, BF16, marks=SLOW) for x in ("Llama", "GPT-2")),
    ],
    ids=str,
)
def test_under_autocast_the_logits_and_the_cache_are_as_accurate(
    device, monkeypatch, family, weights
):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 2)  # so the cache is handed back, and taken again
    stock, fast = (x.to(weights) for x in family_pair(family, device))
    check_under_autocast(stock, fast, copy.deepcopy(stock).double(), torch.autocast(device, BF16))


@SLOW
@pytest.mark.parametrize("weights", [torch.float32, BF16], ids=str)
def test_lora_in_training_mode_under_autocast(device, weights):
    stock = with_lora(family_pair("Llama", device)[0].to(weights)).train().get_base_model()
    fast, wide = tk.accelerate(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    check_under_autocast(stock, fast, wide, torch.autocast(device, BF16))


@SLOW
@pytest.mark.card
def test_under_autocast_a_graph_follows_the_weights_from_call_to_call():
    stock, fast = family_pair("Llama", "cuda", options={"cuda_graphs": True})
    for _ in range(2):
        wide = copy.deepcopy(stock).double()
        check_under_autocast(stock, fast, wide, torch.autocast("cuda", BF16))
        assert state_of(fast).notes["a graph for each step"].is_swapped
        for x in (*stock.parameters(), *fast.parameters()):
            x.data.mul_(1.3)


@SLOW
def test_the_autocast_that_accelerate_puts_around_forward():
    stock, fast = family_pair("Llama", "cpu")
    wide = copy.deepcopy(stock).double()
    for model in (stock, fast):
        narrowed = torch.autocast("cpu", BF16)(type(model).forward)
        model.forward = types.MethodType(convert_outputs_to_fp32(narrowed), model)
    check_under_autocast(stock, fast, wide, contextlib.nullcontext())


@SLOW
@pytest.mark.parametrize("case", ["a hook", "float16", "many sequences", "its own masks"])
def test_what_autocast_leaves_to_transformers(case):
    name = "BloomForCausalLM" if case == "its own masks" else "LlamaForCausalLM"
    fast, seen = (
        tk.accelerate(tiny(name).half() if case == "float16" else tiny(name, "cpu", None)),
        [],
    )
    if case == "a hook":
        fast.model.layers[0].mlp.up_proj.register_forward_hook(lambda *x: seen.append(x[2].dtype))
    inputs = batch(padding="left", lengths=[3, 5] * (17 if case == "many sequences" else 1))
    with torch.autocast("cpu", BF16):
        generated(fast, inputs, **TWELVE)
    assert "autocast was on" in refusal(fast) and set(seen) <= {BF16}
    generated(fast, inputs, **TWELVE)
    assert refusal(fast) is None


@pytest.mark.parametrize("name", [pytest.param("LlamaForCausalLM", marks=SLOW), "GPT2LMHeadModel"])
def test_training_mode_with_no_dropout_gives_the_same_tokens(device, name):
    stock = tiny(name, device, **NO_DROPOUT).train()
    stock.enable_input_require_grads()
    fast = tk.accelerate(copy.deepcopy(stock))
    check_tokens(stock, fast, batch(device, "left"), **TWELVE, **SAMPLING)


@pytest.mark.parametrize(
    "rate", ["attn_pdrop", *(pytest.param(x, marks=SLOW) for x in ("embd_pdrop", "lora_dropout"))]
)
def test_active_dropout_leaves_the_steps_to_transformers(device, rate):
    """The rate is too low for any comparison of results to notice it."""
    model = tiny("GPT2LMHeadModel", device, **NO_DROPOUT | {rate: 1e-3})
    if rate == "lora_dropout":
        model = with_lora(model, lora_dropout=1e-3, fan_in_fan_out=True).get_base_model()
    tk.accelerate(model)
    for training in (True, False, True):
        generated(model.train(training), batch(device, "left"), **TWELVE)
        assert "as dropout does" in refusal(model) if training else refusal(model) is None


@SLOW
def test_a_child_that_starts_training_mode_during_the_prompt_is_followed():
    model = tk.accelerate(tiny("GPT2LMHeadModel", **NO_DROPOUT | {"attn_pdrop": 1e-3}))
    model.transformer.h[1].mlp.c_proj.register_forward_hook(lambda *_: model.train() and None)
    generated(model, batch(padding="left"), **TWELVE)
    assert "was changed" in refusal(model)


def enable_checkpointing(model):
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{name}_checkpointing_disable")()
    getattr(model, f"{name}_checkpointing_enable")()


@SLOW
def test_checkpointing_gives_the_same_tokens():
    models = [x.train() for x in family_pair("Llama", "cpu")]
    for model in models:
        enable_checkpointing(model)
    inputs = prompts_for(models[0])
    assert torch.equal(*(generated(x, inputs, **TWELVE, **SAMPLING) for x in models))


def test_checkpointing_may_be_turned_off_and_on_at_every_step():
    model, inputs = tk.accelerate(tiny("LlamaForCausalLM")).train().requires_grad_(False), batch()
    plans = set()
    for step in range(5):
        enable_checkpointing(model)
        assert model(**inputs, use_cache=False).logits.requires_grad
        if step:
            plans |= {state_of(model.model.layers[0]).latest, next(iter(state_of(model).readings))}
    assert len(plans) == 2
    model.disable_input_require_grads()  # as in stock, the earlier hooks stay
    assert model(**inputs, use_cache=False).logits.requires_grad
