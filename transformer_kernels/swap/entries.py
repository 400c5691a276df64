"""A block's answer to each kind of call: its plan, bound and guarded, or why it has none."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..nn.engine import skipping, steps
from ..nn.engine.binding import Binding, State
from ..nn.engine.masks import first_keys_are_real
from ..nn.engine.plain import is_token_wise
from ..nn.engine.plan import Argument, Plan, Value
from ..nn.engine.steps import Masks
from .collectors import Collector, collectors_inside
from .current import current
from .record import planner
from .signature import NONE, Signature, flattened, layer_index_of

MAX_SIGNATURES = 64  # for each module. Further kinds of call run its own code.


@dataclass(frozen=True)
class Conditions:
    """What a call must meet, besides its signature and the guard, to run the plan."""

    takes_masks: bool  # or else a `Mask` has to become the stock tensor first
    first_keys: int | None  # the argument whose first keys must be real
    collectors: tuple[Collector, ...]
    mask: int | None = None  # the argument that says how the input is packed
    aligned: tuple[tuple[int, int], ...] = ()  # arguments, and how many sizes they share with it

    def are_met(self, leaves: list[Any]) -> bool:
        for collector, key in self.collectors:
            if key in (collector.get() or ()):
                return False
        if self.aligned:
            packing = None if self.mask is None else getattr(leaves[self.mask], "packing", None)
            shape = leaves[0].shape if packing is None else packing.shape
            for index, sizes in self.aligned:
                if leaves[index].shape[:sizes] != shape[:sizes] or not leaves[index].numel():
                    return False
        return self.first_keys is None or first_keys_are_real(leaves[self.first_keys])


def _may_broadcast(plan: Plan, x: Value) -> bool:
    """Whether it is only ever a factor, as rotary's cosines are. Other steps do not broadcast."""
    views = (steps.SplitHeads, steps.Columns, steps.Cast)
    return all(
        isinstance(step.op, (steps.Multiply, steps.Rotary))
        or (isinstance(step.op, views) and _may_broadcast(plan, step.outputs[0]))
        for step in plan.steps
        if x in step.inputs
    )


def _takes_masks(module: nn.Module, signature: Signature, plan: Plan, sharding: bool) -> bool:
    """Whether each `Mask` goes straight to attention, and means there what the stock one would."""
    kinds = flattened(signature.arguments)
    masks: dict[Value, Any] = {
        Argument(index): kind for index, kind in enumerate(kinds) if kind[0] == "mask"
    }
    for step in plan.steps:
        if masks.keys() & step.inputs[isinstance(step.op, Masks) :]:
            return False
    if all(kind[2] is None for kind in masks.values()):
        return True
    # With no padding the stock mask is None, and then the layer's own causality decides.
    absent = tuple(NONE if x[0] == "mask" and x[2] is not None else x for x in signature.arguments)
    unmasked = planner.read(module, signature._replace(arguments=absent), sharding)[0].plan
    if unmasked is None or len(unmasked.steps_of(Masks)) != len(plan.steps_of(Masks)):
        return False
    return all(
        masks[step.inputs[0]][2] in (None, other.op.looks_causal)
        for step, other in zip(plan.steps_of(Masks), unmasked.steps_of(Masks), strict=True)
        if step.inputs[0] in masks
    )


class Entry:
    """A block's answer to one kind of call, for as long as the guard holds."""

    def __init__(self, module: nn.Module, signature: Signature, sharding: bool = True) -> None:
        reading, self.guard = planner.read(module, signature, sharding)
        self.plan, self.refusal = reading.plan, reading.refusal
        self.layer_index = layer_index_of(module)
        self.binding: Binding | None = None
        self.why_padding_matters: str | None = "it has no plan"
        self.ends_on_first_tokens = False
        if (plan := self.plan) is None:
            return
        self.binding, self.has_slots = Binding(module, plan, self.guard), bool(plan.slots)
        finite = [step.inputs[0] for step in plan.steps_of(Masks) if step.op.finite_causal]
        arguments = [*((x, 2) for x in plan.token_arguments), *((x, 1) for x in plan.memories)]
        aligned = tuple((x.index, sizes) for x, sizes in arguments if not _may_broadcast(plan, x))
        self.conditions = Conditions(
            takes_masks=_takes_masks(module, signature, plan, sharding),
            first_keys=next((x.index for x in finite if isinstance(x, Argument)), None),
            collectors=collectors_inside(module),
            mask=self.binding.mask_index if aligned else None,
            aligned=aligned,
        )
        self.is_conditional = self.conditions != Conditions(True, None, ())
        reasons = [
            f"{x} {why}" for x, why in plan.slots if not is_token_wise(module.get_submodule(x))
        ]
        reasons += filter(None, [skipping.why_padding_matters(plan)])
        reasons += [] if self.conditions.takes_masks else ["it needs the stock mask"]
        self.why_padding_matters = next(iter(reasons), None)
        self.ends_on_first_tokens = not reasons and skipping.ends_on_first_tokens(plan)


def entry_for(
    module: nn.Module, state: State, signature: Any, sharding: bool = True
) -> Entry | None:
    """None once the module has seen too many kinds of call."""
    bindings = state.bindings
    key = signature if sharding else ("gathered", signature)
    entry = bindings.get(key)
    if entry is None and len(bindings) >= MAX_SIGNATURES:
        return None
    if entry is None or not entry.guard.holds(module, current.unchanged):
        entry = bindings[key] = Entry(module, Signature(*signature), sharding)
    return entry
