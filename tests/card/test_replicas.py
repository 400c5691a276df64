"""DataParallel makes new replicas for each call, and they share what the first ones have read."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.parallel import replicate

import transformer_kernels as tk
from transformer_kernels.engine.runtime.guard import Guard

from ..support.models import NO_DROPOUT, assert_same, batch, labelled, pair, plans_run

NAME = "BertForSequenceClassification"


def trained_once(model, inputs):
    model.zero_grad()
    replicas, losses = replicate(model.train(), [0, 1]), []
    for device, replica in enumerate(replicas):
        with torch.cuda.device(device):
            losses.append(replica(**{k: x.to(device) for k, x in inputs.items()}).loss.to(0))
    sum(losses).backward()
    return losses, [x.grad for x in model.parameters()]


def test_later_replicas_run_their_plans_and_read_nothing_again():
    stock, fast = pair(NAME, "cuda", **NO_DROPOUT)
    inputs = labelled(NAME, batch("cuda"))
    for _ in range(2):
        trained_once(fast, inputs)
    for model in (stock, fast):
        model.bert.encoder.layer[0].output.dense.weight.data.mul_(2)
    with plans_run() as ran, mock.patch.object(Guard, "_watch", side_effect=AssertionError):
        ours = trained_once(fast, inputs)
    assert len(ran) == 4
    assert_same(ours, trained_once(stock, inputs), atol=1e-4)


@pytest.mark.parametrize("whose", ["original", "replica"])
def test_a_replica_follows_a_change(whose):
    outputs, inputs = [], batch("cuda")
    for model in pair(NAME, "cuda"):
        for _ in range(2):
            replicate(model, [0, 1])[0](**inputs)
        if whose == "original":
            model.bert.encoder.layer[1].output.LayerNorm.eps = 3.0
        replica = replicate(model, [0, 1])[0]
        replica.bert.encoder.layer[1].output.LayerNorm.eps = 3.0
        outputs.append(replica(**inputs).logits)
    assert_same(*outputs)


def test_no_replica_is_kept():
    fast = tk.accelerate(copy.deepcopy(pair(NAME, "cuda")[0]))
    replica = replicate(fast, [0, 1])[1]
    replica(**batch("cuda:1"))
    weight = weakref.ref(replica.bert.encoder.layer[0].output.dense.weight)
    del replica
    gc.collect()
    assert weight() is None
