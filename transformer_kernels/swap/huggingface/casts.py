"""A rehearsal's script, bound to one model and guarded."""

from typing import Any

import torch
from torch import Tensor, nn

from ...functional import routing
from ...functional.autocast import autocast_dtype
from ...nn.engine.binding import state_of
from ...nn.engine.guard import Footprint, Guard
from ...nn.engine.plain import has_fsdp
from ..entries import MAX_SIGNATURES, entry_for
from ..record import memory
from ..record.dummy import own_class
from ..record.footprint import Follower
from ..structure import is_pretrained, layers_of
from . import private
from .copies import copies_for
from .inputs import ModelSignature, kind_of
from .rehearsal import Script, Stack, rehearse

# The rehearsal itself reads these, or code that it does not follow.
_SETTINGS = frozenset(
    {private.STORED_IMPLEMENTATION, "config", "is_causal", "pad_token_id", "training"}
    | {"output_hidden_states", "output_attentions"}
)


class Cast:
    """A script, with the modules of one model in its parts."""

    def __init__(self, model: nn.Module, script: Script, guard: Guard) -> None:
        self.script, self.guard, self._is_sharded = script, guard, has_fsdp(model)
        self.bodies = {id(part) for part in model.modules() if is_pretrained(part)}
        names = (script.head or "").split(".")
        self.head_owners = {id(model.get_submodule(".".join(names[:n]))) for n in range(len(names))}
        self.stacks: dict[int, tuple[Stack, list[nn.Module]]] = {}  # by the body's id
        for path, stack in script.stacks.items():
            layers = [model.get_submodule(x) for x, _ in stack.layers]
            self.stacks[id(model.get_submodule(path))] = stack, layers

    def why_layers_need_padding(self, body: nn.Module) -> str | None:
        (stack, layers), mode = self.stacks[id(body)], routing.current_mode()
        for layer, (path, signature) in zip(layers, stack.layers, strict=True):
            entry = signature and entry_for(
                layer, state_of(layer), (*signature, mode), sharding=not self._is_sharded
            )
            if reason := "it has no plan" if entry is None else entry.why_padding_matters:
                return f"in {path}, {reason}"
        return None


def _rehearsed(model: nn.Module, signature: ModelSignature) -> tuple[Script, Footprint]:
    follower = Follower(whole_model=True)
    try:
        reason = memory.why_unrecordable()
        script = Script.unread(reason) if reason else rehearse(model, signature, follower)
    except Exception as error:  # a model that cannot be read must still run
        script = Script.unread(f"reading it raised {error!r}")
    return script, follower.footprint(also=_SETTINGS)


def cast_for(model: nn.Module, signature: Any) -> Cast | None:
    """None once the model has seen too many kinds of call."""
    state = state_of(model)
    cast = state.bindings.get(signature)
    if cast is None and len(state.bindings) >= MAX_SIGNATURES:
        return None
    if cast is None or not cast.guard.holds(model):
        script, guard = memory.recall(
            model,
            signature,
            lambda: _rehearsed(model, ModelSignature(*signature)),
            closed=set(layers_of(model).values()),
            sharding=False,
        )
        for body in filter(is_pretrained, model.modules()):
            for method in copies_for(own_class(body)).values():
                method.refresh()
        cast = state.bindings[signature] = Cast(model, script, guard)
    state.latest = signature
    return cast


def script_for(model: nn.Module, signature: Any) -> Script | None:
    cast = cast_for(model, signature)
    return None if cast is None else cast.script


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
