"""A setting that changes from step to step is followed, and the model is not read for each."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.engine.capture import cache

from ..support.models import assert_same, batch, plans_run, whole_layers
from .test_adapters import adapted
from .test_families import family_pair
from .test_recognition import block


@contextlib.contextmanager
def guards_made():
    """Each reading makes at least one, even where a plan is known already."""
    with mock.patch.object(cache, "Guard", wraps=cache.Guard) as made:
        yield made


def set_dropout(model, rate):
    for module in model.modules():
        for name, x in vars(module).items():
            if type(x) is float and (name == "p" or name.endswith("dropout")):
                setattr(module, name, rate)


@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama", "BART", "torch"])
def test_a_dropout_schedule_keeps_its_plans_and_gives_each_rate_its_result(name):
    if name == "torch":
        layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        model, inputs = nn.TransformerEncoder(layer, 2), {"src": torch.randn(3, 9, 16)}
    else:
        model = family_pair(name, "cpu")[0]
        inputs = inputs_for(model, 3, 14)

    def step(rate):
        set_dropout(model.train(), rate)
        torch.manual_seed(1)
        loss = model(**inputs)[0].square().sum()
        set_dropout(model, 0.9)  # the backward pass must keep its forward's rate
        return torch.autograd.grad(loss, [*model.parameters()][-3:], materialize_grads=True)

    tk.accelerate(model), step(0.1), step(0.1)  # a classifier's first call writes to its config
    with guards_made() as made, plans_run() as ran:
        found = [step(0.1 + at / 20) for at in range(1, 6)]
    assert not made.called and whole_layers(ran) >= 2 * 5
    tk.accelerate(model)
    with mock.patch.object(cache, "_known", type(cache._known)()):
        assert_same(found[-1], step(0.35))


def test_any_other_number_is_read_again_only_once_it_rests():
    models, inputs = family_pair("Llama", "cpu"), batch()

    def step(scale):
        for model in models:
            for layer in model.model.layers:
                layer.self_attn.scaling = scale
        with plans_run() as ran:
            assert_same(*(model(**inputs).logits for model in models), atol=1e-4)
        return whole_layers(ran)

    for scale in (0.1, 0.2, 0.3, 0.4):  # the attention modules, too, find that it keeps changing
        step(scale)
    with guards_made() as made:
        assert not any(step(0.5 + at / 100) for at in range(10))
    assert not made.called and "its settings keep changing" in str(tk.explain(models[1]))
    assert [step(0.25) for _ in range(4)][-1] == 2


def test_an_adapter_that_is_turned_on_and_off_keeps_both_plans():
    _, fast, inputs = adapted()

    def step():
        fast(**inputs)
        with fast.disable_adapter():
            fast(**inputs)

    step()
    with guards_made() as made, plans_run() as ran:
        for _ in range(10):
            step()
    assert not made.called and whole_layers(ran) == 2 * 2 * 10


@pytest.mark.usefixtures("as_a_library")
def test_a_rate_that_the_code_computes_with_is_part_of_its_plan():
    stock, x = block(lambda m, x: m.down(m.act(m.up(x))) * (1 - m.drop.p)), torch.randn(5, 8)
    fast = tk.accelerate(copy.deepcopy(stock))
    for rate in (0.1, 0.3):
        fast.drop.p = stock.drop.p = rate
        with plans_run() as ran:
            assert_same(fast(x), stock(x))
        assert ran


def test_a_number_in_the_config_that_no_layer_reads_costs_them_nothing():
    fast, inputs = family_pair("Llama", "cpu")[1], batch()
    fast.config.step = 0
    fast(**inputs)
    with guards_made() as made, plans_run() as ran:
        for step in range(20):
            fast.config.step = step
            fast(**inputs)
    assert not made.called and whole_layers(ran) == 2 * 20
