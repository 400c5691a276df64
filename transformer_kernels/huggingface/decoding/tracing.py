"""Traces one step of a model: its own code around the layers, and each layer's plan.

The cache gives its length as a tensor, as a static one does, so what is worked out from it is
part of the trace. Code that reads a value, or the length of a mask, could take another path in a
later step, and is refused.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import torch_private
from ...engine.capture.dummy import current_place, draws_random_numbers
from ...engine.functions import FACTS, SIZES, name_of, words
from ...engine.ir import steps
from ...engine.ir.children import CallChild
from ...engine.ir.plan import Argument, Step
from ...engine.passes.decoding import Project, Unsuited
from ...engine.plain import why_not_plain
from ...engine.redirect import OwnMode, is_observed
from ...engine.runtime.child_log import Interrupted
from ...engine.runtime.current import current
from ...engine.runtime.graphs.state import Snapshot, settings_of
from ...engine.runtime.trace import Trace, tensors_in
from ...engine.state import state_of
from ...functional import autocast, decode
from ..analysis import ModelPlan
from ..calls import ModelCall
from ..method_copies import copies_of

CHANGED = "the model or a setting was changed while it generated"
_SIZED_BY_NUMBERS = words(
    "ones zeros empty full arange new_ones new_zeros new_empty new_full narrow"
)
_SIZED_BY_VALUES = words("nonzero argwhere masked_select unique unique_consecutive bincount")
_AUGMENTED = words("__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __iand__ __ior__ __setitem__")


def _refusal(deed: str) -> Unsuited:
    return Unsuited(f"its own code {deed} ({current_place()})")


class _OwnCode(OwnMode):
    keeps_calls = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, kwargs, name = self._trace, kwargs or {}, name_of(function)
        operands = (*args, *kwargs.values())
        if name in FACTS:
            if name in SIZES and (stale := trace.stale_among(args[:1])):
                raise _refusal(f"reads the size of {stale}")
            return function(*args, **kwargs)
        if function is F.linear and not kwargs and _is_few_rows(*args):
            product = Step(Project(), (args[0], None, None, *args[1:]), ())
            return trace.run_call(product.op, *product.inputs)[0]
        # These are refused before they happen, or the model's own step would do them again.
        writes = name in _AUGMENTED or name[-1] == "_" != name[-2]
        writes = writes or "out" in kwargs or bool(kwargs.get("inplace"))
        if writes and not all(map(trace.has_made, tensors_in([kwargs.get("out", args[:1])]))):
            raise _refusal("writes to a tensor that outlives the step")
        if draws_random_numbers(name) and kwargs.get("training", True):
            raise _refusal(f"draws random numbers in {name}")
        result, tensors = function(*args, **kwargs), tensors_in([*operands])
        if not (tensors or isinstance(result, Tensor)):  # a switch, as in `torch.no_grad`
            return result
        if tensors and autocast.is_on(tensors[0]):
            raise _refusal("turns autocast on")
        if not (writes or all(isinstance(x, Tensor) for x in torch_private.tree_leaves(result))):
            raise _refusal(f"reads a tensor's value, in {name.strip('_')}")
        if tensors_in([*kwargs.values()]):
            run, given = steps.Torch(function, tuple(kwargs)), operands
        else:
            run, given = functools.partial(function, **kwargs), args  # type: ignore[assignment]
        trace.add(run, given, result, "in place" if writes else "other")
        for x in tensors_in([result]) if _has_varying_size(name, args) else ():
            trace.mark_stale(x, "a tensor whose shape changes from step to step")
        return result


def _is_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return x.is_cpu and weight.dim() == 2 and x.dtype == weight.dtype and decode.fuses_products(x)


def _has_varying_size(name: str, args: Any) -> bool:
    """Whether a tensor stands where a size does, or its values decide one."""
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        selects = any(x.dtype == torch.bool for x in tensors_in(parts))
        return selects or bool(tensors_in([x for x in parts if isinstance(x, slice)]))
    if name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1):
        return True
    is_method = name.startswith(("new_", "narrow"))
    return name in _SIZED_BY_NUMBERS and bool(tensors_in(args[is_method:]))


def _guard_of(holds: Callable[[], bool], device: torch.device) -> Callable[[], None]:
    """A child may change what comes after it in the step, and stock would follow that at once."""
    settings = settings_of(device)

    def guard() -> None:
        if not holds() or settings_of(device) != settings or is_observed():
            raise Interrupted(CHANGED)

    return guard


def _layer_guard(layer: nn.Module, guard: Any, x: Tensor) -> Callable[[], None]:
    def outside() -> Any:
        return why_not_plain(layer, weights=False), *map(Tensor.data_ptr, guard.tensors())

    before = outside()
    return _guard_of(lambda: guard.holds(layer) and outside() == before, x.device)


class _TracedCall(ModelCall):
    def __init__(self, model: Any, trace: Trace) -> None:
        super().__init__(model, ModelPlan(copies=copies_of(model)), None, {})
        self.trace = trace

    def run(
        self, module: Any, read: Any, own_code: Any, args: Any, kwargs: Any, prepare: Any = None
    ) -> Any:
        if id(module) not in self.trace.layers:  # a head is traced as the model's own code is
            return own_code(module, *args, **kwargs)
        try:
            return super().run(module, read, own_code, args, kwargs)
        except Unsuited:  # a child that takes the mask or the cache is the deciding cause
            plan = getattr(state_of(module).latest, "plan", None)
            for op, inputs, _ in plan.steps_of(CallChild) if plan else ():
                if any(isinstance(x, Argument) for x in inputs.others):
                    why = dict(plan.called)[op.path]  # type: ignore[union-attr]
                    raise Unsuited(
                        f"its plan gives more than tokens to {op.path}, which {why}"
                    ) from None
            raise

    def run_plan(self, module: Any, bound: Any, leaves: list[Any]) -> Any:
        if self.trace.called:
            self.trace.add(_layer_guard(module, bound.guard, leaves[0]), (), None, "in place")
        self.trace.after_children = {
            path: _layer_guard(module, guard, leaves[0])
            for path, guard in bound.binding.later_guards.items()
        }
        return self.trace.run_layer(bound.plan, leaves, bound.binding.members(module))

    def run_own_code(self, module: Any, own_code: Any, args: Any, kwargs: Any) -> Any:
        reason, why = f"a {type(module).__name__} has no plan", state_of(module).latest
        raise Unsuited(f"{reason} for a step: {why}" if isinstance(why, str) else reason)


def trace_step(
    model: Any, layers: Container[int], inputs: dict[str, Any], renewed: list[Tensor]
) -> tuple[Trace, Tensor]:
    """Also gives the logits. `renewed` are the inputs that the loop changes for each step."""
    trace = Trace(layers, current_place)
    for name, given in inputs.items():
        for x in torch_private.tree_leaves(given):
            if isinstance(x, Tensor) and all(x is not y for y in renewed):
                trace.mark_stale(x, name)
    outer = current.call
    try:
        current.call = _TracedCall(model, trace)
        with torch_private.BelowAutograd(), _OwnCode(trace):
            logits = model(**inputs, return_dict=True).logits
    finally:
        current.call = outer
    if trace.called:
        ends = nn.ModuleList(
            x for x in model.modules() if id(x) not in layers and not [*x.children()]
        )
        holds = functools.partial(Snapshot(ends).holds, ends)
        trace.add(_guard_of(holds, logits.device), (), None, "in place")
    return trace, logits
