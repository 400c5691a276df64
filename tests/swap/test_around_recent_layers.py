"""What crosses the own code of recent and multimodal models: masks, packed tokens and logits."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import transformer_kernels as tk
from benchmarks import recent_models
from transformer_kernels.engine.ir.masks import Mask

from ..support.models import Kernels, assert_same, batch, labelled, run
from ..sweep.stock import ARCHITECTURES, small_stock

pytestmark = pytest.mark.filterwarnings("error:fused_loss had no effect")


def cases(quick, others):
    return [*quick, *(pytest.param(x, marks=pytest.mark.slow) for x in others if x not in quick)]


def recent_pair(name, layers=2, options=None, **settings):
    if not hasattr(transformers, recent_models.CLASSES[name]):
        pytest.skip("this version of transformers lacks it")
    stock = recent_models.build(name, 128, layers, vocab_size=50, **settings).cpu()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return stock, tk.accelerate(copy.deepcopy(stock), **{"fused_loss": "always"} | (options or {}))


def multimodal_pair(architecture):
    if architecture not in ARCHITECTURES:
        pytest.skip("this version of transformers lacks it")
    stock = small_stock(architecture, "image_text_to_text", {})
    fast = tk.accelerate(copy.deepcopy(stock.model), fused_loss="always")
    return stock.model, fast, stock.right_padded


def same_step(stock, fast, inputs, *compared):
    """Compares the loss, the gradients and the outputs of these names. Returns our kernels."""

    def step(model):
        outputs = model(**inputs, use_cache=False)
        grads = torch.autograd.grad(outputs.loss, [*model.parameters()], allow_unused=True)
        return outputs, [outputs.loss, grads, *(outputs[name] for name in compared)]

    with Kernels() as kernels:
        outputs, ours = step(fast)
    assert_same(ours, step(stock)[1], atol=1e-4)
    assert outputs.logits is None and kernels.calls["linear_cross_entropy_forward"] == 1
    return kernels.calls


def padded_batch(model, padding):
    inputs = batch(padding=padding)
    targets = {f"decoder_{name}": x for name, x in inputs.items()}
    return inputs | targets if model.config.is_encoder_decoder else inputs


def has_skipped(model):
    return any(x.startswith("skips padding") for y in tk.explain(model).entries for x in y.swapped)


def counting_whole_masks():
    return mock.patch.object(Mask, "stock", autospec=True, side_effect=Mask.stock)


WITH_IMAGES = """qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 gemma3 gemma4 llama4 paligemma idefics3
mistral3"""


@pytest.mark.parametrize("architecture", cases(["llava", "qwen2_vl"], WITH_IMAGES.split()))
def test_the_first_step_on_an_image_fuses_its_loss(architecture):
    stock, fast, inputs = multimodal_pair(architecture)
    assert "pixel_values" in inputs
    same_step(stock, fast, labelled("", inputs))


@pytest.mark.parametrize("architecture", cases(["gemma3"], ["gemma4"]))
def test_masks_that_an_outer_model_makes_let_the_inner_one_skip_padding(architecture):
    stock, fast, _ = multimodal_pair(architecture)
    for _ in range(2):
        same_step(stock, fast, labelled("", batch()))
    assert has_skipped(fast), tk.explain(fast)


SKIPPING = [name for name in recent_models.CLASSES if not name.startswith("Qwen3.5")]


@pytest.mark.parametrize("name", cases(["Qwen3-MoE", "gpt-oss"], SKIPPING))
def test_the_fused_loss_skips_padding(name):
    stock, fast = recent_pair(name, layers=4)
    inputs = labelled("", padded_batch(stock, "right"))
    for _ in range(2):  # a layer that reads shared keys has its plan once it has seen them
        same_step(stock, fast, inputs)
    assert has_skipped(fast), tk.explain(fast)


@pytest.mark.parametrize("name", cases([], SKIPPING))
def test_real_tokens_are_stocks_when_padding_on_the_left_is_skipped(name):
    stock, fast = recent_pair(name, layers=4, options={"skip_padding": True})
    inputs = padded_batch(stock, "left")
    real = inputs["attention_mask"] != 0
    for _ in range(2):
        assert_same(run(fast, inputs)[0].logits[real], stock(**inputs).logits[real], atol=1e-4)
    assert has_skipped(fast), tk.explain(fast)


@pytest.mark.parametrize("name", cases(["Qwen3.5"], ["Qwen3.5-MoE"]))
def test_beside_recurrent_layers_attention_keeps_its_light_mask(name):
    stock, fast = recent_pair(name, options={"skip_padding": True})
    inputs = labelled("", batch())
    same_step(stock, fast, inputs)
    with counting_whole_masks() as made, tk.backend("native"):
        same_step(stock, fast, inputs)
        made.reset_mock()  # the analysis of a new kind of call compares the masks
        kernels = same_step(stock, fast, inputs)
    assert kernels["attention_forward"] == 1 and not made.called


@pytest.mark.parametrize(("chunk", "skips"), [(4, False), (8, False), (21, False), (22, True)])
def test_chunked_attention_skips_padding_only_within_one_chunk(chunk, skips):
    settings = {"attention_chunk_size": chunk, "no_rope_layer_interval": 2}
    stock, fast = recent_pair("Llama 4", **settings)
    with tk.backend("native"):
        kernels = same_step(stock, fast, labelled("", batch()))
    assert bool(kernels["packed_attention_forward"]) == skips
    inputs = batch(padding="left")
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["left", "none"])
@pytest.mark.parametrize("kept", [1, 3])
def test_later_layers_may_run_on_the_last_tokens_alone(kept, padding):
    stock, fast = recent_pair("Gemma 4", layers=4, sliding_window=5)
    inputs = batch(padding=padding) | {"logits_to_keep": kept}
    for _ in range(2):
        assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits, atol=1e-4)


@pytest.mark.slow
def test_shared_keys_that_are_returned_are_not_packed():
    stock, fast = recent_pair("Gemma 4", layers=4, options={"skip_padding": True})
    inputs = batch() | {"return_shared_kv_states": True}
    for _ in range(2):
        ours, theirs = (dict(run(x, inputs)[0].shared_kv_states) for x in (fast, stock))
        assert_same(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("skip_padding", cases([True], ["auto"]))
@pytest.mark.parametrize(
    "name", cases(["Qwen3-MoE"], ["Mixtral", "OLMoE", "gpt-oss", "Qwen3.5-MoE"])
)
def test_the_balancing_loss_is_added_and_the_router_logits_are_stocks(name, skip_padding):
    options, inputs = {"skip_padding": skip_padding}, labelled("", batch())
    stock, fast = recent_pair(name, options=options, router_aux_loss_coef=0.5)
    same_step(stock, fast, inputs)
    same_step(stock, fast, inputs | {"output_router_logits": True}, "aux_loss", "router_logits")
    stock.config.output_router_logits = fast.config.output_router_logits = True
    same_step(stock, fast, inputs, "aux_loss", "router_logits")
