"""Watches real calls for whatever a replay would lose: a user's code, a random draw or a write."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ....backends import capture
from ....backends.torch_private import version_of
from ...libraries import (
    ORIGINAL_GLOBALS,
    is_library_code,
    module_of,
    own_code_at,
    why_untrusted,
)
from ...plain import own_class
from ..guard import Guard, NamesRead

_MODEL_CODE = ("transformers.", "peft.", "torch.nn.")
# These name far more than a model relies on, or only ask about the machine.
_MACHINERY = ("torch.nn.modules.module", "transformers.utils.import_utils")
_RANDOM = "it draws random numbers"
_NO_MODULE = nn.Identity()  # for a guard of globals alone


def why_not_a_librarys(model: nn.Module) -> str | None:
    """The functions that our own code calls. `PurityWatcher` sees those that a library's does."""
    for path, module in model.named_modules():
        forwards = [vars(x).get("forward") for x in own_class(module).__mro__]
        held = [x for x in vars(module).values() if type(x) is FunctionType]
        if reason := next(filter(None, map(why_untrusted, (*forwards, *held))), None):
            return f"{path or 'it'} {reason}"
    return None


def _random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), torch.cuda.get_rng_state(device)]


class PurityWatcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.fault: str | None = None
        self._seen: set[CodeType] = set()
        self._scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}  # globals, and names used
        self._guard: Guard | None = None

    def holds(self) -> bool:
        """Whether the globals that the code named are unchanged, so no patch has come since."""
        return self._guard is None or self._guard.holds(_NO_MODULE)

    def follow(self, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """Runs the call once, and sets `fault` if it may not be repeated or left out."""
        versions, states = list(map(version_of, tensors)), _random_states(self._device)
        count = len(self._seen)
        with capture.without_collection():
            sys.setprofile(self._event)
            try:
                outputs = call()
            finally:
                sys.setprofile(None)
        if not all(map(torch.equal, states, _random_states(self._device))):
            self.fault = self.fault or _RANDOM
        if versions != list(map(version_of, tensors)):
            self.fault = self.fault or "its forward writes to an argument, a weight or a buffer"
        if len(self._seen) > count or self._guard is None:
            scopes = tuple((scope, frozenset(names)) for scope, names in self._scopes.values())
            every = frozenset(name for _, names in scopes for name in names)
            self._guard = Guard(_NO_MODULE, NamesRead(every, scopes))
        return outputs

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or (caller := frame.f_back) is None:
            return
        code, scope = frame.f_code, frame.f_globals
        outer = caller.f_globals.get("__name__") or ""
        if outer.startswith(_MODEL_CODE) and outer != _MACHINERY[1]:
            if not is_library_code(code, scope):
                self.fault = self.fault or f"it {own_code_at(code)}"
            elif scope.get("__name__") == "random":
                self.fault = self.fault or _RANDOM
        if code in self._seen:
            return
        home = module_of(code, scope)
        if home.startswith(_MODEL_CODE) and home not in _MACHINERY:
            self._seen.add(code)
            scope = scope.get(ORIGINAL_GLOBALS, scope)
            self._scopes.setdefault(id(scope), (scope, set()))[1].update(code.co_names)
            if {"np", "random"} <= {*code.co_names}:  # NumPy's draws run no Python
                self.fault = self.fault or _RANDOM
