"""The `forward` of a whole model: its own code, with what a rehearsal allows to cross it."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import torch_private
from ...functional import routing
from ...functional.autocast import autocast_dtype
from ...nn.engine.binding import state_of
from ...nn.engine.guard import Footprint
from ...nn.engine.plain import is_dense, why_not_plain, written_in
from ...nn.engine.redirect import is_observed, patched_function, redirecting, without_redirect
from .. import graphs
from ..blocks import MAX_SIGNATURES
from ..current import Permit, current, permitting
from ..options import Options, options_of
from ..record import memory
from ..record.dummy import own_class
from ..record.footprint import Follower
from ..structure import is_pretrained, layers_of
from . import private
from .calls import Call, Cast, with_zeros_at_padding
from .copies import copies_for
from .inputs import kind_of
from .logits import WithheldLogits, without_logits
from .rehearsal import ModelSignature, Script, head_of, rehearse

Method = Callable[..., Any]

# The rehearsal itself reads these, or code that it does not follow.
_SETTINGS = frozenset(
    {private.STORED_IMPLEMENTATION, "config", "is_causal", "pad_token_id", "training"}
    | {"output_hidden_states", "output_attentions"}
)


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


def _rehearsed(model: nn.Module, signature: ModelSignature) -> tuple[Script, Footprint]:
    follower = Follower(trusted=("peft",))
    try:
        reason = memory.why_unrecordable()
        script = Script(reason, reason) if reason else rehearse(model, signature, follower)
    except Exception as error:  # a model that cannot be read must still run
        script = Script(*[f"reading it raised {error!r}"] * 2)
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


def _script_for_dynamo(model: nn.Module, signature: Any) -> Script | None:
    cast = cast_for(model, signature)
    return cast and cast.script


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


@torch_private.constant_when_compiling
def _warn_of_no_effect(cls: type, reason: str | None) -> None:
    """A compiled model warns as it is traced."""
    warnings.warn(
        f"fused_loss had no effect on this call of {cls.__name__}: {reason}", stacklevel=2
    )


def _begin(model: Any, arguments: dict[str, Any], lead: Tensor, has_head: bool) -> Call | None:
    options = options_of(model)
    fuses_loss = has_head and arguments.get("labels") is not None
    fuses_loss = fuses_loss and (
        options.fused_loss == "always" or (options.fused_loss and model.training)
    )
    # An encoder of sound or of series takes long to rehearse, and has no mask to gain by it.
    if (
        lead.is_floating_point()
        and model.config.is_encoder_decoder
        and "inputs_embeds" not in arguments
        and "encoder_outputs" not in arguments
        and not fuses_loss
        and model.main_input_name != "input_ids"
    ):
        return None
    signature = signature_for(model, arguments, lead, bool(fuses_loss))
    if torch.compiler.is_dynamo_compiling():
        script = (
            None
            if routing.is_exporting()
            else torch_private.decide_when_compiling(_script_for_dynamo, model, signature)
        )
        call = script and Call(model, script, None, arguments, options)
    elif torch_private.is_traced() or is_observed() or patched_function():
        return None
    else:
        cast = cast_for(model, signature)
        call = cast and Call(model, cast.script, cast, arguments, options)
    if call is not None and fuses_loss and call.script.head is None:
        _warn_of_no_effect(type(model), call.script.why_logits)
    return call


def runner_for(base: Any) -> tuple[Method, dict[str, Method]]:
    """What runs a call of `forward`, and the other methods that the generated class overrides."""
    copies = copies_for(own_class(base))
    names = list(inspect.signature(base.forward).parameters)[1:]
    own_forward, has_head = copies["forward"], "labels" in names

    def run(model: Any, stock: Method, args: Any, kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        outer = call = current.call
        lead = None
        for x in arguments.values():
            if lead is None and isinstance(x, Tensor):
                lead = x
        if outer is None or not outer.covers(model):
            fits = is_dense(lead) and len(arguments) == len(args) + len(kwargs)
            call = (
                without_redirect(_begin, model, arguments, lead, has_head and head_of_class(model))
                if fits
                else None
            )
        is_outermost = call is not outer
        head = None
        if call is not None and is_outermost and call.script.head is not None:
            head = model.get_submodule(call.script.head).weight
        before = current.row_mask
        current.call, current.row_mask = call, None
        # With light masks no hook looks at a layer, so no code of a user's runs between two.
        current.unchanged = set() if call is not None and call.has_light_masks and call.script.stacks else None
        left = call and call.enter(model)
        try:
            forward = stock if call is None else own_forward.function
            with redirecting(lead, outermost=True):
                if head is None or not is_dense(head):
                    outputs = forward(model, *args, **kwargs)
                else:
                    with WithheldLogits(head):
                        outputs = without_logits(forward(model, *args, **kwargs))
        finally:
            current.call, current.row_mask, current.unchanged = outer, before, None
            if call is not None:
                call.body = left
        if options_of(model).skip_padding is True and not any(
            map(is_pretrained, list(model.modules())[1:])
        ):
            return with_zeros_at_padding(outputs, arguments.get("attention_mask"))
        return outputs

    members = {name: _helper(base, method) for name, method in copies.items() if name != "forward"}
    members["get_compiled_call"] = _get_compiled_call(base)
    if hasattr(base, "generate"):
        members["generate"] = _generate(base)
    return run, members


def head_of_class(model: Any) -> bool:
    return bool(options_of(model).fused_loss) and model.get_output_embeddings() is not None


def _helper(base: Any, copy: Any) -> Method:
    @functools.wraps(getattr(base, copy.name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = current.call
        rehearsed = call is not None and call.covers(self)
        return (copy.function if rehearsed else getattr(base, copy.name))(self, *args, **kwargs)

    return method


def _get_compiled_call(base: Any) -> Method:
    def get_compiled_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With a static cache, `generate` would compile the model, for graphs of its own."""
        replays = options_of(self).cuda_graphs and not graphs.why_not(self)
        return self.__call__ if replays else base.get_compiled_call(self, *args, **kwargs)

    return get_compiled_call


def _generation_permit(model: Any, args: Any, kwargs: dict[str, Any]) -> Permit | None:
    """`generate` returns tokens alone, unless it is asked for more or runs the caller's code."""
    config = kwargs.get("generation_config") or model.generation_config
    if len(args) > 1 or kwargs.get("return_dict_in_generate", config.return_dict_in_generate):
        return None
    if any(hasattr(x, "get_seq_length") for x in kwargs.values()) or kwargs.get("custom_generate"):
        return None
    if model.generation_config.return_dict_in_generate or why_not_plain(model, weights=False):
        return None
    if not model.config.is_encoder_decoder:
        return Permit(root=id(model))
    for part in model.modules():
        code = inspect.unwrap(own_class(part).forward)
        if why_not_plain(part, weights=False) or not written_in(code).startswith(
            ("torch.", "transformers.", "peft.")
        ):
            return None
    return Permit(root=id(model), body=id(model.get_encoder()))


def _generate(base: Any) -> Method:
    @functools.wraps(base.generate)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = inspect.unwrap(base.generate).__module__ == "transformers.generation.utils"
        with permitting(_generation_permit(self, args, kwargs) if stock else None):
            return base.generate(self, *args, **kwargs)

    return generate
