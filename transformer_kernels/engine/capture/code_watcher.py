"""Watches the Python that a dummy runs: it notes what is named, and stops at a user's code.

A function mode sees only tensors. The attributes and globals that the code names tell a guard what
else a plan relies on.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import nn

from ..libraries import ORIGINAL_GLOBALS, is_library_code, is_trusted_module, module_of, own_code_at
from ..redirect import CALLED_BY_OUR_OPS
from ..runtime.guard import NamesRead
from .dummy import Unfit, is_real_module

AUTOGRAD_FUNCTIONS, AUTOCAST = "torch.autograd.function.", "torch.amp."
# What these do around a layer's ops would be lost in a plan.
_UNREADABLE = {
    AUTOGRAD_FUNCTIONS: "an autograd.Function",
    "torch.utils.checkpoint.": "a checkpoint",
    AUTOCAST: "autocast",
    "torch.nn.attention.": "a choice of attention kernel",
    "torch.distributed.": "torch.distributed",
    "random.": "Python's random numbers",
    "transformer_kernels.functional.": "tk.functional",
    "transformer_kernels.nn.": "tk.nn",
}
# These, and all that they call, have no part in a result.
_IGNORED = (
    *("logging.", "warnings.", "importlib.", "_frozen_importlib."),
    *("transformer_kernels.engine.", "transformer_kernels.huggingface."),
)


def _reads_settings(home: str) -> bool:
    """Of torch's code only the layers do. The rest is machinery, which names far too much."""
    if home.startswith("torch."):
        return home.startswith("torch.nn.modules.") and home != f"{nn.Module.__module__}."
    return is_trusted_module(home)


class CodeWatcher:
    """A `whole_model`'s code is never replaced by a plan, so it may switch autocast."""

    def __init__(self, whole_model: bool = False) -> None:
        self._whole_model = whole_model
        self._allowed: str | None = None
        self._scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._names: set[str] = set()
        self._seen: set[CodeType] = set()
        self._ignored: FrameType | None = None  # with all that it calls
        self.fault: Unfit | None = None  # kept, since the code may have caught it

    def follow(self, through: Callable[[], Any], allowed: str | None = None) -> Any:
        """Raises `Unfit` before the first line of a user's function, which so never runs twice.

        `allowed` is one of `_UNREADABLE` whose effect the caller has a way to see.
        """
        self._ignored = self.fault = None
        self._allowed = AUTOCAST if self._whole_model else allowed
        sys.setprofile(self._event)
        try:
            result = through()
        finally:
            sys.setprofile(None)
        if self.fault is not None:
            raise self.fault
        return result

    def names_read(self, also: frozenset[str] = frozenset(), **options: Any) -> NamesRead:
        scopes = [(scope, frozenset(names)) for scope, names in self._scopes.values()]
        scopes.append((vars(nn.functional), frozenset(CALLED_BY_OUR_OPS)))
        return NamesRead(also.union(self._names), tuple(scopes), **options)

    def _refuse(self, reason: str, place: str | None = None) -> None:
        self.fault = Unfit(reason, place=place)
        raise self.fault

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
        elif event == "call":
            self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        home = module_of(code, frame.f_globals) + "."
        if not is_library_code(code, frame.f_globals):
            self._refuse(f"it {own_code_at(code)}", place="")
        if home.startswith(_IGNORED):
            # What wraps a model's own code must not hide it.
            self._ignored = None if code.co_name.startswith("through_") else frame
            return
        for prefix, what in _UNREADABLE.items():
            if home.startswith(prefix) and prefix != self._allowed:
                self._refuse(f"it uses {what}")
        if "random" in code.co_names and "np" in code.co_names:  # its draws run no Python
            self._refuse("it may draw NumPy's random numbers")
        if code is nn.Module.__call__.__code__ and is_real_module(frame.f_locals["self"]):
            self._refuse("it calls a module that is not among its children")
        if code not in self._seen and _reads_settings(home):
            self._seen.add(code)
            texts = (x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
            names, scope = {*code.co_names, *texts}, frame.f_globals
            scope = scope.get(ORIGINAL_GLOBALS, scope)
            # A decorator's closure may hold a global, as that of experts holds their registry.
            held = {id(frame.f_locals.get(name)) for name in code.co_freevars} - {id(None)}
            names |= {name for name, x in scope.items() if id(x) in held} if held else set()
            self._names |= names
            self._scopes.setdefault(id(scope), (scope, set()))[1].update(names)
