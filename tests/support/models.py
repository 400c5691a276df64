"""Tiny Hugging Face models, batches for them, and a record of which kernels ran."""

import contextlib
import copy
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import transformer_kernels as tk
from transformer_kernels.backends import torch_private
from transformer_kernels.engine.ir import steps
from transformer_kernels.engine.runtime.binding import Binding

VOCABULARY = 50


def tiny(name, device="cpu", attention="sdpa", **settings):
    """Weights are large enough for a fault to move the outputs."""
    cls = getattr(transformers, name)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 48, "vocab_size": VOCABULARY, "initializer_range": 0.2}
    if "GPT2" in name:
        sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    model = cls(cls.config_class(**{**sizes, **settings}, attn_implementation=attention))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.to(device).eval()


def pair(name, device="cpu", attention="sdpa", options=None, **settings):
    """A stock model and an accelerated copy."""
    stock = tiny(name, device, attention, **settings)
    return stock, tk.accelerate(copy.deepcopy(stock), **(options or {}))


def batch(device="cpu", padding="right", lengths=(21, 5, 1, 12)):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = {"right": mask, "left": mask.flip(1), "none": mask | True}[padding]
    ids = torch.randint(3, VOCABULARY, mask.shape).masked_fill(~mask, 1)
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_same(ours, stock, **options):
    torch.testing.assert_close(ours, stock, **{"rtol": 1e-4, "atol": 2e-5, **options})


class UnseenMode(TorchDispatchMode):
    """An accelerated model steps aside for a dispatch mode. It does not notice this one."""

    def __enter__(self):
        count = torch_private.dispatch_mode_count
        self._hidden = mock.patch.object(
            torch_private, "dispatch_mode_count", lambda: max(count() - 1, 0)
        )
        self._hidden.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._hidden.stop()
        return super().__exit__(*error)


class Kernels(UnseenMode):
    """Counts our ops by name."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "transformer_kernels":
            self.calls[op.__name__.removesuffix(".default")] += 1
        return op(*args, **(kwargs or {}))


def run(model, inputs, **keywords):
    """The outputs, and the kernels that ran. Nothing may fall back without an error."""
    with torch.no_grad(), tk.backend("native"), Kernels() as kernels:
        return model(**inputs, **keywords), kernels.calls


NO_DROPOUT = dict.fromkeys(
    [
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "attn_pdrop",
        "resid_pdrop",
        "embd_pdrop",
    ],
    0.0,
)


def labelled(name, inputs):
    ids, padding = inputs["input_ids"], inputs["attention_mask"] == 0
    if "SequenceClassification" in name:
        return inputs | {"labels": ids[:, -1] % 2}
    skipped = padding | (ids % 3 != 0) if "Masked" in name else padding
    return inputs | {"labels": ids.masked_fill(skipped, -100)}


@contextlib.contextmanager
def plans_run():
    """Yields a list that grows by each plan that runs, and the shape of what it returned."""
    ran, run_plan = [], Binding.run

    def spy(binding, *args):
        result = run_plan(binding, *args)
        ran.append(Ran(binding.plan, tree_leaves(result)[0].shape))
        return result

    with mock.patch.object(Binding, "run", spy):
        yield ran


class Ran(NamedTuple):
    plan: object
    shape: torch.Size

    @property
    def is_whole_layer(self):
        """Or else it is an attention or a feed-forward by itself."""
        norms = self.plan.steps_of(steps.Norm) + self.plan.steps_of(steps.BatchNorm)
        return bool(self.plan.steps_of(steps.Attend) and norms)


def whole_layers(ran):
    return sum(x.is_whole_layer for x in ran)


def attentions(kernels, way="forward"):
    return kernels[f"attention_{way}"] + kernels[f"packed_attention_{way}"]
