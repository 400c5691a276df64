"""`explain` and `verify`."""

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels import functional

from ..support.models import batch, pair, run, tiny


def entries(model):
    return {entry.path: entry for entry in tk.explain(model).entries}


def test_explain_says_what_is_swapped_and_why_the_rest_is_not():
    found = entries(tk.accelerate(tiny("BertForTokenClassification")))
    assert "attention" in found["bert"].swapped
    assert "feed-forward" in found["bert.encoder.layer.1"].swapped
    assert "skip_padding=True" in found["bert.encoder"].left[0]
    assert found["bert.embeddings.word_embeddings"].left == ("there is no kernel for it",)


def test_explain_reads_the_model_as_it_is_now():
    model = tiny("BertModel")
    assert not any(entry.swapped for entry in entries(model).values())
    assert "accelerate has not been called" in str(tk.explain(model))
    tk.accelerate(model).encoder.layer[0].intermediate.dense.register_forward_hook(print)
    assert entries(model)["encoder.layer.0"].left == (
        "feed-forward is off: intermediate.dense has hooks",
    )


@pytest.mark.parametrize("accelerated", [False, True])
def test_verify_passes_and_changes_nothing(device, dtype, accelerated):
    model = pair("BertForMaskedLM", device)[accelerated].to(dtype).train()
    before = [(type(m), m.training) for m in model.modules()], torch.get_rng_state()
    result = tk.verify(model, **batch(device), output_hidden_states=True)
    assert result.ok, result
    assert "hidden_states[2]" in str(result)
    assert [(type(m), m.training) for m in model.modules()] == before[0]
    assert all(x.dtype == dtype for x in model.parameters())


@pytest.mark.parametrize(
    "fault", [lambda x: x * 1.001, lambda x: x * torch.nan], ids=["small", "NaN"]
)
def test_verify_fails_on_a_wrong_kernel(monkeypatch, fault):
    model = tk.accelerate(tiny("BertModel"))
    right = functional.feed_forward
    monkeypatch.setattr(functional, "feed_forward", lambda *a, **k: fault(right(*a, **k)))
    result = tk.verify(model, **batch())
    assert not result.ok and "DIFFERS" in str(result)


def test_verify_leaves_out_padding_that_the_user_gave_up():
    _, fast = pair("BertForTokenClassification", options={"skip_padding": True})
    assert run(fast, batch())[1]["packed_attention_forward"]
    assert tk.verify(fast, **batch()).ok


def test_verify_takes_any_module():
    model = nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 8), nn.LayerNorm(8))
    assert tk.verify(model, torch.randn(5, 8)).ok


def test_verify_finds_a_mask_given_by_position():
    _, fast = pair("BertModel", options={"skip_padding": True})
    assert tk.verify(fast, *batch().values()).ok


def test_verify_says_when_the_model_has_no_wider_form():
    class Fixed(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) @ torch.eye(8)

    result = tk.verify(nn.Sequential(nn.LayerNorm(8), Fixed(8)), torch.randn(5, 8))
    assert result.ok and "does not run in a wider dtype" in str(result)
