"""Each check of the sweep is shown a fault, and must report it."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers

import transformer_kernels as tk
from transformer_kernels.engine.structure import layers_of

from . import page, stock
from .explained import PLAN
from .random_layers import try_decoder, try_layer
from .test_architectures import faults_of
from .test_random_layers import check_seeds

WHOLE = page.Support("image", page.YES, "", "", "")


@pytest.fixture
def plant(monkeypatch):
    """`plant(spoil)` has `spoil` called on each model that is accelerated from then on."""
    accelerate = tk.accelerate

    def install(spoil):
        def faulty(model, **options):
            spoil(accelerate(model, **options))
            return model

        monkeypatch.setattr(tk, "accelerate", faulty)

    return install


def failed_checks(architecture):
    return {fault.split(":")[0].split(", ")[-1] for fault in faults_of(architecture, {})}


def test_a_weight_that_is_off_by_a_hundredth_shows_in_outputs_loss_and_logits(plant):
    plant(lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(1.01))
    assert failed_checks("granite") >= {"inference", "training", "fused loss", "generation"}


def test_a_wrong_gradient_shows_where_the_outputs_are_right(plant):
    plant(lambda model: model.model.norm.weight.register_hook(lambda gradient: gradient * 1.001))
    assert failed_checks("granite") == {"training", "fused loss", "fused loss again"}


@pytest.mark.slow
def test_a_fault_in_16_bits_alone_shows(plant):
    def spoil(module, args, output):
        return output * 1.5 if output.dtype == torch.bfloat16 else output

    plant(lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(spoil))
    assert failed_checks("granite") >= {"autocast", "bfloat16"}


def test_an_engine_that_does_nothing_does_not_pass(monkeypatch):
    monkeypatch.setattr(tk, "accelerate", lambda model, **options: model)
    assert failed_checks("granite") >= {"Whole plans", "Decoding loop", "Fused loss"}
    with pytest.raises(AssertionError, match="too few"):
        check_seeds(try_layer, range(3), PLAN, least_share=0.1)


def test_one_called_child_is_less_than_the_page_says(plant, monkeypatch):
    monkeypatch.setattr(page, "published", lambda: (transformers.__version__, {"vit": WHOLE}))

    def hook_a_child(model):
        first, *_ = [*layers_of(model).values()][-1].children()
        first.register_forward_hook(lambda *_: None)

    plant(hook_a_child)
    assert faults_of("vit", {}) == ['Whole plans: "some", and supported.md says "yes"']


def test_a_fallback_that_hides_a_wrong_result_does_not_pass(monkeypatch):
    explain = tk.explain

    def with_a_fallback(model):
        first, *others = explain(model).entries
        first = dataclasses.replace(first, left=("its replay gave another result",))
        return SimpleNamespace(entries=[first, *others])

    monkeypatch.setattr(tk, "explain", with_a_fallback)
    for faults in (faults_of("vit", {}), try_decoder(0).faults):
        assert any("fell back" in fault for fault in faults)


def test_only_a_listed_architecture_may_be_skipped(monkeypatch):
    monkeypatch.setattr(stock, "_MOST_PARAMETERS", 0)
    assert "fails in stock" in faults_of("granite", {})[0]
    with pytest.raises(pytest.skip.Exception, match="parameters"):
        faults_of("perceiver", {})


@pytest.mark.parametrize("run", [try_layer, try_decoder])
def test_a_faulty_random_layer_fails_with_its_source(plant, run):
    plant(lambda model: [weight.data.mul_(1.02) for weight in model.parameters()])
    with pytest.raises(pytest.fail.Exception, match=r"(?s)errs by.*class Layer"):
        check_seeds(run, [0], PLAN, least_share=0)
