"""One accelerated model in many threads, in a forked worker, and over many calls."""

import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import transformer_kernels as tk
from transformer_kernels.bench import memory

from ..support.models import assert_same, batch, labelled, pair
from .test_families import family_pair

THREADS = 8


def ragged(index, padding="right"):
    return batch(padding=padding, lengths=(5 + 2 * index, 2 + index, 3)[: 2 + index % 2])


def classifier():
    """Some calls are packed, while others need every position."""

    def call(model, index, inputs):
        if index % 4 == 1:
            return model(**inputs, output_hidden_states=True).hidden_states
        return model.bert(**inputs)[0] if index % 4 == 3 else model(**inputs).logits

    return pair("BertForSequenceClassification", num_hidden_layers=1), ragged, torch.no_grad()(call)


def fused_loss():
    """Some calls hold their logits back, while others need them."""

    def call(model, index, inputs):
        if index % 2:
            return model(**inputs).logits
        loss = model(**labelled("GPT2", inputs)).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    return pair("GPT2LMHeadModel", options={"fused_loss": True}), ragged, call


def generation():
    def call(model, index, inputs):
        return model.generate(**inputs, min_new_tokens=3, max_new_tokens=3)

    return family_pair("BART", "cpu", layers=1), ragged, call


def torch_encoder():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2).eval()

    def inputs(index):
        mask = ragged(index)["attention_mask"] == 0
        return {"src": torch.randn(*mask.shape, 32), "src_key_padding_mask": mask}

    call = torch.no_grad()(lambda model, index, given: model(**given))
    return (stock, tk.accelerate(copy.deepcopy(stock))), inputs, call


pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.parametrize("work", [classifier, fused_loss, generation, torch_encoder])
def test_eight_threads_get_their_own_answers(work):
    (stock, fast), inputs_of, call = work()
    inputs = [inputs_of(index) for index in range(THREADS)]
    together = threading.Barrier(THREADS)

    def calls(index):
        together.wait()
        return [call(fast, index, inputs[index]) for _ in range(3)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # or a tiny model's call would seldom be interrupted
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            results = list(pool.map(calls, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    for index, repeats in enumerate(results):
        assert_same(repeats, [call(stock, index, inputs[index])] * 3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs_a_model_that_its_parent_has_used():
    stock, fast = pair("BertForSequenceClassification")
    batches = [batch(lengths=[200] * 4 + [9]), batch()]  # the first is large enough for threads

    @torch.no_grad()
    def logits(inputs):
        with tk.backend("native"):
            return fast(**inputs).logits

    logits(batches[0])
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(batches, batch_size=None, collate_fn=logits, **options)
    assert_same(list(loader), [stock(**inputs).logits for inputs in batches])


@pytest.mark.parametrize(
    ("work", "count"),
    [
        (classifier, 64),
        pytest.param(classifier, 10_000, marks=pytest.mark.slow),
        pytest.param(fused_loss, 500, marks=pytest.mark.slow),
        pytest.param(torch_encoder, 1000, marks=pytest.mark.slow),
    ],
)
def test_memory_stays_flat(work, count):
    (_, fast), inputs_of, call = work()
    inputs = [inputs_of(index) for index in range(THREADS)]

    def calls(count):
        for step in range(count):
            call(fast, step % THREADS, inputs[step % THREADS])

    calls(3 * THREADS)
    gc.collect()
    objects = len(gc.get_objects())
    # A leak shows in every run. An old worker's scattered heap takes a few MB in the first alone.
    runs = (memory.peak_bytes(lambda: calls(count), torch.device("cpu")) for _ in range(2))
    is_flat = any(grown < 2e6 for grown in runs)
    gc.collect()
    assert is_flat and len(gc.get_objects()) - objects < 20
