"""A layer runs its plan only while that changes nothing. BERT stands for every family."""

import functools
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import transformer_kernels as tk
from transformer_kernels.engine.ir.cache_steps import ReadCache

from ..support.models import assert_same, batch, pair, plans_run, tiny, whole_layers
from .test_families import family_pair


@pytest.fixture
def ran():
    with plans_run() as plans:
        yield plans


def doubled(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        out = function(*args, **kwargs)
        return (out[0] * 2, *out[1:]) if isinstance(out, tuple) else out * 2

    return run


METHODS = [
    *((path, "forward") for path in ("", "attention", "attention.self", "attention.output")),
    *((path, "forward") for path in ("attention.self.key", "intermediate", "output.LayerNorm")),
    ("", "feed_forward_chunk"),
    ("output", "forward"),
]


@pytest.mark.parametrize(("path", "method"), METHODS)
@pytest.mark.parametrize("how", ["hook", "instance", "class"])
def test_a_change_after_the_swap_takes_effect(device, monkeypatch, ran, path, method, how):
    stock, fast = pair("BertForSequenceClassification", device)
    inputs = batch(device)
    before = fast(**inputs).logits
    assert whole_layers(ran) == 2
    cls = type(stock.bert.encoder.layer[1].get_submodule(path))
    if how == "class":
        monkeypatch.setattr(cls, method, doubled(getattr(cls, method)))
    for part in (model.bert.encoder.layer[1].get_submodule(path) for model in (stock, fast)):
        if how == "hook":
            part.register_forward_hook(doubled(lambda module, args, out: out))
        elif how == "instance":
            setattr(part, method, types.MethodType(doubled(getattr(cls, method)), part))
    after = fast(**inputs).logits
    assert_same(after, stock(**inputs).logits)
    assert not torch.allclose(after, before)


@pytest.mark.parametrize("path", [path for path, method in METHODS if method == "forward"])
@pytest.mark.parametrize("method", ["forward", "__call__"])
def test_a_patch_of_a_modules_own_type_takes_effect(device, path, method):
    """After the swap, `type(module)` may be a generated class."""
    inputs, outs = batch(device), []
    for model in pair("BertForSequenceClassification", device):
        cls = type(model.bert.encoder.layer[1].get_submodule(path))
        with mock.patch.object(cls, method, doubled(getattr(cls, method))):
            outs.append(model(**inputs).logits)
    assert_same(*outs)


def test_layers_that_were_compiled_one_by_one_share_a_graph_of_our_ops(device):
    (stock, fast), graphs = pair("BertForSequenceClassification", device), []
    torch.compiler.reset()
    record = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    for layer in fast.bert.encoder.layer:
        layer.compile(backend=record, fullgraph=True)
    inputs = batch(device)
    with torch.no_grad(), tk.backend("native"):
        assert_same(fast(**inputs).logits, stock(**inputs).logits)
    assert len(graphs) == 1 and "feed_forward_forward" in graphs[0]


def test_a_hook_may_change_a_later_layer(device):
    inputs, outs = batch(device), []
    for model in pair("BertModel", device):
        first, last = model.encoder.layer

        def replace(*_, query=last.attention.self.query):
            query.weight = nn.Parameter(-query.weight)

        first.register_forward_hook(replace)
        outs.append(model(**inputs)[0])
    assert_same(*outs)


def test_attention_left_in_training_mode_keeps_its_dropout(device):
    fast, inputs = pair("BertModel", device)[1], batch(device)
    fast.encoder.layer[0].attention.self.train()
    assert not torch.equal(fast(**inputs)[0], fast(**inputs)[0])


def test_hidden_states_are_collected_around_plans_and_weights_from_the_layers_own_code(ran):
    stock, fast = pair("BertModel", attention="eager")
    inputs = batch()
    for name, layers in (("hidden_states", 2), ("attentions", 0), ("hidden_states", 2)):
        ran.clear()
        asking = inputs | {f"output_{name}": True}
        assert_same(fast(**asking)[name], stock(**asking)[name])
        assert whole_layers(ran) == layers


def half_as_sharp(model):
    model.model.layers[1].self_attn.scaling /= 2


def another_epsilon(model):
    model.model.layers[1].input_layernorm.variance_epsilon = 1.0


def a_bias_from_nowhere(model):
    model.model.layers[1].mlp.down_proj.bias = nn.Parameter(torch.linspace(-1, 1, 32))


def layers_swapped(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def fewer_layers(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change", [half_as_sharp, another_epsilon, a_bias_from_nowhere, layers_swapped, fewer_layers]
)
def test_a_setting_changed_between_calls_gives_a_new_plan(ran, change):
    stock, fast = family_pair("Llama", "cpu")
    inputs = batch()
    before = fast(**inputs).logits
    for model in (stock, fast):
        change(model)
    ran.clear()
    after = fast(**inputs).logits
    assert_same(after, stock(**inputs).logits)
    assert not torch.allclose(after, before, atol=1e-3)
    assert whole_layers(ran) == fast.config.num_hidden_layers


@pytest.mark.parametrize("name", ["rotate_half", "apply_rotary_pos_emb", "repeat_kv"])
def test_a_global_replaced_between_calls_takes_effect(monkeypatch, name):
    stock, fast = family_pair("Llama", "cpu", "eager")
    inputs = batch()
    before = fast(**inputs).logits
    monkeypatch.setattr(modeling_llama, name, doubled(getattr(modeling_llama, name)))
    after = fast(**inputs).logits
    assert_same(after, stock(**inputs).logits, atol=1e-4)
    assert not torch.allclose(after, before, atol=1e-3)


def test_a_hook_outside_the_layers_may_change_one_after_packing_was_decided():
    inputs, outs = batch(), []
    for model in family_pair("Llama", "cpu", options={"skip_padding": True}):
        model(**inputs, use_cache=False)
        model.model.rotary_emb.register_forward_hook(lambda *_, m=model: half_as_sharp(m))
        outs.append([model(**inputs, use_cache=False).logits for _ in range(2)])
    real = inputs["attention_mask"].bool()
    assert_same(*([x[real] for x in calls] for calls in outs))


def test_a_replica_reads_its_own_weights(ran):
    """DataParallel gives each replica the original's `__dict__`, and plain tensors as weights."""
    stock, fast = pair("BertModel")
    inputs = batch()
    fast(**inputs)

    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        for name, child in module._modules.items():
            replica._modules[name] = child and replica_of(child)
        for name, weight in module._parameters.items():
            setattr(replica, name, None if weight is None else weight * 2)
        return replica

    ran.clear()
    outs = [replica_of(model)(**inputs)[0] for model in (fast, stock)]
    assert_same(*outs, atol=1e-4)
    assert whole_layers(ran) == 2
    weights = (model.encoder.layer[0].output.dense.weight for model in (fast, stock))
    grads = [torch.autograd.grad(x.sin().sum(), w) for x, w in zip(outs, weights, strict=True)]
    assert_same(*grads, atol=1e-3)
    assert_same(fast(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("how", ["deleted", "converted"])
def test_no_binding_keeps_a_weight_alive(how):
    model = tk.accelerate(tiny("BertForSequenceClassification"))
    model(**batch())
    memory = weakref.ref(model.bert.encoder.layer[0].output.dense.weight.untyped_storage())
    gc.disable()
    try:
        model = None if how == "deleted" else model.half()
        assert memory() is None
    finally:
        gc.enable()


def test_layers_that_were_pruned_and_renumbered_use_their_new_place_in_the_cache(device):
    models, ids = family_pair("BART", device), torch.randint(4, 40, (2, 6), device=device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for model in models:
        model.eval().generate(ids, **options)
        layers = model.model.decoder.layers
        del layers[0]
        layers[0].self_attn.layer_idx = layers[0].encoder_attn.layer_idx = 0
    stock, fast = (model.generate(ids, **options).logits for model in models)
    with plans_run() as plans:
        beams = models[1].generate(ids, max_new_tokens=4, num_beams=2)
    assert_same(fast, stock)
    assert torch.equal(beams, models[0].generate(ids, max_new_tokens=4, num_beams=2))
    assert any(x.plan.steps_of(ReadCache) for x in plans)


def test_heads_that_are_pruned_after_a_call(ran):
    def keep(linear, rows=None, columns=None):
        linear.weight = nn.Parameter(linear.weight[:rows, :columns].clone())
        linear.bias = nn.Parameter(linear.bias[:rows].clone())

    inputs, outs = batch(), []
    for model in pair("BertForSequenceClassification"):
        model(**inputs)
        for attention in (layer.attention for layer in model.bert.encoder.layer):
            for linear in (attention.self.query, attention.self.key, attention.self.value):
                keep(linear, rows=16)
            keep(attention.output.dense, columns=16)
        outs.append(model(**inputs).logits)
    assert_same(*outs)
    assert whole_layers(ran) == 4
