"""Models that torchao or bitsandbytes has quantised get plans, and compute with those weights."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import build, inputs_for
from transformer_kernels.engine.ir import steps
from transformer_kernels.engine.quantised import unpack
from transformer_kernels.reference.quantised import widened
from transformer_kernels.verify.copies import stock_copy

from ..support.accuracy import assert_accurate
from ..support.models import Kernels, assert_same, plans_run, run, whole_layers
from ..support.routes import leave_to_torch
from .test_decoding_loop import EVERYTHING, TWELVE, generated, refusal
from .test_families import SETTINGS, layer_count
from .test_generation import prompts_for
from .test_training import native_step, step

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")

SLOW = pytest.mark.slow
FORMATS = ["int8", "nested", *(pytest.param(x, marks=SLOW) for x in ("nf4", "fp4", "repacked"))]
each_format = pytest.mark.parametrize("kind", FORMATS)
_WIDTHS = ("hidden_size", "d_model", "intermediate_size", "d_ff", "d_kv", "_dim")


def dense_model(name="Llama", dtype=torch.float32, **settings):
    """Wide enough for blocks of 32 and bands of 32."""
    wider = {k: 2 * x for k, x in SETTINGS[name].items() if k.endswith(_WIDTHS)}
    model = build(name, **SETTINGS[name] | wider | settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.to(dtype)


def projections(model):
    """Those of the layers."""
    found = [(path, x) for path, x in model.named_modules() if isinstance(x, nn.Linear)]
    return [(path, x) for path, x in found if x.out_features % 32 == 0 and ".layer" in path]


def in_4_bits(linear, kind, compute_dtype=None, block=32):
    """The layer, and the values that the library says it holds."""
    options = {"quant_type": "fp4" if kind == "fp4" else "nf4"}
    options["compress_statistics"] = kind == "nested"
    layer = bnb.nn.Linear4bit(*linear.weight.shape[::-1], False, compute_dtype, **options)
    layer.weight = bnb.nn.Params4bit(linear.weight.data.float(), blocksize=block, **options)
    layer.to("cpu").train(linear.training)
    layer.support_avx512bf16_for_cpu = False  # or else a call of its own would repack it
    layer.bias, state = linear.bias, layer.weight.quant_state
    if kind == "repacked":
        state.absmax = state.absmax.bfloat16().float()
    values = bnb.functional.dequantize_4bit(layer.weight.data, state)
    if kind == "repacked":
        repack(layer)
    return layer, values


def repack(layer):
    """As its first inference call does, on a processor with AVX-512 BF16."""
    weight = layer.weight
    weight.data = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)[0]


def quantise(model, kind, chosen=projections, **options):
    """Returns an ordinary model that has the dequantised weights."""
    twin = tk.restore(copy.deepcopy(model))
    for path, linear in chosen(model):
        if kind == "int8":
            ao.quantize_(linear, ao.Int8WeightOnlyConfig(set_inductor_config=False, **options))
            values = linear.weight.dequantize(torch.float32)
        else:
            layer, values = in_4_bits(linear, kind, **options)
            model.set_submodule(path, layer)
        twin.get_submodule(path).weight = nn.Parameter(values, requires_grad=False)
    return twin


def pair(kind, name="Llama", **options):
    model = dense_model(name)
    return quantise(model, kind, **options), tk.accelerate(model)


def assert_planned(ran, model):
    assert whole_layers(ran) == layer_count(model)
    assert all(x.plan.steps_of(steps.Unpack) and not x.plan.called for x in ran)


@each_format
@pytest.mark.parametrize(
    "name",
    ["Llama", *(pytest.param(x, marks=SLOW) for x in ("BERT", "Phi-3", "Gemma 3", "BART", "ViT"))],
)
def test_every_projection_is_a_step_of_the_plan(name, kind):
    twin, fast = pair(kind, name)
    inputs = inputs_for(twin, 3, 14)
    with plans_run() as ran:
        ours, kernels = run(fast, inputs)
    assert_same(ours.logits, twin(**inputs).logits, atol=1e-4)
    assert_planned(ran, twin)
    assert kernels["quantised_linear"] >= 4 * layer_count(twin) and not kernels["widen_weight"]
    assert "quantised" not in str(tk.explain(fast)).partition("Left alone")[2]


@each_format
@pytest.mark.parametrize("batch", [1, pytest.param(3, marks=SLOW), pytest.param(20, marks=SLOW)])
def test_the_decoding_loop(kind, batch):
    twin, fast = pair(kind)
    inputs = prompts_for(twin, batch)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, twin))
    assert refusal(fast) is None
    assert_same(ours.logits, expected.logits, atol=1e-4)
    counts = []
    for new_tokens in (2, 1, 2):
        with tk.backend("native"), Kernels() as kernels:
            generated(fast, inputs, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        counts.append(kernels.calls)
    assert counts[2] - counts[1] == {
        "quantised_linear": 8,
        "decode_attention": 2,
        "decode_linear": 1,
    }


@SLOW
@pytest.mark.parametrize("name", ["Phi-3", "Gemma 3", "BART", "T5", "Whisper", "OPT"])
@pytest.mark.parametrize("kind", ["int8", "nested"])
def test_other_decoders(name, kind):
    twin, fast = pair(kind, name, chosen=lambda x: [y for y in projections(x) if "wo" not in y[0]])
    inputs = prompts_for(twin)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, twin))
    assert refusal(fast) is None
    assert_same(ours.logits, expected.logits, atol=1e-4)


def test_a_head_that_torchao_has_quantised_keeps_the_loop():
    twin, fast = pair("int8", chosen=lambda x: [*projections(x), ("lm_head", x.lm_head)])
    inputs = prompts_for(twin)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, twin))
    assert refusal(fast) is None
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert not run(fast, inputs)[1]["linear_forward"]


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
def test_padding_is_skipped_also_under_a_quantised_pooler(kind):
    chosen = lambda x: [*projections(x), ("bert.pooler.dense", x.bert.pooler.dense)]  # noqa: E731
    twin, fast = pair(kind, "BERT", chosen=chosen)
    inputs = inputs_for(twin, 3, 14)
    ours, kernels = run(fast, inputs)
    assert_same(ours.logits, twin(**inputs).logits, atol=1e-4)
    assert kernels["packed_attention_forward"] == 2


@SLOW
@each_format
def test_quantising_after_accelerate_and_a_call(kind):
    fast = tk.accelerate(dense_model())
    inputs, prompts = inputs_for(fast, 3, 14), prompts_for(fast)
    fast(**inputs), generated(fast, prompts, **TWELVE)
    twin = quantise(fast, kind)
    with plans_run() as ran:
        assert_same(run(fast, inputs)[0].logits, twin(**inputs).logits, atol=1e-4)
    assert_planned(ran, twin)
    assert torch.equal(generated(fast, prompts, **TWELVE), generated(twin, prompts, **TWELVE))


@SLOW
def test_a_repacking_between_calls_and_before_the_backward_pass_is_followed():
    twin, fast = pair("nf4")
    inputs, layers = inputs_for(twin, 3, 14), [x for _, x in projections(fast)]
    for layer in layers:  # so that repacking rounds nothing
        layer.weight.quant_state.absmax = layer.weight.quant_state.absmax.bfloat16().float()
    before = step(fast, inputs)
    fast.zero_grad()
    loss = fast(**inputs).loss
    for layer in layers[::2]:
        repack(layer)
    loss.backward()
    name = "model.embed_tokens.weight"
    assert_same(fast.get_parameter(name).grad, before[name])
    assert_same(step(fast, inputs), before)


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_each_precision_is_as_accurate_as_stock(kind, loaded, compute_dtype, autocast):
    stock = dense_model(dtype=loaded)
    twin = quantise(stock, kind, **{"compute_dtype": compute_dtype} if kind != "int8" else {})
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), inputs_for(stock, 3, 14)
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast), plans_run() as ran:
        ours, theirs = (x(**inputs).logits for x in (fast, stock))
    assert ours.dtype == theirs.dtype
    assert_planned(ran, twin)
    real = inputs["attention_mask"].bool()
    assert_accurate(ours[real], theirs[real], twin.double()(**inputs).logits[real])
    prompts = prompts_for(stock)
    generated(fast, prompts, **TWELVE)
    assert refusal(fast) is None


def with_lora(model, targets):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model.is_loaded_in_4bit = any(type(x) is bnb.nn.Linear4bit for x in model.modules())
    return peft.get_peft_model(model, config)


@each_format
@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
@pytest.mark.parametrize("targets", ["all-linear", pytest.param(["q_proj", "v_proj"], marks=SLOW)])
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=SLOW)])
def test_lora_trains_inside_the_plan(kind, targets, checkpointing):
    twin, fast = (with_lora(x, targets).train() for x in pair(kind))
    fast.load_state_dict({k: x for k, x in twin.state_dict().items() if "lora" in k}, strict=False)
    if checkpointing:
        fast.gradient_checkpointing_enable()
    inputs = inputs_for(twin, 3, 14) | {"use_cache": False}
    expected = step(twin, inputs)
    with plans_run() as ran:
        ours, kernels = native_step(fast, inputs)
    assert_same(ours, expected, atol=1e-4)
    assert_planned(ran[:2], twin)
    assert kernels["quantised_linear_backward"] >= 11 and not kernels["widen_weight"]
    for _ in range(40):  # by which both passes are replayed
        ours = step(fast, inputs)
    assert_same(ours, expected, atol=1e-4)


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear")
def test_a_fresh_or_disabled_adapter_changes_no_bit(kind):
    config = peft.LoraConfig(target_modules="all-linear")
    fast = peft.get_peft_model(pair(kind)[1], config).train()
    inputs = inputs_for(fast.get_base_model(), 3, 14)
    fresh = fast(**inputs).logits
    with torch.no_grad(), fast.disable_adapter():
        assert torch.equal(fast(**inputs).logits, fresh)


@SLOW
def test_qlora_under_autocast_is_as_accurate_as_stock():
    stock = dense_model()
    twin = quantise(stock, "nested", compute_dtype=torch.bfloat16)
    stock, twin = (with_lora(x, "all-linear").train() for x in (stock, twin))
    twin.load_state_dict({k: x for k, x in stock.state_dict().items() if "lora" in k}, strict=False)
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), inputs_for(twin, 3, 14)

    def gradients(model):
        return torch.cat([x.flatten() for k, x in step(model, inputs).items() if k != "loss"])

    with torch.autocast("cpu"), plans_run() as ran:
        ours, theirs = gradients(fast), gradients(stock)
    assert_planned(ran, twin)
    assert_accurate(ours, theirs, gradients(twin.double()))


@each_format
def test_verify_judges_against_the_dequantised_weights_in_a_wider_dtype(kind):
    """Without that run, the original's own rounding in a deep model would count as our error."""
    twin, fast = pair(kind)
    inputs = inputs_for(fast, 3, 14) | {"use_cache": False}
    with torch.no_grad():
        wide = stock_copy(fast, torch.float64)(**inputs).logits
        assert wide.dtype == torch.float64
        assert_same(wide, twin.double()(**inputs).logits, atol=1e-5)
    if kind != "repacked":  # which only a processor with AVX-512 BF16 can run in stock
        result = tk.verify(with_lora(fast, "all-linear"), **inputs, gradients=True)
        assert result.ok and result.widened, result


