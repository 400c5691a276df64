"""Runs a plan that calls children, and finishes the call if one returns something unexpected."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ...backends import torch_private
from ..ir import cache_steps
from ..ir.children import CallChild, ChildResult, LayerChanged, UnexpectedResult, arrived
from ..ir.plan import Argument, Call, Constant, Member, Plan, Value
from ..plain import is_token_wise, own_class
from .current import current
from .guard import Guard
from .probes import Probes
from .program import Inline, Program, generate
from .rewind import Rewind

# By each child's path and the count of its calls.
Results = dict[tuple[str, int], ChildResult | None]

_CACHE_METHODS = {cache_steps.UpdateCache: "update", cache_steps.CacheLength: "get_seq_length"}


def guards_after_children(module: nn.Module, plan: Plan, guard: Guard) -> dict[str, Guard]:
    """By each called child's path: a guard of the rest of the layer, which that child may change.

    It leaves out the modules whose work is done by then, since stock would not go back to them.
    """
    parts: Any = dict(module.named_modules(remove_duplicate=False))
    called = {parts.get(path) for path, _ in plan.called}
    last_reads = {  # of each module, by its path
        x.path[:end]: at
        for at, step in enumerate(plan.steps)
        for x in step.inputs
        if isinstance(x, Member)
        for end in (end for end, letter in enumerate(x.path) if letter == ".")
    }
    guards: dict[str, Guard] = {}
    for at, (op, *_) in enumerate(plan.steps):
        if isinstance(op, CallChild) and op.path not in guards:
            done = {parts.get(path) for path, last in last_reads.items() if last < at}
            guards[op.path] = Guard(module, guard.names_read, ignored=called | done)
    return guards


class ChildWatch:
    """One run of a plan that calls children. It keeps what `resume` must not do a second time."""

    def __init__(self, module: nn.Module, guards: dict[str, Guard], members: Probes) -> None:
        self._module, self._guards, self._members = module, guards, members
        self._done: list[Any] = []

    def use_cache(self, op: Any, cache: Any, *operands: Any) -> Any:
        self._done.append((op, cache, result := op(cache, *operands)))
        return result

    def call(self, op: CallChild, child: Any, *operands: Any) -> Any:
        log = current.child_log
        try:
            result = op(child if log is None else functools.partial(log.call, child), *operands)
            if not self._guards[op.path].holds(self._module):
                raise LayerChanged(op.path, _as_returned(op, result))
        except UnexpectedResult as surprise:
            surprise.done = self._done
            raise
        self._done.append((op, child, result))
        return result

    def members(self) -> list[Any]:
        return self._members.read(self._module)


def watched_program(
    calls: Sequence[Call], result: Value, arguments: int, members: Sequence[Member]
) -> Program:
    """It takes a `ChildWatch` first.

    After each child it reads the members again, since no guard tells one weight from its like.
    """
    watch, numbers = Argument(-1), itertools.count(-1, -1)
    latest: dict[Value, Any] = {}
    watched = []
    for op, inputs, outputs in calls:
        inputs = tuple(latest.get(x, x) for x in inputs)
        if isinstance(op, CallChild):
            again = next(numbers)
            latest = {x: Inline(f"{{}}[{at}]", (again,)) for at, x in enumerate(members)}
            watched.append(Call(ChildWatch.call, (watch, Constant(op), *inputs), outputs))
            watched.append(Call(ChildWatch.members, (watch,), (again,)))
        elif type(op) in _CACHE_METHODS:
            watched.append(Call(ChildWatch.use_cache, (watch, Constant(op), *inputs), outputs))
        else:
            watched.append(Call(op, inputs, outputs))
    return generate(watched, [watch, *map(Argument, range(arguments)), *members], result)


def _repeating(
    earlier: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return earlier.pop(0) if earlier else function(*args, **kwargs)


def _as_returned(op: CallChild, result: Any) -> Any:
    out, *others = result if op.results > 1 else [result]
    is_tuple = op.expected is not None and op.expected.others is not None
    return (op.merged(out), *others) if is_tuple else op.merged(out)


def _with_children(
    module: nn.Module, replaced: dict[str, Any], copies: dict[str, Any], prefix: str = ""
) -> nn.Module:
    """A shallow copy. Recording has shown that only a library's code will meet it.

    Those that are in `copies` already are brought up to date.
    """
    children = dict(torch_private.member_tables(module)[0])
    for name, child in children.items():
        if (path := prefix + name) in replaced:
            children[name] = replaced[path]
        elif child is not None and any(x.startswith(f"{path}.") for x in replaced):
            children[name] = _with_children(child, replaced, copies, f"{path}.")
    # The layer keeps its class, or transformers would put a second checkpoint around it.
    copy = copies.setdefault(prefix, object.__new__(own_class(module) if prefix else type(module)))
    vars(copy).update(vars(module) | {torch_private.CHILDREN: children})
    return copy


def _note(found: Results, path: str, child: Any, args: Any, kwargs: Any, result: Any) -> None:
    """A forward hook, which is why it takes the child."""
    given = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    call = 1 + sum(x == path for x, _ in found)
    found[path, call] = None if given is None else ChildResult.of(arrived(result), given)


@contextlib.contextmanager
def observing(module: nn.Module, paths: tuple[str, ...]) -> Iterator[Results]:
    """Notes what these children return. No plan reads them, so none is lost to the hooks."""
    found: Results = {}
    with contextlib.ExitStack() as hooks:
        for path in paths:
            note, child = functools.partial(_note, found, path), module.get_submodule(path)
            hooks.enter_context(child.register_forward_hook(note, with_kwargs=True))
        yield found


def resume(
    module: nn.Module, bound: Any, surprise: UnexpectedResult, run: Callable[..., Any], *args: Any
) -> tuple[Any, Results]:
    """`run(module, *args)` runs the layer's own code, in which no child or cache is called twice.

    It also returns what each child gave, for which the layer's next plan is made.
    """
    surprise.__traceback__ = None  # the closures below would keep every caller's frame alive
    earlier: dict[Any, list[Any]] = defaultdict(list)
    found: Results = {}
    for op, owner, result in surprise.done:
        is_child = isinstance(op, CallChild)
        key = op.path if is_child else (id(owner), type(op))
        earlier[key].append(_as_returned(op, result) if is_child else result)
    earlier[surprise.path].append(surprise.result)

    def call(path: str, /, *args: Any, **kwargs: Any) -> Any:
        is_the_surprise = path == surprise.path and len(earlier[path]) == 1
        # A child without effects may have had packed tokens, whose result would not fit here.
        if earlier[path] and not is_token_wise(module, path):
            result = earlier[path].pop(0)
        else:
            del earlier[path][:1]
            result = module.get_submodule(path)(*args, **kwargs)
        _note(found, path, None, args, kwargs, result)
        if is_the_surprise:
            rewind.close()
            _with_children(module, calls, copies)
        return result

    calls = {path: functools.partial(call, path) for path in bound.called}
    copies: dict[str, Any] = {}
    with Rewind(bound.guard, module) as rewind, contextlib.ExitStack() as patches:
        for op, cache, _ in surprise.done:
            if name := _CACHE_METHODS.get(type(op)):
                method, own = getattr(cache, name), vars(cache)
                undo = (own.__setitem__, name, method) if name in own else (own.pop, name)
                patches.callback(*undo)
                own[name] = functools.partial(_repeating, earlier[id(cache), type(op)], method)
        return run(_with_children(module, calls, copies), *args), found
