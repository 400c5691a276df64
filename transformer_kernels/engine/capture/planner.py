"""Records, parses and verifies a layer, once for each kind of layer and of call."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...backends import torch_private
from ...functional import routing
from ..ir import steps
from ..ir.children import CallChild
from ..ir.plan import Argument, Plan, Value
from ..libraries import why_untrusted
from ..plain import why_not_plain, why_unusual_weights
from ..runtime.binding import run_traceable, traceable_program
from ..runtime.bound_plan import Reading
from ..runtime.guard import Guard, NamesRead
from ..runtime.signature import LAYER_INDEX, NONE, Signature, flattened
from . import cache
from .child_stub import CalledChildren, NeedsChild
from .code_watcher import CodeWatcher
from .dummy import Unfit, place_of, undisturbed
from .parser import Parser
from .recorder import Recorder
from .samples import OpaqueWasUsed, Sizes, sizes_for

_MAX_ATTEMPTS = 32


class _Differs(Unfit):
    """The comparison of the plan with the layer has failed."""


def _children_to_call(module: nn.Module, sharding: bool) -> Iterator[tuple[str, str]]:
    """A child that has two names is listed under each."""
    for name, child in torch_private.member_tables(module)[0].items():
        if child is None:
            continue
        if reason := why_not_plain(child, sharding=sharding) or why_untrusted(type(child).forward):
            yield name, reason
        else:
            yield from ((f"{name}.{path}", why) for path, why in _children_to_call(child, sharding))


def _members_of(dummy: nn.Module) -> dict[str, dict[str, Any]]:
    """By each module's path: its attributes, children and tensors."""
    return {
        path: {name: x for table in tables for name, x in table.items()}
        for path, module in dummy.named_modules()
        for tables in [(vars(module), *torch_private.member_tables(module))]
    }


class _Reader:
    def __init__(self, layer: nn.Module, signature: Signature, sharding: bool) -> None:
        self._layer, self._signature, self._sharding = layer, signature, sharding
        self.watcher = CodeWatcher()
        # Until the code is found to compute with these, it is taken to hand them on.
        self.opaque, self.has_rates = frozenset({LAYER_INDEX}), True
        reasons = dict(_children_to_call(layer, sharding))
        self._called = CalledChildren(reasons, dict(signature.child_results))
        self._memory: Any = None
        self.unseen: tuple[str, ...] = ()
        self._first_called = () if signature.child_results else tuple(reasons)

    def read(self) -> Plan:
        """A child that does not fit is called, and if it cannot be, its parent is."""
        kinds = flattened(self._signature.arguments)
        if any(kind[0] == "cache" and kind[2] for kind in kinds):
            self._memory = self._shape_of_cached_memory()
        sizes = sizes_for(self._signature, has_cache=any(kind[0] == "cache" for kind in kinds))
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._worthwhile(self._attempt(sizes))
            except Unfit as unfit:
                if isinstance(unfit, OpaqueWasUsed) and self.opaque:
                    self.opaque = frozenset()
                elif isinstance(unfit, _Differs) and self.has_rates:
                    self.has_rates = False
                elif isinstance(unfit, NeedsChild) and unfit.items:
                    self._called.items[unfit.child] = unfit.items
                else:
                    self.unseen = self._first_called
                    if not unfit.path or unfit.path in self._called.reasons:
                        raise
                    self._called.add(unfit.path, f"cannot be read: {unfit.with_place()}")
        raise Unfit("too many of its children cannot be read", place="")

    def _worthwhile(self, plan: Plan) -> Plan:
        kinds = (steps.Attend, steps.FeedForward, *[steps.Norm] * bool(plan.called))
        if any(map(plan.steps_of, kinds)):
            return plan
        causes = [f"{path} {why}" for path, why in plan.called]
        raise Unfit([*causes, "it is neither attention nor a feed-forward"][0], place="")

    def _shape_of_cached_memory(self) -> Any:
        """The keys that a cache holds for cross-attention are those that the first call gave it."""
        arguments = tuple(
            (*x[:2], False) if x[0] == "cache" and x[2] else x for x in self._signature.arguments
        )
        filling = self._signature._replace(arguments=arguments)
        plan, refusal, *_ = read(self._layer, filling, self._sharding)[0]
        if plan is None:
            raise Unfit(str(refusal), place="")
        dtype = self._signature.autocast or flattened(arguments)[0][1]
        writes = plan.steps_of(steps.UpdateCache)
        return (writes[-1].op.heads, writes[-1].op.dim, dtype) if writes else None

    @contextlib.contextmanager
    def _running(self, sizes: Sizes, wide: bool = False) -> Iterator[Recorder]:
        recorder = Recorder(
            self._layer, self._signature, sizes, self._called, self.opaque, self.has_rates, wide
        )
        recorder.samples.memory_shape = self._memory
        narrow = None if wide else self._signature.autocast
        try:
            with torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False):
                yield recorder
        except Unfit as unfit:
            unfit.path = recorder.path if unfit.path is None else unfit.path
            raise
        except Exception as error:
            raise self._cause_of(error, recorder) from None

    def _cause_of(self, error: Exception, recorder: Recorder) -> Unfit:
        """The error itself is about our sample, and would only mislead."""
        place = place_of(error)
        children = [x.args[0].path for x in recorder.nodes if x.name == "child"]
        if not children:
            return Unfit(
                "it needs arguments of shapes that cannot be made up", recorder.path, place
            )
        unpacked = re.search(r"not enough values to unpack \(expected (\d)", str(error))
        unfit = self._called.needs(children[-1], "cannot do without", place)
        unfit.path, unfit.items = recorder.path, int(unpacked[1]) if unpacked else 0
        return unfit

    def _record(self, sizes: Sizes) -> tuple[Recorder, Any]:
        with self._running(sizes) as recorder:
            before = _members_of(recorder.dummy)
            with recorder:
                returned = self.watcher.follow(recorder.through_layer)
            for path, members in _members_of(recorder.dummy).items():
                for name, x in members.items():
                    if x is not before[path].get(name):
                        raise Unfit(f"it writes to its {name}", path)
        return recorder, returned

    def _attempt(self, sizes: tuple[Sizes, Sizes]) -> Plan:
        (first, returned), (second, _) = map(self._record, sizes)
        plan = Parser(first, second, self._called.reasons).plan(returned)
        self._verify(plan, sizes[1]._replace(batch=2, memory=5))
        return plan

    def _verify(self, plan: Plan, sizes: Sizes) -> None:
        """In float64 the comparison is sharp, and no kernel is involved."""
        with self._running(sizes, wide=True) as recorder, torch.no_grad(), routing.on_torch():
            recorder.is_on = False
            leaves = recorder.samples.leaves
            program = traceable_program(_in_float64(plan), len(leaves))
            with recorder:
                stock = recorder.through_layer()
                recorder.child_calls.clear()
                ours = run_traceable(program, recorder.dummy, leaves)
        try:
            torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-5, check_dtype=False)
        except (AssertionError, TypeError):
            raise _Differs("its plan gave another result on a small input", "") from None


