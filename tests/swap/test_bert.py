"""BERT and RoBERTa give the stock answers with every head."""

import copy

import pytest
import torch

import transformer_kernels as tk

from ..support.accuracy import assert_accurate
from ..support.models import VOCABULARY, assert_same, batch, pair, run, tiny

HEADS = [
    "Model",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForTokenClassification",
    "ForQuestionAnswering",
]
MODELS = [family + head for family in ("Bert", "Roberta") for head in HEADS]
MODELS += [
    "BertForPreTraining",
    "BertForNextSentencePrediction",
    "XLMRobertaForSequenceClassification",
]
DECODERS = ["BertLMHeadModel", "RobertaForCausalLM"]


def inputs_for(name, device, padding):
    inputs = batch(device, padding)
    return {k: x.view(2, 2, -1) for k, x in inputs.items()} if "Choice" in name else inputs


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_every_head_returns_the_stock_values(device, name, attention, padding):
    stock, fast = pair(name, device, attention)
    inputs = inputs_for(name, device, padding)
    outputs, kernels = run(fast, inputs)
    assert_same(dict(outputs), dict(stock(**inputs)))
    assert kernels["attention_forward"] + kernels["packed_attention_forward"] == 2
    assert kernels["feed_forward_forward"] == 2
    assert kernels["add_norm_forward"] >= 5
    assert kernels["qkv_forward"] == 2 and kernels["linear_forward"] >= (
        2 if device == "cpu" else 0
    )


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
def test_narrow_dtypes_are_as_accurate_as_stock(device, narrow, autocast):
    stock, fast = pair("BertForMaskedLM", device)
    inputs = batch(device)
    if not autocast:
        stock, fast = stock.to(narrow), fast.to(narrow)
    exact = copy.deepcopy(stock).double()(**inputs, output_hidden_states=True)
    with torch.autocast(device, narrow, enabled=autocast):
        ours, theirs = (run(m, inputs, output_hidden_states=True)[0] for m in (fast, stock))
    assert_accurate(ours.logits, theirs.logits, exact.logits)
    assert_accurate(ours.hidden_states[-1], theirs.hidden_states[-1], exact.hidden_states[-1])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sequence_of_padding_alone_matches_each_kind_of_attention(device, attention):
    stock, fast = pair("BertModel", device, attention)
    inputs = batch(device, lengths=(6, 0))
    assert_same(run(fast, inputs)[0][0], stock(**inputs)[0])


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoders_with_cross_attention(device, name, attention, padding):
    stock, fast = pair(name, device, attention, is_decoder=True, add_cross_attention=True)
    inputs = batch(device, padding)
    inputs["encoder_hidden_states"] = torch.randn(4, 9, 32, device=device)
    inputs["encoder_attention_mask"] = batch(device, lengths=(9, 2, 5, 9))["attention_mask"]
    outputs, kernels = run(fast, inputs)
    assert_same(outputs.logits, stock(**inputs).logits)
    assert kernels["attention_forward"] == 4


def test_generation(device):
    stock, fast = pair("BertLMHeadModel", device, is_decoder=True)
    inputs = batch(device, "left") | {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(fast.generate(**inputs), stock.generate(**inputs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("shape", [(4, 1, 21, 21), (4, 1, 1, 21)], ids=str)
@pytest.mark.parametrize("kind", ["float", "bool"])
def test_a_users_own_mask(device, attention, shape, kind):
    stock, fast = pair("BertForSequenceClassification", device, attention)
    mask = torch.randn(shape, device=device)
    mask[..., 0], mask[0, ..., -3:] = 1, torch.finfo(mask.dtype).min
    inputs = batch(device) | {"attention_mask": mask if kind == "float" else mask > -1}
    assert_same(run(fast, inputs)[0].logits, stock(**inputs).logits)


def test_sequences_packed_by_position(device):
    stock, fast = pair("BertModel", device)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5]], device=device)
    inputs = {"input_ids": torch.randint_like(positions, VOCABULARY), "position_ids": positions}
    assert_same(run(fast, inputs)[0][0], stock(**inputs)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_hidden_states_and_attention_weights(device, attention):
    stock, fast = pair("BertForSequenceClassification", device, attention)
    inputs = batch(device) | {"output_hidden_states": True, "output_attentions": True}
    outputs = run(fast, inputs)[0]
    assert len(outputs.attentions) == (2 if attention == "eager" else 0)
    assert_same(dict(outputs), dict(stock(**inputs)))


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu", "mish", "quick_gelu", "relu2"])
def test_only_known_activations_are_fused(device, activation):
    stock, fast = pair("BertModel", device, hidden_act=activation)
    inputs = batch(device)
    outputs, kernels = run(fast, inputs)
    assert_same(outputs[0], stock(**inputs)[0])
    assert kernels["feed_forward_forward"] == (0 if activation == "mish" else 2)


def test_float64_takes_torchs_ops(device):
    stock, fast = (model.double() for model in pair("BertForSequenceClassification", device))
    inputs = batch(device)
    assert_same(fast(**inputs).logits, stock(**inputs).logits, atol=1e-12, rtol=0)


def test_default_route(device):
    stock, fast = pair("RobertaForSequenceClassification", device)
    inputs = batch(device, lengths=[40] * 14 + [3])
    with torch.inference_mode():
        assert_same(fast(**inputs).logits, stock(**inputs).logits)


def test_dropout_follows_the_mode(device):
    model = tk.accelerate(tiny("BertModel", device))
    inputs = batch(device)
    assert torch.equal(run(model, inputs)[0][0], run(model, inputs)[0][0])
    model.train()
    assert not torch.equal(run(model, inputs)[0][0], run(model, inputs)[0][0])


def test_compiles_as_one_graph(device):
    stock, fast = pair("BertForSequenceClassification", device)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    inputs = batch(device)
    with torch.no_grad():
        assert_same(compiled(**inputs).logits, stock(**inputs).logits)
