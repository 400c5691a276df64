"""TRL's trainers with their defaults, and the head that they put on a model."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import transformers as hf

import transformer_kernels as tk
from benchmarks import trainers
from transformer_kernels.engine.state import state_of
from transformer_kernels.huggingface import trl_head
from transformer_kernels.huggingface.decoding.stepper import Stepper

from ..support.accuracy import assert_accurate
from ..support.models import NO_DROPOUT, Kernels, assert_same, batch, labelled, plans_run, tiny
from .test_decoding_loop import SAMPLING, TWELVE, check_tokens, spying_on
from .test_skip_padding import packs

SLOW = pytest.mark.slow
SCORES = ("log_probs", "entropy", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def utils():
    """Importing TRL takes seconds, which only the tests that run should pay."""
    pytest.importorskip("datasets")
    return pytest.importorskip("trl.trainer.utils")


class Gradients(hf.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        self.steps.append(torch.cat(grads))


def trained(trainer):
    """Each step's gradients, and what was logged."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    return gradients.steps, trainer.state.log_history[:-1]


def trl_run(kind, model, folder, **settings):
    sampling = {"num_generations": 2, "max_completion_length": 10} if kind == "GRPO" else {}
    settings = {"max_steps": 3, "logging_steps": 1, "max_grad_norm": 0.0} | sampling | settings
    return trained(trainers.trl_trainer(kind, model, (4, 9, 17), folder, **settings))


def ours_ran(kernels, ran, advance, kind, steps=3):
    passes = 2 if kind == "DPO" else 1
    assert kernels.calls["linear_cross_entropy_forward"] >= passes * steps
    assert kernels.calls["packed_attention_backward"] == 2 * steps and packs(ran)
    assert advance.call_count == (9 * steps if kind == "GRPO" else 0)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("GRPO", True),
        *(pytest.param(kind, True, marks=SLOW) for kind in ("SFT", "DPO")),
        *(pytest.param(kind, False, marks=SLOW) for kind in ("SFT", "GRPO")),
    ],
)
def test_in_float32_training_follows_stock(tmp_path, kind, lora):
    stock = tiny("LlamaForCausalLM", num_key_value_heads=1)
    fast = tk.accelerate(copy.deepcopy(stock))
    settings = {"lora": lora, "bf16": False, "optim": "sgd", "learning_rate": 0.05}
    with Kernels() as kernels, plans_run() as ran, spying_on(Stepper, "advance") as advance:
        gradients, logs = trl_run(kind, fast, tmp_path, **settings)
    ours_ran(kernels, ran, advance, kind)
    expected, stock_logs = trl_run(kind, stock, tmp_path, **settings)
    assert_same(gradients, expected)
    untimed = (
        [{k: x for k, x in log.items() if "time" not in k} for log in own]
        for own in (logs, stock_logs)
    )
    assert_same(*untimed)


@SLOW
@pytest.mark.parametrize(
    ("kind", "lora"), [("SFT", True), ("DPO", True), ("GRPO", True), ("GRPO", False)]
)
def test_with_the_defaults_the_gradients_are_as_accurate_as_stocks(tmp_path, kind, lora):
    stock = tiny("LlamaForCausalLM", num_key_value_heads=1)
    fast, wide = tk.accelerate(copy.deepcopy(stock)), copy.deepcopy(stock)
    # Rounding could choose another sample. The random numbers alone choose among equal scores.
    settings = {"lora": lora} | ({"temperature": 30.0} if kind == "GRPO" else {})
    with Kernels() as kernels, plans_run() as ran, spying_on(Stepper, "advance") as advance:
        gradients, logs = trl_run(kind, fast, tmp_path, **settings)
    ours_ran(kernels, ran, advance, kind)
    theirs = trl_run(kind, stock, tmp_path, **settings)[0]
    exact = trl_run(kind, wide, tmp_path, bf16=False, **settings)[0]
    for found, expected, truth in zip(gradients, theirs, exact, strict=True):
        assert not torch.equal(expected, truth), "autocast was off"
        assert_accurate(found.bfloat16(), expected.bfloat16(), truth.double())
    if kind == "DPO":  # a fresh adapter changes no bit
        assert logs[0]["rewards/chosen"] == logs[0]["rewards/rejected"] == 0


@SLOW
def test_grpo_keeps_its_plans_over_many_steps(tmp_path):
    model = tk.accelerate(tiny("LlamaForCausalLM"))
    with Kernels() as kernels:
        trl_run("GRPO", model, tmp_path, max_steps=24, beta=0.1)
    assert kernels.calls["packed_attention_backward"] == 2 * 24


def headed_pair(utils, name="LlamaForCausalLM", device="cpu", first="accelerate", **options):
    config = (
        {"head_dim": 16, "num_key_value_heads": 1, "final_logit_softcapping": 2.0}
        if "Gemma" in name
        else {}
    )
    stock = tiny(name, device, None, **NO_DROPOUT, **config).train()
    fast = copy.deepcopy(stock)
    for model in (stock, tk.accelerate(fast) if first == "accelerate" else fast):
        utils.add_fused_lm_head(model, **{"outputs": SCORES} | options)
    return stock, fast if first == "accelerate" else tk.accelerate(fast)