@SLOW
def test_verify_leaves_a_weight_unpacked_where_the_library_would_repack_it(monkeypatch):
    _, fast = pair("nested")
    layers = [x for _, x in projections(fast)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    repacked = []

    def product(x, weight, state, out):
        """Only a processor with AVX-512 BF16 has the library's own."""
        repacked.append(weight)
        return x @ widened(unpack(weight), x.dtype).T

    monkeypatch.setattr(bnb.functional, "gemv_4bit", product)
    assert tk.verify(fast, **inputs_for(fast, 3, 14)).ok
    assert repacked and all(x.weight.quant_state.nested for x in layers)
    assert all(x.weight.shape[1] == 1 for x in layers)


@SLOW
@pytest.mark.parametrize("route", ["ours", "torch"])
def test_no_widened_weight_is_kept_for_the_backward_pass(monkeypatch, route):
    if route == "torch":
        leave_to_torch(monkeypatch, torch.float32)
    twin, fast = (with_lora(x, "all-linear").train() for x in pair("nested"))
    inputs = inputs_for(twin, 3, 14)
    with Kernels() as kernels:
        step(fast, inputs)
    assert bool(kernels.calls["widen_weight"]) == (route == "torch")
    shapes = []

    def note(x):
        shapes.append(tuple(x.shape))
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        fast(**inputs)
    assert shapes and {(64, 64), (64, 96), (96, 64)}.isdisjoint(shapes)


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
def test_biases_learn_and_second_derivatives_are_right(kind):
    twin, fast = pair(kind, "BERT")
    inputs = inputs_for(twin, 3, 14)
    assert_same(step(fast, inputs), step(twin, inputs), atol=1e-4)

    def second(model):
        model.set_attn_implementation("eager")
        weight = model.get_input_embeddings().weight
        (grad,) = torch.autograd.grad(model(**inputs).loss, weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    assert_same(second(fast), second(twin), atol=1e-3, rtol=1e-3)


def in_groups(linear):
    config = ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False)
    ao.quantize_(linear, config)
    return linear


def with_int8_activations(linear):
    ao.quantize_(linear, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return linear


def with_blocks_across_rows(linear):
    return in_4_bits(linear, "nf4", block=128)[0]


def hooked(linear):
    layer = in_4_bits(linear, "nf4")[0]
    layer.register_forward_hook(lambda module, args, out: out * 2)
    return layer


def subclassed(linear):
    class Own(bnb.nn.Linear4bit):
        def forward(self, x):
            return super().forward(x) * 2

    layer = in_4_bits(linear, "nf4")[0]
    layer.__class__ = Own
    return layer


@SLOW
@pytest.mark.parametrize(
    "other", [with_blocks_across_rows, in_groups, with_int8_activations, hooked, subclassed]
)
def test_any_other_projection_is_called_inside_the_loop(other):
    stock, path = dense_model(), "model.layers.0.mlp.up_proj"
    stock.set_submodule(path, other(stock.get_submodule(path)).eval())
    quantise(stock, "int8", lambda x: [y for y in projections(x) if y[0] != path])
    fast, inputs = tk.accelerate(copy.deepcopy(stock)), prompts_for(stock, 1)
    with plans_run() as ran:
        ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, stock))
    assert [x for x, _ in ran[0].plan.called] == ["mlp.up_proj"] and refusal(fast) is None
    assert_same(ours.logits, expected.logits, atol=0.02 if other is with_int8_activations else 1e-4)


