"""What `explain` says of a whole model: its masks, its padding and its loss."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...nn.engine.binding import state_of
from ..options import options_of
from ..structure import is_pretrained
from .casts import Cast, cast_for
from .inputs import ModelSignature
from .rehearsal import Script, head_of

_TEXT = ("input_ids", "attention_mask", "decoder_input_ids")
Line = tuple[nn.Module, str, str | None]  # what is swapped in a module, or else why it is not


def _signature(model: Any) -> ModelSignature | None:
    """Of the latest call, with labels if the loss would be fused in training."""
    parameters, weight = inspect.signature(model.forward).parameters, next(model.parameters())
    if latest := state_of(model).latest:
        signature = ModelSignature(*latest)
    elif "input_ids" in parameters and model.main_input_name != "input_features":
        kinds = tuple((name, ("tokens", torch.int64, 2)) for name in _TEXT if name in parameters)
        signature = ModelSignature(kinds, weight.device, None, False, model.training)
    else:
        return None
    if options_of(model).fused_loss and "labels" in parameters and head_of(model):
        labelled = dict(signature.arguments) | {"labels": ("tokens", torch.int64, 2)}
        return signature._replace(arguments=tuple(labelled.items()), fuses_loss=True)
    return signature


def _why_padded(model: Any, cast: Cast, body: nn.Module) -> str | None:
    option, stack = options_of(model).skip_padding, cast.stacks[id(body)][0]
    if option is False:
        return "skip_padding is False"
    if reason := stack.obstacle or cast.why_layers_need_padding(body):
        return reason
    if option == "auto" and stack.reads is None:
        return stack.why_seen
    if option == "auto" and cast.script.returns_cache:
        return "the cache that it returns would change; use_cache=False allows that"
    return None


def _loss(model: Any, script: Script) -> Line:
    unused = script.why_logits
    if not (unused or model.training or options_of(model).fused_loss == "always"):
        unused = 'it is in eval mode; fused_loss="always" applies there too'
    return model, "fused loss", unused and f"fused loss is off: {unused}"


def _generation(model: Any) -> Iterator[Line]:
    state = state_of(model)
    if state.generated is None:
        return
    (reason,) = state.generated
    yield model, "decoding loop", reason and f"generate took transformers' steps, since {reason}"
    if not reason and state.decoding is not None and state.decoding.may_have_graphs:
        reason = state.decoding.why_no_graph
        yield model, "a graph for each step", reason and f"a step has no graph, since {reason}"


def describe(
    model: Any, signatures: dict[nn.Module, Any], described: set[nn.Module]
) -> Iterator[Line]:
    """Also notes the signature of each layer's call, and the inner models that it has covered."""
    state, signature = state_of(model), _signature(model)
    yield from _generation(model)
    latest = state.latest
    cast = signature and cast_for(model, tuple(signature))
    state.latest = latest
    if signature is None or cast is None:
        return
    script = cast.script
    if signature.fuses_loss:
        yield _loss(model, script)
    inner = [part for part in model.modules() if is_pretrained(part)][1:]
    if script.why_dense:
        outcome = "nothing is known of its head" if inner else "it builds whole masks"
        yield model, "", f"{outcome}, since {script.why_dense}"
        return
    described.update(inner)
    for path, stack in script.stacks.items():
        body = model.get_submodule(path)
        layers = cast.stacks[id(body)][1]
        signatures.update(zip(layers, (x for _, x in stack.layers), strict=True))
        if "attention_mask" not in inspect.signature(body.forward).parameters or (
            body.main_input_name in ("pixel_values", "input_features") and stack.obstacle
        ):
            continue
        reason, skips = _why_padded(model, cast, body), "skips padding"
        if options_of(model).skip_padding == "auto":
            skips += f", since the model reads only its {stack.reads}"
        yield body, skips, reason and f"padding is computed: {reason}"
