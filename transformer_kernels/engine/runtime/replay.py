"""Runs a stretch of kernels from a recording, once the same layout of its inputs keeps coming.

All the layers that share a plan share its recordings, and only fill in their own addresses.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ...backends.extension import direct
from ...backends.torch_private import (
    cuda_settings,
    dispatch_mode_count,
    function_mode_count,
    function_modes,
    is_profiled,
)
from ...functional import routing
from ..ir.plan import Call, Constant
from .program import Program, generate, in_tuple
from .recording import record

# A recording costs many calls, so a layout that comes only a few times must not cause one.
CALLS_BEFORE_RECORDING = 32
_MAX_LAYOUTS = 2048

# By a replay's number and its inputs: a recording, or how often one was wanted.
_known: dict[Any, Program | int] = {}
_numbers = itertools.count()
forget = _known.clear


class Replay:
    """Only for use below autograd. The calls may look at nothing but their inputs' layouts."""

    def __init__(
        self, calls: Sequence[Call], parameters: Sequence[Any], result: Any, device: torch.device
    ) -> None:
        self._program, self._device = generate(calls, parameters, result), device
        self._number, self._kind = next(_numbers), device.type

    def __call__(self, *inputs: Any) -> Any:
        # Whoever watches must see each op go through torch's dispatcher, and so must "native".
        if (
            torch.compiler.is_compiling()
            or dispatch_mode_count()
            or (function_mode_count() and function_modes())
            or is_profiled()
            or routing.current_mode() != "auto"
            or (layout := direct.layout_of(*inputs)) is None
        ):
            return self._program(*inputs)
        kind = self._kind
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key: Any = self._number, layout, autocast
        if kind == "cuda":
            device, *settings = cuda_settings()
            if device != self._device.index:  # Triton launches on the current device
                with torch.cuda.device(self._device):
                    return self(*inputs)
            key += tuple(settings)
        known = _known.get(key, 0)
        if not isinstance(known, int):
            return known(*inputs)
        if len(_known) >= _MAX_LAYOUTS:
            _known.clear()
        if known < CALLS_BEFORE_RECORDING:
            _known[key] = known + 1
            return self._program(*inputs)
        result, recorded = record(self._program, inputs, self._device)
        _known[key] = recorded or self._program
        return result


def as_one(calls: Sequence[Call], outputs: tuple[int, ...], device: torch.device) -> Call:
    """The calls as one replay, which gives those of their results that are `outputs`."""
    made = {x for call in calls for x in call.outputs}
    read = dict.fromkeys(x for call in calls for x in call.inputs if x not in made)
    inputs = tuple(x for x in read if x is not None and type(x) is not Constant)
    result = outputs[0] if len(outputs) == 1 else in_tuple(outputs)
    return Call(Replay(calls, inputs, result, device), inputs, outputs)
