"""A plan made ready to run: calls that read and write one list of values, in order."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from ..ir.plan import Argument, Call, Constant, Member, Value

# What to call, the places of its inputs and of its results, and the places that it reads last.
Code = tuple[tuple[Callable[..., Any], tuple[int, ...], int | slice, tuple[int, ...]], ...]


def execute(code: Code, values: list[Any]) -> None:
    read = values.__getitem__
    for run, inputs, outputs, last_reads in code:
        values[outputs] = run(*map(read, inputs))
        for place in last_reads:
            values[place] = None


class Layout:
    """Gives each value its place in the list: arguments, then members, then all else."""

    def __init__(self, arguments: int, members: Sequence[Member]) -> None:
        given: list[Value] = [*map(Argument, range(arguments)), *members]
        self._places: dict[Value, int] = {x: place for place, x in enumerate(given)}
        self.blank: list[Any] = []  # the list's tail, with the constants filled in
        self._given = len(given)

    def place(self, x: Value) -> int:
        if x not in self._places:
            self._places[x] = self._given + len(self.blank)
            self.blank.append(x.value if isinstance(x, Constant) else None)
        return self._places[x]

    def places(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self.place, values))

    def code(self, calls: Sequence[Call], kept: Container[Value]) -> Code:
        """A result is dropped after its last reader, so that its memory can be used again."""
        last = {x: at for at, call in enumerate(calls) for x in (*call.outputs, *call.inputs)}
        done: list[list[Value]] = [[] for _ in calls]
        for x, at in last.items():
            if isinstance(x, int) and x not in kept:
                done[at].append(x)
        code = []
        for call, last_reads in zip(calls, done, strict=True):
            inputs, (first, *others) = self.places(call.inputs), self.places(call.outputs)
            # A call's results are new, so their places follow one another.
            outputs = slice(first, others[-1] + 1) if others else first
            code.append((call.run, inputs, outputs, self.places(last_reads)))
        return tuple(code)


class Program(NamedTuple):
    code: Code
    blank: tuple[Any, ...]
    result: int
    below_autograd: bool = False


def assemble(
    calls: Sequence[Call],
    result: Value,
    arguments: int,
    members: Sequence[Member],
    below_autograd: bool = False,
) -> Program:
    layout = Layout(arguments, members)
    code, place = layout.code(calls, [result]), layout.place(result)
    return Program(code, tuple(layout.blank), place, below_autograd)
