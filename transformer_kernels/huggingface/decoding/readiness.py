"""Whether the decoding loop can take a model and a call, and what it keeps between calls."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Cache, PrefixConstrainedLogitsProcessor

from ...backends import capture, torch_private
from ...engine.libraries import written_in
from ...engine.plain import own_class, why_not_plain
from ...engine.redirect import is_observed, patched_function
from ...engine.runtime.graphs.state import Snapshot, has_address
from ...engine.state import options_of, state_of
from ...engine.structure import layers_of
from ...functional import routing
from .. import private
from .cache import parts_of, why_not_growable

MAX_STEPPERS = 4  # with graphs. Each holds a whole cache.
_LIBRARIES = ("torch.", "transformers.", "peft.")
_GENERATION = "transformers.generation.utils"
_PREPARE = "prepare_inputs_for_generation"


def _home_of(model: Any, method: str) -> str:
    """The Python module of a method's code, or nothing if the instance has its own."""
    found = None if method in vars(model) else getattr(own_class(model), method)
    return written_in(found and inspect.unwrap(found))


def has_own_inputs(model: Any) -> bool:
    return _home_of(model, _PREPARE) != _GENERATION


def has_users_code(callbacks: Iterable[Any]) -> bool:
    """Among processors, criteria and a streamer, which may be None."""
    return any(
        not type(x).__module__.startswith("transformers.generation.")
        or isinstance(x, PrefixConstrainedLogitsProcessor)
        for x in callbacks
        if x is not None
    )


def cache_name(kwargs: dict[str, Any]) -> Any:
    return next((name for name, x in kwargs.items() if isinstance(x, Cache)), None)


def _why_not_model(model: Any, planned: set[int]) -> str | None:
    if not _home_of(model, _PREPARE).startswith("transformers.") or any(
        _home_of(model, name) != _GENERATION for name in (private.SAMPLE, private.NEXT_KWARGS)
    ):
        return "it has its own code for a step of generation"
    for path, module in model.named_modules():
        if module.training:
            return f"{path or 'it'} is in training mode"
        if reason := why_not_plain(module):
            return f"{path or 'it'} {reason}"
        # A trace sees no state that Python keeps, and only these libraries are known to keep none.
        if id(module) not in planned and not _home_of(module, "forward").startswith(_LIBRARIES):
            return f"{path or 'it'} is not from torch, transformers or PEFT"
    tensors = [*model.parameters(), *model.buffers()]
    if not all(map(has_address, tensors)) or len({x.device for x in tensors}) != 1:
        return "its weights are not ordinary tensors on one device"
    return None


class Readiness:
    """For as long as the model stays as it is."""

    def __init__(self, model: Any) -> None:
        self.layers = {id(x) for layer in layers_of(model).values() for x in layer.modules()}
        self.snapshot, self._obstacle = Snapshot(model), _why_not_model(model, self.layers)
        self.device = next(model.parameters()).device
        self.may_have_graphs = options_of(model).cuda_graphs and capture.supports(self.device)
        self.has_graphs = self.may_have_graphs  # until a capture fails with memory to spare
        self.steppers: OrderedDict[Any, Any] = OrderedDict()
        self.refusals: dict[Any, str] = {}  # by the kind of call, whose trace has failed
        self.why_no_graph: str | None = "no call has made enough tokens"

    @staticmethod
    def kind_of(kwargs: dict[str, Any]) -> Any:
        layers = parts_of(kwargs[cache_name(kwargs)])[0].layers
        given = tuple(name for name, x in kwargs.items() if x is not None)
        return given, tuple(map(type, layers)), routing.current_mode()

    def why_not(self, kwargs: dict[str, Any]) -> str | None:
        return self._obstacle or self.refusals.get(self.kind_of(kwargs))

    def shelve(self, key: Any, stepper: Any) -> None:
        """Keeps a stepper that has a graph for later calls."""
        if stepper.why_no_graph:
            self.why_no_graph = stepper.why_no_graph
            self.has_graphs = self.has_graphs and stepper.lacked_memory
        elif stepper.has_graph:
            stepper.forget_weights(self.snapshot.storages())
            self.steppers[key], self.why_no_graph = stepper, None
            if len(self.steppers) > MAX_STEPPERS:
                self.steppers.popitem(last=False)


def readiness_of(model: Any) -> Readiness:
    state = state_of(model)
    if state.decoding is None or not state.decoding.snapshot.holds(model):
        state.decoding = Readiness(model)
    return state.decoding


def why_not_call(
    model: Any, config: Any, synced_gpus: bool, callbacks: list[Any], kwargs: dict[str, Any]
) -> str | None:
    if torch.compiler.is_compiling() or torch_private.is_traced() or is_observed():
        return "a tracer or a mode was watching"
    if config.is_assistant or synced_gpus:
        return "it ran as an assistant, or in step with other GPUs"
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name) or kwargs.get(name) or getattr(model.config, name, None):
            return f"{name} was asked for"
    if not (kwargs.get("use_cache") and cache_name(kwargs)):
        return "it kept no cache"
    if private.is_users(kwargs[cache_name(kwargs)]) and has_users_code(callbacks):
        return "a callback could have read the cache that it was given"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast was on"
    if routing.current_mode() == "reference":
        return 'the backend was "reference"'
    return patched_function() or why_not_growable(kwargs[cache_name(kwargs)])
