"""Keeps the torch calls of a library's own code, while a step is traced.

The cache gives its length as a tensor, as a static one does, so what is worked out from it is part
of the trace. So is a size that grows. A branch on a value becomes a guard, which each step tests.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import torch_private
from ...engine.capture.dummy import current_place, draws_random_numbers
from ...engine.functions import FACTS, SIZES, name_of, words
from ...engine.ir import steps
from ...engine.ir.plan import Step
from ...engine.passes.decoding import NeedsRealMasks, Project, Unsuited
from ...engine.quantised import is_int8, unpack
from ...engine.redirect import OwnMode
from ...engine.runtime.child_log import Diverged
from ...engine.runtime.operands import tensors_in, writes
from ...engine.runtime.trace import Trace
from ...functional import autocast, decode

_SIZED_BY_NUMBERS = words(
    "ones zeros empty full arange new_ones new_zeros new_empty new_full narrow"
)
_SIZED_BY_VALUES = words("nonzero argwhere masked_select unique unique_consecutive bincount")
_LENGTHENING = words("arange pad cat")
_CHOICES = words("topk argmax sort argsort")
_draws_random_numbers = functools.cache(draws_random_numbers)
_CHANGING = "a tensor whose shape changes from step to step"


def _refusal(deed: str, kind: type = Unsuited) -> Unsuited:
    return kind(f"its own code {deed} ({current_place()})")


def _check_branch(expected: bool, place: str, x: Tensor) -> None:
    if bool(x) != expected:
        raise Diverged(f"its own code keeps taking other branches ({place})")


def _size_as_tensor(axis: int, x: Tensor) -> Tensor:
    return torch.tensor(x.shape[axis], device="cpu")


class OwnCode(OwnMode):
    """A layer's branches are on its tokens, and would differ in each step, so it may have none."""

    keeps_calls = True

    def __init__(self, trace: Trace, is_layer: bool) -> None:
        super().__init__()
        self._trace, self._is_layer = trace, is_layer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, kwargs, name = self._trace, kwargs or {}, name_of(function)
        operands = (*args, *kwargs.values())
        if name in FACTS:
            if name in SIZES and (stale := trace.stale_among(args[:1])):
                raise _refusal(f"reads the size of {stale}", NeedsRealMasks)
            if name in SIZES and trace.varies(args[0]):
                return self._size(name, *operands)
            return function(*args, **kwargs)
        if name == "requires_grad_" and trace.has_made(args[0]):  # no step has gradients
            return args[0]
        tensors = tensors_in(operands)
        varies = trace.has_real_masks and any(trace.varies(x) or _is_count(x) for x in tensors)
        if function is F.linear and not (kwargs or varies) and _is_few_rows(*args):
            weight: Any = unpack(args[1]) if is_int8(args[1]) else args[1]
            product = Step(Project(), (args[0], None, None, weight, *args[2:]), ())
            return trace.run_call(product.op, *product.inputs)[0]
        if name == "__bool__" and not self._is_layer:
            check = functools.partial(_check_branch, taken := function(*args), current_place())
            trace.add_guard(check, args, f"its own code branches on a tensor ({current_place()})")
            return taken
        return self._kept(function, name, args, kwargs, tensors, varies)

    def _kept(
        self, function: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor], varies: bool
    ) -> Any:
        trace, is_in_place = self._trace, writes(name, kwargs)
        # These are refused before they happen, or the model's own step would do them again.
        if is_in_place and not all(map(trace.may_write, tensors_in([kwargs.get("out", args[:1])]))):
            raise _refusal("writes to a tensor that outlives the step")
        if _draws_random_numbers(name) and kwargs.get("training", True) and kwargs.get("p") != 0:
            raise _refusal(f"draws random numbers in {name}")
        result = function(*args, **kwargs)
        if not (tensors or isinstance(result, Tensor)):  # a switch, as in `torch.no_grad`
            return result
        if tensors and autocast.is_on(tensors[0]):
            raise _refusal("turns autocast on")
        is_plain = is_in_place or isinstance(result, Tensor)
        if not (is_plain or all(isinstance(x, Tensor) for x in torch_private.tree_leaves(result))):
            raise _refusal(f"reads a tensor's value, in {name.strip('_')}")
        if torch_private.under_transform():
            raise _refusal("uses vmap")
        if kwargs and tensors_in(kwargs.values()):
            function, args = steps.Torch(function, tuple(kwargs)), (*args, *kwargs.values())
        elif kwargs:
            function = functools.partial(function, **kwargs)
        trace.add(function, args, result, "in place" if is_in_place else "other")
        trace.makes_choices |= name in _CHOICES
        is_counted = not trace.has_real_masks and _is_sized_by_a_tensor(name, args, tensors)
        if is_counted or _is_sized_by_values(name, args, tensors):
            for x in tensors_in([result]):
                trace.mark_stale(x, _CHANGING)
        elif varies and not is_in_place:
            for x in tensors_in([result]):
                if name in _LENGTHENING and x.dim() and x.shape[-1] > min(trace.lengths):
                    trace.lengths.add(x.shape[-1])
                trace.may_vary(x)
        return result

    def _size(self, name: str, x: Tensor, axis: int | None = None) -> Any:
        """Along an axis that grows it is a tensor."""
        sizes: list[Any] = [*x.shape]
        for at in self._trace.growing_axes(x):
            measure = functools.partial(_size_as_tensor, at)
            sizes[at] = measure(x)
            self._trace.add(measure, (x,), sizes[at], "other")
        if name == "numel":
            with self:
                return math.prod(sizes)
        if name == "__len__" and isinstance(sizes[axis := 0], Tensor):
            raise _refusal(f"reads the size of {_CHANGING}")
        return tuple(sizes) if axis is None else sizes[axis]


def _is_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_ours = is_int8(weight) or (x.is_cpu and weight.dim() == 2 and x.dtype == weight.dtype)
    return is_ours and decode.fuses_products(x)


def _is_count(x: Tensor) -> bool:
    return x.dim() == 0 and not x.is_floating_point()


def _is_sized_by_values(name: str, args: Any, tensors: list[Tensor]) -> bool:
    if name == "__getitem__":
        return any(x.dtype == torch.bool for x in tensors[1:])
    return name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1)


def _is_sized_by_a_tensor(name: str, args: Any, tensors: list[Tensor]) -> bool:
    if name == "__getitem__" and tensors[1:]:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return bool(tensors_in(x for x in parts if isinstance(x, slice)))
    return name in _SIZED_BY_NUMBERS and len(tensors) > name.startswith(("new_", "narrow"))
