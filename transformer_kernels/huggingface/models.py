"""The `forward` of a whole model: its own code, with what a rehearsal allows to cross it."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import torch_private
from ..engine.plain import is_dense, own_class
from ..engine.redirect import is_observed, patched_function, redirecting, without_redirect
from ..engine.runtime.current import current
from ..engine.state import Options, options_of
from ..engine.structure import is_pretrained
from ..functional import routing
from . import generation
from .analysis import head_of
from .bound_model import bound_model_for, model_plan_for, signature_for
from .calls import ModelCall, with_zeros_at_padding
from .logits import WithheldLogits, without_logits
from .method_copies import copies_for

Method = Callable[..., Any]


def check(models: Sequence[Any], options: Options) -> None:
    def takes(model: Any, name: str) -> bool:
        return name in inspect.signature(model.forward).parameters

    if options.skip_padding is True and not any(takes(x, "attention_mask") for x in models):
        raise ValueError("skip_padding=True needs a model that takes an attention_mask")
    if options.fused_loss and not any(takes(x, "labels") and head_of(x) for x in models):
        raise ValueError(
            "fused_loss=True needs a Hugging Face causal or masked language model whose output "
            "projection is a plain nn.Linear"
        )


@torch_private.constant_when_compiling
def _warn_of_no_effect(cls: type, reason: str | None) -> None:
    """A compiled model warns as it is traced."""
    warnings.warn(
        f"fused_loss had no effect on this call of {cls.__name__}: {reason}", stacklevel=2
    )


def _fuses_loss(model: Any, arguments: dict[str, Any]) -> bool:
    option = options_of(model).fused_loss
    wanted = option == "always" or (option is True and model.training)
    return (
        wanted and arguments.get("labels") is not None and model.get_output_embeddings() is not None
    )


def _encodes_signals(model: Any, arguments: dict[str, Any], lead: Tensor) -> bool:
    """An encoder of sound or of series takes long to analyse, and has no mask to gain by it."""
    skips_encoder = "inputs_embeds" in arguments or "encoder_outputs" in arguments
    reads_signals = lead.is_floating_point() and model.main_input_name != "input_ids"
    return reads_signals and model.config.is_encoder_decoder and not skips_encoder


def _begin(
    model: Any, arguments: dict[str, Any], lead: Tensor, takes_labels: bool
) -> ModelCall | None:
    """None where the model's own code has to meet stock masks and real logits."""
    fuses_loss, cast = takes_labels and _fuses_loss(model, arguments), None
    if not fuses_loss and _encodes_signals(model, arguments, lead):
        return None
    signature = signature_for(model, arguments, lead, fuses_loss)
    if torch.compiler.is_dynamo_compiling():
        if routing.is_exporting():
            return None
        plan = torch_private.decide_when_compiling(model_plan_for, model, signature)
    elif torch_private.is_traced() or is_observed() or patched_function():
        return None
    else:
        cast = bound_model_for(model, signature)
        plan = None if cast is None else cast.plan
    if plan is None:
        return None
    if fuses_loss and plan.head is None:
        _warn_of_no_effect(type(model), plan.why_logits)
    return ModelCall(model, plan, cast, arguments, options_of(model))


def runner_for(base: Any) -> tuple[Method, dict[str, Method]]:
    """What runs a call of `forward`, and the other methods that the generated class overrides."""
    copies = copies_for(own_class(base))
    names = list(inspect.signature(base.forward).parameters)[1:]
    own_forward, takes_labels = copies["forward"], "labels" in names

    def run(model: Any, stock: Method, args: Any, kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        outer = current.call
        call, lead, head = outer, None, None
        for x in arguments.values():
            if lead is None and isinstance(x, Tensor):
                lead = x
        if outer is None or not outer.covers(model):
            # A call that names an argument twice is left to raise as it would.
            fits = is_dense(lead) and len(arguments) == len(args) + len(kwargs)
            call = without_redirect(_begin, model, arguments, lead, takes_labels) if fits else None
            if call is not None and call.plan.head is not None:
                head = model.get_submodule(call.plan.head).weight
        current.call, outer_row_mask = call, call and call.row_mask
        if outer is not None:
            outer.unchanged = None
        if call is not None:
            call.row_mask, call.unchanged = None, set() if call.plan.is_unwatched else None
        outer_body = call and call.enter(model)
        try:
            forward = stock if call is None else own_forward.function
            with redirecting(lead, outermost=True):
                if head is None or not is_dense(head):
                    outputs = forward(model, *args, **kwargs)
                else:
                    call.head_owners = call.bound.head_owners if call.bound else ()
                    with WithheldLogits(head):
                        outputs = without_logits(forward(model, *args, **kwargs))
        finally:
            current.call = outer
            if call is not None:
                call.body, call.row_mask, call.unchanged = outer_body, outer_row_mask, None
        if (
            options_of(model).skip_padding is True
            and _is_innermost(model)
            and not (call and call.trace)
        ):
            return with_zeros_at_padding(outputs, arguments)
        return outputs

    helpers = {name: _helper(base, method) for name, method in copies.items() if name != "forward"}
    return run, helpers | generation.members_for(base)


def _is_innermost(model: nn.Module) -> bool:
    return not any(map(is_pretrained, list(model.modules())[1:]))


def _helper(base: Any, copy: Any) -> Method:
    @functools.wraps(getattr(base, copy.name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = current.call
        rehearsed = call is not None and call.covers(self)
        return (copy.function if rehearsed else getattr(base, copy.name))(self, *args, **kwargs)

    return method
