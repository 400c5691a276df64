"""Hands a call of one of `tk.nn`'s layers to the engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.capture.torch_layers import read, write
from ..engine.redirect import is_observed
from ..engine.runtime.binding import run_traceable, traceable_program
from ..engine.runtime.entry import ALONE, Prepare, plans_of, trace_layer
from ..engine.runtime.signature import signature_of


def _kind_of_call(x: Tensor, given: Sequence[Any]) -> tuple[Any, ...]:
    """A written plan takes masks of any shape, so only their dtypes tell its calls apart."""
    return x, *[getattr(y, "dtype", None) for y in given]


def run(
    layer: nn.Module, x: Tensor, given: Sequence[Any] = (), prepare: Prepare | None = None
) -> Tensor | None:
    """`given` are the call's other arguments. None if the layer has no plan."""

    def on_functional(layer: nn.Module, *_: Any) -> Tensor | None:
        """For an export, a transform or a mode, which cannot follow straight calls of kernels."""
        plan = None if torch.compiler.is_dynamo_compiling() else write(layer, x.dtype)
        if plan is None:
            return None
        arguments = [x] if prepare is None else prepare(tuple(dict(plan.called)))
        return run_traceable(traceable_program(plan, len(arguments)), layer, arguments)

    enter = trace_layer if torch.compiler.is_dynamo_compiling() else ALONE.run
    return enter(layer, read, on_functional, _kind_of_call(x, given), {}, prepare)


def is_whole(layer: nn.Module, x: Tensor, given: Sequence[Any]) -> bool:
    """Whether such a call would run a plan that calls none of the layer's children."""
    signature = signature_of(_kind_of_call(x, given), {}, [], None)
    plans = plans_of(layer)
    bound = signature and plans.is_block and not is_observed() and plans.get(layer, read, signature)
    return bool(bound and not bound.refusal and not bound.called)
