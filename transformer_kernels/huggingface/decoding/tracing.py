"""Traces one step of a model: its own code around the layers, and each layer in the best way.

That is from its plan, or else from its own code, or else as a call. A way that fails is noted in
`Choices`, and the trace starts again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ...backends.out_of_memory import is_out_of_memory
from ...engine.capture.dummy import place_of
from ...engine.ir import steps
from ...engine.ir.children import CallChild
from ...engine.ir.plan import Argument, Plan
from ...engine.passes.decoding import NeedsRealMasks, Unsuited
from ...engine.plain import why_not_plain
from ...engine.redirect import is_observed, redirecting, without_redirect
from ...engine.runtime.child_log import Interrupted
from ...engine.runtime.current import current
from ...engine.runtime.entry import ALONE
from ...engine.runtime.graphs.state import Snapshot, settings_of
from ...engine.runtime.rewind import SavedTables
from ...engine.runtime.trace import Trace
from ...engine.state import state_of
from ..analysis import ModelPlan
from ..calls import ModelCall
from ..method_copies import copies_of
from .cache import with_parts
from .called import KEEPS_STATE, Refused, StepWatcher, call_in_step, tables_of_modules
from .own_code import OwnCode
from .traced_cache import TracedCache

CHANGED = "the model or a setting was changed while it generated"


@dataclasses.dataclass(frozen=True)
class Choices:
    """For one kind of call."""

    why_real_masks: str | None = None  # or else they are light
    unplanned: frozenset[Plan] = frozenset()  # the plans that cannot be rewritten for a step
    called: frozenset[type] = frozenset()  # the classes whose code cannot be traced


class Retry(Exception):
    def __init__(self, choices: Choices) -> None:
        self.choices = choices


class _Unplanned(Exception):
    pass


def reason_for(error: Exception) -> str:
    if isinstance(error, Unsuited):
        return str(error)
    cause = "ran out of memory" if is_out_of_memory(error) else "cannot be traced"
    return f"its step {cause} ({place})" if (place := place_of(error)) else f"its step {cause}"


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


def _call_child(child: nn.Module, args: Any, kwargs: Any) -> Any:
    with redirecting(next(child.parameters(), None)):
        return child(*args, **kwargs)


class TracedCall(ModelCall):
    """`watch` is for the first trace of a kind. Later ones rely on its guard."""

    def __init__(
        self,
        model: Any,
        trace: Trace,
        caches: list[TracedCache],
        choices: Choices,
        watch: StepWatcher | None,
    ) -> None:
        copies = {} if trace.has_real_masks else copies_of(model)
        super().__init__(model, ModelPlan(copies=copies), None, {})
        self.trace, self._caches, self._choices, self._watch = trace, caches, choices, watch
        self.is_unwatched = True  # a model whose layers have hooks never comes here
        self.most_tokens = caches[0].capacity  # that the cache will hold while the trace serves

    @contextlib.contextmanager
    def _or_else(self, **changes: Any) -> Iterator[None]:
        try:
            yield
        except (Retry, NeedsRealMasks, Refused):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Retry(dataclasses.replace(self._choices, **changes)) from error

    def _watching(self, is_traced: bool) -> Any:
        return self._watch.watching(is_traced) if self._watch else contextlib.nullcontext()

    def run(
        self, module: Any, read: Any, own_code: Any, args: Any, kwargs: Any, prepare: Any = None
    ) -> Any:
        if id(module) not in self.trace.layers:  # a head is traced as the model's own code is
            return own_code(module, *args, **kwargs)
        if type(module) in self._choices.called and id(module) in self.trace.library:
            run = functools.partial(ALONE.run, module, read, own_code)
            return without_redirect(self._call, module, run, args, kwargs)
        try:
            return super().run(module, read, own_code, args, kwargs)
        except _Unplanned:
            pass
        return without_redirect(self.run_own_code, module, own_code, args, kwargs)

    def run_plan(self, module: Any, bound: Any, leaves: list[Any]) -> Any:
        trace, plan = self.trace, bound.plan
        if id(module) not in trace.library:
            return self._run_around_users_code(module, bound, leaves)
        if plan in self._choices.unplanned:
            raise _Unplanned
        with self._or_else(unplanned=self._choices.unplanned | {plan}):
            return self._run_layer(module, bound, leaves)

    def _run_around_users_code(self, module: Any, bound: Any, leaves: list[Any]) -> Any:
        for op, inputs, _ in bound.plan.steps_of(CallChild):
            is_users = id(bound.binding.members(module)[inputs[0]]) not in self.trace.library
            given = [leaves[x.index] for x in inputs.others if isinstance(x, Argument)]
            if is_users and any(hasattr(x, "get_seq_length") for x in given):
                why = dict(bound.plan.called)[op.path]
                raise Refused(f"its plan gives more than tokens to {op.path}, which {why}")
        return self._run_layer(module, bound, leaves)

    def _run_layer(self, module: Any, bound: Any, leaves: list[Any]) -> Any:
        trace, plan = self.trace, bound.plan
        if trace.called:
            trace.add(_layer_guard(module, bound.guard, leaves[0]), (), None, "in place")
        after_children = {
            path: functools.partial(_layer_guard, module, guard, leaves[0])
            for path, guard in bound.binding.later_guards.items()
        }
        leaves = self._of_fixed_size(plan, leaves) if trace.has_real_masks else leaves
        members = bound.binding.members(module)
        return trace.run_layer(plan, leaves, members, after_children, self._run_child)

    def _of_fixed_size(self, plan: Plan, leaves: list[Any]) -> list[Any]:
        """A plan's steps take sizes for constants. So a bias gets a number for each slot."""
        readers = [x for x in plan.steps if not isinstance(x.op, (CallChild, steps.Collect))]
        read = {x for step in readers for x in step.inputs[isinstance(step.op, steps.Masks) :]}
        tokens, fixed = {Argument(0), *plan.token_arguments, *plan.memories}, [*leaves]
        for at, x in enumerate(leaves):
            if isinstance(x, Tensor) and Argument(at) in read and self.trace.varies(x):
                if Argument(at) in tokens or not self._caches[0].counts_keys(x):
                    self.trace.fix_shape(x)
                else:
                    fixed[at] = self._caches[0].by_slot(x)
        return fixed

    def _run_child(self, op: CallChild, child: Any, *operands: Any) -> Any:
        """Of a plan, if all of its code is a library's."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if type(child) in self._choices.called:
                call = functools.partial(_call_child, child)
                return without_redirect(self._call, child, call, args, kwargs)
            return without_redirect(self.run_own_code, child, type(child).__call__, args, kwargs)

        with OwnCode(self.trace, is_layer=True):
            return op(run, *operands)

    def run_own_code(self, module: Any, own_code: Any, args: Any, kwargs: Any) -> Any:
        if id(module) not in self.trace.library:
            reason, why = f"a {type(module).__name__} has no plan", state_of(module).latest
            raise Refused(f"{reason} for a step: {why}" if isinstance(why, str) else reason)
        self.trace.runs_own_layers = True
        called = self._choices.called | {type(module)}
        with self._or_else(called=called), self._watching(True), OwnCode(self.trace, is_layer=True):
            return own_code(module, *args, **kwargs)

    def _call(self, module: Any, run: Any, args: Any, kwargs: Any) -> Any:
        trace, reason = self.trace, f"each step calls a {type(module).__name__}"
        if not trace.has_real_masks:
            raise NeedsRealMasks(reason)
        trace.runs_own_layers = trace.makes_choices = True
        with self._watching(False):
            return call_in_step(
                trace, module, run, args, kwargs, self._true_cache, self._watch is not None
            )

    def _true_cache(self, given: Any) -> Callable[[Any], Any]:
        parts = [functools.partial(x.true.after, x.written) for x in self._caches]
        for cache, part in zip(self._caches, parts, strict=True):
            if given is cache.stand_in:
                return lambda _, part=part: part()  # type: ignore[misc]
        if getattr(given, "self_attention_cache", None) is not self._caches[0].stand_in:
            raise Unsuited("a layer is given another cache than the model")
        return lambda _: with_parts(given, [part() for part in parts])

    def logits_for(self, inputs: dict[str, Any]) -> Tensor:
        """Raises `Retry` if other choices may succeed."""
        model, trace, outer = self._model, self.trace, current.call
        saved = SavedTables(tables_of_modules(model))
        try:
            current.call = self
            with torch_private.BelowAutograd(), OwnCode(trace, is_layer=False):
                # It has no hooks, and a trainer's wrapper would only turn autocast on.
                logits = type(model).forward(model, **inputs, return_dict=True).logits
            if saved.changed():
                raise Refused(KEEPS_STATE)
            for cache in self._caches:
                cache.finish()
            trace.calls_for(logits)
        except Exception as error:
            saved.restore()
            is_final = trace.has_real_masks or is_out_of_memory(error)
            if is_final or isinstance(error, (Retry, Refused)):
                raise
            raise Retry(Choices(reason_for(error))) from error
        finally:
            current.call = outer
            for cache in self._caches:
                cache.close()
        if trace.called:
            ends = nn.ModuleList(
                x for x in model.modules() if id(x) not in trace.layers and not [*x.children()]
            )
            holds = functools.partial(Snapshot(ends).holds, ends)
            trace.add(_guard_of(holds, logits.device), (), None, "in place")
        return logits
