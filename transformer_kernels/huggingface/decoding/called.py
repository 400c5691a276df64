"""A library's module that no trace can follow, which each step calls on the real cache."""

import contextlib
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ...backends.torch_private import member_tables
from ...engine.ir.masks import Mask
from ...engine.libraries import is_library_code, own_code_at
from ...engine.passes.decoding import NeedsRealMasks, Unsuited
from ...engine.runtime.child_log import Diverged
from ...engine.runtime.current import current
from ...engine.runtime.globals_guard import GlobalsGuard
from ...engine.runtime.guard import Guard, NamesRead
from ...engine.runtime.rewind import fill
from ...engine.runtime.signature import BY_VALUE
from ...engine.runtime.trace import Trace
from .states import SavedStates

KEEPS_STATE = "it keeps a state outside its cache"
_PLAIN = BY_VALUE | {int, torch.device}
_MAPPINGS = (dict, UserDict)
Maker = Callable[[Iterator[Tensor]], Any]


class Refused(Unsuited):
    """No other way to trace the step can help."""


class StepWatcher:
    """Sees which functions transformers' code calls, and which globals it names."""

    def __init__(self) -> None:
        self._scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._is_traced = False

    @contextlib.contextmanager
    def watching(self, is_traced: bool) -> Iterator[None]:
        """Another package's kernels may be called, but a trace would not see what they do."""
        before, was_traced = sys.getprofile(), self._is_traced
        if before is not None and before != self._event:
            raise Refused("a Python profiler was running")
        self._is_traced = is_traced
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(before)
            self._is_traced = was_traced

    def _event(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        code, scope = frame.f_code, frame.f_globals
        if is_library_code(code, scope):
            if scope.get("__name__", "").startswith("transformers.models."):
                self._scopes.setdefault(id(scope), (scope, set()))[1].update(code.co_names)
        elif frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith(
            "transformers."
        ):
            # The check runs a layer twice, which a user's function in it would notice.
            if "-packages" not in code.co_filename:
                raise Refused(f"a layer {own_code_at(code)}")
            if self._is_traced:
                raise Unsuited(f"it {own_code_at(code)}")

    def guard(self) -> GlobalsGuard:
        scopes = tuple((scope, frozenset(names)) for scope, names in self._scopes.values())
        names = frozenset().union(*(names for _, names in scopes))
        return Guard(nn.Module(), NamesRead(names, scopes)).globals_guard


def tables_of_modules(root: nn.Module) -> list[dict[str, Any]]:
    """Their attributes and their buffers."""
    return [x for part in root.modules() for x in (vars(part), member_tables(part)[2])]


def _maker(x: Any, tensors: list[Tensor], true_cache: Callable[[Any], Any]) -> Maker:
    """What makes `x` anew from its tensors, which are added to `tensors`."""
    kind = type(x)
    if isinstance(x, Tensor):
        tensors.append(x)
        return next
    if kind in _PLAIN:
        return lambda _: x
    if kind in (tuple, list):
        items = [_maker(item, tensors, true_cache) for item in x]
        return lambda given: kind([make(given) for make in items])
    if kind is dict or isinstance(x, UserDict):
        named = {key: _maker(item, tensors, true_cache) for key, item in x.items()}
        return lambda given: kind({key: make(given) for key, make in named.items()})
    if isinstance(x, Cache):
        return true_cache(x)
    raise (NeedsRealMasks if kind is Mask else Unsuited)(f"a layer is given a {kind.__name__}")


def _results_in(x: Any) -> list[Tensor]:
    if isinstance(x, (tuple, list, *_MAPPINGS)):
        items = x.values() if isinstance(x, _MAPPINGS) else x
        return [y for item in items for y in _results_in(item)]
    if not (x is None or isinstance(x, (Tensor, Cache))):
        raise Unsuited(f"a layer returns a {type(x).__name__}")
    return [x] if isinstance(x, Tensor) else []


def _containers(args: Any, kwargs: Any) -> list[Any]:
    """What a layer puts in these, for a later one, is among its results."""
    return [x for x in (*args, *kwargs.values()) if isinstance(x, (list, *_MAPPINGS))]


def _called(run: Any, args: Any, kwargs: Any) -> Any:
    outer, current.call = current.call, None
    try:
        return run(args, kwargs)
    finally:
        current.call = outer


def _repeated(run: Any, make: Maker, count: int, *tensors: Tensor) -> list[Tensor]:
    args, kwargs = make(iter(tensors))
    results = _results_in((_called(run, args, kwargs), _containers(args, kwargs)))
    if len(results) != count:
        raise Diverged("a layer returned other results than before")
    return results


def call_in_step(
    trace: Trace, module: nn.Module, run: Any, args: Any, kwargs: Any, true_cache: Any, tests: bool
) -> Any:
    """Calls `run(args, kwargs)` and notes that. With `tests`, it must leave the module alone."""
    tensors: list[Tensor] = []
    make = _maker((args, kwargs), tensors, true_cache)
    saved = SavedStates(tables_of_modules(module) if tests else [])
    given = make(iter(tensors))
    try:
        result = _called(run, *given)
    finally:
        if keeps_state := saved.have_changed():
            saved.restore()
    if keeps_state:
        raise Refused(KEEPS_STATE)
    for old, new in zip(_containers(args, kwargs), _containers(*given), strict=True):
        fill(old, new)
    results = _results_in((result, _containers(*given)))
    trace.add(functools.partial(_repeated, run, make, len(results)), tensors, results, "in place")
    for x in results:  # only hidden states are likely to keep their shape
        trace.may_vary(x, is_likely=x.dim() != 3 or not x.is_floating_point())
    return result
