"""The one way into a layer: its plan where it has one, and its own code where it has none."""

import weakref
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ...backends.extension import direct
from ..collectors import Collector
from ..ir.children import LayerChanged, UnexpectedResult
from ..ir.masks import Mask
from ..ir.steps import Unpack
from ..plain import is_token_wise
from ..redirect import is_observed, leave_own_modes, redirecting
from ..state import STATE, State, state_of
from ..structure import is_block
from .binding import run_traceable, traceable_program
from .bound_plan import BoundPlan, Conditions, Read
from .children import Results, observing, resume
from .forms import Example, example_of
from .guarded_cache import WHY_NONE, GuardedCache
from .signature import BY_VALUE, Signature, flattened, layer_index_of, signature_of

_MAX_EXAMPLES = 4  # of the shapes of one kind of call
Method = Callable[..., Any]
# Makes a plan's arguments where they are not the call's own, given the children that it calls.
Prepare = Callable[[tuple[str, ...]], list[Any]]


def with_stock_masks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    masks = [x for x in (*args, *kwargs.values()) if type(x) is Mask]
    if not masks:
        return args, kwargs
    args = tuple(x.stock() if type(x) is Mask else x for x in args)
    kwargs = {name: x.stock() if type(x) is Mask else x for name, x in kwargs.items()}
    for mask in masks:
        if mask.packing is not None and args:
            args = (mask.packing.unpack(args[0]), *args[1:])
    return args, kwargs


def run_redirected(module: nn.Module, own_code: Method, args: Any, kwargs: Any) -> Any:
    """A module's own code, which meets only stock things."""
    args, kwargs = with_stock_masks(args, kwargs)
    if torch.compiler.is_compiling():
        return own_code(module, *args, **kwargs)
    first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    with redirecting(next(module.parameters(), None) if first is None else first):
        return own_code(module, *args, **kwargs)


class LayerPlans:
    """A layer's plans, by the kind of call."""

    def __init__(self, module: nn.Module, state: State) -> None:
        self.is_block, self.layer_index = is_block(module), layer_index_of(module)
        # What called children have returned, by signature. Under None is the latest of any.
        self.child_results: dict[Any, Any] = {}
        self.examples: dict[Any, deque[tuple[Example, ...]]] = {}  # the first of each is in use
        self.unseen: tuple[str, ...] = ()  # those that the next run of its own code must observe
        self.refusal: str | None = None  # of every kind of call
        self.recent: deque[tuple[Any, Any, BoundPlan | str]] = deque(maxlen=16)
        self.cache = state.readings = GuardedCache()
        state.plans = self

    def get(
        self,
        module: nn.Module,
        read: Read,
        signature: Any,
        unchanged: set[Any] | None = None,
        sharding: bool = True,
        collectors: tuple[Collector, ...] = (),
    ) -> BoundPlan | None:
        """Without `sharding`, as the layer will be once FSDP has gathered its weights."""
        results = (
            self.child_results.get(signature, self.child_results[None])
            if self.child_results
            else ()
        )
        examples = (self.examples.get(signature) or [()])[0] if self.examples else ()
        known = (results, examples, collectors)
        key = (signature, known, sharding) if any(known) or not sharding else signature
        return self.cache.get(
            module, key, _bind, module, read, signature, known, sharding, unchanged=unchanged
        )

    def take_example(self, signature: Any, leaves: list[Any], misfits: list[int]) -> None:
        """After a few, the earlier ones are tried in turn, since each new one costs a reading."""
        examples = self.examples.setdefault(signature, deque())
        if len(examples) == _MAX_EXAMPLES:
            examples.rotate()
            return
        positions = {*misfits, *(x.position for earlier in examples for x in earlier)}
        examples.appendleft(tuple(example_of(at, leaves) for at in sorted(positions)))

    def learn(self, signature: Any, results: Results) -> None:
        self.unseen = ()
        self.child_results |= dict.fromkeys((signature, None), tuple(results.items()))

    def repeat(self, storage: Any, signature: Any) -> BoundPlan | str | None:
        """What the first run of a checkpoint did, though hooks or collectors have come or gone."""
        alike = [run for run in reversed(self.recent) if run[1] == signature]
        same = [run for run in alike if run[0]() is storage]
        return next((run[2] for run in same or alike), None)


def plans_of(module: nn.Module) -> LayerPlans:
    state = state_of(module)
    return state.plans or LayerPlans(module, state)


def _bind(module: nn.Module, read: Read, signature: Any, known: Any, sharding: bool) -> BoundPlan:
    kind = Signature(*signature, *known)
    return BoundPlan(module, *read(module, kind, sharding), reports=kind.collectors)


