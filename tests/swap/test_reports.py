"""`explain`."""

import pytest

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.structure import layers_of

from ..support.models import batch, plans_run, run, tiny, whole_layers
from .test_families import each_family, family_pair
from .test_other_architectures import small
from .test_recognition import block
from .test_training import reads_the_logits


def entries(model):
    return {entry.path: entry for entry in tk.explain(model).entries}


def test_explain_says_what_is_swapped_and_why_the_rest_is_not():
    found = entries(tk.accelerate(tiny("BertForTokenClassification")))
    parts = "projections, attention, residual + norm, feed-forward"
    assert found["bert.encoder.layer.1"].swapped == (f"has a plan: {parts}",)
    assert not any(path.startswith("bert.encoder.layer.1.") for path in found)
    assert "skip_padding=True" in found["bert"].left[0]
    assert found["bert.embeddings.LayerNorm"].swapped == ("its call is redirected",)
    assert found["bert.embeddings.word_embeddings"].left == ("there is no kernel for it",)


def test_explain_reads_the_model_as_it_is_now():
    model = tiny("BertModel")
    assert not any(entry.swapped for entry in entries(model).values())
    assert "accelerate has not been called" in str(tk.explain(model))
    tk.accelerate(model).encoder.layer[0].intermediate.dense.register_forward_hook(print)
    layer = entries(model)["encoder.layer.0"]
    assert layer.left == ("its plan calls intermediate.dense, which has hooks",)
    assert "attention" in layer.swapped[0] and "feed-forward" not in layer.swapped[0]


@each_family
def test_explain_finds_a_plan_for_just_the_layers_that_run_one(name):
    stock, fast = family_pair(name, "cpu")
    before = entries(fast)
    with plans_run() as ran:
        run(fast, inputs_for(stock, 3, 14))
    paths = layers_of(fast)
    assert sum("has a plan" in entries(fast)[x].swapped[0] for x in paths) == whole_layers(ran)
    assert not any("has no plan" in text for x in paths for text in before[x].left)


def test_explain_names_the_op_that_refused_a_layer():
    fast = tk.accelerate(block(lambda m, x: m.down(m.act(m.up(x)).cumsum(0))))
    assert entries(fast)[""].left == ("has no plan: it calls cumsum",)
    fast = tk.accelerate(small("deberta-v2"))
    fast(**batch())
    assert entries(fast)["encoder.layer.0"].left[0].startswith("has no plan: in attention.self, it")


def test_explain_says_why_padding_is_computed():
    model = tk.accelerate(tiny("BertForSequenceClassification"))
    assert entries(model)["bert"].swapped == (
        "skips padding, since the model reads only its first token",
    )
    model.bert.encoder.layer[1].intermediate.register_forward_hook(print)
    assert entries(model)["bert"].left == (
        "padding is computed: in bert.encoder.layer.1, intermediate has hooks",
    )


@pytest.mark.parametrize(
    ("loss", "training", "text"),
    [
        (None, True, None),
        (None, False, "it is in eval mode"),
        (reads_the_logits, True, "does not pass the logits straight to a cross-entropy"),
    ],
)
def test_explain_says_when_the_fused_loss_goes_unused(loss, training, text):
    fast = family_pair("Llama", "cpu", options={"fused_loss": True})[1].train(training)
    fast.loss_function = loss or fast.loss_function
    whole = entries(fast)[""]
    assert ("fused loss" in whole.swapped) == (text is None)
    assert text is None or text in whole.left[0]
