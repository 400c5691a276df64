"""Whose code a function is. Only the Python of these few libraries is ever read or skipped.

One run of a layer on a small input stands for every call only if its code branches on nothing that
a guard misses. The tests compare every architecture of transformers with stock, which shows that
for this finite body of code. Nothing could show it for anyone else's.
"""

import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

TRUSTED = frozenset({"torch", "transformers", "peft", "transformer_kernels"})
# transformers wraps its own code in theirs. Only an installed package counts, and not a user's
# file that happens to have such a name.
_CALLED_BY_TRANSFORMERS = frozenset({"huggingface_hub", "kernels", "packaging"})
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")
# In the globals of a copy of a function: those of the function itself.
ORIGINAL_GLOBALS = "__original_globals__"


def module_of(code: CodeType, scope: dict[str, Any]) -> str:
    """The Python module of code that runs in these globals, or "" if it was put there later."""
    scope = scope.get(ORIGINAL_GLOBALS, scope)
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # a dataclass's
    is_own = is_generated or scope.get("__file__", code.co_filename) == code.co_filename
    return scope.get("__name__", "") if is_own or code.co_filename.startswith("<frozen") else ""


def written_in(function: object) -> str:
    """The Python module of a function's code. `functools.wraps` cannot disguise it."""
    is_python = type(function) is FunctionType
    return module_of(function.__code__, function.__globals__) if is_python else ""  # type: ignore[attr-defined]


def is_trusted_module(name: str) -> bool:
    """By the package and not by a prefix, since `torchtitan` is not `torch`."""
    return name.partition(".")[0] in TRUSTED


def is_library_code(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether it is a trusted library's, or part of what those stand on."""
    package, file = module_of(code, scope).partition(".")[0], code.co_filename
    if package in sys.stdlib_module_names:
        return file.startswith(_STANDARD_LIBRARY)
    return package in TRUSTED or (package in _CALLED_BY_TRANSFORMERS and "-packages" in file)


def _with_wrapped(function: Any) -> Iterator[Any]:
    while function is not None:
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__wrapped__", None)


def why_untrusted(function: Any) -> str | None:
    """None if the function and all that it decorates are a trusted library's, unmodified."""
    for part in _with_wrapped(function):
        if type(part) is not FunctionType:
            return f"runs {part!r}"
        if not is_library_code(part.__code__, part.__globals__):
            return own_code_at(part.__code__)
    return None


def is_unmodified(function: Any, package: str, decorated: bool = True) -> bool:
    """Whether it is that package's own, under no decorators but its own and a trusted library's.

    The code of TRL and sentence-transformers is never read. We know what a few functions of theirs
    do, since the tests run them. Without `decorated`, a function's `__wrapped__` is not followed.
    """
    home = written_in(function)
    if (inner := getattr(function, "__wrapped__", None)) is None or not decorated:
        return home.partition(".")[0] == package
    return home.partition(".")[0] in (package, *TRUSTED) and is_unmodified(inner, package)


def own_code_at(code: CodeType) -> str:
    """A reason that names the function, and where it is defined."""
    place = f"{code.co_filename}:{code.co_firstlineno}"
    return f"runs {code.co_name} ({place}), which is not from torch, transformers or PEFT"
