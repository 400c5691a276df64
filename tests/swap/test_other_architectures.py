"""Models that we know nothing about get what can be recognised, and still give the stock result."""

import copy

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.functional import routing

from ..support.models import Kernels, assert_same, batch, pair

TEXT = """albert big_bird biogpt bloom camembert codegen cohere convbert ctrl data2vec-text deberta
deberta-v2 electra ernie esm falcon fnet gemma gemma2 gpt_bigcode gpt_neox gptj granite layoutlm
megatron-bert mistral mixtral mobilebert modernbert mpnet mpt nemotron nystromformer olmo olmo2 opt
persimmon phi phi3 qwen2 qwen3 rembert roformer stablelm starcoder2 xglm xlm"""
SEQ2SEQ = "blenderbot longt5 m2m_100 mbart mt5 pegasus plbart umt5"
VISION = "beit clip_vision_model convnext deit dinov2 siglip_vision_model swin"
ARCHITECTURES = f"{TEXT} {SEQ2SEQ} {VISION}".split()

SIZES = {
    64: "intra_bottleneck_size hidden_size d_model embedding_size emb_dim word_embed_proj_dim "
    "true_hidden_size pooler_hidden_size",
    48: "intermediate_size d_ff ffn_dim n_inner dff encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers",
    16: "head_dim d_kv rotary_dim",
    50: "vocab_size",
    32: "image_size",
    8: "patch_size",
    1: "pad_token_id bos_token_id eos_token_id",
}
SPECIAL = {
    "convnext": {
        "hidden_sizes": [16, 16],
        "depths": [1, 1],
        "num_stages": 2,
        "layer_scale_init_value": 1.0,
    },
    "swin": {
        "embed_dim": 16,
        "depths": [1, 1],
        "num_heads": [2, 2],
        "window_size": 2,
        "image_size": 32,
    },
}


def small(kind):
    defaults = transformers.AutoConfig.for_model(kind)
    stored = {*defaults.to_dict(), *defaults.attribute_map}
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in stored}
    config = transformers.AutoConfig.for_model(kind, **SPECIAL.get(kind, sizes))
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def test_there_are_more_than_forty():
    assert len(set(ARCHITECTURES)) > 40


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(x, marks=[pytest.mark.slow] if i % 4 else [])
        for i, x in enumerate(ARCHITECTURES)
    ],
)
def test_outputs_and_gradients(kind, monkeypatch):
    monkeypatch.setattr(routing, "is_small", lambda *args: False)  # as at real sizes
    stock = small(kind)
    fast = tk.accelerate(copy.deepcopy(stock))
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)} if kind in VISION.split() else batch()
    if kind in SEQ2SEQ.split():
        inputs["decoder_input_ids"] = inputs["input_ids"]
    results = []
    with Kernels() as kernels:
        for model in (fast, stock):
            out = model(**inputs)[0]
            weights = [x for x in model.parameters() if x.requires_grad]
            upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            grads = torch.autograd.grad(out, weights, upstream, materialize_grads=True)
            results.append([out, *grads])
    assert kernels.calls
    # Each tensor is held to its own size. Only one that is rounding noise in the stock model, as a
    # key's bias is, passes by the floor.
    floor = 1e-6 * max(x.abs().max() for x in results[1][1:])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= 2e-4 * theirs.abs().max() + floor
    used = [x.abs().max() for x in results[1] if x.any()]
    assert sum(size > 10 * floor for size in used) >= 0.85 * len(used)


def test_a_model_that_rebuilds_its_layers_for_short_inputs_is_not_changed_by_being_read():
    stock, fast = pair("BigBirdModel", attention="eager", block_size=4, num_random_blocks=1)
    inputs = batch(lengths=(48, 30))
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
    assert fast.encoder.layer[0].attention_type == "block_sparse"


def test_falcons_default_layout():
    stock, fast = pair("FalconModel")
    inputs = batch()
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