def _in_float64(plan: Plan) -> Plan:
    """The plan, as it must be for children that return that dtype."""

    def widened(op: Any) -> Any:
        if not (isinstance(op, CallChild) and op.expected):
            return op
        return dataclasses.replace(op, expected=op.expected._replace(dtype=torch.float64))

    wide = tuple(step._replace(op=widened(step.op)) for step in plan.steps)
    return dataclasses.replace(plan, steps=wide, programs={})


def _takes_masks(layer: nn.Module, signature: Signature, plan: Plan, sharding: bool) -> bool:
    """Whether each `Mask` goes straight to attention, and means there what the stock one would."""
    kinds = flattened(signature.arguments)
    masks: dict[Value, Any] = {
        Argument(index): kind for index, kind in enumerate(kinds) if kind[0] == "mask"
    }
    own = plan.steps_of(steps.Masks)
    if any(masks.keys() & step.inputs[step in own :] for step in plan.steps):
        return False
    if all(kind[2] is None for kind in masks.values()):
        return True
    # With no padding the stock mask is None, and then the layer's own causality decides.
    absent = tuple(NONE if x[0] == "mask" and x[2] is not None else x for x in signature.arguments)
    unmasked = read(layer, signature._replace(arguments=absent), sharding)[0].plan
    if unmasked is None or len(unmasked.steps_of(steps.Masks)) != len(own):
        return False
    return all(
        masks[step.inputs[0]][2] in (None, other.op.looks_causal)
        for step, other in zip(own, unmasked.steps_of(steps.Masks), strict=True)
        if step.inputs[0] in masks
    )


def _read_anew(layer: nn.Module, signature: Signature, sharding: bool) -> tuple[Reading, NamesRead]:
    reader, forward = _Reader(layer, signature, sharding), type(layer).forward
    try:
        own = why_untrusted(forward) or why_unusual_weights(layer, sharding)
        if reason := cache.why_unrecordable() or (own and f"it {own}"):
            raise Unfit(reason, place="")
        plan = reader.read()
        reading = Reading(plan, takes_masks=_takes_masks(layer, signature, plan, sharding))
    except Unfit as unfit:
        reading = Reading(None, unfit.with_place(default=forward))
    except Exception as error:  # a layer that cannot be read must still run
        reading = Reading(None, f"reading it raised {error!r}")
    return reading._replace(unseen=reader.unseen), reader.watcher.names_read(
        opaque=reader.opaque, has_rates=reader.has_rates
    )


def read(layer: nn.Module, signature: Signature, sharding: bool = True) -> tuple[Reading, Guard]:
    """Without `sharding`, as the layer will be once FSDP has gathered its weights."""
    signature = signature._replace(mode="auto")  # a plan is the same for every backend
    anew = lambda: undisturbed(lambda: _read_anew(layer, signature, sharding))  # noqa: E731
    return cache.recall(layer, signature, anew, sharding=sharding)
