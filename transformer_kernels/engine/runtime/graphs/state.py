"""Everything that a captured graph takes for granted: about the call, and about the model."""

import copy
import itertools
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ....functional.routing import current_mode
from ...plain import is_dense
from ...quantised import is_read, unpack
from ...state import STATE
from ..globals_guard import GlobalsGuard
from ..guard import Guard, NamesRead
from ..signature import BY_VALUE

_PLAIN = BY_VALUE | {int, torch.device}


class Uncapturable(Exception):
    """The message is the reason that `explain` gives."""


def has_address(x: Tensor) -> bool:
    return is_dense(x) and x.layout == torch.strided


def settings_of(device: torch.device) -> Hashable:
    """The global switches that choose a kernel or a dtype."""
    cuda, matmul, cudnn = torch.backends.cuda, torch.backends.cuda.matmul, torch.backends.cudnn
    return (
        current_mode(),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        (torch.get_default_dtype(), torch.backends.mha.get_fastpath_enabled()),
        (matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled),  # type: ignore[attr-defined]
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        (cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
    )


class GraphCall:
    """Calls with equal keys run the same kernels.

    `inputs` are copied in for each replay. A cache is updated where it lies, so the addresses of
    its tensors are part of the key, and a graph need not keep it alive.
    """

    def __init__(self, arguments: Any, device: torch.device) -> None:
        self.arguments, self._device = arguments, device
        self.inputs: list[Tensor] = []
        self.caches: list[Any] = []
        self.cached: list[Tensor] = []  # the caches' tensors
        self.refusal: str | None = None  # why no graph can take it
        if torch.is_grad_enabled():
            self.refusal = "gradients are on: call it under torch.inference_mode()"
        described = self._describe(arguments, in_cache=False)
        identities = list(map(id, self.inputs))
        self.key = (described, tuple(map(identities.index, identities)), settings_of(device))

    def results_in(self, outputs: Any) -> list[Tensor]:
        return list(reachable_tensors(outputs, set(map(id, self.caches))))

    def _describe(self, x: Any, in_cache: bool) -> Any:
        kind = type(x)
        if kind in _PLAIN:
            return kind, x
        if kind is Tensor and has_address(x):
            if x.device != self._device:
                self.refusal = f"an argument is on {x.device}, and the model on {self._device}"
            (self.cached if in_cache else self.inputs).append(x)
            return x.shape, x.stride(), x.dtype, in_cache and x.data_ptr()
        if isinstance(x, (tuple, list)):
            return kind, *[self._describe(item, in_cache) for item in x]
        if isinstance(x, dict):
            return kind, *x, *[self._describe(item, in_cache) for item in x.values()]
        if in_cache and isinstance(x, type):
            return x
        if getattr(x, "is_compileable", False):  # transformers' word for a cache of fixed size
            if not in_cache:
                self.caches.append(x)
            return kind, self._describe(vars(x), in_cache=True)
        grows = hasattr(x, "is_compileable")
        self.refusal = "its cache grows" if grows else f"an argument is a {kind.__name__}"
        return kind


def reachable_tensors(x: Any, seen: set[int]) -> Iterator[Tensor]:
    """In containers and in the attributes of objects, less those whose ids are in `seen`."""
    if type(x) in _PLAIN or callable(x) or id(x) in seen:
        return
    seen.add(id(x))
    if isinstance(x, Tensor):
        yield x
        return
    items = x.values() if isinstance(x, Mapping) else x if isinstance(x, (tuple, list)) else ()
    for item in (*items, *getattr(x, "__dict__", {}).values()):
        yield from reachable_tensors(item, seen)


def substituted(x: Any, old: list[Any], new: list[Any]) -> Any:
    """A copy of `x` that holds the new objects in place of the old."""
    return copy.deepcopy(x, dict(zip(map(id, old), new, strict=True)))


class Snapshot:
    """The guard of a whole model, where its tensors lie, and the code that it runs.

    Of the modules in `closed`, which are always called, it watches only the outside.
    """

    def __init__(self, model: nn.Module, closed: Container[nn.Module] = ()) -> None:
        self.guard = Guard(model, NamesRead(names=None), closed)
        self._is_ordinary = list(map(has_address, self.guard.tensors()))
        self._is_quantised = list(map(is_read, self.guard.tensors()))
        self._addresses = self._read_addresses()
        # A guard follows a class's own methods, and not those that `super()` reaches.
        self._classes = list({x for module in model.modules() for x in type(module).__mro__})
        self._forwards = self._read_forwards()
        self._globals_guards: set[GlobalsGuard] = set()

    def tensors(self) -> Iterator[Tensor]:
        found = self.guard.tensors()
        quantised = filter(is_read, itertools.compress(found, self._is_quantised))
        parts = (x for weight in quantised for x in unpack(weight).tensors if x is not None)
        return itertools.chain(itertools.compress(found, self._is_ordinary), parts)

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.tensors()))

    def _read_forwards(self) -> list[Any]:
        return [vars(x).get("forward") for x in self._classes]

    def storages(self) -> set[int]:
        return {x.untyped_storage().data_ptr() for x in self.tensors()}

    def watch_plans(self, model: nn.Module) -> None:
        """From now on, also the globals that its plans rely on, as they stand."""
        states = filter(None, (vars(module).get(STATE) for module in model.modules()))
        found = {x.guard.globals_guard for state in states for x in state.readings or ()}
        self._globals_guards = self._globals_guards | set(filter(GlobalsGuard.holds, found))

    def holds(self, model: nn.Module) -> bool:
        if not (self.guard.holds(model) and all(map(GlobalsGuard.holds, self._globals_guards))):
            return False
        return self._read_addresses() == self._addresses and self._read_forwards() == self._forwards