@SLOW
def test_an_option_that_is_set_after_a_call_is_followed():
    _, fast = pair("int8")
    inputs = inputs_for(fast, 3, 14)
    before = fast(**inputs).logits
    fast.model.layers[1].mlp.up_proj.weight.act_pre_scale = torch.full((64,), 3.0)
    ours = fast(**inputs).logits
    assert not torch.allclose(ours, before, atol=1e-2)
    assert_same(ours, tk.restore(fast)(**inputs).logits, atol=1e-4)


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
@pytest.mark.parametrize("name", ["Mixtral", "DeepseekV3"])
def test_routers_and_latent_attention(name, kind):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 64)
    sizes |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 32)
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2)
    sizes |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
    sizes |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    config = getattr(hf, f"{name}Config")(vocab_size=50, initializer_range=0.1, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    twin, inputs = quantise(model, kind), {"input_ids": torch.randint(3, 50, (2, 7))}
    fast = tk.accelerate(model)
    ours, expected = (generated(x, inputs, **TWELVE, **EVERYTHING) for x in (fast, twin))
    assert_same(ours.logits, expected.logits, atol=1e-4)
    assert refusal(fast) is None


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nested"])
def test_as_transformers_loads_it(tmp_path, kind):
    dense_model(intermediate_size=128).save_pretrained(tmp_path / "dense")
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = hf.BitsAndBytesConfig(load_in_4bit=True, **options)
    if kind == "int8":
        config = hf.TorchAoConfig(ao.Int8WeightOnlyConfig(set_inductor_config=False))
    load = lambda: hf.AutoModelForCausalLM.from_pretrained(  # noqa: E731
        tmp_path / "dense", quantization_config=config, dtype=torch.bfloat16
    )
    stock, fast = load(), tk.accelerate(load())
    inputs, prompts = inputs_for(stock, 3, 14), prompts_for(stock)
    with plans_run() as ran:
        ours = run(fast, inputs)[0].logits
    assert_planned(ran, stock)
    assert fast.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(run(copy.deepcopy(fast), inputs)[0].logits, ours)
    generated(fast, prompts, **TWELVE)
    assert refusal(fast) is None
    assert tk.verify(fast, **inputs).ok and tk.verify(fast.generate, **prompts, **TWELVE).ok


@SLOW
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_under_torch_compile(kind):
    twin, fast = pair(kind)
    inputs = inputs_for(twin, 3, 14)
    ours = torch.compile(fast.train(), backend="eager")(**inputs).logits
    assert_same(ours, twin(**inputs).logits, atol=1e-4)
