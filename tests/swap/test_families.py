"""Each supported family, in inference and training, and the docs' table of them."""

import copy
import functools
import re
import warnings

import pytest
import torch
import transformers
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import FAMILIES, build, inputs_for
from transformer_kernels.engine.ir.plan import Member
from transformer_kernels.engine.ir.steps import Cast, Multiply, Norm, Torch
from transformer_kernels.engine.structure import layers_of

from ..support.accuracy import assert_accurate
from ..support.models import (
    Kernels,
    UnseenMode,
    assert_same,
    attentions,
    plans_run,
    run,
    whole_layers,
)
from ..support.routes import leave_to_torch
from ..support.servers import ROOT
from .test_training import native_step, step

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 50}
SEQ2SEQ = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
SEQ2SEQ |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "vocab_size": 50, "init_std": 0.2}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GROUPED |= {"initializer_range": 0.2}
IMAGES = {"image_size": 48, "patch_size": 16, "initializer_range": 0.2}
FORECAST = {"context_length": 32, "prediction_length": 8}
SETTINGS = dict.fromkeys(FAMILIES, SMALL | {"initializer_range": 0.2}) | {
    "DistilBERT": SMALL | {"hidden_dim": 48, "initializer_range": 0.2},
    "ELECTRA": SMALL | {"embedding_size": 16, "initializer_range": 0.2},
    "ModernBERT": SMALL | {"local_attention": 6, "initializer_range": 0.2},
    "OPT": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    **dict.fromkeys(("Llama", "Qwen2", "Qwen3", "Phi-3"), GROUPED),
    "Mistral": GROUPED | {"sliding_window": 5},
    "Gemma 2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.3},
    "Gemma 3": GROUPED | {"sliding_window": 5, "sliding_window_pattern": 2},
    "BART": SEQ2SEQ,
    "Marian": SEQ2SEQ,
    "T5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "vocab_size": 50},
    "Whisper": SEQ2SEQ | {"max_source_positions": 20, "begin_suppress_tokens": None},
    **dict.fromkeys(("ViT", "DINOv2", "CLIP", "SigLIP"), SMALL | IMAGES),
    "PatchTST": FORECAST | {"d_model": 32, "ffn_dim": 48, "init_std": 0.2},
    "TimeSeriesTransformer": FORECAST | {"init_std": 0.2},
}
# With a rate of 0 the first two make no module at all. LayerDrop would not be exact.
ALL_DROPOUT = {
    "ModernBERT": {"attention_dropout": 0.1, "mlp_dropout": 0.1},
    "PatchTST": {"ff_dropout": 0.1, "path_dropout": 0.1},
    "TimeSeriesTransformer": {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
}
each_family = pytest.mark.parametrize("name", FAMILIES)
each_attention = pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])


def family_pair(name, device, attention=None, options=None, **settings):
    """In eval mode, which has gradients too, and no dropout."""
    stock = build(name, **SETTINGS[name] | settings, attn_implementation=attention).to(device)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return stock, tk.accelerate(copy.deepcopy(stock), **(options or {}))


def layer_count(model):
    return 4 if model.config.is_encoder_decoder else 2


def tensors_of(outputs):
    return {key: x for key, x in outputs.items() if isinstance(x, (torch.Tensor, tuple))}


@each_family
@each_attention
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_outputs_loss_and_gradients(device, name, attention, left):
    stock, fast = family_pair(name, device, attention)
    inputs = inputs_for(stock, 3, 14, left)
    assert_same(tensors_of(run(fast, inputs)[0]), tensors_of(stock(**inputs)), atol=1e-4)
    with plans_run() as ran:
        ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    assert kernels["feed_forward_backward"] >= 2
    if not (name == "GPT-1" and left):  # its finite mask lets the padding see later tokens
        assert whole_layers(ran) == layer_count(stock)
        assert not any(x.plan.called for x in ran)


@each_family
def test_the_gpus_routes_to_torch(name, monkeypatch):
    """On a GPU float32 goes to SDPA and cuBLAS, through code that a CPU's routes never take."""
    leave_to_torch(monkeypatch, torch.float32)
    stock, fast = family_pair(name, "cpu")
    inputs = inputs_for(stock, 3, 20)
    with Kernels() as kernels:
        assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
    assert not kernels.calls["linear_forward"]
    assert not attentions(kernels.calls) or name == "Gemma 2"  # SDPA has no softcap


