"""The `forward` of a whole model: its own code, with what an analysis allows to cross it."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import torch_private
from ..engine.capture.cache import why_unrecordable
from ..engine.libraries import why_untrusted
from ..engine.plain import is_dense, own_class
from ..engine.redirect import is_watched, redirecting, without_redirect
from ..engine.runtime.current import current
from ..engine.runtime.guarded_cache import WHY_NONE
from ..engine.state import Note, Options, options_of, state_of
from ..engine.structure import is_pretrained
from ..functional import routing
from . import checkpointing, generation, trl_head
from .analysis import ModelPlan
from .bound_model import bound_model_for
from .calls import ModelCall, with_zeros_at_padding
from .inputs import signature_for
from .lazy_logits import LazilyWithheld
from .logits import WithheldLogits, way_to_head, why_not_withheld
from .method_copies import mask_methods

Method = Callable[..., Any]
_WATCHED, _UNUSUAL, _UNSETTLED = (
    ModelPlan(reason, reason)
    for reason in ("a tracer or a mode was watching", "it was given no ordinary tensor", WHY_NONE)
)


def check(models: Sequence[Any], options: Options) -> None:
    def takes(model: Any, name: str) -> bool:
        return name in inspect.signature(model.forward).parameters

    if options.skip_padding is True and not any(takes(x, "attention_mask") for x in models):
        raise ValueError("skip_padding=True needs a model that takes an attention_mask")
    if options.fused_loss and not any(takes(x, "labels") and way_to_head(x) for x in models):
        raise ValueError(
            "fused_loss=True needs a Hugging Face causal or masked language model whose output "
            "projection is a plain nn.Linear"
        )


def _note_loss(model: Any, why_off: str | None, warns: bool = True) -> None:
    text = f"fused loss is off: {why_off}" if why_off else "fused loss"
    state_of(model).notes["loss"] = Note(text, not why_off)
    if why_off and warns:
        message = f"fused_loss had no effect on this call of {type(model).__name__}: {why_off}"
        warnings.warn(message, stacklevel=2)


def _fuses_loss(model: Any, arguments: dict[str, Any]) -> bool:
    option = options_of(model).fused_loss
    if not option or arguments.get("labels") is None or model.get_output_embeddings() is None:
        return False
    if not (option == "always" or model.training or torch.compiler.is_compiling()):
        _note_loss(model, 'it is in eval mode; fused_loss="always" applies there too', warns=False)
    return option == "always" or model.training


@functools.lru_cache(maxsize=256)
def _users_plan(forward: Method) -> ModelPlan | None:
    """Nothing is known of a user's `forward`, whatever the call, so nothing needs a guard."""
    reason = why_untrusted(forward)
    return ModelPlan(f"it {reason}", f"it {reason}") if reason else None


def _compiled_plan(model: Any, signature: Any) -> ModelPlan:
    """Runs for real as Dynamo traces and in each compiled call, so it can store the decisions."""
    plan = _users_plan(own_class(model).forward)
    plan = plan or getattr(bound_model_for(model, signature), "plan", _UNSETTLED)
    for path in plan.stacks:
        notes = state_of(model.get_submodule(path)).notes
        if plan.stacks[path].layers:
            notes["padding"] = Note("padding is computed: the model is compiled", False)
    if signature[3]:
        _note_loss(model, plan.why_logits)
    return plan


def _withhold_lazily(model: Any) -> LazilyWithheld | None:
    """For code that is not known to hand its logits straight to a cross-entropy."""
    way = way_to_head(model)
    reason = why_unrecordable() or (is_watched() and _WATCHED.why_logits) or why_not_withheld(way)
    if reason:
        _note_loss(model, reason)
        return None
    return LazilyWithheld(model.get_output_embeddings().weight, {*map(id, way.values())})


