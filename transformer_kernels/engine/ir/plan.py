"""A plan: one layer's work as a straight line of steps. It holds paths and numbers, no tensors."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .printing import source_of


@dataclass(frozen=True)
class Argument:
    """One of the call's arguments, counted with their tuples spread out. The first is the input."""

    index: int

    def __str__(self) -> str:
        return f"args[{self.index - 1}]" if self.index else "x"


@dataclass(frozen=True)
class Member:
    """A weight, a child or an attribute of the layer, which is read on each call."""

    path: str

    def __str__(self) -> str:
        return re.sub(r"\.(\d+)\b", r"[\1]", f"self.{self.path}")


class Rate(float):
    """A dropout rate that is read from `source` on each call, since it may follow a schedule.

    Its own value is only the one that it had. A guard keeps every later one above 0 and below 1.
    """

    source: Member

    @classmethod
    def of(cls, value: float, path: str) -> "Rate":
        rate = cls(value)
        rate.source = Member(path)
        return rate


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any

    def __str__(self) -> str:
        return repr(self.value)


# What a step reads. An int is an earlier step's result, and None an operand that is absent.
Value = Argument | Member | Constant | int | None
INPUT = Argument(0)


def value_of(constant: Any) -> Value:
    """A setting of an op, as an input of its call."""
    return constant.source if isinstance(constant, Rate) else Constant(constant)


class Named(tuple[Any, ...]):
    """A tuple whose first items can also be read by name. Any further ones are its `others`."""

    names: Sequence[str]
    others: tuple[Any, ...]

    def __new__(cls, items: Iterable[Any], names: Sequence[str] = ()) -> "Named":
        self = super().__new__(cls, items)
        vars(self).update(zip(names, self, strict=False), names=names, others=self[len(names) :])
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is not among {vars(self).get('names')}")

    def pick(self, *names: str) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in names)

    def map(self, function: Callable[[Any], Any]) -> "Named":
        return Named(map(function, self), self.names)

    def replace(self, **changes: Any) -> "Named":
        items = list(self)
        for name, x in changes.items():
            items[self.names.index(name)] = x
        return Named(items, self.names)


class Step(NamedTuple("Step", [("op", Any), ("inputs", Named), ("outputs", Named)])):
    """`op` is one of `steps`, and names the values. Inputs left off the end are absent."""

    def __new__(cls, op: Any, inputs: Sequence[Value], outputs: Sequence[int]) -> "Step":
        inputs = (*inputs, *[None] * (len(op.input_names) - len(inputs)))
        named = Named(inputs, op.input_names), Named(outputs, op.result_names)
        return super().__new__(cls, op, *named)

    def _replace(self, **changes: Any) -> "Step":
        return Step(**self._asdict() | changes)


class Call(NamedTuple):
    """A step made ready to run."""

    run: Any  # a function, or None for a call that only names its input
    inputs: tuple[Any, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    result: Value
    hidden: Value  # the part of the result that the next layer takes
    token_arguments: tuple[Argument, ...] = ()  # with a row for each token, as rotary's cosines
    memories: tuple[Argument, ...] = ()  # with the tokens of other sequences
    mixes_tokens: str | None = None  # what, besides attention, lets one token affect another
    called: tuple[tuple[str, str], ...] = ()  # each child that is called as it is, and why
    has_adapters: bool = False  # even if they are disabled
    omits_weights: bool = False  # it returns None where the layer returns its attention weights
    programs: dict[Any, Any] = field(default_factory=dict, repr=False)  # made from it so far

    def __str__(self) -> str:
        return source_of(self.steps, self.result)

    @functools.cached_property
    def rates(self) -> tuple[Member, ...]:
        return tuple(x.source for op, *_ in self.steps for x in op.constants if type(x) is Rate)

    @functools.cached_property
    def members(self) -> tuple[Member, ...]:
        read = (x for step in self.steps for x in step.inputs if isinstance(x, Member))
        return tuple(dict.fromkeys([*read, *self.rates]))

    def steps_of(self, kind: type | tuple[type, ...]) -> list[Step]:
        return [step for step in self.steps if isinstance(step.op, kind)]


class Builder:
    """Collects steps, and numbers their results after those of the steps that it starts from."""

    def __init__(self, after: Iterable[Step] = ()) -> None:
        self.steps: list[Step] = []
        self._count = max((x + 1 for step in after for x in step.outputs), default=0)

    def new_values(self, count: int) -> tuple[int, ...]:
        self._count += count
        return tuple(range(self._count - count, self._count))

    def add(self, op: Any, *inputs: Value) -> Any:
        """The step's result, or a tuple of them if the op has several."""
        outputs = self.new_values(op.results)
        self.steps.append(Step(op, inputs, outputs))
        return outputs[0] if op.results == 1 else outputs


def in_order(
    steps: Iterable[Step], results: Iterable[Value], with_effects: bool = True
) -> tuple[Step, ...]:
    """Drops the steps that nothing needs, and moves a step up if an earlier one reads it."""
    steps = list(steps)
    producers: dict[Value, Step] = {x: step for step in steps for x in step.outputs}

    def with_producers(wanted: Iterable[Step]) -> dict[int, Step]:
        found: dict[int, Step] = {}
        entered: set[int] = set()
        # A loop and no recursion, since the graph of a whole model is thousands of steps deep.
        waiting = [(step, False) for step in reversed([*wanted])]
        while waiting:
            step, is_ready = waiting.pop()
            if is_ready:
                found[id(step)] = step
            elif id(step) not in entered:
                entered.add(id(step))
                waiting.append((step, True))
                waiting += [(producers[x], False) for x in step.inputs[::-1] if x in producers]
        return found

    ends = [producers[x] for x in results if x in producers]
    live = with_producers(
        [*ends, *(step for step in steps if with_effects and step.op.has_effects)]
    )
    return tuple(with_producers(step for step in steps if id(step) in live).values())
