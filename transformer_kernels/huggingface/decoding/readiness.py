"""Whether the decoding loop can take a model and a call, and what it keeps between calls."""

import inspect
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from transformers import Cache, PrefixConstrainedLogitsProcessor

from ...backends import capture, torch_private
from ...engine.libraries import is_trusted_module, why_untrusted, written_in
from ...engine.plain import own_class, why_not_plain
from ...engine.quantised import is_int8, projection_of
from ...engine.redirect import is_observed, patched_function
from ...engine.runtime.globals_guard import GlobalsGuard
from ...engine.runtime.graphs.cache import GraphCache
from ...engine.runtime.graphs.process import is_checked_card
from ...engine.runtime.graphs.state import Snapshot, has_address, settings_of
from ...engine.runtime.signature import BY_VALUE
from ...engine.state import STOCK, options_of, state_of
from ...engine.structure import layers_of
from ...functional import decode, routing
from .. import private
from ..wrappers import as_before_training, autocast_around
from .cache import has_keys, parts_of, why_not_growable
from .tracing import Choices

MAX_STEPPERS = 4  # with graphs. Each holds a whole cache.
OWN_STEP = "it has its own code for a step of generation"
_MOST_WIDE_ROWS = 32  # for which float32's products cost less than narrowing the weights
_GRAPH = "a graph for each step"
_GENERATION = "transformers.generation.utils"
_PREPARE = "prepare_inputs_for_generation"


def _home_of(model: Any, method: str) -> str:
    """The Python module of a method's code, or nothing if the instance has its own."""
    found = None if method in vars(model) else getattr(own_class(model), method)
    return written_in(found and inspect.unwrap(found))


def has_own_inputs(model: Any) -> bool:
    return any(_home_of(model, name) != _GENERATION for name in (_PREPARE, private.NEXT_KWARGS))


