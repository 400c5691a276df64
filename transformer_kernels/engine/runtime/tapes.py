"""Puts each run of kernels on a tape, which a CPU replays in one call: csrc/bindings/tape.h."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...backends.extension import tape_ops
from ...backends.torch_private import entry_of
from ..ir.plan import Argument, Call, Constant, Value
from .program import Program, generate
from .trace import Traced

_replay = entry_of(tape_ops.replay.default)[0]


class _Tape:
    """It ends the recording that is under way, and is dropped with the program that holds it."""

    def __init__(self) -> None:
        self._number = tape_ops.end()
        weakref.finalize(self, tape_ops.drop, self._number)

    def __call__(self, batch: int, live: int) -> None:
        _replay(self._number, batch, live)


def record(traced: Sequence[Traced], result: Value, batch: int) -> tuple[Program, Tensor]:
    """Runs the step. The program's one argument counts the sequences that are still going.

    A tape's results stay where they are, and so do views of them. All else that it reads is copied
    to a fixed place first.
    """
    values: dict[Value, Any] = {None: None}
    fixed: set[Value] = set()
    copies: dict[Value, Tensor] = {}
    calls: list[Call] = []
    is_recording = False

    def read(x: Value) -> Any:
        return x.value if isinstance(x, Constant) else values[x]

    def at_fixed_place(x: Value) -> Any:
        if not isinstance(x, int) or x in fixed:
            return read(x)
        if x not in copies:
            copies[x] = values[x].clone()
            calls.append(Call(Tensor.copy_, (Constant(copies[x]), x), ()))
        return copies[x]

    def end_tape() -> None:
        nonlocal is_recording
        if is_recording:
            is_recording = False
            calls.append(Call(_Tape(), (Constant(batch), Argument(0)), ()))

    try:
        for (run, inputs, outputs), kind, _ in traced:
            if kind == "kernel" and not is_recording:
                is_recording = True
                tape_ops.begin()
            if kind == "kernel" or (kind == "view" and not fixed.isdisjoint(inputs)):
                made = run(*map(at_fixed_place, inputs))
                fixed.update(outputs)
            else:
                end_tape()
                made = run(*map(read, inputs))
                given = tuple(Constant(values[x]) if x in fixed else x for x in inputs)
                calls.append(Call(run, given, outputs))
                if kind == "in place":
                    copies.clear()
            values.update(zip(outputs, made if len(outputs) > 1 else [made], strict=True))
    finally:
        end_tape()
    returned = Constant(values[result]) if result in fixed else result
    return generate(calls, [Argument(0)], returned), read(result)
