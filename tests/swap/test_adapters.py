"""LoRA runs inside a layer's plan, and gives PEFT's result in each of its states."""

import contextlib

import peft
import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.bench.memory import saved_bytes
from transformer_kernels.engine.ir.steps import AddProduct, FeedForward

from ..support.models import assert_same, plans_run, whole_layers
from ..support.routes import leave_to_torch
from .test_families import family_pair, layer_count
from .test_training import step


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)


def adapted(name="Llama", device="cpu", **options):
    """A stock and an accelerated model with the same adapter, and a batch."""
    models = family_pair(name, device)
    inputs, wrapped = inputs_for(models[0], 3, 14), []
    for model in models:
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(model, lora(lora_alpha=24, **options)).eval())
    return *wrapped, inputs


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["Llama", "BERT", "GPT-2", "BART"])
def test_every_projections_adapter_is_a_step_of_the_plan(device, name):
    stock, fast, inputs = adapted(name, device)
    with plans_run() as ran:
        assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
    assert whole_layers(ran) == layer_count(stock)
    layers = [x.plan for x in ran if x.is_whole_layer]
    assert all(len(plan.steps_of(AddProduct)) >= 4 and not plan.called for plan in layers)


def add_a_second(model):
    torch.manual_seed(2)
    model.add_adapter("second", lora(r=3, target_modules=["q_proj", "up_proj"]))
    model.eval().set_adapter("second")


def use_both(model):
    add_a_second(model)
    model.base_model.set_adapter(["default", "second"])


def scale_one(model):
    model.base_model.model.model.layers[1].mlp.up_proj.scale_layer(3)


def disable_while_merged(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


CHANGES = {
    "merged": lambda model: model.merge_adapter(),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "disabled while merged": disable_while_merged,
    "switched": add_a_second,
    "several": use_both,
    "scaled": scale_one,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_between_calls(change):
    stock, fast, inputs = adapted()
    before = fast(**inputs).logits
    for model in (stock, fast):
        CHANGES[change](model)
    for _ in range(2):
        after = fast(**inputs).logits
        assert_same(after, stock(**inputs).logits, atol=1e-4)
    assert torch.allclose(after, before, atol=1e-3) == (change == "merged")


def test_an_adapter_for_each_sequence():
    stock, fast, inputs = adapted()
    fast(**inputs)
    for model in (stock, fast):
        add_a_second(model)
    inputs["adapter_names"] = ["second", "__base__", "default"]
    assert_same(fast(**inputs).logits, stock(**inputs).logits, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"use_rslora": True}, {"lora_bias": True}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_variants(options):
    stock, fast, inputs = adapted(**options | {"init_lora_weights": "lora_bias" in options})
    assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)


def test_an_adapters_dropout_stays_on_its_own_branch():
    """A rate of 1 makes dropout exact."""
    stock, fast, inputs = adapted(lora_dropout=1.0)
    assert_same(fast.train()(**inputs).logits, stock.train()(**inputs).logits, atol=1e-4)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_float32_adapters_in_a_narrow_model(autocast):
    models = family_pair("Llama", "cpu")
    inputs, outs = inputs_for(models[0], 3, 14), []
    for model in models:
        torch.manual_seed(1)
        model = peft.get_peft_model(model if autocast else model.bfloat16(), lora()).eval()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outs.append(torch.cat([x.flatten().float() for x in step(model, inputs).values()]))
    assert (outs[1] - outs[0]).norm() < 0.05 * outs[0].norm()


def test_frozen_weights_keep_no_input():
    stock, fast, inputs = adapted(target_modules=["q_proj"])
    ours, theirs = (saved_bytes(lambda m=m: m(**inputs), m.parameters()) for m in (fast, stock))
    assert ours < theirs and tk.verify(fast, **inputs).ok


def assert_four_runs_agree(name, everywhere, precision, sizes, **settings):
    """A new adapter and a disabled one, each with gradients and without."""
    base = family_pair(name, "cpu", **settings)[1]
    base = base.bfloat16() if precision == "bf16" else base
    targets = "all-linear" if everywhere else QUERY_AND_VALUE.get(name, ["q_proj", "v_proj"])
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets)).eval()
    for batch, length in sizes:
        inputs, logits = inputs_for(base, batch, length), []
        inputs = inputs if batch > 1 else {"input_ids": inputs["input_ids"]}
        for state in (contextlib.nullcontext, model.disable_adapter):
            for has_gradients in (True, False):
                autocast = torch.autocast("cpu", enabled=precision == "autocast")
                with state(), torch.set_grad_enabled(has_gradients), autocast, plans_run() as ran:
                    logits.append(model(**inputs).logits.detach())
                assert ran and all(x.is_whole_layer for x in ran)
        assert [torch.equal(logits[0], x) for x in logits] == [True] * 4, (batch, length)


QUERY_AND_VALUE = {"GPT-2": ["c_attn"], "BERT": ["query", "value"]}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "autocast": torch.bfloat16}


ON_TORCH = {"ours": [], "cuBLAS's": ["linear"], "torch's": ["linear", "attention", "feed_forward"]}
OTHER_FAMILIES = [pytest.param(x, marks=pytest.mark.slow) for x in ("Qwen3", "Gemma 2", "GPT-2")]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("routes", ON_TORCH)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("everywhere", [True, False], ids=["all-linear", "query and value"])
@pytest.mark.parametrize("name", ["Llama", "BERT", *OTHER_FAMILIES])
def test_a_new_or_disabled_adapter_changes_no_bit(name, everywhere, precision, routes, monkeypatch):
    """DPO and GRPO train on the difference, which stock gives as exactly zero at the first step."""
    leave_to_torch(monkeypatch, DTYPES[precision], ON_TORCH[routes])
    # Few tokens take other kernels, and from 2^16 elements on a lone norm is no longer torch's.
    assert_four_runs_agree(name, everywhere, precision, [(1, 5), (3, 14), (64, 40)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("routes", ["ours", "torch's"])
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    ("name", "everywhere"), [("Llama", False), ("GPT-2", True), ("BERT", True)]
)
def test_no_bit_changes_at_a_real_width(name, everywhere, precision, routes, monkeypatch):
    """Long sums are split into blocks."""
    leave_to_torch(monkeypatch, DTYPES[precision], ON_TORCH[routes])
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "initializer_range": 0.02}
    assert_four_runs_agree(name, everywhere, precision, [(1, 5), (2, 100)], layers=1, **sizes)


def test_a_merged_adapter_leaves_the_feed_forward_fused():
    _, fast, inputs = adapted()
    fast.merge_adapter()
    with plans_run() as ran:
        fast(**inputs)
    assert ran and all(x.plan.steps_of(FeedForward) for x in ran)
