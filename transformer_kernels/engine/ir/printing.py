"""Prints a plan as the straight-line Python that it stands for."""

import dataclasses
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any


def _arguments(op: Any, inputs: Any, names: dict[Any, str]) -> Iterator[str]:
    """It leaves out absent inputs, and settings that have their default."""
    by_position = True
    for name, x in zip(inputs.names, inputs, strict=False):
        text = names.get(x, str(x))
        by_position = by_position and (bool(inputs.others) or name in ("x", text))
        if by_position or x is not None:
            yield text if by_position else f"{name}={text}"
    yield from (names.get(x, str(x)) for x in inputs.others)
    for field in dataclasses.fields(op):
        if (x := getattr(op, field.name)) != field.default:
            yield f"{field.name}={getattr(x, 'source', getattr(x, '__name__', repr(x)))}"


def source_of(steps: Sequence[Any], result: Any) -> str:
    """A value is named after the step that makes it, and numbered if the name is taken."""
    read = {result, *(x for step in steps for x in step.inputs)}
    names: dict[Any, str] = {}
    lines, counts = ["def forward(self, x, *args):"], Counter[str]()
    for op, inputs, outputs in steps:
        function = re.sub(r"\B(?=[A-Z])", "_", type(op).__name__).lower()
        own = op.result_names if len(op.result_names) == len(outputs) else ["part"] * len(outputs)
        for name, x in zip(own, outputs, strict=True):
            name = "h" if name == "out" else name
            counts[name] += x in read
            names[x] = name + str(counts[name]) * (counts[name] > 1) if x in read else "_"
        call = f"{function}({', '.join(_arguments(op, inputs, names))})"
        line = f"{', '.join(names[x] for x in outputs)} = {call}"
        lines += textwrap.wrap(line, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join([*lines, f"    return {names.get(result, result)}"])
