"""An accelerated model is still the user's model."""

import copy
import functools
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import transformer_kernels as tk
from transformer_kernels.engine.state import STATE

from ..support.models import assert_same, batch, pair, run, tiny

NAME = "BertForSequenceClassification"
each_order = pytest.mark.parametrize("order", ["before", "after"])


def changed_pair(order, change):
    """A stock and an accelerated model with the same change, made before or after the swap."""
    stock = tiny(NAME)
    fast = copy.deepcopy(stock)
    torch.manual_seed(1)
    stock = change(stock) or stock
    torch.manual_seed(1)
    if order == "before":
        return stock, tk.accelerate(change(fast) or fast)
    return stock, change(tk.accelerate(fast)) or fast


def assert_same_logits(fast, stock):
    inputs = batch()
    with torch.no_grad():
        assert_same(fast(**inputs).logits, stock(**inputs).logits)


def test_parameters_keys_and_types_stay():
    model = tiny("BertForMaskedLM")
    parameters, keys = list(model.parameters()), list(model.state_dict())
    addresses = [x.data_ptr() for x in parameters]
    types = [type(module) for module in model.modules()]
    text, signature = repr(model), inspect.signature(model.forward)
    attributes = [set(vars(module)) for module in model.modules()]

    assert tk.accelerate(model) is model
    run(model, batch())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [x.data_ptr() for x in model.parameters()] == addresses
    assert [set(vars(module)) - {STATE} for module in model.modules()] == attributes
    assert list(model.state_dict()) == keys
    assert all(isinstance(m, cls) for m, cls in zip(model.modules(), types, strict=True))
    assert (repr(model), inspect.signature(model.forward)) == (text, signature)

    assert tk.restore(model) is model
    assert [type(module) for module in model.modules()] == types
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not run(model, batch())[1]


def test_a_second_call_changes_nothing():
    model = tk.accelerate(tiny(NAME))
    before = [type(module) for module in model.modules()], model.config
    tk.accelerate(model)
    assert [type(module) for module in model.modules()] == before[0]
    assert model.config is before[1]


def test_accelerating_leaves_the_random_stream_alone():
    model = tiny("RobertaForMultipleChoice")
    state = torch.get_rng_state()
    tk.accelerate(model)
    assert torch.equal(torch.get_rng_state(), state)


def test_new_weights_take_effect():
    _, fast = pair(NAME)
    run(fast, batch())
    other = tiny(NAME)
    fast.load_state_dict(other.state_dict())
    assert_same_logits(fast, other)


def test_a_model_that_shares_the_config_is_untouched():
    model = tiny(NAME)
    sibling = type(model)(model.config).eval()
    tk.accelerate(model)
    assert not run(sibling, batch())[1]
    assert model.config is model.bert.config is model.bert.encoder.layer[0].attention.self.config


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_accelerated_and_independent(duplicate):
    stock, fast = pair(NAME)
    twin = duplicate(fast)
    nn.init.zeros_(fast.bert.encoder.layer[0].output.dense.weight)
    assert_same_logits(twin, stock)
    assert run(twin, batch())[1]["packed_attention_forward"] == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_save_pretrained_writes_the_stock_files(tmp_path, attention):
    stock, fast = pair(NAME, attention=attention)
    stock.save_pretrained(tmp_path / "stock")
    fast.save_pretrained(tmp_path / "fast")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "fast" / file.name).read_bytes() == file.read_bytes()
    assert_same_logits(type(fast).from_pretrained(tmp_path / "fast"), stock)


def test_a_model_set_to_return_weights_still_saves(tmp_path):
    stock, fast = pair(NAME, attention="eager", output_attentions=True)
    fast.save_pretrained(tmp_path)
    inputs = batch()
    assert_same(run(fast, inputs)[0].attentions, stock(**inputs).attentions)


HOOKED = ["attention.self", "attention.self.query", "attention.output.LayerNorm", "intermediate"]
HOOKED += ["intermediate.dense", "intermediate.intermediate_act_fn", "output.dropout"]


