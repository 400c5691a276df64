"""A planned layer is a short list of kernels, and what is folded into them changes no result."""

import copy

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.ir import steps

from ..support.models import assert_same, plans_run, run
from ..support.routes import leave_to_torch
from .test_families import GROUPED, family_pair
from .test_training import native_step, step

NO_CACHE = {"use_cache": False}


def kinds_of(plan):
    return {type(x.op) for x in plan.steps}


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Phi-3", "GPT-2", "ViT", "ModernBERT"])
def test_no_sum_and_no_product_with_a_vector_is_a_step_of_its_own(device, name):
    fast = family_pair(name, device)[1].bfloat16()
    with plans_run() as ran:
        run(fast, inputs_for(fast, 2, 9))
    assert ran and not any(kinds_of(x.plan) & {steps.Add, steps.Multiply} for x in ran)


@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_heads_norms_are_inside_the_rotary_kernel(device, name, autocast):
    fast = family_pair(name, device)[1]
    with torch.autocast(device, enabled=autocast), plans_run() as ran:
        kernels = run(fast, inputs_for(fast, 2, 9))[1]
    assert kernels["rotary_forward"] == 2
    assert {x.op.width for x in ran[0].plan.steps_of(steps.Norm)} == {32}


def granite(device):
    config = transformers.GraniteConfig(**GROUPED, num_hidden_layers=2, residual_multiplier=0.22)
    stock = transformers.GraniteForCausalLM(config).to(device).eval()
    return stock, tk.accelerate(copy.deepcopy(stock))


@pytest.mark.parametrize(
    "make", [granite, lambda x: family_pair("DINOv2", x)], ids=["number", "vector"]
)
def test_a_branchs_scale_is_inside_the_norm(device, make):
    stock, fast = make(device)
    inputs = inputs_for(stock, 2, 9)
    with plans_run() as ran:
        assert_same(native_step(fast, inputs)[0], step(stock, inputs), atol=1e-4)
    last = ran[0].plan.steps_of(steps.Norm)[-1]
    assert last.op.input_factor == 0.22 or last.inputs.scale is not None


@pytest.mark.parametrize("name", ["BERT", "ViT", "Llama", "Qwen2", "Qwen3", "BART"])
@pytest.mark.parametrize("cache", [False, True], ids=["no cache", "cache"])
def test_the_three_weights_gradients_share_one_buffer(device, name, cache):
    stock, fast = family_pair(name, device)
    inputs = inputs_for(stock, 2, 9) | ({"use_cache": cache} if stock.can_generate() else {})
    assert_same(native_step(fast, inputs)[0], step(stock, inputs), atol=1e-4)
    fast.zero_grad()
    with tk.backend("native"):
        fast(**inputs).loss.backward()
    grads = [
        x.grad
        for key, x in fast.named_parameters()
        if x.dim() == 2 and any(word in key for word in ("query", "q_proj"))
    ]
    assert grads[0].untyped_storage().nbytes() >= 2 * grads[0].nbytes


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Qwen2", "Qwen3", "DINOv2", "Whisper"])
@pytest.mark.parametrize("routes", ["ours", "torch's products"])
def test_gradients_under_autocast_are_as_exact_as_stocks(name, routes, monkeypatch):
    if routes != "ours":  # as on a GPU
        leave_to_torch(monkeypatch, torch.bfloat16, ["linear"])
    stock, fast = family_pair(name, "cpu")
    inputs = inputs_for(stock, 8, 14) | (NO_CACHE if stock.can_generate() else {})

    def gradients(model, autocast):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**inputs).loss
        learned = [x for x in model.parameters() if x.requires_grad]
        return torch.autograd.grad(loss, learned, materialize_grads=True)

    exact, theirs, ours = gradients(stock, False), gradients(stock, True), gradients(fast, True)
    for truth, their, our in zip(exact, theirs, ours, strict=True):
        assert (our - truth).norm() <= 2 * (their - truth).norm() + 0.01 * truth.norm() + 1e-3
    # Stock's pass through bfloat16 on their way, and ours leave the product as float32.
    matrices = [x for x in ours if x.shape in ((32, 48), (48, 32))][:2]
    assert (
        routes != "ours"
        or name not in ("BERT", "Qwen2")
        or all((x != x.bfloat16()).any() for x in matrices)
    )


def test_a_weight_may_be_stepped_before_the_backward_pass_under_autocast():
    """The graph holds autocast's copy, as stock's does."""
    fast = family_pair("BERT", "cpu")[1]
    with torch.autocast("cpu"):
        loss = fast(**inputs_for(fast, 2, 9)).loss
    weight = fast.bert.encoder.layer[0].output.dense.weight
    weight.detach().mul_(0.5)
    loss.backward()
    assert weight.grad.isfinite().all()


def test_saved_tensors_may_come_back_as_copies():
    fast = family_pair("BERT", "cpu")[1]
    inputs = inputs_for(fast, 2, 9)
    with torch.autocast("cpu"):
        expected = step(fast, inputs)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            assert_same(step(fast, inputs), expected, atol=2e-2)


@pytest.mark.parametrize("name", ["MPNet", "T5"])
def test_attention_with_a_position_bias_skips_padding(device, name):
    stock, fast = family_pair(
        name, device, options={"fused_loss": "always"} if name == "T5" else {}
    )
    inputs = inputs_for(stock, 3, 14) | (NO_CACHE if name == "T5" else {})
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    assert kernels["packed_attention_forward"] >= 2 and kernels["packed_attention_backward"] >= 2


def test_a_dense_mask_is_summarised_once_for_all_layers(device):
    stock, fast = family_pair("Llama", device)
    ids = torch.randint(4, 50, (2, 70), device=device)
    mask = (torch.rand(2, 1, 70, 70, device=device) < 0.5) | torch.eye(70, device=device).bool()
    outputs, kernels = run(fast, {"input_ids": ids, "attention_mask": mask})
    assert_same(outputs.logits, stock(ids, attention_mask=mask).logits, atol=1e-4)
    assert (kernels["summarise_mask"], kernels["attention_forward"]) == (1, 2)


@torch.no_grad()
def decode(model, device):
    cache, logits = transformers.StaticCache(model.config, 8), []
    for ids in ([5, 6, 7], [8], [9, 10]):
        logits.append(model(torch.tensor([ids], device=device), past_key_values=cache).logits)
    return logits, [(x.keys, x.values, x.cumulative_length) for x in cache.layers]


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Phi-3", "GPT-NeoX"])
def test_a_static_cache_gives_stocks_results(device, name):
    stock, fast = family_pair(name, device)
    with plans_run() as ran:
        assert_same(decode(fast, device), decode(stock, device), atol=1e-4)
    assert len(ran) == 6
