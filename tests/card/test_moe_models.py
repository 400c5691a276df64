"""Whole mixtures of experts on the GPU's routes. Stock's own experts wait for most cards."""

import copy

import pytest
import torch

import transformer_kernels as tk
from benchmarks.recent_models import build
from transformer_kernels.bench.families import inputs_for

from ..support.models import assert_same
from ..swap.test_decoding_loop import GRAPHS, TWELVE, check_tokens
from ..swap.test_generation import prompts_for
from ..swap.test_training import step
from . import journal
from .test_models import is_graphed, ours_in
from .test_moe import GROUPED
from .test_routes import journal_of

SLOW, FORWARD = pytest.mark.slow, "transformer_kernels::moe_forward"
each_model = pytest.mark.parametrize("name", ["Qwen3-MoE", pytest.param("gpt-oss", marks=SLOW)])


def pair(name, dtype=torch.float32, layers=2, **options):
    stock = build(name, width=128, layers=layers).to("cuda", dtype)
    return stock, tk.accelerate(copy.deepcopy(stock), **options)


@each_model
def test_training(name):
    stock, fast = pair(name)
    inputs = inputs_for(stock, 3, 14)
    with journal.recording() as entries:
        ours = step(fast, inputs)
    assert_same(ours, step(stock, inputs), atol=1e-4)
    assert {FORWARD, "transformer_kernels::moe_backward"} <= ours_in(entries)


@SLOW
@each_model
@pytest.mark.parametrize(
    ("weights", "product"), [(torch.float32, FORWARD), (torch.bfloat16, GROUPED)], ids=str
)
def test_training_under_autocast(name, weights, product):
    """Experts keep their weights' dtype, as stock's do. Near ties may choose other experts."""
    stock, fast = pair(name, weights)
    stock, ids = stock.float(), torch.randint(3, 50, (2, 300), device="cuda")

    def gradient(model, narrows):
        model.train().zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=narrows):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return torch.cat(
            [x.grad.flatten() for key, x in model.named_parameters() if "experts" in key]
        )

    assert product in journal_of(lambda: gradient(fast, True)).names("op")
    assert (
        torch.cosine_similarity(gradient(fast, True).float(), gradient(stock, False), dim=0) > 0.98
    )


@SLOW
@each_model
def test_generation_with_graphs(name):
    stock, fast = pair(name, **GRAPHS)
    with journal.recording() as entries:
        check_tokens(stock, fast, prompts_for(stock), **TWELVE)
    assert is_graphed(fast) and FORWARD in {x.name for x in entries if x.captured}


BUDGETS = {
    "Qwen3-MoE": {"prompt": 14, "long prompt": 35, "training": 49, "token": 13},
    "gpt-oss": {"prompt": 14, "long prompt": 44, "training": 67, "token": 10},
}


@SLOW
@each_model
@pytest.mark.parametrize("work", BUDGETS["gpt-oss"])
def test_a_layer_never_waits_and_keeps_to_its_budget_of_ops(name, work):
    """As the difference between four layers and two. One of our ops counts once."""

    def entries_of(layers):
        fast = pair(name, torch.bfloat16, layers, **GRAPHS if work == "token" else {})[1]
        ids = torch.randint(3, 50, (2, 300 if work == "long prompt" else 14), device="cuda")
        if work == "training":
            return journal_of(
                lambda: fast.train()(ids, labels=ids, use_cache=False).loss.backward()
            )
        if work == "token":
            with journal.recording() as entries:
                fast.generate(ids, **TWELVE)
            return journal.Journal(x for x in entries if x.captured)
        with torch.no_grad():
            return journal_of(lambda: fast(ids, use_cache=False))

    fewer, more = entries_of(2), entries_of(4)
    assert len(more.names("sync")) == len(fewer.names("sync"))
    assert 0 < (len(more.names("op")) - len(fewer.names("op"))) / 2 <= BUDGETS[name][work]
