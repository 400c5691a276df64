"""`explain`."""

import linecache
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.capture import cache
from transformer_kernels.engine.structure import layers_of

from ..support.models import batch, plans_run, run, tiny, whole_layers
from .test_families import each_family, family_pair
from .test_other_architectures import small
from .test_recognition import block


def entries(model):
    return {entry.path: entry for entry in tk.explain(model).entries}


def called(model, **keywords):
    tk.accelerate(model)(**batch(), **keywords)
    return model


def test_explain_says_what_is_swapped_and_why_the_rest_is_not():
    found = entries(called(tiny("BertForTokenClassification")))
    parts = "projections, attention, residual + norm, feed-forward"
    assert found["bert.encoder.layer.1"].swapped == (f"has a plan: {parts}",)
    assert not any(path.startswith("bert.encoder.layer.1.") for path in found)
    assert "skip_padding=True" in str(found["bert"].left)
    assert found["bert.embeddings.LayerNorm"].swapped == ("its call is redirected",)
    assert found["bert.embeddings.word_embeddings"].left == ("there is no kernel for it",)


def test_explain_reports_the_latest_call_and_reads_nothing():
    model = tiny("BertModel")
    assert not any(entry.swapped for entry in entries(model).values())
    assert "accelerate has not been called" in tk.explain(model).verdict
    assert tk.explain(tk.accelerate(model)).verdict.startswith("No layer has run yet")
    model(**batch())
    model.encoder.layer[0].intermediate.dense.register_forward_hook(lambda *_: None)
    with mock.patch.object(cache, "recall", side_effect=AssertionError):
        assert entries(model)["encoder.layer.0"].left == ()
    model(**batch())
    layer = entries(model)["encoder.layer.0"]
    assert layer.left == ("its plan calls intermediate.dense, which has hooks",)
    assert "attention" in layer.swapped[0] and "feed-forward" not in layer.swapped[0]


@each_family
def test_explain_finds_a_plan_for_just_the_layers_that_run_one(name):
    stock, fast = family_pair(name, "cpu")
    with plans_run() as ran:
        run(fast, inputs_for(stock, 3, 14))
    planned = ["has a plan" in entries(fast)[x].swapped[0] for x in layers_of(fast)]
    assert sum(planned) == whole_layers(ran)


def test_a_call_that_could_not_take_the_plan_is_reported():
    model = called(tiny("BertModel", attention="eager"), output_attentions=True)
    assert entries(model)["encoder.layer.0"].left == ("has no plan: its attentions were asked for",)
    with FlopCounterMode(display=False):
        model(**batch())
    assert "mode was watching" in entries(model)["encoder.layer.0"].left[0]


def test_the_verdict_comes_first_and_says_when_there_is_little_to_gain():
    report = tk.explain(called(tiny("BertModel")))
    assert str(report).splitlines()[0] == report.verdict and report.verdict.startswith("Fused: 9")
    convolutions = tk.accelerate(nn.Sequential(nn.Conv1d(8, 64, 5), nn.Linear(4, 2)))
    convolutions(torch.randn(2, 8, 8))
    assert tk.explain(convolutions).verdict.startswith("Little to gain: 0% of the weights")


def line_of(text):
    file, line = re.search(r"\(([^()]+):(\d+)\)", text).groups()
    return linecache.getline(file, int(line))


def test_a_users_layer_is_named_with_its_file_and_line():
    fast = tk.accelerate(block(lambda m, x: m.down(m.act(m.up(x)))))
    fast(torch.randn(5, 8))
    (text,) = entries(fast)[""].left
    assert "not from torch, transformers or PEFT" in text and "block(lambda" in line_of(text)


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("kind", ["op", "parse", "shapes"])
def test_a_refusal_gives_its_cause_and_line_and_no_error_of_a_sample(kind):
    def forward(m, x):
        hidden = m.act(m.up(x))
        hidden = hidden.roll(1, 0) if kind == "op" else hidden
        hidden = hidden - hidden.mean(0) if kind == "parse" else hidden
        return m.down(hidden) + (x.view(5, 8) if kind == "shapes" else 0)

    fast = tk.accelerate(block(forward))
    fast(torch.randn(5, 8))
    (text,) = entries(fast)[""].left
    cause = {"op": "it calls roll", "parse": "across tokens", "shapes": "cannot be made up"}[kind]
    assert cause in text and f'"{kind}"' in line_of(text) and "Error" not in text


def test_a_librarys_child_that_cannot_be_read_is_named_with_its_line():
    text = entries(called(small("deberta-v2")))["encoder.layer.0"].left[0]
    assert text.startswith("its plan calls attention.self, which cannot be read: it")
    assert "modeling_deberta_v2.py:" in text and line_of(text).strip()


def test_explain_says_why_padding_is_computed():
    model = called(tiny("BertForSequenceClassification"))
    assert (
        "skips padding, since the model reads only its first token"
        in entries(model)["bert"].swapped
    )
    model.bert.encoder.layer[1].intermediate.register_forward_hook(lambda *_: None)
    model(**batch())
    assert entries(model)["bert"].left == (
        "padding is computed: in bert.encoder.layer.1, intermediate has hooks",
    )
