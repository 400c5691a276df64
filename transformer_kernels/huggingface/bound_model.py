"""A model's plan for each kind of call, bound to its modules and guarded."""

from typing import Any, NamedTuple

from torch import nn

from ..backends.torch_private import is_replica
from ..engine.capture import cache, planner
from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import Unfit, undisturbed
from ..engine.plain import has_fsdp
from ..engine.runtime.entry import plans_of
from ..engine.runtime.guard import Guard, NamesRead
from ..engine.runtime.guarded_cache import GuardedCache
from ..engine.state import state_of
from ..engine.structure import layers_of
from ..functional import routing
from . import private
from .analysis import ModelPlan, Stack, analyse
from .inputs import ModelSignature
from .logits import way_to_head

# The analysis itself reads these, or code that it does not follow.
_SETTINGS = frozenset(
    {private.STORED_IMPLEMENTATION, "config", "is_causal", "pad_token_id", "training"}
    | {"output_hidden_states", "output_attentions", "attention_chunk_size"}
)


class BoundModel:
    """It serves for as long as `guard` holds."""

    def __init__(self, model: nn.Module, plan: ModelPlan, guard: Guard) -> None:
        self.plan, self.guard = plan, guard
        self._is_sharded = not is_replica(model) and has_fsdp(model)
        self.head_owners = {*map(id, way_to_head(model).values())} if plan.head else ()
        self.stacks: dict[int, tuple[Stack, list[nn.Module]]] = {}  # by the body's id
        for path, stack in plan.stacks.items():
            layers = [model.get_submodule(x) for x, _ in stack.layers]
            self.stacks[id(model.get_submodule(path))] = stack, layers

    def why_layers_need_padding(self, body: nn.Module, unchanged: set[Any] | None) -> str | None:
        """The guards that hold go into `unchanged`, so the layers need not test them again."""
        (stack, layers), mode = self.stacks[id(body)], routing.current_mode()
        for layer, (path, signature) in zip(layers, stack.layers, strict=True):
            entry = signature and plans_of(layer).get(
                layer, planner.read, (*signature, mode), unchanged, sharding=not self._is_sharded
            )
            if reason := "it has no plan" if entry is None else entry.why_padding_matters:
                return f"in {path}, {reason}"
        return None


class _Unbound(NamedTuple):
    """What DataParallel's replicas share. Each has other modules, which must not be kept."""

    plan: ModelPlan
    guard: Guard


def _analysed(model: nn.Module, signature: ModelSignature) -> tuple[ModelPlan, NamesRead]:
    watcher = CodeWatcher(whole_model=True)
    try:
        if reason := cache.why_unrecordable():
            raise Unfit(reason, place="")
        plan = analyse(model, signature, watcher)
    except Exception as error:  # a model that cannot be read must still run
        reason = error.with_place() if isinstance(error, Unfit) else "no dummy of it can be made"
        plan = ModelPlan(reason, reason)
    return plan, watcher.names_read(also=_SETTINGS, has_rates=True)


def _bind(model: nn.Module, signature: Any) -> BoundModel | _Unbound:
    plan, guard = cache.recall(
        model,
        signature,
        lambda: undisturbed(lambda: _analysed(model, ModelSignature(*signature))),
        closed=set(layers_of(model).values()),
        sharding=False,
    )
    return _Unbound(plan, guard) if is_replica(model) else BoundModel(model, plan, guard)


def bound_model_for(model: nn.Module, signature: Any) -> BoundModel | None:
    """None while its settings keep changing, or once it has seen too many kinds of call."""
    state = state_of(model)
    state.readings = state.readings or GuardedCache()
    found = state.readings.get(model, signature, _bind, model, signature)
    return BoundModel(model, *found) if type(found) is _Unbound else found