@each_family
@each_attention
def test_hidden_states_and_attention_weights(device, name, attention):
    stock, fast = family_pair(name, device, attention)
    inputs = inputs_for(stock, 3, 14) | {"output_hidden_states": True, "output_attentions": True}
    ours = tensors_of(run(fast, inputs)[0])
    assert any("hidden_states" in key for key in ours)
    assert_same(ours, tensors_of(stock(**inputs)), atol=1e-4)


@each_family
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
def test_bfloat16(device, name, autocast):
    if name == "TimeSeriesTransformer" and not autocast:
        pytest.skip("the stock model does not run in bfloat16")
    stock, fast = (m if autocast else m.bfloat16() for m in family_pair(name, device))
    inputs = inputs_for(stock, 8, 14) | {"output_hidden_states": True}
    wide = {
        key: x.float() if torch.is_tensor(x) and x.is_floating_point() else x
        for key, x in inputs.items()
    }

    def last_state(model, given):
        outputs = run(model, given)[0]
        return next(x for key, x in outputs.items() if key.endswith("hidden_states"))[-1]

    exact = last_state(copy.deepcopy(stock).float(), wide)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_accurate(last_state(fast, inputs), last_state(stock, inputs), exact)


def dropouts_of(layer):
    """Each module of the layer that holds a rate, and that rate's name."""
    names = ("p", "dropout", "attention_dropout", "activation_dropout", "dropout_prob")
    modules = layer.modules()
    return [(m, name) for m in modules for name in names if isinstance(vars(m).get(name), float)]


@each_family
@each_attention
def test_each_dropout_stays_where_it_was(name, attention):
    """A rate of 1 makes dropout exact. The last layer's get it one after another."""
    models = family_pair(name, "cpu", attention, layers=1, **ALL_DROPOUT.get(name, {}))
    for model in models:
        for module, rate in dropouts_of(model.train()):
            setattr(module, rate, 0.0)
    inputs = inputs_for(models[0], 3, 14)
    places = [dropouts_of(list(layers_of(model).values())[-1]) for model in models]
    assert places[0] and len(places[0]) == len(places[1])
    for both in zip(*places, strict=True):
        for module, rate in both:
            setattr(module, rate, 1.0)
        tk.accelerate(models[1])  # or so many changes would pass for a schedule, and be left unread
        with plans_run() as ran:
            stock, ours = (tensors_of(run(model, inputs)[0]) for model in models)
        assert_same(ours, stock, atol=1e-4)
        assert whole_layers(ran) == layer_count(models[0]) // 2
        for module, rate in both:
            setattr(module, rate, 0.0)


ROTARY = ["ModernBERT", "GPT-NeoX", "Llama", "Mistral", "Qwen2", "Qwen3", "Gemma 2", "Gemma 3"]
PARTIAL = {"partial_rotary_factor": 0.5}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize(
    ("name", "settings"), [*((x, {}) for x in ROTARY), ("Phi-3", {}), ("Phi-3", PARTIAL)], ids=str
)
def test_queries_and_keys_are_turned_in_one_kernel(device, name, settings, precision):
    fast = family_pair(name, device, **settings)[1]
    inputs = inputs_for(fast.bfloat16() if precision == "bf16" else fast, 3, 14)
    with (
        torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"),
        plans_run() as ran,
    ):
        assert run(fast, inputs)[1]["rotary_forward"] == 2
    assert not any(step.op.function is torch.cat for x in ran for step in x.plan.steps_of(Torch))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Phi-3", PARTIAL), *((x, {"num_key_value_heads": 1}) for x in ("Gemma 3", "Llama", "Qwen3"))],
    ids=str,
)
@pytest.mark.parametrize("use_cache", [False, True])
def test_part_of_a_head_and_a_lone_key_head_are_turned(device, name, settings, use_cache):
    stock, fast = family_pair(name, device, **settings)
    inputs = inputs_for(stock, 3, 14) | {"use_cache": use_cache}
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    assert kernels["rotary_forward"] == kernels["rotary_backward"] == 2


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma 3", "T5"])
def test_a_written_out_norm_is_one_step_in_bfloat16(name):
    fast = family_pair(name, "cpu")[1].bfloat16()
    with plans_run() as ran:
        run(fast, inputs_for(fast, 3, 14))
    plan = ran[-1].plan
    assert all(isinstance(norm.inputs[2], Member) for norm in plan.steps_of(Norm))
    assert not plan.steps_of(Cast) and not plan.steps_of(Multiply)


