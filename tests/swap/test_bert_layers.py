"""BERT's layers run with none of their own Python only while that changes nothing."""

import functools
import types
from unittest import mock

import pytest
import torch
from torch import nn

from transformer_kernels.nn.engine import steps
from transformer_kernels.nn.engine.binding import Binding

from ..support.models import assert_same, batch, pair


@pytest.fixture
def direct(monkeypatch):
    """Grows by one for each layer that ran without its own code."""
    calls, call = [], Binding.run

    def spy(binding, *args):
        calls.extend([1] * bool(binding.plan.steps_of(steps.Attend) and binding.plan.steps_of(steps.Norm)[1:]))
        return call(binding, *args)

    monkeypatch.setattr(Binding, "run", spy)
    return calls


@pytest.mark.parametrize("padding", ["right", "left", "none"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "name", ["BertModel", "BertForSequenceClassification", "XLMRobertaForSequenceClassification"]
)
def test_values_and_gradients_are_stocks(device, direct, name, attention, padding):
    inputs, results = batch(device, padding), []
    for model in pair(name, device, attention):
        out = model(**inputs)[0]
        weights = [x for key, x in model.named_parameters() if "pooler" not in key]
        results.append((out, torch.autograd.grad(out.sin().mean(), weights)))
    assert_same(*results)
    assert len(direct) == 2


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
def test_a_change_after_the_swap_takes_effect(device, monkeypatch, direct, path, method, how):
    stock, fast = pair("BertForSequenceClassification", device)
    inputs = batch(device)
    before = fast(**inputs).logits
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
    assert len(direct) == 2 and not torch.allclose(after, before)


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


def test_layers_that_were_compiled_one_by_one_are_called(device, direct):
    fast, graphs = pair("BertForSequenceClassification", device)[1], []
    torch.compiler.reset()
    fast.bert.encoder.layer[1].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        fast(**batch(device, "none"))
    assert graphs and not direct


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


def test_hidden_states_are_collected_and_it_resumes_afterwards(device, direct):
    stock, fast = pair("BertModel", device)
    inputs = batch(device) | {"output_hidden_states": True}
    assert_same(fast(**inputs).hidden_states, stock(**inputs).hidden_states)
    assert not direct
    fast(**batch(device))
    assert len(direct) == 2