class _Described(NamedTuple):
    """The last layer's call."""

    unchanged: set[Any] | None = None  # a new set shows that a user's code may have run since
    key: Any = None
    signature: Any = None
    others: Any = ()  # the leaves after the input
    arguments: Any = None  # held, so that no others can get their ids


class LayerRunner:
    """Runs layers. A running call of a whole model has its own, which may do more."""

    # While no code of a user's can have run: the guards that were found to hold.
    unchanged: set[Any] | None = None
    is_unwatched = False  # whether only a library's code sees what the layers return
    head_owners: Container[int] = ()  # ids of modules that stay under the mode withholding logits
    row_mask: Any = None  # puts a `Mask` in the place of a row that the running model made itself
    _latest = _Described()

    def run(
        self,
        module: nn.Module,
        read: Read,
        own_code: Method,
        args: Any,
        kwargs: Any,
        prepare: Prepare | None = None,
    ) -> Any:
        """`read` makes the layer's plan for a kind of call. What runs is stored for `explain`."""
        if id(module) in self.head_owners:
            return own_code(module, *args, **kwargs)
        if self.row_mask is not None:
            args = self.row_mask.among(args)
        modes, is_unwatched = leave_own_modes(), self.is_unwatched
        try:
            state = module.__dict__.get(STATE)
            if state is None or state.owner != id(module):
                state = state_of(module)
            plans = state.plans or LayerPlans(module, state)
            if not plans.is_block:
                return self.run_own_code(module, own_code, args, kwargs)
            signature, leaves = self._described(args, kwargs, plans.layer_index)
            bound = state.latest = self._choose(module, read, plans, signature, leaves)
            self.is_unwatched = False  # nothing is known of who sees the results of its parts
            if plans.unseen and isinstance(bound, str):
                with observing(module, plans.unseen) as results:
                    out = self.run_own_code(module, own_code, args, kwargs)
                plans.learn(signature, results)
                return out
            if isinstance(bound, str):
                return self.run_own_code(module, own_code, args, kwargs)
            # Pruning renumbers the layers, which changes what a cache says of this one.
            if bound.layer_index != plans.layer_index or not bound.conditions.takes_masks:
                plans.layer_index, self.is_unwatched = bound.layer_index, is_unwatched
                given = (args, kwargs)
                given = given if bound.conditions.takes_masks else with_stock_masks(*given)
                return self.run(module, read, own_code, *given, prepare)
            try:
                return self.run_plan(module, bound, prepare(bound.called) if prepare else leaves)
            except UnexpectedResult as surprise:
                state.latest = str(surprise)
                plans.refusal = str(surprise) if type(surprise) is LayerChanged else None
                out, results = resume(
                    module, bound, surprise, self.run_own_code, own_code, args, kwargs
                )
                plans.learn(signature, results)
                return out
        finally:
            self.is_unwatched = is_unwatched
            for mode in modes:
                torch_private.push_function_mode(mode)

    def _described(self, args: Any, kwargs: Any, layer_index: int | None) -> tuple[Any, list[Any]]:
        """The call's signature and leaves. A library's stack gives its layers the same objects."""
        key = None
        if self.unchanged is not None and args and (layout := direct.layout_of(args[0])):
            key = [layout, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
            key += *kwargs, *map(id, args[1:]), *map(id, kwargs.values())
            unchanged, last_key, signature, others, _ = self._latest
            if key == last_key and unchanged is self.unchanged:
                return signature, [args[0], *others]
        leaves: list[Any] = []
        signature = signature_of(args, kwargs, leaves, layer_index)
        # What a list holds, or a cache of cross-attention keys, may differ from layer to layer.
        may_keep = key and list not in map(type, leaves)
        if may_keep and not any(map(hasattr, leaves, repeat("is_updated"))):
            self._latest = _Described(
                self.unchanged, key, signature, leaves[1:], (args[1:], {**kwargs})
            )
        return signature, leaves

    def _choose(
        self, module: nn.Module, read: Read, plans: LayerPlans, signature: Any, leaves: list[Any]
    ) -> BoundPlan | str:
        """The plan for this call, or why the layer runs its own code."""
        if signature is None:
            return "its first argument is not an ordinary tensor of tokens"
        if torch_private.is_traced():
            return "a tracer was watching"
        if may_repeat := module.training or torch.is_grad_enabled():
            storage = leaves[0].untyped_storage()
            if torch_private.backward_pass() >= 0 and (first := plans.repeat(storage, signature)):
                return first
        choice: BoundPlan | str
        has_modes = torch_private.function_mode_count() or torch_private.dispatch_mode_count()
        if has_modes and is_observed():
            choice = "a function or dispatch mode was watching"
        elif plans.refusal:
            choice = plans.refusal
        elif (bound := plans.get(module, read, signature, self.unchanged)) is None or (
            (bound.checks_forms or bound.routers)
            and (bound := self._fitting(module, read, plans, signature, leaves, bound)) is None
        ):
            choice = WHY_NONE
        elif bound.unseen and not plans.child_results:
            choice, plans.unseen = "its children's results had yet to be seen", bound.unseen
        else:
            why_not = bound.refusal or (
                bound.is_conditional and bound.why_not(module, leaves, self.is_unwatched)
            )
            choice = why_not or bound
        if may_repeat:
            plans.recent.append((weakref.ref(storage), signature, choice))
        return choice

    def _fitting(
        self,
        module: nn.Module,
        read: Read,
        plans: LayerPlans,
        signature: Any,
        leaves: list[Any],
        bound: Any,
    ) -> BoundPlan | None:
        """The plan for the shapes of these arguments, and for the outputs that are collected."""
        if misfits := bound.misfits(leaves):
            plans.take_example(signature, leaves, misfits)
            bound = plans.get(module, read, signature, self.unchanged)
        if bound is not None and bound.routers and bound.routers[0].is_collecting():
            return plans.get(module, read, signature, self.unchanged, collectors=bound.routers)
        return bound

    def run_plan(self, module: nn.Module, bound: BoundPlan, leaves: list[Any]) -> Any:
        if bound.called:
            self.unchanged = None
        mask = None if (index := bound.binding.mask_index) is None else leaves[index]
        if type(mask) is Mask and (mask.packing is not None or mask.last_layer == id(module)):
            return bound.binding.run(leaves, module, bound.variant_for(mask, module))
        return bound.binding.run(leaves, module)

    def run_own_code(self, module: nn.Module, own_code: Method, args: Any, kwargs: Any) -> Any:
        self.unchanged = None
        return run_redirected(module, own_code, args, kwargs)


ALONE = LayerRunner()  # for a layer that no model of transformers' is running


@dataclass(frozen=True, eq=False)
class _Traced:
    program: Any
    conditions: Conditions
    called: tuple[str, ...]


def _for_dynamo(module: nn.Module, key: tuple[Read, Any]) -> _Traced | None:
    """One object for layers that are alike, so that they can share compiled code."""
    plans, (read, signature) = plans_of(module), key
    if not plans.is_block:
        return None
    bound = plans.get(module, read, signature)
    refusal = WHY_NONE if bound is None else bound.refusal
    # Dynamo follows what a child does to its layer, and a plan's constants would not.
    for path, why in bound.plan.called if bound and not refusal else ():
        refusal = refusal or (None if is_token_wise(module, path) else f"{path} {why}")
    if bound and not refusal and bound.plan.steps_of(Unpack):
        refusal = "under torch.compile, quantised weights are left to their own library"
    state_of(module).latest = refusal or bound
    if bound is None or refusal:
        return None
    programs, name = bound.plan.programs, ("dynamo", bound.conditions)
    if name not in programs:
        program = traceable_program(bound.plan, len(flattened(signature[2])))
        programs[name] = _Traced(program, bound.conditions, bound.called)
    return programs[name]


def trace_layer(
    module: Any,
    read: Read,
    own_code: Method,
    args: Any,
    kwargs: Any,
    prepare: Prepare | None = None,
) -> Any:
    """`LayerRunner.run`, as Dynamo traces it. The plan is chosen for real, and then guarded."""
    leaves: list[Any] = []
    # The index only says whether a cache holds the layer's cross-attention keys. Reading it
    # otherwise would make Dynamo compile each layer apart.
    values = (*args, *kwargs.values())
    crosses = any(type(x) not in BY_VALUE and hasattr(x, "is_updated") for x in values)
    signature = signature_of(args, kwargs, leaves, layer_index_of(module) if crosses else None)
    traced = None
    if signature is not None:
        traced = torch_private.decide_when_compiling(_for_dynamo, module, (read, signature))
    if traced is None or traced.conditions.why_unmet(leaves):
        return run_redirected(module, own_code, args, kwargs)
    if not traced.conditions.takes_masks:
        return trace_layer(module, read, own_code, *with_stock_masks(args, kwargs), prepare)
    arguments = leaves if prepare is None else prepare(traced.called)
    return run_traceable(traced.program, module, arguments)
