"""Runs code as written and under our backend, and says what the backend did with it."""

import copy
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import transformer_kernels as tk
from transformer_kernels.engine.dynamo.fusion import UNREAD

from ..support.compiling import WITHOUT_INDUCTOR


class Function(nn.Module):
    """A function of a module and of tensors, whose members are given by keyword."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, x in members.items():
            setattr(self, name, x)

    def forward(self, *args):
        return self.function(self, *args)


def vector(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


class Outcome(NamedTuple):
    kernels: Counter  # our ops that ran, by name
    fused: Counter  # what `explain` lists
    left: str  # and its reasons for the rest


def results(model, args, kwargs=None, learns=True):
    """The outputs, the gradients, and the arguments as the call has left them."""

    def fresh(x):
        return x.detach().clone().requires_grad_(x.requires_grad and learns)

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs or {}))
    given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    torch.manual_seed(1)
    with torch.set_grad_enabled(learns):
        outputs = [x for x in tree_leaves(model(*args, **kwargs)) if torch.is_tensor(x)]
    leaves = [x for x in (*given, *model.parameters()) if x.requires_grad]
    learned = [x for x in outputs if x.requires_grad]
    noise = torch.Generator().manual_seed(0)
    upstream = [torch.randn(x.shape, generator=noise).to(x) for x in learned]
    grads = torch.autograd.grad(learned, leaves, upstream, allow_unused=True) if learned else ()
    strides = [
        [y for size, y in zip(x.shape, x.stride(), strict=True) if size > 1] for x in outputs
    ]
    return {"outputs": outputs, "gradients": grads, "arguments": given, "strides": strides}


def outcome_of(model, profile):
    prefix = "transformer_kernels::"
    kernels = Counter(
        x.name[len(prefix) :] for x in profile.function_events if x.name.startswith(prefix)
    )
    entries = tk.explain(model).entries
    left = "\n".join(text for entry in entries for text in entry.left)
    assert UNREAD not in left
    return Outcome(kernels, Counter(text for x in entries for text in x.swapped), left)


def assert_close(ours, stock, tolerance):
    """Gradients are sums of many terms, so each tensor is judged by its largest value."""
    assert ours["strides"] == stock["strides"]
    for kind in ("outputs", "gradients", "arguments"):
        sizes = [
            x.detach().float().nan_to_num(0, 0, 0).abs().max() for x in stock[kind] if x is not None
        ]
        for at, (x, y) in enumerate(zip(ours[kind], stock[kind], strict=True)):
            assert (x is None) == (y is None), f"{kind}[{at}]"
            if x is not None:
                largest = y.detach().float().nan_to_num(0, 0, 0).abs().max() + 0.05 * max(sizes)
                limits = {"rtol": 0, "atol": tolerance * float(largest), "equal_nan": True}
                torch.testing.assert_close(x, y, **limits, msg=lambda text: f"{kind}[{at}]: {text}")  # noqa: B023


def compare(
    model, *args, kwargs=None, learns=True, tolerance=2e-5, mode="native", how=WITHOUT_INDUCTOR
):
    """Holds the compiled model to the original's outputs, gradients and strides."""
    expected, compiled = results(model, args, kwargs, learns), copy.deepcopy(model)
    compiled.compile(**how)
    with tk.backend(mode):
        results(compiled, args, kwargs, learns)
        with torch.autograd.profiler.profile() as profile:
            found = results(compiled, args, kwargs, learns)
    assert_close(found, expected, tolerance)
    return outcome_of(compiled, profile)