def _begin(model: Any, stock: Method, arguments: dict[str, Any], first: Any, outer: Any) -> Any:
    """The call of a model that no outer one's analysis covers, and the logits that it withholds."""
    is_taken = outer is not None and outer.withheld is not None
    fuses_loss = not is_taken and _fuses_loss(model, arguments)
    is_compiled, bound = torch.compiler.is_dynamo_compiling(), None
    if first is None or (is_compiled and routing.is_exporting()):
        plan = _UNUSUAL
    elif is_compiled:
        signature = signature_for(model, arguments, first, fuses_loss)
        plan = torch_private.decide_when_compiling(_compiled_plan, model, signature) or _UNSETTLED
    elif is_watched():
        plan = _WATCHED
    elif users := _users_plan(stock):
        plan = users
    else:
        bound = bound_model_for(model, signature_for(model, arguments, first, fuses_loss))
        plan = _UNSETTLED if bound is None else bound.plan
    withheld: WithheldLogits | None = None
    if plan.head and is_dense(weight := model.get_submodule(plan.head).weight):
        withheld = WithheldLogits(weight, bound.head_owners if bound else ())
    elif fuses_loss and not is_compiled:
        withheld = _withhold_lazily(model)
    return ModelCall(model, plan, bound, arguments, outer, withheld), withheld


def runner_for(base: Any) -> tuple[Method, dict[str, Method]]:
    """What runs a call of `forward`, and the other methods that the generated class overrides."""
    names, key = list(inspect.signature(base.forward).parameters)[1:], id(own_class(base))

    def run(model: Any, stock: Method, args: Any, kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        call, first, withheld = current.call, None, None
        for x in arguments.values():
            if first is None and isinstance(x, Tensor):
                first = x
        if call is None or not call.covers(model):
            # A call that names an argument twice is left to raise as it would.
            fits = is_dense(first) and len(arguments) == len(args) + len(kwargs)
            given = arguments, first if fits else None, call
            call, withheld = without_redirect(_begin, model, stock, *given)
        forward = call.plan.copies[key]["forward"] if key in call.plan.copies else stock
        with redirecting(first, outermost=True):
            if withheld is None:
                outputs = call.run_body(model, forward, args, kwargs)
            else:
                with withheld:
                    outputs = withheld.without_logits(call.run_body(model, forward, args, kwargs))
        if withheld is not None and not torch.compiler.is_compiling():
            _note_loss(model, withheld.finish())
        if options_of(model).skip_padding is True and not call.trace and _is_bare(model, stock):
            return with_zeros_at_padding(outputs, arguments)
        return outputs

    members = {name: _mask_method(base, key, name) for name in mask_methods(own_class(base))}
    members |= {"__call__": _call(base), "__setattr__": _setattr(base)} if "labels" in names else {}
    return run, members | generation.members_for(base) | checkpointing.members_for(base)


@torch_private.constant_when_compiling
def _is_librarys(forward: Method) -> bool:
    return _users_plan(forward) is None


def _is_bare(model: nn.Module, forward: Method) -> bool:
    """Whether it returns its stack's own result. A user's `forward` may return anything."""
    has_body = any(is_pretrained(x) and x is not model for x in model.modules())
    return not has_body and _is_librarys(forward)


def _mask_method(base: Any, key: int, name: str) -> Method:
    @functools.wraps(getattr(base, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = current.call
        is_allowed = call is not None and call.covers(self) and key in call.plan.copies
        own = call.plan.copies[key][name] if is_allowed else getattr(base, name)
        return own(self, *args, **kwargs)

    return method


def _call(base: Any) -> Method:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A `forward` that was put on the instance may never reach ours."""
        is_replaced = not torch.compiler.is_compiling() and "forward" in self.__dict__
        if not (is_replaced and _fuses_loss(self, kwargs)):
            return base.__call__(self, *args, **kwargs)
        notes = state_of(self).notes
        if not trl_head.is_asked_for(kwargs):  # every step of a trainer would repeat the warning
            notes.pop("loss", None)
        outputs = base.__call__(self, *args, **kwargs)
        if "loss" not in notes:
            what = why_untrusted(self.forward) or "does not call the class's own"
            _note_loss(self, f"its forward was replaced, and {what}")
        return outputs

    return __call__


def _setattr(base: Any) -> Method:
    def __setattr__(self: Any, name: str, value: Any) -> None:
        """PEFT calls a model's `forward` itself, so only here can TRL's head be met."""
        base.__setattr__(self, name, trl_head.adopted(value) if name == "forward" else value)

    return __setattr__
