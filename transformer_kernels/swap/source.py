"""What a class's own code does with `self`, read from its source and its bytecode."""

import ast
import copy
import dis
import functools
import hashlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _methods(cls: type) -> Iterator[CodeType]:
    """All that can run after construction, less torch's own."""
    for base in cls.__mro__:
        for name, member in vars(base).items() if not base.__module__.startswith("torch.") else ():
            function = inspect.unwrap(member) if inspect.isfunction(member) else None
            if inspect.isfunction(function) and name != "__init__":
                yield from _nested(function.__code__)


def _finds_its_base_by_type(cls: type) -> bool:
    """As `super(type(self), self)` does, which would recurse for ever in a subclass."""
    for code in _methods(cls):
        steps = [step.argval for step in dis.get_instructions(code) if "LOAD" in step.opname]
        for index, name in enumerate(steps):
            if name == "super" and steps[index + 1 : index + 3] in (
                ["type", "self"],
                ["self", "__class__"],
            ):
                return True
    return False


@functools.cache
def why_not_subclassable(cls: type) -> str | None:
    # The libraries' hooks must run: transformers' moves checkpointing to the outermost forward.
    for base in cls.__mro__:
        known = base.__module__.partition(".")[0] in ("builtins", "typing", "torch", "transformers")
        if "__init_subclass__" in vars(base) and not known:
            return "its class keeps track of its subclasses"
    return "its code calls super() with its own type" if _finds_its_base_by_type(cls) else None


def _is_call_target(step: dis.Instruction) -> bool:
    # From Python 3.12 on, a flag on LOAD_ATTR takes the place of LOAD_METHOD.
    return step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr


@functools.cache
def only_called(cls: type, method: str) -> frozenset[str]:
    """The attributes that the method, and the methods that it names, only call or read from.

    A stand-in for one of these cannot be stored, compared or used as a key.
    """
    called, escaped, pending, seen = set(), set(), [method], {method}
    while pending:
        function = inspect.unwrap(getattr(cls, pending.pop()))
        for code in _nested(function.__code__):
            for step, after in itertools.pairwise(dis.get_instructions(code)):
                if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    continue
                if _is_call_target(step):
                    called.add(step.argval)
                elif (
                    after.opname not in ("LOAD_ATTR", "LOAD_METHOD") or after.argval == "__class__"
                ):
                    escaped.add(step.argval)
                if step.argval not in seen and is_method(cls, step.argval):
                    seen.add(step.argval)
                    pending.append(step.argval)
    return frozenset(called - escaped)


def is_method(cls: type, name: str) -> bool:
    return inspect.isfunction(getattr(cls, name, None))


@functools.cache
def _parse(function: Any) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # installed with no source, or a lambda
        return None
    return node if isinstance(node, ast.FunctionDef) else None


def _definition(cls: type, method: str) -> ast.FunctionDef | None:
    """Only transformers' own decorators are looked through: another could change the result."""
    function = getattr(cls, method)
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
            return None
        function = function.__wrapped__
    return _parse(function)


def statements(cls: type, method: str) -> str:
    """The method's body in a standard form, with no comments. Empty if it cannot be read."""
    node = _definition(cls, method)
    body = [] if node is None else node.body[ast.get_docstring(node) is not None :]
    return "\n".join(map(ast.unparse, body))


def digest(cls: type, method: str) -> str:
    """Tells whether a written rule meets the code that it was written for."""
    return hashlib.sha256(statements(cls, method).encode()).hexdigest()[:16]


# `if <a test of types and dtypes>: x = x.to(self.layer.weight.dtype)`
_CAST = re.compile(
    r"if (?:isinstance\(self\.\w+\.weight, torch\.Tensor\)"
    r"|[\w.]+\.dtype != [\w.]+|[() ]|and)+:\n"
    r"    (\w+) = \1\.to\(self\.\w+\.weight\.dtype\)"
)


def without_casts(function: Any) -> Any:
    """The function less its casts to a layer's dtype, which do nothing if all layers share it."""
    node = _parse(function) if inspect.isfunction(function) and not function.__closure__ else None
    kept = [] if node is None else [x for x in node.body if not _CAST.fullmatch(ast.unparse(x))]
    if node is None or len(kept) == len(node.body):
        return function
    shorter = copy.copy(node)
    shorter.body = kept
    module = compile(ast.Module([shorter], []), "<without casts>", "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    return FunctionType(code, function.__globals__)
