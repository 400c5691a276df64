"""A user's child inside a library's layer is called once, and the layer keeps its plan."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import transformer_kernels as tk
from transformer_kernels.engine.ir import steps
from transformer_kernels.engine.runtime.guard import Guard, NamesRead
from transformer_kernels.engine.runtime.rewind import Rewind

from ..support.models import assert_same, batch, labelled, pair, plans_run, whole_layers
from .test_families import family_pair
from .test_generation import prompts_for
from .test_training import step


class Scaled(LlamaMLP):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x) / self.calls


class Damped(LlamaAttention):
    def forward(self, hidden_states, attention_mask=None, **others):
        assert attention_mask is None or type(attention_mask) is torch.Tensor
        self.calls = getattr(self, "calls", 0) + 1
        out, weights = super().forward(hidden_states, attention_mask=attention_mask, **others)
        return out / self.calls, weights


class Opaque(nn.Module):
    """Nothing about it says what it returns, since its layer is not among its children."""

    def __init__(self, inner, change=lambda x: x):
        super().__init__()
        self.inner, self.change, self.calls = [inner], change, 0

    def forward(self, x):
        self.calls += 1
        return self.change(self.inner[0](x))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("path", "cls", "kept"),
    [("mlp", Scaled, steps.Attend), ("self_attn", Damped, steps.FeedForward)],
)
def test_a_subclass_is_called_and_the_rest_of_its_layer_is_fused(attention, path, cls, kept):
    models, inputs = family_pair("Llama", "cpu", attention), labelled("Llama", batch())
    for model in models:
        for layer in model.model.layers:
            layer.get_submodule(path).__class__ = cls
    stock, fast = models
    for _ in range(3):
        with plans_run() as ran:
            assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
    layers = [x.plan for x in ran if x.plan.called]
    assert len(layers) == 2 and all(x.steps_of(kept) and x.steps_of(steps.Norm) for x in layers)
    assert fast.model.layers[0].get_submodule(path).calls == 3
    assert f"its plan calls {path}, which runs forward ({__file__}:" in str(tk.explain(fast))


def wrap(model, paths, **options):
    for layer in (x for x in model.modules() if type(x).__name__.endswith("DecoderLayer")):
        for path in paths:
            layer.set_submodule(path, Opaque(layer.get_submodule(path), **options))
    return [x for x in model.modules() if isinstance(x, Opaque)]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_a_child_that_is_narrower_than_it_looks(checkpointed, key_heads):
    """Only the real result can show that half of the heads are gone."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": key_heads, "head_dim": 8}
    models, inputs = pair("LlamaForCausalLM", **sizes), labelled("Llama", batch())
    inputs["use_cache"], (stock, fast) = False, models
    paths = [f"self_attn.{x}_proj" for x in "qkv"]
    wrappers = [wrap(x, paths, change=lambda x: x[..., : x.shape[-1] // 2]) for x in models]
    for model in models:
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight = nn.Parameter(layer.self_attn.o_proj.weight[:, :16])
        if checkpointed:
            model.train().gradient_checkpointing_enable()
    for _ in range(2):
        with plans_run() as ran:
            assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)
    assert whole_layers(ran) == 2
    assert [x.calls for x in wrappers[1]] == [x.calls for x in wrappers[0]]


def test_a_childs_result_is_learned_for_the_next_call():
    models, inputs = pair("BertModel"), batch()
    for model in models:
        attention = model.encoder.layer[0].attention
        for part in (attention.self.query, attention.self.key, attention.self.value):
            part.register_forward_hook(lambda module, args, out: out[..., :16])
        attention.output.dense.register_forward_pre_hook(
            lambda module, args: args[0].repeat(1, 1, 2)
        )
    for planned in (1, 2):
        with plans_run() as ran:
            assert_same(*(model(**inputs)[0] for model in models))
        assert whole_layers(ran) == planned


SURPRISES = {
    "one feature": lambda x: x[..., :1],
    "one token": lambda x: x[:, :1],
    "a number": lambda x: 0.5,
    "strided": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "another dtype": lambda x: x.bfloat16(),
}


@pytest.mark.parametrize("kind", SURPRISES)
def test_a_result_that_changes_after_the_cache_was_written(kind):
    """Neither a child nor the cache's `update` may be called a second time."""
    models, found = family_pair("Llama", "cpu"), []
    inputs = prompts_for(models[0])
    for model in models:
        wrappers = wrap(model, ["self_attn.q_proj", "mlp"])
        cache = model(**inputs).past_key_values
        for wrapper in wrappers[1::2]:
            wrapper.change = SURPRISES[kind]
        logits = [model(inputs["input_ids"], past_key_values=cache).logits for _ in range(3)]
        found.append((logits, [x.keys for x in cache.layers], [x.calls for x in wrappers]))
        assert "update" not in vars(cache)
    assert_same(*found, atol=2e-2 if kind == "another dtype" else 1e-4)


def test_a_child_with_two_names_keeps_its_hook():
    shared = nn.ReLU()
    shared.register_forward_hook(lambda module, args, out: out * 0.5)
    stock = nn.Sequential(nn.Linear(8, 9), shared, nn.Linear(9, 8), nn.GELU(), nn.Linear(8, 8))
    stock.extend([nn.GELU(), nn.Linear(8, 7), shared])
    x = torch.randn(5, 8)
    with plans_run() as ran:
        assert_same(tk.accelerate(copy.deepcopy(stock))(x), stock(x))
    assert len(ran) == 1


def test_a_result_that_a_hook_keeps_is_edited_as_in_stock():
    kept, x = [], torch.randn(5, 8)
    stock = nn.Sequential(nn.Linear(8, 9), nn.ReLU(inplace=True), nn.Linear(9, 8))
    stock.extend([nn.GELU(), nn.Linear(8, 8)])
    stock[0].register_forward_hook(lambda module, args, out: kept.append(out))
    assert_same(tk.accelerate(copy.deepcopy(stock))(x), stock(x))
    assert_same(*kept)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_lazy_sparse_and_expanded_weights_are_left_to_their_layers():
    x = torch.randn(5, 8)
    lazy = tk.accelerate(nn.Sequential(nn.LazyLinear(9), nn.ReLU(), nn.LazyLinear(8)))
    assert_same(lazy(x), tk.restore(copy.deepcopy(lazy))(x))
    stock = tk.restore(copy.deepcopy(lazy))
    for model in (lazy, stock):
        call_for_per_sample_grads(model)(x).sin().sum().backward()
    assert_same(lazy[0].weight.grad_sample, stock[0].weight.grad_sample)
    with torch.no_grad():
        lazy(x)
        lazy[0].weight = nn.Parameter(lazy[0].weight.to_sparse_csr(), requires_grad=False)
        assert_same(lazy(x), stock(x))


def test_a_hook_between_two_checkpointed_calls_of_torchs_layer():
    stock = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
    x, grads = torch.randn(2, 6, 16, requires_grad=True), []
    for layer in (stock, tk.accelerate(copy.deepcopy(stock))):
        out = checkpoint(layer, x, use_reentrant=False)
        with layer.linear1.register_forward_hook(lambda *_: None):
            out = out + checkpoint(layer, 2 * x, use_reentrant=False)
        grads.append(torch.autograd.grad(out.sin().sum(), x))
    assert_same(*grads)


def test_a_user_layer_between_library_layers_leaves_them_their_plans():
    class Shifted(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, *args, **kwargs):
            return self.layer(x.roll(1, 1), *args, **kwargs)

    models, inputs = pair("BertForSequenceClassification"), batch()
    for model in models:
        model.bert.encoder.layer[0] = Shifted(model.bert.encoder.layer[0])
    with plans_run() as ran:
        assert_same(*(model(**inputs).logits for model in models))
    assert sum(x.is_whole_layer for x in ran) == 2


def test_a_subclass_that_adds_no_code_keeps_its_plan():
    models, inputs = family_pair("Llama", "cpu"), batch()
    tk.restore(models[1])
    for layer in models[1].model.layers:
        layer.__class__ = type("Named", (type(layer),), {"__module__": __name__})
    with plans_run() as ran:
        assert_same(tk.accelerate(models[1])(**inputs).logits, models[0](**inputs).logits)
    assert whole_layers(ran) == 2


def test_a_child_whose_likeliest_result_fits_no_plan_is_observed_once():
    """With grouped heads, keys and values are narrower than their input."""
    models, inputs = family_pair("Llama", "cpu"), batch()
    wrappers = [wrap(x, ["self_attn.k_proj", "self_attn.v_proj"]) for x in models]
    for planned in (0, 2):
        with plans_run() as ran:
            assert_same(*(model(**inputs).logits for model in models), atol=1e-4)
        assert whole_layers(ran) == planned
    assert all(x.calls == 2 and not x._forward_hooks for x in wrappers[1])


def in_turns(model, owner, change):
    """The logits of calls in each of which a hook on `owner` gives `change` another number."""
    layer, turn = model.model.layers[0], [0]
    layer.get_submodule(owner).register_forward_hook(lambda *_: change(layer, turn[0]))
    ids, results = torch.arange(3, 15).view(2, 6), []
    for turn[0] in (0, 0, 1, 2, 1, 1, 0):
        results.append(model(ids, use_cache=False).logits)
    return results


def sets_the_scale(layer, turn):
    layer.self_attn.scaling = 0.25 + 20 * turn


def swaps_a_weight(layer, turn):
    values = torch.randn(layer.mlp.up_proj.weight.shape, generator=torch.manual_seed(turn))
    layer.mlp.up_proj.weight = nn.Parameter(values / 4)


@pytest.mark.parametrize(
    ("owner", "change", "keeps_its_plan"),
    [
        ("input_layernorm", sets_the_scale, False),
        ("post_attention_layernorm", sets_the_scale, True),
        ("input_layernorm", swaps_a_weight, True),
    ],
)
def test_what_a_child_changes_in_its_layer_applies_when_it_would_in_stock(
    owner, change, keeps_its_plan
):
    stock, fast = family_pair("Llama", "cpu")
    assert_same(in_turns(fast, owner, change), in_turns(stock, owner, change), atol=1e-4)
    assert ("changed its layer" in str(tk.explain(fast))) != keeps_its_plan


def test_what_a_child_changes_in_its_layer_applies_under_compile():
    stock, fast = family_pair("Llama", "cpu")
    ids = torch.arange(3, 15).view(2, 6)
    for model in (stock, fast):
        layer = model.model.layers[0]
        layer.input_layernorm.register_forward_hook(lambda *_, x=layer: sets_the_scale(x, 1))
    compiled = torch.compile(fast, backend="eager")
    assert_same(
        compiled(ids, use_cache=False).logits, stock(ids, use_cache=False).logits, atol=1e-4
    )


def test_a_compiled_forward_may_change_a_layer_before_it_calls_it():
    stock, fast = family_pair("Llama", "cpu")

    def run(model, ids):
        model.model.layers[1].self_attn.scaling = 20.0
        return model(ids, use_cache=False).logits

    ids = torch.arange(3, 15).view(2, 6)
    assert_same(torch.compile(run, backend="eager")(fast, ids), run(stock, ids), atol=1e-4)


def test_a_table_with_code_of_its_own_is_never_rewound():
    held = [*dict.items(ACT2FN)]
    layer = nn.Module()
    layer.activations = ACT2FN
    with Rewind(Guard(layer, NamesRead(names=None)), layer):
        assert [*dict.items(ACT2FN)] == held
    assert [*dict.items(ACT2FN)] == held
