"""Records, parses and verifies a layer, once for each kind of layer and of call."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...backends import torch_private
from ...functional import routing
from ..ir import cache_steps, steps
from ..ir.children import CallChild
from ..ir.plan import Argument, Plan, Value
from ..libraries import why_untrusted
from ..plain import why_not_plain, why_unusual_weights
from ..quantised import projection_of
from ..runtime.binding import run_traceable, traceable_program
from ..runtime.bound_plan import Reading
from ..runtime.forms import Example, Form
from ..runtime.guard import Guard, NamesRead
from ..runtime.signature import LAYER_INDEX, NONE, Signature, flattened
from ..structure import is_experts
from . import cache, quantised, stand_ins
from .child_stub import CalledChildren, NeedsChild
from .code_watcher import AUTOCAST, CodeWatcher
from .dummy import Unfit, place_of, undisturbed
from .parser import Parser
from .recorder import Assumptions, Recorder
from .samples import OpaqueWasUsed, Sizes, sizes_for

_MAX_ATTEMPTS = 32
_MAX_CHOICES = 8  # of the arguments' forms
_MAX_JOINED = 16  # tokens that a layer makes one of


class _Differs(Unfit):
    """The comparison of the plan with the layer has failed."""


class _Raises(Unfit):
    """The layer's own code has failed on a sample."""


class _JoinsTokens(_Raises):
    """The layer's code has tried to make one token of `count`, which the sample does not allow."""

    count = 1


def _choices_of_forms(examples: Sequence[Example]) -> Iterator[dict[int, Form]]:
    """Arguments that look alike, as cosines and sines do, are taken to be alike."""
    kinds = list(dict.fromkeys(x.forms for x in examples if x.forms))
    for choice in itertools.islice(itertools.product(*kinds), _MAX_CHOICES):
        yield {x.position: choice[kinds.index(x.forms)] for x in examples if x.forms}


