"""A layer's answer to one kind of call: its plan, bound and guarded, or why it has none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..collectors import ROUTER_LOGITS, Collector, collectors_inside
from ..ir import layouts, steps
from ..ir.children import CallChild
from ..ir.masks import Mask, first_keys_are_real
from ..ir.plan import Argument, Plan, Value
from ..passes import packing
from ..plain import is_token_wise
from .binding import Binding
from .forms import Form, fits, is_doubtful
from .guard import Guard
from .signature import Signature, layer_index_of

_KEEP_ROWS = (
    *(steps.SplitHeads, steps.Columns, steps.Sections, steps.Cast, steps.Collect, steps.Torch),
    *(layouts.Every, layouts.Interleave, layouts.InBatch),
)


class Reading(NamedTuple):
    """What all layers that are alike share. It has a plan or a refusal."""

    plan: Plan | None
    refusal: str | None = None
    takes_masks: bool = True  # or else a `Mask` has to become the stock tensor first
    # Called children whose real results, once they have been seen, might allow a better plan.
    unseen: tuple[str, ...] = ()
    forms: tuple[tuple[int, Form], ...] = ()  # of arguments, which a real call has shown
    # Those that were only guessed, and on which the layer's code failed.
    doubted: tuple[tuple[int, Form], ...] = ()


# Takes a layer, a kind of call, and whether weights that FSDP has sharded count as sharded.
Read = Callable[[nn.Module, Signature, bool], tuple[Reading, Guard]]


@dataclass(frozen=True)
class Conditions:
    """What a call must meet, besides its signature and the guard, to run the plan."""

    takes_masks: bool = True
    first_keys: int | None = None  # the argument whose first keys must be real
    collectors: tuple[Collector, ...] = ()
    mask: int | None = None  # the argument that says how the input is packed
    aligned: tuple[tuple[int, int], ...] = ()  # arguments, and how many sizes they share with it
    forms: tuple[tuple[int, Form], ...] = ()
    omits_weights: bool = False

    def why_unmet(self, leaves: list[Any], is_unwatched: bool = False) -> str | None:
        """`is_unwatched` says that only a library's code will see the result, as a `Mask` does."""
        if self.omits_weights and not (is_unwatched or Mask in map(type, leaves)):
            return "it returns its attention weights, which a hook or its caller may read"
        for collector in self.collectors:
            if collector.is_collecting():
                return f"its {collector.key} were asked for"
        if self.aligned or self.forms:
            packed = None if self.mask is None else getattr(leaves[self.mask], "packing", None)
            shape = leaves[0].shape if packed is None else packed.shape
            for index, sizes in self.aligned:
                rows = leaves[index].shape[:-1]
                if rows[:sizes] != shape[: min(sizes, len(rows))] or not leaves[index].numel():
                    return "one of its arguments was empty, or broadcast against its tokens"
            for index, form in self.forms:
                if not fits(form, leaves[index], leaves, packed):
                    return "one of its arguments had another shape than before"
        if self.first_keys is not None and not first_keys_are_real(leaves[self.first_keys]):
            return "its causal mask is finite, and a sequence started with padding"
        return None


def _may_broadcast(plan: Plan, x: Value) -> bool:
    """Whether it is only ever a factor, as rotary's cosines are. Other steps do not broadcast."""
    return all(
        isinstance(step.op, (steps.Multiply, steps.Rotary, CallChild))
        or (isinstance(step.op, _KEEP_ROWS) and all(_may_broadcast(plan, y) for y in step.outputs))
        for step in plan.steps
        if x in step.inputs
    )


class BoundPlan:
    """It serves for as long as `guard` holds. With a `refusal`, it has nothing else."""

    def __init__(
        self, module: nn.Module, reading: Reading, guard: Guard, reports: tuple[Collector, ...] = ()
    ) -> None:
        self.guard, self.refusal, self.unseen = guard, reading.refusal, reading.unseen
        self._doubted, self._forms = reading.doubted, () if reading.refusal else reading.forms
        self.checks_forms = bool(self._doubted or self._forms)
        collectors = tuple(x for x in collectors_inside(module) if x not in reports)
        self.routers = tuple(x for x in collectors if x.key == ROUTER_LOGITS)
        self.why_padding_matters: str | None = "it has no plan"
        if (plan := reading.plan) is None:
            return
        self.plan, self.binding = plan, Binding(module, plan, guard)
        self.called = tuple(path for path, _ in plan.called)
        self.layer_index = layer_index_of(module)
        finite = [step.inputs[0] for step in plan.steps_of(steps.Masks) if step.op.finite_causal]
        arguments = [*((x, 2) for x in plan.token_arguments), *((x, 1) for x in plan.memories)]
        aligned = tuple((x.index, sizes) for x, sizes in arguments if not _may_broadcast(plan, x))
        self.conditions = Conditions(
            takes_masks=reading.takes_masks,
            first_keys=next((x.index for x in finite if isinstance(x, Argument)), None),
            collectors=collectors,
            mask=self.binding.mask_index if aligned or reading.forms else None,
            aligned=aligned,
            forms=reading.forms,
            omits_weights=plan.omits_weights,
        )
        reasons = [f"{x} {why}" for x, why in plan.called if not is_token_wise(module, x)]
        reasons += filter(None, [packing.why_padding_matters(plan)])
        reasons += [] if reading.takes_masks else ["it needs the stock mask"]
        self.why_padding_matters = next(iter(reasons), None)
        self._ends_on_first_tokens = not reasons and packing.ends_on_first_tokens(plan)
        is_causal = any(step.op.causal for step in plan.steps_of(steps.Masks))
        self._patterns = guard.patterns if is_causal else None
        self.is_conditional = self.conditions != Conditions() or bool(reasons or self._patterns)

    def misfits(self, leaves: list[Any]) -> list[int]:
        """The arguments that do not have the form with which the layer was read."""
        packed = next((x.packing for x in leaves if type(x) is Mask and x.packing), None)
        found = [at for at, form in self._forms if not fits(form, leaves[at], leaves, packed)]
        return found + [at for at, x in self._doubted if is_doubtful(x, leaves[at], leaves, packed)]

    def why_not(self, module: nn.Module, leaves: list[Any], is_unwatched: bool) -> str | None:
        """Why this call cannot run the plan."""
        # A hook may have changed the layer since its model decided to pack.
        if self.why_padding_matters and any(type(x) is Mask and x.packing for x in leaves):
            return f"its tokens were packed, and {self.why_padding_matters}"
        # No guard sees an edit through `.data`, so the part that this call reads is looked at.
        for buffer in self._patterns.read(module) if self._patterns and leaves[0].is_cpu else ():
            index = self.binding.mask_index
            packed = None if index is None else getattr(leaves[index], "packing", None)
            length = leaves[0].shape[-2] if packed is None else packed.shape[1]
            part = buffer[..., :length, :length]
            if part.shape[-1] != length or not torch.equal(part, torch.ones_like(part).tril()):
                return "its causal buffer was edited, or is too short"
        return self.conditions.why_unmet(leaves, is_unwatched)

    def variant_for(self, mask: Mask, module: nn.Module) -> packing.Variant:
        is_last, is_packed = mask.last_layer == id(module), mask.packing is not None
        return packing.Variant(
            packed=is_packed,
            unpacks=is_packed and is_last,
            first_tokens=is_last and mask.first_tokens and self._ends_on_first_tokens,
            keeps_positions=mask.packing is not None and mask.packing.keeps_positions,
        )
