"""Runs a stock model and an accelerated copy through the same calls, and notes what differs."""

import copy
import random
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy
import torch

import transformer_kernels as tk

from . import differences
from .batches import columns, first_rows, lengthened
from .calls import GENERATING_HEADS, LANGUAGE_HEADS, generate, infer, train
from .explained import Explained
from .stock import describe

# A model that would not shrink takes seconds for each check, and gets only the main ones.
_MOST_PARAMETERS_FOR_EXTRAS = 3_000_000


@dataclass(frozen=True)
class Check:
    name: str
    call: Callable
    # At these sizes "auto" leaves many ops to torch, so some checks ask for our kernels.
    backend: str = "auto"
    fused_loss: bool = False
    same_in_float32: str | None = None  # for a check in 16 bits, the one that is its yardstick


@dataclass
class Outcome:
    inputs: tuple = ()  # the names of the arguments
    faults: list = field(default_factory=list)
    features: dict = field(default_factory=dict)  # by check: what `explain` said had run
    stock_errors: dict = field(default_factory=dict)  # by check: why it could not be made

    @property
    def only_gradients_err(self):
        are_gradients = [re.match(r"[\w ]+: gradient\S* errs by", x) for x in self.faults]
        return bool(self.faults) and all(are_gradients)


def _generation_checks(prompts):
    # The new tokens outnumber a shrunk config's sliding window.
    run = partial(generate, batch=prompts, max_new_tokens=11)
    with_logits = {"return_dict_in_generate": True, "output_logits": True}
    yield Check("generation", partial(run, **with_logits))
    # With so many end tokens the rows end at different steps, and leave the batch.
    yield Check("generation that ends", partial(run, eos_token_id=list(range(30, 50))), "native")
    one_row = first_rows(prompts, 1)
    yield Check(
        "generation of one row", partial(run, batch=one_row, max_new_tokens=4, **with_logits)
    )


def _checks_of_other_shapes(batch):
    yield Check("two rows", partial(infer, batch=columns(first_rows(batch, 2), slice(1, None))))
    yield Check("one token", partial(infer, batch=columns(first_rows(batch, 1), slice(-1, None))))


def checks_for(stock, is_first_head):
    """In order. Later calls meet what earlier ones have stored, as a user's do."""
    right, left = stock.right_padded, stock.left_padded
    step = partial(train, batch=right, head=stock.head)
    is_small = sum(x.numel() for x in stock.model.parameters()) <= _MOST_PARAMETERS_FOR_EXTRAS
    yield Check("inference", partial(infer, batch=right))
    if "attention_mask" in left:
        yield Check("left padding", partial(infer, batch=left))
    if is_small:
        yield from _checks_of_other_shapes(right)
    yield Check("training", step, "native")
    if stock.head in LANGUAGE_HEADS:
        # Some stacks skip their padding only once their layers have seen a real call.
        for name in ("fused loss", "fused loss again")[: 1 + is_small]:
            yield Check(name, partial(step, only_loss=True), fused_loss=True)
    if stock.head in GENERATING_HEADS and stock.model.can_generate():
        yield from _generation_checks(left)
    if is_small:
        yield Check("hidden states", partial(infer, batch=right, output_hidden_states=True))
    if is_small and is_first_head:  # the other heads have the same layers
        if long := lengthened(right, stock.model.config):
            yield Check("long input", partial(infer, batch=long))
        yield Check("autocast", partial(step, autocast=True), same_in_float32="training")
        # This one converts the models, so it comes last.
        in_bfloat16 = partial(infer, batch=right, dtype=torch.bfloat16)
        yield Check("bfloat16", in_bfloat16, same_in_float32="inference")


def _run(check, model):
    """Some models draw numbers even with no dropout, such as which patches to hide."""
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(2)
    with tk.backend(check.backend):
        return check.call(model)


def _run_accelerated(check, model):
    """The results, and what `explain` then says."""
    try:
        found = _run(check, model)
    except RuntimeError as error:
        # "native" raises where a kernel does not apply, as in float64. A user gets torch's op.
        if check.backend == "native" and "kernel cannot run" in str(error):
            return _run_accelerated(replace(check, backend="auto"), model)
        raise
    with tk.backend(check.backend):
        return found, Explained(model)


def _with_fused_loss(model):
    """None for a model whose head cannot be fused, which `accelerate` refuses."""
    try:
        return tk.accelerate(copy.deepcopy(model), fused_loss=True)
    except ValueError as error:
        if "fused_loss=True needs" in str(error):
            return None
        raise


def compare(stock, is_first_head, sharp):
    outcome, expected = Outcome(tuple(stock.right_padded)), {}
    accelerated = tk.accelerate(copy.deepcopy(stock.model))
    fused = _with_fused_loss(stock.model) if stock.head in LANGUAGE_HEADS else None
    for check in checks_for(stock, is_first_head):
        ours = fused if check.fused_loss else accelerated
        try:
            expected[check.name] = _run(check, stock.model)
        except Exception as error:
            outcome.stock_errors[check.name] = describe(error)
            continue
        if ours is None:
            outcome.features[check.name] = set()
            continue
        try:
            found, explained = _run_accelerated(check, ours)
        except Exception:
            outcome.faults.append(f"{check.name}: {traceback.format_exc(limit=-4)}")
            continue
        if check.same_in_float32:
            exact = expected.get(check.same_in_float32, {})
            difference = differences.in_16_bits(found, expected[check.name], exact)
        else:
            difference = differences.in_float32(found, expected[check.name], sharp)
        faults = dict.fromkeys([difference, *explained.failed_self_checks()])
        outcome.faults += [f"{check.name}: {fault}" for fault in faults if fault]
        outcome.features[check.name] = explained.features()
    return outcome