def _children_to_call(module: nn.Module, sharding: bool) -> Iterator[tuple[str, str]]:
    """A child that has two names is listed under each."""
    for name, child in torch_private.member_tables(module)[0].items():
        if child is None or (projection_of(child) and not why_not_plain(child, weights=False)):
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
        reasons = dict(_children_to_call(layer, sharding))
        self._called = CalledChildren(reasons, dict(signature.child_results))
        self.assumed = Assumptions(self._called, opaque=frozenset({LAYER_INDEX}))
        found = {path: projection_of(x) for path, x in layer.named_modules(remove_duplicate=False)}
        self._quantised = {path: x for path, x in found.items() if x and path}
        self.doubted: dict[int, Form] = {}  # the arguments' forms, if the code failed on those
        self._forms = _choices_of_forms(signature.examples)
        self._memory: Any = None
        self.unseen: tuple[str, ...] = ()
        self._first_called = () if signature.child_results else tuple(reasons)

    def read(self) -> Plan:
        """A child that does not fit is called, and if it cannot be, its parent is."""
        kinds = flattened(self._signature.arguments)
        if any(kind[0] == "cache" and kind[2] for kind in kinds):
            self._memory = self._shape_of_cached_memory()
        sizes = [*sizes_for(self._signature, any(kind[0] == "cache" for kind in kinds))]
        assumed = self.assumed
        assumed.forms = next(self._forms)
        self._read_experts()
        assumed.stand_ins |= {path: quantised.stand_in(x) for path, x in self._quantised.items()}
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._worthwhile(self._attempt(sizes))
            except Unfit as unfit:
                if isinstance(unfit, OpaqueWasUsed) and assumed.opaque:
                    assumed.opaque = frozenset()
                elif isinstance(unfit, _Differs) and assumed.has_rates:
                    assumed.has_rates = False
                elif isinstance(unfit, _JoinsTokens) and sizes[1].queries % unfit.count:
                    sizes = [x._replace(queries=x.queries * unfit.count) for x in sizes]
                elif isinstance(unfit, _Raises) and (forms := next(self._forms, None)):
                    assumed.forms = forms
                elif isinstance(unfit, NeedsChild) and unfit.items:
                    self._called.items[unfit.child] = unfit.items
                elif not self._stands_in(unfit.path):
                    self.unseen = self._first_called
                    if not unfit.path or unfit.path in self._called.reasons:
                        raise
                    self._called.add(unfit.path, f"cannot be read: {unfit.with_place()}")
        raise Unfit("too many of its children cannot be read", place="")

    def _read_experts(self) -> None:
        for path, module in self._layer.named_modules():
            is_called = any(f"{path}.".startswith(f"{x}.") for x in self._called.reasons)
            if is_called or not is_experts(module):
                continue
            if any(x.startswith(f"{path}.") for x in self._called.reasons):
                self._called.add(path, "holds a child that must be called")
            else:
                try:
                    self.assumed.stand_ins[path] = stand_ins.experts(module, self.watcher)
                except Unfit as unfit:
                    place = unfit.with_place(default=type(module).forward)
                    self._called.add(path, f"cannot be read: {place}")

    def _stands_in(self, path: str | None) -> bool:
        """Whether the child that cannot be read has turned out to be an activation."""
        if not path or path in self.assumed.stand_ins or path in self._called.reasons:
            return False
        found = stand_ins.activation(self._layer.get_submodule(path), self.watcher)
        self.assumed.stand_ins |= {path: found} if found else {}
        return found is not None

    def _worthwhile(self, plan: Plan) -> Plan:
        kinds = (steps.Attend, steps.FeedForward, steps.Experts, *[steps.Norm] * bool(plan.called))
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
        writes = plan.steps_of(cache_steps.UpdateCache)
        return (writes[-1].op.heads, writes[-1].op.dim, dtype) if writes else None

    @contextlib.contextmanager
    def _running(self, sizes: Sizes, wide: bool = False) -> Iterator[Recorder]:
        recorder = Recorder(self._layer, self._signature, sizes, self.assumed, wide)
        recorder.samples.memory_shape = self._memory
        narrow = None if wide else self._signature.autocast
        try:
            # A refusal inside a layer's `no_grad` would leave gradients off for the next attempt.
            with (
                torch.enable_grad(),
                torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False),
            ):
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
        self.doubted = recorder.samples.forms
        reason = "it needs arguments of shapes that cannot be made up"
        wanted = re.search(r"shape '\[-1, (\d+)\]' is invalid", str(error))
        count = int(wanted[1]) / self._signature.width if wanted else 0
        if count in range(2, _MAX_JOINED + 1) and recorder.samples.leaves[0].dim() == 2:
            joins = _JoinsTokens(reason, recorder.path, place)
            joins.count = int(count)
            return joins
        if not children:
            return _Raises(reason, recorder.path, place)
        unpacked = re.search(r"not enough values to unpack \(expected (\d)", str(error))
        unfit = self._called.needs(children[-1], "cannot do without", place)
        unfit.path, unfit.items = recorder.path, int(unpacked[1]) if unpacked else 0
        return unfit

    def _record(self, sizes: Sizes) -> tuple[Recorder, Any]:
        with self._running(sizes) as recorder:
            before = _members_of(recorder.dummy)
            with recorder:
                # A GPU's autocast is only imitated, so a switch of it might go unseen.
                allowed = None if self._signature.autocast else AUTOCAST
                returned = self.watcher.follow(recorder.through_layer, allowed)
            for path, members in _members_of(recorder.dummy).items():
                for name, x in members.items():
                    if x is not before[path].get(name):
                        raise Unfit(f"it writes to its {name}", path)
        return recorder, returned

    def _attempt(self, sizes: Sequence[Sizes]) -> Plan:
        (first, returned), (second, _) = map(self._record, sizes)
        plan = Parser(first, second, self._called.reasons).plan(returned)
        quantised.check_uses(plan, self._quantised)
        self._verify(plan, sizes[1]._replace(batch=2, memory=5, sequences=3))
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
        if plan.omits_weights:
            stock = type(stock)(None if y is None else x for x, y in zip(stock, ours, strict=True))
        try:
            torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-5, check_dtype=False)
        except (AssertionError, TypeError):
            raise _Differs("its plan gave another result on a small input", "") from None


class _Mixture(steps.Experts):
    def __call__(self, *operands: Any) -> Any:
        x, indices, weights, *_, residual = operands
        out = stand_ins.mixture(x, indices, weights, self.weight_inputs)
        return out if residual is None else out + residual


def _in_float64(plan: Plan) -> Plan:
    """The plan, as it must be for the dummy's children, which return that dtype."""

    def widened(op: Any) -> Any:
        if isinstance(op, steps.Experts):
            return _Mixture(**vars(op))
        if not (isinstance(op, CallChild) and op.expected):
            return op
        return dataclasses.replace(op, expected=op.expected._replace(dtype=torch.float64))

    wide = tuple(quantised.for_dummy(x._replace(op=widened(x.op))) for x in plan.steps)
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
    assumed, doubted = reader.assumed, {} if signature.examples else reader.doubted
    reading = reading._replace(
        unseen=reader.unseen, forms=tuple(assumed.forms.items()), doubted=tuple(doubted.items())
    )
    return reading, reader.watcher.names_read(
        also=frozenset({stand_ins.EXPERT_PARALLEL}),
        opaque=assumed.opaque,
        has_rates=assumed.has_rates,
    )


def read(layer: nn.Module, signature: Signature, sharding: bool = True) -> tuple[Reading, Guard]:
    """Without `sharding`, as the layer will be once FSDP has gathered its weights."""
    signature = signature._replace(mode="auto")  # a plan is the same for every backend
    anew = lambda: undisturbed(lambda: _read_anew(layer, signature, sharding))  # noqa: E731
    return cache.recall(layer, signature, anew, sharding=sharding)