def check_head(stock, fast, inputs):
    """Returns whether our loss's kernel ran, and whether the padding was skipped."""
    results = []
    for model in (stock, fast):
        with Kernels() as kernels, plans_run() as ran:
            outputs = model(**inputs, fused_lm_head=True)
            loss = outputs.loss + outputs.get("entropy", torch.zeros(())).sum() / 50
            results.append([dict(outputs), torch.autograd.grad(loss, [*model.parameters()])])
    assert_same(*results[::-1])
    return kernels.calls["linear_cross_entropy_forward"] == 1, packs(ran)


@SLOW
@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "Gemma2ForCausalLM", "CohereForCausalLM", "PhiForCausalLM"]
)
@pytest.mark.parametrize("first", ["accelerate", "head"])
def test_the_head_gives_the_same_scores(utils, name, first):
    stock, fast = headed_pair(utils, name, first=first, temperature=0.7)
    assert check_head(stock, fast, labelled("", batch())) == (True, True)
    assert "offloaded" not in str(tk.explain(fast))


@SLOW
def test_padding_is_kept_where_a_padded_position_is_scored(utils):
    stock, fast = headed_pair(utils)
    inputs = labelled("", batch(padding="left", lengths=(21, 5, 12)))
    assert check_head(stock, fast, inputs) == (True, False)  # the last pad predicts a token
    assert check_head(stock, fast, inputs | {"shift_labels": inputs["labels"]}) == (True, True)
    assert check_head(stock, fast, inputs | {"shift_labels": inputs["input_ids"]}) == (True, False)
    assert check_head(stock, fast, inputs | {"labels": inputs["labels"] * 0 - 100}) == (True, True)


@SLOW
@pytest.mark.parametrize("path", ["model", "model.norm"])
def test_a_hook_sees_the_padded_positions(utils, path):
    seen, (stock, fast) = [], headed_pair(utils)
    for model in (stock, fast):
        model.get_submodule(path).register_forward_hook(lambda *x: seen.append(x[2][0]))
    assert check_head(stock, fast, labelled("", batch())) == (True, False)
    assert_same(*seen)


@SLOW
def test_what_our_kernel_lacks_is_left_to_the_heads_own_tiles(utils):
    inputs = labelled("", batch())
    assert check_head(*headed_pair(utils, outputs=("log_sum_sq_probs",)), inputs) == (False, True)
    support = torch.stack([inputs["input_ids"], inputs["input_ids"] * 0], dim=-1)
    assert check_head(*headed_pair(utils), inputs | {"support_ids": support}) == (False, True)


@SLOW
def test_a_patched_or_unknown_head_runs_as_written(utils):
    (stock, fast), inputs = headed_pair(utils), labelled("", batch())
    tiles = utils._ChunkedLogProbFunction
    doubled = functools.wraps(own := tiles.forward)(lambda c, x, *rest: own(c, 2 * x, *rest))
    with mock.patch.object(tiles, "forward", staticmethod(doubled)):
        assert check_head(stock, fast, inputs) == (False, True)
    with mock.patch.object(trl_head, "_OPTIONS", trl_head._OPTIONS[:-1]):
        assert check_head(stock, fast, inputs) == (False, False)


@SLOW
def test_restore_gives_trls_own_function_back(utils):
    stock, fast = headed_pair(utils)
    assert tk.restore(fast).forward.__code__ is stock.forward.__code__
    assert check_head(stock, fast, labelled("", batch())) == (False, False)


@SLOW
def test_generation_goes_past_the_head_unless_it_leads_to_another_model(utils):
    stock, fast = headed_pair(utils)
    inputs = batch(padding="left")
    check_tokens(stock, fast, inputs, **TWELVE, **SAMPLING)
    stock, fast = (copy.deepcopy(x).apply(stock._init_weights) for x in (stock, fast))
    check_tokens(stock, fast, inputs, "forward replaced", **TWELVE, **SAMPLING)


@SLOW
def test_an_unused_fused_loss_is_reported_once(utils, device):
    """On a GPU the head keeps its own kernels, which the simulated card cannot run."""
    model = tk.accelerate(tiny("LlamaForCausalLM", device), fused_loss=True).train()
    utils.add_fused_lm_head(model, outputs=("log_sum_sq_probs",))
    inputs = labelled("", batch(device)) | {"fused_lm_head": True}
    with (
        warnings.catch_warnings(record=True) as seen,
        mock.patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False),
        plans_run() as ran,
    ):
        warnings.simplefilter("always")
        for call in (model.forward, model, model):  # PEFT calls `forward` itself
            call(**inputs)
    assert sum("fused_loss had no effect" in str(x.message) for x in seen) == 1
    assert "TRL's head computes the loss" in str(tk.explain(model)) and packs(ran)
    assert not state_of(model).notes["loss"].is_swapped