def reads_outputs(model: Any, outputs: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments of a step need more of the last one's outputs than the cache."""
    if _home_of(model, private.NEXT_KWARGS) == _GENERATION:
        return False
    try:
        given = private.next_kwargs(model, outputs, {**kwargs})
        alone = private.next_kwargs(model, {}, {**kwargs})
    except (AttributeError, KeyError):
        return True
    return given.keys() != alone.keys() or not all(_is_same(x, alone[k]) for k, x in given.items())


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (torch.is_tensor(x) and torch.is_tensor(y) and x.equal(y))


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


def described(arguments: dict[str, Any]) -> Any:
    return tuple((k, x if type(x) in (*BY_VALUE, int) else type(x)) for k, x in arguments.items())


def kind_of(model: Any, input_ids: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    """Calls of one kind trace the same kernels, unless the model has changed."""
    masks = [x for name, x in kwargs.items() if "attention_mask" in name and torch.is_tensor(x)]
    layers = parts_of(kwargs[cache_name(kwargs)])[0].layers
    tokens = torch.empty(len(input_ids), 1, 1, dtype=model.dtype, device=model.device)
    rows = (len(input_ids) > 1, decode.fuses_products(tokens), *(bool(x.all()) for x in masks))
    return described(kwargs), tuple(map(type, layers)), rows, settings_of(model.device)


def _why_called(module: Any) -> str | None:
    """A trace sees no state that Python keeps, and only the libraries are known to keep none."""
    if projection_of(module):
        return why_not_plain(module, weights=False)
    forwards = (vars(x).get("forward") for x in own_class(module).__mro__)
    return why_not_plain(module) or next(filter(None, map(why_untrusted, forwards)), None)


def _why_not_model(model: Any, planned: set[int]) -> str | None:
    """`planned` are the modules inside its layers. Their plans call whatever they cannot read."""
    homes = [_home_of(model, name) for name in (_PREPARE, private.NEXT_KWARGS)]
    if _home_of(model, private.SAMPLE) != _GENERATION or not all(map(is_trusted_module, homes)):
        return OWN_STEP
    tensors = []
    for path, module in model.named_modules():
        if id(module) not in planned:
            if reason := _why_called(as_before_training(module)):
                return f"{path or 'it'} {reason}"
            tensors += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_ordinary = all(has_address(x) or is_int8(x) for x in tensors)
    if not is_ordinary or len({x.device for x in model.parameters()}) != 1:
        return "its weights are not ordinary tensors on one device"
    return None


class Readiness:
    """For as long as the model stays as it is."""

    def __init__(self, model: Any) -> None:
        layers = layers_of(model).values()
        self.layers = {id(x) for layer in layers for x in layer.modules()}
        inner = [x for layer in layers if type(layer) in STOCK for x in [*layer.modules()][1:]]
        called = set(filter(_why_called, inner))
        self.snapshot, self._calls_children = Snapshot(model, closed=called), bool(called)
        # The ids of those in which only a library's code runs.
        own = called | {x for x in layers if type(x) not in STOCK or _why_called(x)}
        parts = [x for layer in layers for x in layer.modules()]
        self.library = {id(x) for x in parts if not own or own.isdisjoint(x.modules())}
        self._obstacle = _why_not_model(model, set(map(id, inner)))
        self.is_training = any(x.training for x in model.modules())
        self._dtype, self._wrappers_autocast = model.dtype, autocast_around(model)
        self.device = next(model.parameters()).device
        option = options_of(model).cuda_graphs
        is_automatic = option == "auto" and is_checked_card(self.device)
        self.steppers = GraphCache(MAX_STEPPERS, self.device, is_automatic)
        self._has_graphs = is_automatic or (option is True and capture.supports(self.device))
        self.why_no_graph: str | None = "no call has made enough tokens"
        self.refusals: dict[Any, str] = {}  # by the kind of call
        self.choices: dict[Any, Choices] = {}
        self.slow_to_trace: set[Any] = set()  # the kinds whose steps run a layer's own code
        self.guards: set[GlobalsGuard] = set()  # of the globals that traced layers name
        self.checked: Counter[Any] = Counter()  # the stages at which each kind has been right

    @property
    def graphs(self) -> GraphCache | None:
        """None if steps get none. A profiler would see no op of a replay that nobody asked for."""
        is_profiled = self.steppers.is_automatic and torch_private.is_profiled()
        return self.steppers if self._has_graphs and not is_profiled else None

    def holds(self, model: Any) -> bool:
        return self.snapshot.holds(model) and all(map(GlobalsGuard.holds, self.guards))

    def may_keep(self, cache: Any, slots: int) -> bool:
        """Whether buffers of so many slots could serve a later call, and so be worth the room."""
        filled = [y for x in parts_of(cache)[0].layers if has_keys(x) for y in (x.keys, x.values)]
        return sum(x[:, :, :1].nbytes * slots for x in filled) <= self.steppers.allowance()

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype to which the model's own step would narrow its products, if it ran now."""
        device = self.device.type
        outer = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return self._wrappers_autocast or outer

    def _why_autocast_matters(self, rows: int) -> str | None:
        """Our steps leave autocast, and compute in the dtype of the weights."""
        if self.autocast is None:
            return None
        if self._calls_children:
            return "autocast was on, which a child of its layers would expect"
        if self._dtype == self.autocast:
            return None
        if self._dtype != torch.float32:
            return "autocast was on, with another dtype than that of its weights"
        tokens = torch.empty(rows, 1, 1, dtype=self._dtype, device=self.device)
        is_few = rows <= _MOST_WIDE_ROWS and decode.fuses_products(tokens)
        return None if is_few else "autocast was on, and pays for so many sequences"

    def why_not(self, kind: Any, cache: Any, rows: int) -> str | None:
        if self._calls_children and private.is_users(cache):
            return "a child of its layers could have read the cache that it was given"
        return self._obstacle or self.refusals.get(kind) or self._why_autocast_matters(rows)

    def shelve(self, stepper: Any) -> None:
        """Keeps a stepper that has a graph for later calls."""
        self.why_no_graph = stepper.why_no_graph or self.why_no_graph
        if stepper.graph is not None:
            stepper.forget_weights(self.snapshot.storages())
            self.steppers.keep(stepper.key, stepper)
            self.why_no_graph = None


def note_refusal(model: Any, reason: str | None, readiness: Readiness | None = None) -> None:
    """Stores for `explain` why the steps were transformers', or with None that they were ours."""
    state = state_of(model)
    state.note("decoding loop", reason and f"generate took transformers' steps, since {reason}")
    state.notes.pop(_GRAPH, None)
    if not reason and readiness is not None and readiness.graphs is not None:
        reason = readiness.why_no_graph
        state.note(_GRAPH, reason and f"a step has no graph, since {reason}")


def readiness_of(model: Any) -> Readiness:
    state = state_of(model)
    if state.decoding is None or not state.decoding.holds(model):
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
    if routing.current_mode() == "reference":
        return 'the backend was "reference"'
    return patched_function() or why_not_growable(kwargs[cache_name(kwargs)])
