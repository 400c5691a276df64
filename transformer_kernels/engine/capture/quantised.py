"""Records a quantised projection as `F.linear`, of a weight that a step unpacks."""

import functools
import zlib
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.torch_private import WithoutFunctionModes
from ..ir import steps
from ..ir.plan import Member, Plan, Step
from ..quantised import Projection
from .dummy import Unfit, overlapping_noise

_PRODUCTS = (steps.Linear, steps.Qkv, steps.FeedForward)


def _values_for(path: str, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """The same in each run, and others for each weight."""
    with WithoutFunctionModes():
        generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
        return overlapping_noise(shape, dtype, generator)


def forward(
    projection: Projection, recorder: Any, path: str, module: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Both libraries return the input's dtype, even under autocast.

    Our products sum in float32, so an input is not widened to that first.
    """
    (x,) = *args, *kwargs.values()
    dtype = projection.compute_dtype
    narrow = x if dtype in (None, torch.float32) else x.to(dtype)
    shape = projection.units, projection.features
    weight = _values_for(f"{path}.weight", shape, narrow.dtype)
    if recorder is not None:
        recorder.report("unpack", (module.weight,), {}, weight)
    return F.linear(narrow, weight, module.bias).to(x.dtype)


def stand_in(projection: Projection) -> Any:
    def run(recorder: Any, path: str, *args: Any, **kwargs: Any) -> Tensor:
        module = recorder.dummy.get_submodule(path)
        return forward(projection, recorder, path, module, *args, **kwargs)

    return run


def check_uses(plan: Plan, paths: Container[str]) -> None:
    """Only our products take what is unpacked, and any other use would meet the bare codes."""
    unpacked: dict[Any, Any] = {x.outputs.out: x.inputs.weight for x in plan.steps_of(steps.Unpack)}
    for op, inputs, _ in plan.steps:
        for x in inputs:
            if not isinstance(op, _PRODUCTS if x in unpacked else steps.Unpack):
                source = unpacked.get(x, x)
                path, _, name = source.path.rpartition(".") if type(source) is Member else [""] * 3
                if name == "weight" and path in paths:
                    raise Unfit("its quantised weight is used outside a product of ours", path, "")


def for_dummy(step: Step) -> Step:
    """An `Unpack` becomes a step that gives the values with which the stand-in computes."""
    if not isinstance(op := step.op, steps.Unpack):
        return step
    given = step.inputs.weight.path, (op.units, op.features), torch.float64
    return Step(steps.Torch(functools.partial(_values_for, *given)), (), step.outputs)