def test_rotary_tables_that_are_learned_get_their_gradient(device):
    stock, fast = family_pair("Llama", device)
    x, *tables = (torch.randn(3, 7, n, device=device, requires_grad=True) for n in (32, 8, 8))
    ours, theirs = (
        torch.autograd.grad(m.model.layers[0](x, position_embeddings=tuple(tables)).sum(), tables)
        for m in (fast, stock)
    )
    assert_same(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["Llama", "Phi-3", "ModernBERT", "BART"])
def test_gradients_under_autocast_are_as_accurate_as_stock(device, name, use_cache):
    stock, fast = family_pair(name, device, use_cache=use_cache)
    inputs = inputs_for(stock, 8, 14)

    def gradients(model, narrow):
        with torch.autocast(device, torch.bfloat16, enabled=narrow), tk.backend("native"):
            loss = model(**inputs).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    assert_accurate(gradients(fast, True), gradients(stock, True), gradients(stock, False).double())


def test_gated_t5(device):
    stock, fast = family_pair("T5", device, feed_forward_proj="gated-gelu")
    inputs = inputs_for(stock, 3, 14)
    ours, kernels = native_step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    assert kernels["feed_forward_backward"] == 4


def test_t5_in_float16_keeps_its_wide_projection(device):
    models = family_pair("T5", device)
    for model in models:
        for name, module in model.half().named_modules():
            if name.endswith(".wo"):
                module.float().weight.data *= 3e4
    inputs = inputs_for(models[0], 3, 14)
    stock, ours = (run(model, inputs)[0].logits for model in models)
    assert stock.isfinite().all()
    assert_same(ours, stock, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["Llama", "T5", "Gemma 2"])
@pytest.mark.usefixtures("as_a_library")
def test_a_written_out_norm_keeps_its_dtype_and_order_of_rounding(device, name, given, weight):
    class Block(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.norm, self.up, self.down = norm, nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.down(torch.relu(self.up(self.norm(x).float())))

    norm = next(m for m in build(name, **SETTINGS[name]).modules() if "Norm" in type(m).__name__)
    nn.init.normal_(norm.to(weight).weight)
    stock, x = Block(norm).to(device), torch.randn(256, 32, device=device, dtype=given)
    with Kernels() as kernels, tk.backend("native"):
        ours, theirs = tk.accelerate(copy.deepcopy(stock))(x), stock(x)
    assert kernels.calls["add_norm_forward"] == kernels.calls["feed_forward_forward"] == 1
    # Another order of rounding would move a quarter of the values, and so every row.
    assert ((ours - theirs).abs() > 1e-5).any(dim=1).float().mean() < 0.05


class Residuals(UnseenMode):
    fused = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.fused |= op.__name__ == "add_norm_forward.default" and args[1] is not None
        return op(*args, **(kwargs or {}))


@functools.cache
def documented():
    lines = (ROOT / "docs/models.md").read_text().splitlines()
    rows = [
        re.split(r"\s*\|\s*", line)[1:-1] for line in lines if re.search(r"\| (yes|no) \|$", line)
    ]
    return {name: [cell == "yes" for cell in cells] for name, *cells in rows}


def fuses_its_loss(name):
    model = build(name, **SETTINGS[name])
    if type(model).__name__.endswith("SequenceClassification"):
        inputs = inputs_for(model, 3, 14)
        model = transformers.AutoModelForMaskedLM.from_config(model.config).eval()
        inputs["labels"] = inputs["input_ids"]
    else:
        inputs = inputs_for(model, 3, 14)
    expected = step(model, inputs)
    try:
        tk.accelerate(model, fused_loss="always")
    except ValueError:
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_loss had no effect")
        ours, kernels = native_step(model, inputs)
    assert_same(ours, expected, atol=1e-4)
    return kernels["linear_cross_entropy_forward"] > 0


@each_family
def test_the_docs_table_is_true(name):
    assert documented().keys() == FAMILIES.keys()
    stock, fast = family_pair(name, "cpu")
    with Residuals() as residuals:
        kernels = native_step(fast, inputs_for(stock, 3, 14))[1]
    assert documented()[name] == [
        attentions(kernels, "backward") > 0,
        residuals.fused,
        kernels["feed_forward_backward"] > 0,
        skips_padding(fast),
        fuses_its_loss(name),
    ]


def skips_padding(model):
    if model.main_input_name != "input_ids":
        return False
    with plans_run() as ran:
        run(tk.accelerate(model, skip_padding=True), inputs_for(model, 3, 14))
    return ran[0].shape[0] == 1
