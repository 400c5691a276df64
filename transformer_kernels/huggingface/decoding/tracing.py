"""Traces one step of a model: its own code around the layers, and each layer's plan.

The cache gives its length as a tensor, as a static one does, so what is worked out from it is
part of the trace. Code that reads a value, or the length of a mask, could take another path in a
later step, and is refused.
"""

import functools
from collections.abc import Container
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...backends import torch_private
from ...engine.capture.dummy import name_of, words
from ...engine.capture.recorder import leaves_of
from ...engine.ir import steps
from ...engine.ir.plan import Value
from ...engine.passes.decoding import Project, Unsuited
from ...engine.plain import own_class
from ...engine.redirect import OwnMode
from ...engine.runtime.current import current
from ...engine.runtime.trace import Trace, Traced, tensors_in
from ...engine.state import options_of
from ...engine.structure import is_pretrained
from ...functional import autocast, decode
from ..analysis import ModelPlan
from ..calls import ModelCall
from ..method_copies import copies_for

_SIZES = words("shape size numel __len__")
_FACTS = _SIZES | words("""dim ndim dtype device is_floating_point is_nested is_cpu is_cuda is_meta
requires_grad layout is_contiguous""")
_SIZED_BY_NUMBERS = words(
    "ones zeros empty full arange new_ones new_zeros new_empty new_full narrow"
)
_AUGMENTED = words("__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __iand__ __ior__ __setitem__")


class _OwnCode(OwnMode):
    keeps_calls = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, kwargs, name = self._trace, kwargs or {}, name_of(function)
        operands = (*args, *kwargs.values())
        if name in _FACTS:
            if name in _SIZES and (stale := trace.stale_among(args[:1])):
                raise Unsuited(f"its own code reads the size of {stale}")
            return function(*args, **kwargs)
        if function is F.linear and not kwargs and _is_few_rows(*args):
            layers = (*args[1:], *[None] * (7 - len(args)))
            return trace.run_step(Project(), (args[0], None, None, *layers, None, None, None))[0]
        result, tensors = function(*args, **kwargs), tensors_in([*operands])
        if not (tensors or isinstance(result, Tensor)):  # a switch, as in `torch.no_grad`
            return result
        if tensors and autocast.is_on(tensors[0]):
            raise Unsuited("its own code turns autocast on")
        writes = name in _AUGMENTED or name[-1] == "_" != name[-2]
        writes = writes or "out" in kwargs or bool(kwargs.get("inplace"))
        if not (writes or all(isinstance(x, Tensor) for x in leaves_of(result))):
            raise Unsuited(f"its own code reads a tensor's value, in {name.strip('_')}")
        if tensors_in([*kwargs.values()]):
            run, given = steps.Torch(function, tuple(kwargs)), operands
        else:
            run, given = functools.partial(function, **kwargs), args  # type: ignore[assignment]
        trace.add(run, given, result, "in place" if writes else "other")
        if _has_varying_size(name, args):
            trace.mark_stale(result, "the cache's length")
        return result


def _is_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return x.is_cpu and weight.dim() == 2 and x.dtype == weight.dtype and decode.fuses_products(x)


def _has_varying_size(name: str, args: Any) -> bool:
    """Whether a tensor stands where a size does."""
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return bool(tensors_in([x for x in parts if isinstance(x, slice)]))
    is_method = name.startswith(("new_", "narrow"))
    return name in _SIZED_BY_NUMBERS and bool(tensors_in(args[is_method:]))


class _TracedCall(ModelCall):
    def __init__(self, model: Any, trace: Trace) -> None:
        super().__init__(model, ModelPlan(), None, {}, options_of(model))
        self.trace = trace

    def run(
        self, module: Any, read: Any, own_code: Any, args: Any, kwargs: Any, prepare: Any = None
    ) -> Any:
        if id(module) not in self.trace.layers:  # a head is traced as the model's own code is
            return own_code(module, *args, **kwargs)
        return super().run(module, read, own_code, args, kwargs)

    def run_plan(self, module: Any, bound: Any, leaves: list[Any]) -> Any:
        return self.trace.run_layer(bound.plan, leaves, bound.binding.members())

    def run_own_code(self, module: Any, own_code: Any, args: Any, kwargs: Any) -> Any:
        raise Unsuited(f"a {type(module).__name__} has no plan for a step of generation")


def trace_step(
    model: Any, layers: Container[int], inputs: dict[str, Any], renewed: list[Tensor]
) -> tuple[list[Traced], Value, Tensor]:
    """The calls, which value of theirs is the logits, and this step's logits.

    `renewed` are the inputs that the loop changes in place for each step.
    """
    trace = Trace(layers)
    for name, given in inputs.items():
        for x in leaves_of(given):
            if isinstance(x, Tensor) and all(x is not y for y in renewed):
                trace.mark_stale(x, name)
    for body in filter(is_pretrained, model.modules()):
        for method in copies_for(own_class(body)).values():
            method.refresh()
    outer = current.call
    try:
        current.call = _TracedCall(model, trace)
        with torch_private.BelowAutograd(), _OwnCode(trace):
            logits = model(**inputs, return_dict=True).logits
    finally:
        current.call = outer
    return *trace.calls_for(logits), logits
