"""Records, parses and verifies a layer, once for each kind of layer and of call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...functional import routing
from ...nn.engine import steps
from ...nn.engine.binding import run_traceable, traceable_program
from ...nn.engine.guard import Footprint, Guard
from ...nn.engine.plain import why_not_plain
from ...nn.engine.plan import Plan
from ..signature import LAYER_INDEX, Signature, flattened
from . import memory
from .dummy import Unfit
from .footprint import Follower
from .parser import Parser
from .recorder import Recorder
from .samples import OpaqueWasUsed, Sizes, sizes_for

_MAX_SLOTS = 32
RAISED = "on a small input it raised"


class Reading(NamedTuple):
    plan: Plan | None
    refusal: str | None


def _slots_of(module: nn.Module, sharding: bool, path: str = "") -> Iterator[tuple[str, str]]:
    for name, child in module.named_children():
        if reason := why_not_plain(child, sharding=sharding):
            yield path + name, reason
        else:
            yield from _slots_of(child, sharding, f"{path}{name}.")


class _Reader:
    def __init__(self, layer: nn.Module, signature: Signature, sharding: bool) -> None:
        self._layer, self._signature = layer, signature
        self.follower = Follower()
        self.opaque = frozenset({LAYER_INDEX})
        self._slots = dict(_slots_of(layer, sharding))
        self._memory: Any = None

    def read(self) -> Plan:
        """A child that does not fit becomes a slot, and if it cannot be one, its parent does."""
        first: Unfit | None = None
        kinds = flattened(self._signature.arguments)
        if any(kind[0] == "cache" and kind[2] for kind in kinds):
            self._memory = self._shape_of_cached_memory()
        sizes = sizes_for(self._signature, has_cache=any(kind[0] == "cache" for kind in kinds))
        for _ in range(_MAX_SLOTS):
            try:
                plan = self._attempt(sizes)
            except Unfit as unfit:
                if isinstance(unfit, OpaqueWasUsed) and self.opaque:
                    self.opaque = frozenset()
                    continue
                first = first or unfit
                if not unfit.path or unfit.path in self._slots:
                    break
                self._make_slot(unfit.path, f"cannot be read: {unfit}")
            else:
                if plan.steps_of(steps.Attend) or plan.steps_of(steps.FeedForward):
                    return plan
                break
        raise Unfit(self._refusal(first))

    def _make_slot(self, path: str, reason: str) -> None:
        """It takes the place of any slots inside it, which are then the better reason."""
        inner = {x: why for x, why in self._slots.items() if x.startswith(f"{path}.")}
        reasons = [f"holds {x}, which {why}" for x, why in inner.items()]
        self._slots = {x: why for x, why in self._slots.items() if x not in inner}
        self._slots[path] = [*reasons, reason][0]

    def _refusal(self, first: Unfit | None) -> str:
        slots = dict(_slots_of(self._layer, True))
        if slots:
            return "{} {}".format(*next(iter(slots.items())))
        if first is None:
            return "it is neither attention nor a feed-forward"
        return f"in {first.path}, {first}" if first.path else str(first)

    def _shape_of_cached_memory(self) -> Any:
        """The keys that a cache holds for cross-attention are those that the first call gave it."""
        arguments = tuple(
            (*x[:2], False) if x[0] == "cache" and x[2] else x for x in self._signature.arguments
        )
        plan = read(self._layer, self._signature._replace(arguments=arguments))[0].plan
        if plan is None:
            raise Unfit("it has no plan for the call that fills its cache")
        op = plan.steps_of(steps.UpdateCache)[-1].op
        return op.heads, op.dim, self._signature.autocast or flattened(arguments)[0][1]

    @contextlib.contextmanager
    def _running(self, sizes: Sizes, wide: bool = False) -> Iterator[Recorder]:
        recorder = Recorder(self._layer, self._signature, sizes, self._slots, self.opaque, wide)
        recorder.samples.memory_shape = self._memory
        narrow = None if wide else self._signature.autocast
        try:
            with torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False):
                yield recorder
        except Unfit as unfit:
            unfit.path = recorder.path if unfit.path is None else unfit.path
            raise
        except Exception as error:
            reason = f"{RAISED} {type(error).__name__}: {error}".splitlines()[0]
            raise Unfit(reason, recorder.path) from None

    def _record(self, sizes: Sizes) -> tuple[Recorder, Any]:
        with self._running(sizes) as recorder:
            settings = [dict(vars(module)) for module in recorder.dummy.modules()]
            with recorder:
                returned = self.follower.follow(recorder.through_layer)
            for before, (path, module) in zip(
                settings, recorder.dummy.named_modules(), strict=True
            ):
                if any(x is not before.get(name) for name, x in vars(module).items()):
                    raise Unfit("it writes to an attribute", path)
        return recorder, returned

    def _attempt(self, sizes: tuple[Sizes, Sizes]) -> Plan:
        (first, returned), (second, _) = map(self._record, sizes)
        plan = Parser(first, second, self._slots).plan(returned)
        self._verify(plan, sizes[1]._replace(batch=2, memory=5))
        return plan

    def _verify(self, plan: Plan, sizes: Sizes) -> None:
        """In float64 the comparison is sharp, and no kernel is involved."""
        with self._running(sizes, wide=True) as recorder, torch.no_grad(), routing.on_torch():
            recorder.is_on = False
            leaves = recorder.samples.leaves
            with recorder:
                stock = recorder.through_layer()
                ours = run_traceable(traceable_program(plan, len(leaves)), recorder.dummy, leaves)
        try:
            torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-5, check_dtype=False)
        except (AssertionError, TypeError):
            raise Unfit("its plan gave another result on a small input", "") from None


def _read_anew(layer: nn.Module, signature: Signature, sharding: bool) -> tuple[Reading, Footprint]:
    reader, plan, refusal = _Reader(layer, signature, sharding), None, memory.why_unrecordable()
    try:
        plan = None if refusal else reader.read()
    except Unfit as unfit:
        refusal = str(unfit)
    except Exception as error:  # a layer that cannot be read must still run
        refusal = f"reading it raised {error!r}"
    return Reading(plan, refusal), reader.follower.footprint(opaque=reader.opaque)


def read(layer: nn.Module, signature: Signature, sharding: bool = True) -> tuple[Reading, Guard]:
    """Without `sharding`, as the layer will be once FSDP has gathered its weights."""
    signature = signature._replace(mode="auto")  # a plan is the same for every backend
    return memory.recall(
        layer, signature, lambda: _read_anew(layer, signature, sharding), (), sharding
    )
