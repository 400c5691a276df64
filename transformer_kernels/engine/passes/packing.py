"""Rewrites a plan to run on packed tokens, or to end on each sequence's first token alone."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ir.cache_steps import FromCache, ReadShared, Share, UpdateCache, as_tokens
from ..ir.layouts import Align
from ..ir.masks import Mask, Visibility
from ..ir.plan import INPUT, Argument, Builder, Plan, Step, Value, in_order
from ..ir.steps import Attend, Cast, Get, Masks, Op, Report, Size


@dataclass(frozen=True)
class Move(Op):
    """Calls a method of the mask's packing."""

    method: str

    def __call__(self, x: Tensor, mask: Mask) -> Tensor:
        return getattr(mask.packing, self.method)(x)


@dataclass(frozen=True)
class PackKeys(Op):
    """Those that another layer has shared, heads first."""

    def __call__(self, x: Tensor, mask: Mask) -> Tensor:
        assert mask.packing is not None
        return mask.packing.pack(as_tokens(x))


@dataclass(frozen=True)
class FirstTokens(Op):
    def __call__(self, x: Tensor, mask: Mask) -> Tensor:
        return x[:, :1] if mask.packing is None else mask.packing.first_tokens(x)


@dataclass(frozen=True)
class PackedMasks(Op):
    result_names = Visibility._fields

    causal: bool

    def __call__(self, mask: Mask, bias: Tensor | None) -> Visibility:
        return mask.packed(self.causal, bias)


@dataclass(frozen=True)
class PaddedSize(Op):
    """The batch size or the length, as they were before the tokens were packed."""

    axis: int

    def __call__(self, mask: Mask) -> int:
        assert mask.packing is not None
        return mask.packing.shape[self.axis]


class Variant(NamedTuple):
    packed: bool = False
    unpacks: bool = False
    first_tokens: bool = False
    keeps_positions: bool = False  # packed, each token has its place within its sequence


def own_masks(plan: Plan) -> Step | None:
    """The step that reads the mask of the layer's self-attention, if that is an argument."""
    own = [step.inputs.band for step in plan.steps_of(Attend) if not step.op.cross]
    found = [step for step in plan.steps_of(Masks) if step.outputs.band in own]
    return (
        found[0]
        if len(own) == len(found) == 1 and isinstance(found[0].inputs.mask, Argument)
        else None
    )


def why_padding_matters(plan: Plan) -> str | None:
    """Why the layer could tell that padding is gone. The caller judges its called children."""
    if not plan.mixes_tokens and own_masks(plan) is None:
        return "it has no attention under the stack's mask"
    return plan.mixes_tokens


def ends_on_first_tokens(plan: Plan) -> bool:
    is_positional = any(step.op.is_positional for step in plan.steps_of(Align))
    keeps_tokens = plan.steps_of((UpdateCache, Share, Report))
    return not (keeps_tokens or is_positional or why_padding_matters(plan))


def rewritten(plan: Plan, variant: Variant, absent: Container[Value]) -> Plan:
    """`absent` holds None, and the arguments that are None in this kind of call."""
    masks = own_masks(plan)
    if variant == Variant() or masks is None:
        return plan
    (mask, bias), builder = masks.inputs, Builder(plan.steps)
    new: dict[Value, Value] = {}
    tokens: set[Value] = {INPUT, *plan.token_arguments}  # the values that have a row for each

    def unpacked(x: Value) -> Value:
        return builder.add(Move("unpack"), x, mask) if variant.packed and x in tokens else x

    if variant.packed:
        new[INPUT] = builder.add(Move("pack"), INPUT, mask)
        new |= {x: builder.add(Move("pack_once"), x, mask) for x in plan.token_arguments}
        tokens.update(new.values())
    last_attention = plan.steps_of(Attend)[-1]
    fresh_keys: dict[Value, Value] = {}
    for step in plan.steps:
        op, inputs = step.op, step.inputs.map(lambda x: new.get(x, x))
        if isinstance(op, Size) and variant.packed and inputs.x in tokens:
            builder.steps.append(Step(PaddedSize(op.axis), (mask,), step.outputs))
        elif isinstance(op, Align) and op.is_positional and variant.packed:
            aligned = builder.add(op, *inputs)
            builder.steps.append(Step(Move("pack_once"), (aligned, mask), step.outputs))
            tokens.update(step.outputs)
        elif isinstance(op, ReadShared) and variant.packed:
            builder.steps.append(step)
            fresh_keys |= {x: builder.add(PackKeys(), x, mask) for x in step.outputs}
        elif isinstance(op, FromCache) and inputs.x in fresh_keys:
            builder.steps.append(Step(Cast(op.dtype), [fresh_keys[inputs.x]], step.outputs))
            tokens.update(step.outputs)
        elif isinstance(op, Share) and not op.cached:
            inputs = inputs.replace(key=unpacked(inputs.key), value=unpacked(inputs.value))
            builder.steps.append(Step(op, inputs, step.outputs))
        elif isinstance(op, UpdateCache) and inputs.key in tokens:
            # The cache was empty, so attention needs nothing from it but what goes in.
            fresh_keys |= dict(zip(step.outputs, (inputs.key, inputs.value), strict=True))
            inputs = step.inputs.replace(key=unpacked(inputs.key), value=unpacked(inputs.value))
            builder.steps.append(Step(op, inputs, step.outputs))
        elif isinstance(op, Attend) and variant.packed:
            query, key, value, *visibility = inputs
            # With a memory, or a bias that packing would shift, attention alone sees the padding.
            if op.cross or not (bias in absent or variant.keeps_positions):
                out = builder.add(op, *map(unpacked, (query, key, value)), *visibility)
                builder.steps.append(Step(Move("pack"), (out, mask), step.outputs))
            else:
                operands = [fresh_keys.get(x, x) for x in (query, key, value)]
                visibility = builder.add(PackedMasks(masks.op.causal), mask, bias)
                op = dataclasses.replace(op, cached=False, cuts_keys=False, packed=True)
                builder.steps.append(Step(op, (*operands, *visibility, inputs.sinks), step.outputs))
            tokens.update(step.outputs)
        else:
            builder.steps.append(Step(op, inputs, step.outputs))
            if tokens.intersection(inputs) and not isinstance(op, (Size, Get)):
                tokens.update(step.outputs)
        if variant.first_tokens and step is last_attention:
            current = {x: new.get(x, x) for x in tokens}
            new.update({x: builder.add(FirstTokens(), now, mask) for x, now in current.items()})
            tokens.update(new.values())
        if variant.unpacks and not variant.first_tokens and plan.hidden in step.outputs:
            new[plan.hidden] = unpacked(plan.hidden)
    result = new.get(plan.result, plan.result)
    steps = in_order(builder.steps, [result])
    return dataclasses.replace(plan, steps=steps, result=result, programs={})
