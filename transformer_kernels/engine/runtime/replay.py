"""Runs a stretch of kernels from a recording, once the same layout of its inputs keeps coming.

All the layers that share a plan share its recordings, and only fill in their own addresses.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...backends.extension import direct
from ...backends.torch_private import (
    dispatch_mode_count,
    function_mode_count,
    function_modes,
    is_profiling,
)
from ...functional import routing
from ..ir.plan import Call
from .program import Program, generate
from .recording import record

# A recording takes about as long as this many replays save.
CALLS_BEFORE_RECORDING = 32
_MAX_LAYOUTS = 512


def _gpu_settings() -> tuple[Any, ...]:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision, matmul.allow_fp16_accumulation, torch.cuda.current_device()


class Replay:
    """Only for use below autograd. The calls may look at nothing but their inputs' layouts."""

    def __init__(
        self, calls: Sequence[Call], parameters: Sequence[Any], result: Any, device: torch.device
    ) -> None:
        self._program, self._device = generate(calls, parameters, result), device
        self._kind = device.type
        self._known: dict[Any, Program | int] = {}  # a recording, or how often it was wanted

    def __call__(self, *inputs: Any) -> Any:
        # Whoever watches must see each op go through torch's dispatcher, and so must "native".
        if (
            torch.compiler.is_compiling()
            or dispatch_mode_count()
            or (function_mode_count() and function_modes())
            or is_profiling()
            or routing.current_mode() != "auto"
            or (layout := direct.layout_of(*inputs)) is None
        ):
            return self._program(*inputs)
        kind = self._kind
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = layout, autocast, kind == "cuda" and _gpu_settings()
        known = self._known.get(key, 0)
        if not isinstance(known, int):
            return known(*inputs)
        if len(self._known) >= _MAX_LAYOUTS:
            self._known.clear()
        if known < CALLS_BEFORE_RECORDING:
            self._known[key] = known + 1
            return self._program(*inputs)
        result, recorded = record(self._program, inputs, self._device)
        self._known[key] = recorded or self._program
        return result
