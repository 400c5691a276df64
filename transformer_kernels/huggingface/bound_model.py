"""A rehearsal's plan, bound to one model and guarded."""

from typing import Any

import torch
from torch import Tensor, nn

from ..engine.capture import cache, planner
from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import undisturbed
from ..engine.plain import has_fsdp, own_class
from ..engine.runtime.entry import plans_of
from ..engine.runtime.guard import Guard, NamesRead
from ..engine.runtime.guarded_cache import GuardedCache
from ..engine.state import state_of
from ..engine.structure import is_pretrained, layers_of
from ..functional import routing
from ..functional.autocast import autocast_dtype
from . import private
from .analysis import ModelPlan, Stack, analyse
from .inputs import ModelSignature, kind_of
from .method_copies import copies_for

# The rehearsal itself reads these, or code that it does not follow.
_SETTINGS = frozenset(
    {private.STORED_IMPLEMENTATION, "config", "is_causal", "pad_token_id", "training"}
    | {"output_hidden_states", "output_attentions"}
)


class BoundModel:
    """A plan, with the modules of one model in its parts."""

    def __init__(self, model: nn.Module, plan: ModelPlan, guard: Guard) -> None:
        self.plan, self.guard, self._is_sharded = plan, guard, has_fsdp(model)
        self.bodies = {id(part) for part in model.modules() if is_pretrained(part)}
        names = (plan.head or "").split(".")
        self.head_owners = {id(model.get_submodule(".".join(names[:n]))) for n in range(len(names))}
        self.stacks: dict[int, tuple[Stack, list[nn.Module]]] = {}  # by the body's id
        for path, stack in plan.stacks.items():
            layers = [model.get_submodule(x) for x, _ in stack.layers]
            self.stacks[id(model.get_submodule(path))] = stack, layers

    def why_layers_need_padding(self, body: nn.Module) -> str | None:
        (stack, layers), mode = self.stacks[id(body)], routing.current_mode()
        for layer, (path, signature) in zip(layers, stack.layers, strict=True):
            entry = signature and plans_of(layer).get(
                layer, planner.read, (*signature, mode), sharding=not self._is_sharded
            )
            if reason := "it has no plan" if entry is None else entry.why_padding_matters:
                return f"in {path}, {reason}"
        return None


def _analysed(model: nn.Module, signature: ModelSignature) -> tuple[ModelPlan, NamesRead]:
    watcher = CodeWatcher(whole_model=True)
    try:
        reason = cache.why_unrecordable()
        plan = ModelPlan.unread(reason) if reason else analyse(model, signature, watcher)
    except Exception as error:  # a model that cannot be read must still run
        plan = ModelPlan.unread(f"reading it raised {error!r}")
    return plan, watcher.names_read(also=_SETTINGS)


def _bind(model: nn.Module, signature: Any) -> BoundModel:
    plan, guard = cache.recall(
        model,
        signature,
        lambda: undisturbed(lambda: _analysed(model, ModelSignature(*signature))),
        closed=set(layers_of(model).values()),
        sharding=False,
    )
    for body in filter(is_pretrained, model.modules()):
        for method in copies_for(own_class(body)).values():
            method.refresh()
    return BoundModel(model, plan, guard)


def bound_model_for(model: nn.Module, signature: Any) -> BoundModel | None:
    """None while its settings keep changing, or once it has seen too many kinds of call."""
    state = state_of(model)
    state.readings = state.readings or GuardedCache()
    state.latest = signature
    return state.readings.get(model, signature, _bind, model, signature)


def model_plan_for(model: nn.Module, signature: Any) -> ModelPlan | None:
    cast = bound_model_for(model, signature)
    return None if cast is None else cast.plan


def signature_for(model: Any, arguments: dict[str, Any], lead: Tensor, fuses_loss: bool) -> Any:
    """A `ModelSignature`, as a plain tuple for speed."""
    kinds = tuple([(name, kind_of(name, x)) for name, x in arguments.items()])
    return (
        kinds,
        lead.device,
        autocast_dtype(lead),
        fuses_loss,
        model.training and torch.is_grad_enabled(),
    )
