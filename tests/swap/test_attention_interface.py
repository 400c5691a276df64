"""Planned attention and light masks, against everything that transformers asks of its own."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert

import transformer_kernels as tk

from ..support.models import VOCABULARY, assert_same, attentions, batch, pair, run
from .test_families import family_pair

each_attention = pytest.mark.parametrize("attention", ["sdpa", "eager"])
each_decoder = pytest.mark.parametrize("name", ["GPT-2", "Llama"])


def logits(model, inputs, **keywords):
    return run(model, inputs, **keywords)[0].logits


def other_tokens(ids, where):
    return torch.where(where, (ids + 7) % VOCABULARY, ids)


@each_decoder
@each_attention
def test_left_padded_prompts_continue_as_each_does_alone(device, name, attention):
    _, fast = family_pair(name, device, attention)
    inputs = batch(device, "left", lengths=(3, 8))
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True}

    def steps(**prompts):
        with tk.backend("native"):
            outputs = fast.generate(**prompts, **options, return_dict_in_generate=True)
        return torch.stack(outputs.logits, dim=1)

    ids = inputs["input_ids"]
    assert_same(steps(**inputs), torch.cat([steps(input_ids=x) for x in (ids[:1, 5:], ids[1:])]))


@each_attention
@pytest.mark.parametrize("padding", ["none", "left"])
def test_later_and_padded_tokens_move_nothing(device, attention, padding):
    _, fast = family_pair("Llama", device, attention)
    inputs = batch(device, padding)
    unseen = inputs["attention_mask"] == 0
    unseen[:, -1] = True
    before = logits(fast, inputs)
    after = logits(fast, inputs | {"input_ids": other_tokens(inputs["input_ids"], unseen)})
    assert torch.equal(after[~unseen], before[~unseen])
    assert not torch.equal(after[:, -1], before[:, -1])


@each_decoder
@each_attention
def test_documents_packed_by_position_stay_apart_unless_a_mask_is_given(device, name, attention):
    stock, fast = family_pair(name, device, attention)
    positions = torch.tensor([[*range(4), *range(6)]], device=device)
    ids = torch.randint_like(positions, VOCABULARY)
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    edited = inputs | {"input_ids": other_tokens(ids, torch.arange(10, device=device) < 4)}
    assert torch.equal(logits(fast, edited)[:, 4:], logits(fast, inputs)[:, 4:])
    for given in (inputs, inputs | {"attention_mask": torch.ones_like(ids)}):
        assert_same(logits(fast, given), stock(**given).logits)


@each_attention
@pytest.mark.parametrize("kind", ["dynamic", "static", "sliding"])
def test_chunks_through_a_cache(device, attention, kind):
    settings = {"sliding_window": 4} if kind == "sliding" else {}
    models = family_pair("Llama", device, attention, **settings)
    ids, mask = batch(device, "left", lengths=(9, 7)).values()

    def in_chunks(model):
        static = transformers.StaticCache(model.config, 12)
        cache = static if kind == "static" else transformers.DynamicCache(config=model.config)
        return [
            logits(model, {"input_ids": ids[:, a:b], "attention_mask": mask[:, :b]}, **keywords)
            for a, b in ((0, 5), (5, 8), (8, 9))
            for keywords in [{"past_key_values": cache}]
        ]

    theirs, ours = map(in_chunks, models)
    assert_same(ours, theirs)
    if kind != "sliding":
        whole = logits(models[1], {"input_ids": ids, "attention_mask": mask})
        assert_same(torch.cat(ours, dim=1)[mask.bool()], whole[mask.bool()])


@pytest.mark.parametrize("padded", [3, 4, 5, 6])
@pytest.mark.parametrize("name", ["Mistral", "ModernBERT"])
def test_eager_attention_on_either_side_of_a_window_that_holds_only_padding(name, padded):
    stock, fast = family_pair(name, "cpu", "eager")
    inputs = batch(lengths=(12, 12 - padded)) | {"output_hidden_states": True}
    assert_same(run(fast, inputs)[0].hidden_states, stock(**inputs).hidden_states, atol=1e-4)


@each_attention
@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("where", ["call", "config", "layers"])
@pytest.mark.parametrize(("name", "causal"), [("Llama", False), ("BERT", True)])
def test_causality_that_is_overridden(device, name, causal, where, padding, attention):
    models = family_pair(name, device, attention, layers=1)
    for model in models:
        layers = [module for module in model.modules() if hasattr(module, "is_causal")]
        for holder in {"call": [], "config": [model.config], "layers": layers}[where]:
            holder.is_causal = causal
    inputs = batch(device, padding) | ({"is_causal": causal} if where == "call" else {})
    assert_same(*(logits(model, inputs) for model in models))


@each_attention
def test_weights_that_are_asked_for_are_causal(device, attention):
    _, fast = family_pair("GPT-2", device, attention)
    inputs = batch(device, lengths=(6,))
    outputs = run(fast, inputs, output_attentions=True)[0]
    assert_same(outputs.logits, logits(fast, inputs))
    assert len(outputs.attentions) == (2 if attention == "eager" else 0)
    assert all(torch.equal(x, x.tril()) and x.sum(-1).min() > 0.99 for x in outputs.attentions)


@each_attention
@pytest.mark.parametrize("keyword", ["softcap", "s_aux", "position_bias", "sliding_window"])
def test_keywords_mean_what_they_do_to_the_stock_function(attention, keyword):
    values = {"s_aux": torch.ones(2), "position_bias": torch.randn(1, 2, 21, 21)}
    inputs = batch() | {keyword: values.get(keyword, 2)}

    stock, fast = pair("BertForSequenceClassification", attention=attention)
    try:
        expected = logits(stock, inputs)
    except ValueError as refusal:
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            logits(fast, inputs)
        assert attention == "sdpa" and keyword in str(refusal)
    else:
        assert_same(logits(fast, inputs), expected)


def halving_the_scale(function):
    @functools.wraps(function)
    def patched(*args, **kwargs):
        name = "scale" if "scale" in kwargs else "scaling"
        return function(*args, **kwargs | {name: kwargs[name] / 2})

    return patched


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertLMHeadModel"])
@pytest.mark.parametrize("place", ["eager", "interface", "torch", "mask"])
def test_a_replaced_stock_function_is_not_bypassed(monkeypatch, name, place):
    attention = "eager" if place == "eager" else "sdpa"
    stock, fast = pair(name, attention=attention, is_decoder="LM" in name)
    inputs = batch()
    before = logits(fast, inputs)
    if place == "mask":
        table = masking_utils.AttentionMaskInterface._global_mapping
        monkeypatch.setitem(table, "sdpa", lambda **_: None)
    else:
        table, key = {
            "eager": (vars(modeling_bert), "eager_attention_forward"),
            "interface": (ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
            "torch": (vars(F), "scaled_dot_product_attention"),
        }[place]
        monkeypatch.setitem(table, key, halving_the_scale(table[key]))
        fast(**inputs)
        assert "has no plan" in str(tk.explain(fast))
    expected = stock(**inputs).logits
    assert not torch.allclose(expected, before, atol=1e-3)
    assert_same(logits(fast, inputs), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_an_eager_config_takes_output_attentions_after_the_swap(tmp_path, name, duplicate):
    stock, fast = pair(name, attention="eager")
    fast, inputs = duplicate(fast), batch()
    for model in (stock, fast):
        model.config.output_attentions = True
        model.save_pretrained(tmp_path)
    assert fast.config == stock.config and stock.config == fast.config
    assert_same(run(fast, inputs)[0].attentions, stock(**inputs).attentions)
    fast.config.output_attentions = False
    kernels = run(fast, inputs)[1]
    assert kernels["attention_forward"] + kernels["packed_attention_forward"] == 2
    assert transformers.AutoModel.from_config(fast.config).config.model_type
    assert type(fast.config) is type(stock.config)


def test_an_encoders_cache_holds_the_padded_batch():
    caches, inputs = [transformers.DynamicCache(), transformers.DynamicCache()], batch()
    for model, cache in zip(pair("BertForSequenceClassification"), caches, strict=True):
        run(model, inputs, past_key_values=cache)
    assert_same(*([layer.keys for layer in cache.layers] for cache in caches))


@pytest.mark.slow
@each_attention
def test_continuous_batching_runs_the_stock_attention(attention):
    generation = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)

    def tokens(model):
        results = model.generate_batch([[5, 6, 7], [8, 9]], generation, sizes, progress_bar=False)
        return sorted(result.generated_tokens for result in results.values())

    stock, fast = family_pair("Llama", "cpu", attention)
    expected = tokens(stock)
    assert [len(x) for x in expected] == [4, 4] and tokens(fast) == expected
    assert attentions(run(fast, batch())[1]) == 2


@pytest.mark.parametrize("place", ["file", "table", "the file's table"])
def test_a_users_subclass_of_a_layer_finds_the_eager_function(monkeypatch, place):
    class Own(modeling_bert.BertSelfAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    stock, fast = pair("BertForSequenceClassification", attention="eager")
    for model in (stock, fast):
        model.bert.encoder.layer[0].attention.self.__class__ = Own
    inputs, halved = batch(), halving_the_scale(modeling_bert.eager_attention_forward)
    before = stock(**inputs).logits
    if place == "file":
        monkeypatch.setattr(modeling_bert, "eager_attention_forward", halved)
    elif place == "table":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "eager", halved)
    else:
        monkeypatch.setattr(
            modeling_bert, "ALL_ATTENTION_FUNCTIONS", transformers.AttentionInterface()
        )
        modeling_bert.ALL_ATTENTION_FUNCTIONS["eager"] = halved
    assert not torch.allclose(stock(**inputs).logits, before, atol=1e-3)
    assert_same(logits(fast, inputs), stock(**inputs).logits)


def test_a_compiled_model_returns_the_weights_that_are_asked_for():
    torch.compiler.reset()
    stock, fast = pair("BertModel", attention="eager", num_hidden_layers=1)
    inputs = batch() | {"output_attentions": True}
    fast(**inputs)  # transformers installs its collectors outside the graph
    with torch.no_grad():
        weights = torch.compile(fast, backend="eager", fullgraph=True)(**inputs).attentions
    assert_same(weights, stock(**inputs).attentions)
