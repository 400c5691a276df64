"""Follows the Python that a dummy runs: what it names, and whether one run can stand for all.

torch and transformers are taken to branch only on what a guard or a call's signature covers. Any
other code has to show that in its bytecode.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import Size, Tensor, nn

from ...nn.engine.guard import Footprint
from ...nn.engine.redirect import CALLED_BY_OUR_OPS
from .dummy import Unfit, words

ORIGINAL_GLOBALS = "__original_globals__"  # in the globals of a copy of a function
LIBRARIES = ("torch", "transformers", "peft", "huggingface_hub", "packaging", "kernels")
# What these do around a layer's ops would be lost in a plan.
_UNREADABLE = {
    "torch.autograd.function": "an autograd.Function",
    "torch.utils.checkpoint": "a checkpoint",
    "torch.amp": "autocast",
    "torch.nn.attention": "a choice of attention kernel",
    "torch.distributed": "torch.distributed",
    "transformer_kernels.functional": "tk.functional",
    "transformer_kernels.nn": "tk.nn",
}
_IGNORED = ("logging", "warnings", "importlib", "_frozen_importlib", "transformer_kernels.swap")
_PURE_BUILTINS = ("len", "isinstance", "getattr", "hasattr", "super")
_EFFECTS = words("""STORE_ATTR STORE_GLOBAL STORE_SUBSCR STORE_SLICE DELETE_ATTR DELETE_SUBSCR
DELETE_GLOBAL""")
_CONTROL = words("PUSH_EXC_INFO SETUP_FINALLY SETUP_WITH IMPORT_NAME")
_OF_GUARDED_VALUES = words("""LOAD_ATTR LOAD_CONST LOAD_SMALL_INT LOAD_GLOBAL COMPARE_OP IS_OP
CONTAINS_OP UNARY_NOT TO_BOOL EXTENDED_ARG BINARY_""")


def _globals_of(frame: FrameType) -> dict[str, Any]:
    return frame.f_globals.get(ORIGINAL_GLOBALS, frame.f_globals)


def _tested(code: list[dis.Instruction], end: int) -> list[dis.Instruction]:
    """The instructions that compute the value which lies on top of the stack before `end`."""
    start, depth = end, 0
    while start and code[start - 1].opname in ("COPY", "TO_BOOL", "EXTENDED_ARG"):
        start = end = start - 1
    while start and depth < 1:
        start -= 1
        depth += dis.stack_effect(code[start].opcode, code[start].arg, jump=False)
    return code[start:end]


@functools.cache
def why_unreadable(code: CodeType, is_method: bool) -> str | None:
    """One run shows one path, so every branch must test what a guard or the signature covers."""
    instructions = list(dis.get_instructions(code))
    own = code.co_varnames[0] if is_method else None
    assigned = {x.argval for x in instructions if x.opname.startswith("STORE_FAST")}
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - assigned

    def is_guarded(x: dis.Instruction) -> bool:
        is_self = x.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and x.argval == own
        return is_self or x.opname.startswith(tuple(_OF_GUARDED_VALUES))

    if set(code.co_freevars) - {"__class__"} and not code.co_name.endswith(("expr>", "comp>")):
        return "reads variables of an enclosing function"
    for index, x in enumerate(instructions):
        if x.opname in _EFFECTS:
            return "writes to an attribute, an item or a global"
        if x.opname in _CONTROL or (x.opname == "LOAD_GLOBAL" and x.argval == "range"):
            return "has a with, a try, an import or a counted loop"
        branches = "JUMP" in x.opname and "IF" in x.opname
        if not (branches or x.opname == "COMPARE_OP"):
            continue
        test = _tested(instructions, index if branches else index + 1)
        names = [step.opname for step in test]
        if not branches and "BUILD_SLICE" in names and names[-4] == "BUILD_TUPLE":
            continue  # only a tensor takes `[:, :n]`, and the recording sees it compared
        if branches and ("NONE" in x.opname or names[-1] == "IS_OP"):
            fits = all(is_guarded(step) or step.opname.startswith("LOAD_FAST") for step in test)
        else:
            fits = all(map(is_guarded, test)) or (len(test) == 1 and test[0].argval in parameters)
        if not fits:
            return "branches on something other than the module's settings"
    return None


class Follower:
    """A `whole_model`'s code is never replaced by a plan, so it may switch autocast."""

    def __init__(self, whole_model: bool = False) -> None:
        self._libraries = {*LIBRARIES, *sys.stdlib_module_names}
        self._allowed = "torch.amp" if whole_model else None
        self._scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._names: set[str] = set()
        self._seen: set[CodeType] = set()
        self._ignored: FrameType | None = None  # with all that it calls
        self.fault: Unfit | None = None  # kept, since the code may have caught it

    def follow(self, through: Callable[[], Any]) -> Any:
        self._ignored = self.fault = None
        sys.setprofile(self._event)
        try:
            result = through()
        finally:
            sys.setprofile(None)
        if self.fault is not None:
            raise self.fault
        return result

    def footprint(
        self, opaque: frozenset[str] = frozenset(), also: frozenset[str] = frozenset()
    ) -> Footprint:
        scopes = [(scope, frozenset(names)) for scope, names in self._scopes.values()]
        scopes.append((vars(nn.functional), frozenset(CALLED_BY_OUR_OPS)))
        return Footprint(also.union(self._names), tuple(scopes), opaque)

    def _is_users(self, frame: FrameType | None) -> bool:
        home = _globals_of(frame).get("__name__", "") if frame else "torch"
        ours = home.startswith("transformer_kernels.") and ".reference" not in home
        return not ours and home.partition(".")[0] not in self._libraries

    def _refuse(self, reason: str) -> None:
        self.fault = Unfit(reason)
        raise self.fault

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and self._is_users(frame):
            home, owner = getattr(argument, "__module__", None), getattr(argument, "__self__", None)
            pure = (home or "").startswith(("torch", "math")) or isinstance(owner, (Tensor, Size))
            if not (pure or (home == "builtins" and argument.__name__ in _PURE_BUILTINS)):
                self._refuse(f"{frame.f_code.co_name} calls {argument.__qualname__}")

    def _enter(self, frame: FrameType) -> None:
        home, code = _globals_of(frame).get("__name__", ""), frame.f_code
        if home.partition(".")[0] in sys.stdlib_module_names and self._is_users(frame.f_back):
            self._refuse(f"it calls {home}.{code.co_name}")
        if home.startswith(_IGNORED):
            # What wraps a model's own code must not hide it.
            self._ignored = None if code.co_name.startswith("through_") else frame
            return
        for prefix, what in _UNREADABLE.items():
            if home.startswith(prefix) and prefix != self._allowed:
                self._refuse(f"it uses {what}")
        if code in self._seen:
            return
        if self._is_users(frame):
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if reason := why_unreadable(code, isinstance(first, nn.Module)):
                self._refuse(f"its {code.co_name}, in {home}, {reason}")
        self._seen.add(code)
        is_machinery = home == nn.Module.__module__ or not home.startswith(
            ("torch.nn.modules", "transformers")
        )
        if self._is_users(frame) or not is_machinery or home.startswith("peft"):
            names = {
                *code.co_names,
                *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier()),
            }
            self._names |= names
            scope = _globals_of(frame)
            self._scopes.setdefault(id(scope), (scope, set()))[1].update(names)
