"""Turns calls into one Python function of straight-line code, as `torch.fx` does with a graph."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..ir.plan import Call, Constant

Program = Callable[..., Any]


class Inline(NamedTuple):
    """An expression that stands where a value does. `template` has a {} for each input."""

    template: str
    inputs: tuple[Any, ...]


def in_tuple(values: Iterable[Any]) -> Inline:
    inputs = tuple(values)
    return Inline(f"({'{}, ' * len(inputs)})", inputs)


def values_in(inputs: Iterable[Any]) -> Iterator[Any]:
    for x in inputs:
        yield from values_in(x.inputs) if type(x) is Inline else [x]


def _text(names: dict[Any, str], constants: list[Any], x: Any) -> str:
    if type(x) is Inline:
        return x.template.format(*(_text(names, constants, y) for y in x.inputs))
    if type(x) is Constant:
        constants.append(x.value)
        return f"c{len(constants) - 1}"
    return names[x]


@functools.lru_cache(maxsize=1024)
def _maker(source: str) -> Callable[..., Program]:
    """Functions and constants are not in the text, so calls of other sizes compile nothing."""
    made: dict[str, Any] = {}
    exec(compile(source, "<transformer_kernels program>", "exec"), globals(), made)
    return made["make"]


def generate(
    calls: Sequence[Call], parameters: Sequence[Any], result: Any, within: Any = None
) -> Program:
    """A value is deleted after its last reader, so that its memory can be used again.

    A call whose `run` is None just names its input. All run inside the context `within()`.
    """
    names = {x: f"a{index}" for index, x in enumerate(parameters)} | {None: "None"}
    constants: list[Any] = []
    text = functools.partial(_text, names, constants)
    last = {x: at for at, c in enumerate(calls) for x in (*c.outputs, *values_in(c.inputs))}
    last |= dict.fromkeys(values_in([result]), len(calls))
    unneeded = defaultdict(list)
    for x in (x for call in calls for x in call.outputs):
        unneeded[last[x]].append(x)
    lines = []
    for at, (run, inputs, outputs) in enumerate(calls):
        given = ", ".join(map(text, inputs))
        names |= {x: f"v{at}_{index}" for index, x in enumerate(outputs)}
        value = given if run is None else f"{text(Constant(run))}({given})"
        lines.append(f"{', '.join(map(text, outputs)) or '_'} = {value}")
        lines += [f"del {names[x]}" for x in unneeded[at]]
    lines.append(f"return {text(result)}")
    if within is not None:
        lines = [f"with {text(Constant(within))}():", *(f"    {line}" for line in lines)]
    source = [
        f"def make({', '.join(f'c{index}' for index in range(len(constants)))}):",
        f"    def program({', '.join(f'a{index}' for index in range(len(parameters)))}):",
        *(f"        {line}" for line in lines),
        "    return program",
    ]
    return _maker("\n".join(source))(*constants)
