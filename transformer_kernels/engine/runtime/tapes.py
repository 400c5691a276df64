"""Makes a traced step cheap to repeat.

On a CPU each run of kernels goes on a tape, which is one call: csrc/bindings/tape.h. On a GPU each
layer is a replay.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.extension import tape_ops
from ...backends.torch_private import entry_of
from ..ir.plan import Argument, Call, Constant, Value
from .program import Program, generate
from .replay import Replay, as_one
from .signature import BY_VALUE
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
        for (run, inputs, outputs), kind, *_ in traced:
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


@functools.lru_cache(maxsize=256)
def _replay_of(shape: tuple[Any, ...], outputs: tuple[int, ...], device: torch.device) -> Replay:
    """One for all the layers, and all the calls of `generate`, whose calls have this shape."""
    calls = [
        Call(run, tuple(Constant(*x) if type(x) is tuple else x for x in inputs), results)
        for run, inputs, results in shape
    ]
    return as_one(calls, outputs, device).run


def _as_replay(calls: Sequence[Call], read_later: set[Value], device: torch.device) -> Call:
    """Weights and buffers become its arguments, and its own values are numbered from 0."""
    given: list[Value] = []
    names: dict[Value, Any] = {None: None}

    def renamed(x: Value) -> Any:
        if isinstance(x, Constant) and not isinstance(x.value, Tensor):
            # An index or a list of sizes cannot be hashed, and so counts by its identity.
            return (x.value,) if type(x.value) in BY_VALUE | {int} else x
        if x not in names:
            names[x] = Argument(len(given))
            given.append(x)
        return names[x]

    shape = []
    for run, inputs, results in calls:
        inputs = tuple(map(renamed, inputs))
        names |= zip(results, itertools.count(len(names)))
        shape.append((run, inputs, tuple(map(names.get, results))))
    outputs = tuple(x for call in calls for x in call.outputs if x in read_later)
    return Call(_replay_of(tuple(shape), tuple(map(renamed, outputs)), device), (*given,), outputs)


def in_replays(traced: Sequence[Traced], result: Value, device: torch.device) -> Program:
    """The program's one argument is not read."""
    runs = itertools.groupby(traced, lambda x: x.kind in ("kernel", "view") and x.layer)
    calls: list[Call] = []
    read_later = {result}
    for is_layer, run in reversed([(key, [x.call for x in run]) for key, run in runs]):
        calls += [_as_replay(run, read_later, device)] if is_layer and run[1:] else reversed(run)
        read_later.update(x for call in run for x in call.inputs)
    return generate(calls[::-1], [Argument(0)], result)
