"""Finds latent attention, which caches one small vector for each token and expands all of them.

A step need not expand them: a query can go through the keys' half of that projection, attend to the
cached vectors themselves, and send what it gathers through the values' half.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import cache_steps, layouts, steps
from ..ir.plan import Step, Value
from .flow import Flow


class Latent(NamedTuple):
    update: Step  # of the cache, with the latent for its key and the rotary key for its value
    weight: Value  # [heads * (features + value_dim), the latent's features]
    features: int  # of a head's key that come from the latent


@dataclass(frozen=True)
class Absorb(steps.Op):
    """Queries `[batch, 1, heads, dim]` for the cached latent and rotary key, side by side."""

    features: int

    def __call__(self, query: Tensor, weight: Tensor) -> Tensor:
        by_head = query[:, 0].transpose(0, 1)
        weight = weight.unflatten(0, (len(by_head), -1))[:, : self.features]
        absorbed = torch.bmm(by_head[..., : self.features], weight).transpose(0, 1)
        return torch.cat([absorbed[:, None], query[..., self.features :]], -1)


@dataclass(frozen=True)
class JoinKey(steps.Op):
    def __call__(self, latent: Tensor, rotary: Tensor) -> Tensor:
        return torch.cat([latent, rotary], -1)[:, :, None]


@dataclass(frozen=True)
class ExpandValues(steps.Op):
    heads: int
    features: int

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = weight.unflatten(0, (self.heads, -1))[:, self.features :]
        by_head = x.view(len(x), self.heads, -1).transpose(0, 1)
        return torch.bmm(by_head, weight.mT).transpose(0, 1).reshape(len(x), 1, -1)


def _before(flow: Flow, x: Value, *kinds: type) -> Any:
    """The step that is reached from `x` through the first inputs of steps of these kinds."""
    step = None
    for kind in kinds:
        if (step := flow.made_by(x, kind)) is None:
            return None
        x = step.inputs[0]
    return step


def latent_of(flow: Flow, attend: Step) -> Latent | None:
    """For keys `cat(a, repeat(rotary))` and values `b`, where `a, b = linear(latent)` by head."""
    op, inputs, _ = attend
    joined = _before(flow, inputs.key, steps.MergeHeads, steps.Torch)
    value = flow.made_by(inputs.value, steps.MergeHeads)
    if joined is None or value is None or op.cached or op.heads != op.key_heads:
        return None
    parts, axes = flow.made_by(joined.inputs[0], steps.Collect), joined.inputs[1:]
    if joined.op.function is not torch.cat or [getattr(x, "value", 0) for x in axes] != [-1]:
        return None
    if parts is None or len(parts.inputs) != 2:
        return None
    cut = flow.made_by(parts.inputs[0], steps.Sections)
    if cut is None or cut.op.axis != -1 or cut.outputs != (parts.inputs[0], value.inputs.x):
        return None
    linear = _before(flow, cut.inputs.x, steps.SplitHeads, steps.Linear)
    latent = linear and flow.made_by(linear.inputs.x, cache_steps.FromCache)
    rotary = _before(
        flow, parts.inputs[1], layouts.RepeatHead, steps.SplitHeads, cache_steps.FromCache
    )
    if latent is None or rotary is None or linear.inputs.bias is not None:
        return None
    if flow.made_by(linear.inputs.weight, steps.Unpack):
        return None
    update = flow.made_by(latent.inputs[0], cache_steps.UpdateCache)
    if update is None or update.op.heads != 1:
        return None
    is_both = update.outputs == (latent.inputs[0], rotary.inputs[0])
    return Latent(update, linear.inputs.weight, cut.op.sizes[0]) if is_both else None