@each_order
@pytest.mark.parametrize("path", HOOKED)
def test_hooks_fire_once_and_their_edits_count(order, path):
    calls = []

    def before(module, args):
        calls.append(module)
        return (args[0] * 2, *args[1:])

    def after(module, args, out):
        calls.append(module)
        return (out[0].flip(-1), *out[1:]) if isinstance(out, tuple) else out.flip(-1)

    def add_hooks(model):
        module = model.bert.encoder.layer[0].get_submodule(path)
        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)

    stock, fast = changed_pair(order, add_hooks)
    assert_same_logits(fast, stock)
    assert calls.count(fast.bert.encoder.layer[0].get_submodule(path)) == 2


def test_a_global_hook_sees_every_module():
    def modules_called(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda m, a, out: seen.append(m)):
            run(model, batch())
        paths = {module: path for path, module in model.named_modules()}
        return [paths[module] for module in seen]

    stock, fast = pair(NAME)
    assert modules_called(fast) == modules_called(stock)


def add_lora(model):
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def quantise(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


class PackedLinear(nn.Linear):
    """Its weight means nothing until its own forward unpacks it."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight / 100, self.bias)


def pack_weights(model):
    for module in model.bert.encoder.modules():
        if type(module) is nn.Linear:
            module.__class__ = PackedLinear
            module.weight = nn.Parameter((module.weight * 100).to(torch.int8), requires_grad=False)


def prune_weights(model):
    prune.l1_unstructured(model.bert.encoder.layer[0].output.dense, "weight", 0.5)


def parametrise(model):
    layer = model.bert.encoder.layer[0]
    parametrizations.orthogonal(layer.attention.self.key)
    parametrize.register_parametrization(layer.output.LayerNorm, "weight", nn.Tanh())


def replace_a_forward(model):
    model.bert.encoder.layer[1].intermediate.dense.forward = lambda x: x.repeat(1, 1, 2)[..., :48]


def replace_the_activation(model):
    model.bert.encoder.layer[1].intermediate.intermediate_act_fn = nn.Tanh()


def offload(model):
    import accelerate

    accelerate.cpu_offload(model, "cpu")


@each_order
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated", "ignore:.*nothing")
@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        quantise,
        pack_weights,
        prune_weights,
        parametrise,
        replace_a_forward,
        replace_the_activation,
        offload,
    ],
    ids=lambda change: change.__name__,
)
def test_changed_layers_are_never_bypassed(order, change):
    stock, fast = changed_pair(order, change)
    inputs = batch()
    with torch.no_grad():
        # Rounding to 8 bits turns a last-place difference into a whole step.
        tolerance = {"atol": 0.03} if change is quantise else {}
        assert_same(fast(**inputs).logits, stock(**inputs).logits, **tolerance)
    names = [[type(module).__name__ for module in m.modules()] for m in (fast, stock)]
    assert names[0] == names[1]
    assert "Left alone" in str(tk.explain(fast))
    with torch.no_grad():
        assert torch.equal(tk.restore(fast)(**inputs).logits, stock(**inputs).logits)


@each_order
@pytest.mark.parametrize("name", ["Linear", "LayerNorm", "BertOutput", "BertIntermediate"])
def test_a_patched_class_runs_its_patch(monkeypatch, order, name):
    cls = getattr(nn, name, None) or getattr(transformers.models.bert.modeling_bert, name)
    forward = cls.forward
    patch = functools.wraps(forward)(lambda *args: forward(*args).flip(-1))
    stock, fast = changed_pair(order, lambda _: None)
    monkeypatch.setattr(cls, "forward", patch)
    assert_same_logits(tk.accelerate(fast) if order == "before" else fast, stock)


def test_fusion_resumes_when_lora_is_merged():
    stock, fast = changed_pair("after", add_lora)
    assert run(fast, batch())[1]["feed_forward_forward"] == 0
    assert "adapters" in str(tk.explain(fast))
    merged = fast.merge_and_unload()
    assert run(merged, batch())[1]["feed_forward_forward"] == 2
    assert_same_logits(merged, stock)


def test_a_users_wrapper_is_searched_for_models():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = tiny("RobertaModel"), nn.Linear(32, 1)

        def forward(self, **inputs):
            return self.head(self.body(**inputs)[0].mean(1))

    stock, inputs = Wrapper(), batch()
    out, kernels = run(tk.accelerate(copy.deepcopy(stock)), inputs)
    assert_same(out, stock(**inputs))
    assert kernels["attention_forward"] == 2


def test_an_encoder_decoder_of_two_berts():
    decoder = tiny("BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    stock = transformers.EncoderDecoderModel(encoder=tiny("BertModel"), decoder=decoder).eval()
    inputs = batch() | {"decoder_input_ids": batch(padding="none")["input_ids"]}
    outputs, kernels = run(tk.accelerate(copy.deepcopy(stock)), inputs)
    assert_same(outputs.logits, stock(**inputs).logits)
    assert kernels["attention_forward"] == 6


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be a"):
        tk.accelerate("bert")
    with pytest.raises(ValueError, match="skip_padding"):
        tk.accelerate(nn.LayerNorm(3), skip_padding="yes")
    with pytest.warns(UserWarning, match="nothing to swap"):
        tk.accelerate(nn.Conv2d(1, 1, 1))


def test_state_dicts_load_strictly_both_ways():
    stock, fast = pair("GPT2LMHeadModel", options={"fused_loss": True})
    other = tiny("GPT2LMHeadModel")
    expected = copy.deepcopy(other.state_dict())
    fast.load_state_dict(other.state_dict(), strict=True)
    stock.load_state_dict(fast.state_dict(), strict=True)
    for model in (stock, fast, tk.restore(copy.deepcopy(fast))):
        assert_same(model.state_dict(), expected, rtol=0, atol=0)


def test_a_swapped_norm_keeps_its_weight_decay_group():
    from transformers.trainer_pt_utils import get_parameter_names

    stock, fast = pair(NAME)
    decayed = get_parameter_names(fast, [nn.LayerNorm])
    assert decayed == get_parameter_names(stock, [nn.LayerNorm])
    assert not [name for name in decayed if "LayerNorm" in name]


@pytest.mark.parametrize("name", [NAME, "GPT2LMHeadModel"])
def test_weights_at_an_odd_address(name):
    """A checkpoint's tensors are mapped from wherever its header ends."""
    stock, fast = pair(name)
    for parameter in fast.parameters():
        moved = torch.frombuffer(bytearray(parameter.nbytes + 1), dtype=torch.float32, offset=1)
        parameter.data = moved.view_as(parameter).copy_(parameter.detach())
        assert parameter.data_ptr() % 2
    inputs = batch()
    with tk.backend("native"):
        results = [model(**inputs).logits for model in (fast, stock)]
        grads = [
            torch.autograd.grad(out.square().mean(), list(model.parameters()))
            for out, model in zip(results, (fast, stock), strict=True)
        ]
    assert_same(*results)
    assert_same(*grads)


def test_a_model_loaded_with_a_device_map(tmp_path):
    stock = tiny(NAME)
    stock.save_pretrained(tmp_path)
    kept = ["bert.embeddings", "bert.encoder.layer.0", "bert.pooler", "dropout", "classifier"]
    places = dict.fromkeys(kept, "cpu") | {"bert.encoder.layer.1": "disk"}
    fast = type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    assert fast.bert.encoder.layer[1].output.dense.weight.is_meta
    assert_same_logits(tk.accelerate(fast), stock)
    left = {entry.path: entry.left for entry in tk.explain(fast).entries}
    assert "as offloading and sharding do" in left["bert.encoder.layer.1.output.dense"][0]
    assert "was offloaded before accelerate" in left["bert.encoder.layer.1"][0]
