"""Runs one step of generation, and keeps its calls so that later steps can repeat them.

A tensor that no call of the trace has made is a constant: a weight, or a buffer whose values the
loop changes in place. All shapes stay as they are.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...backends import arguments
from ...functional import decode, routing
from ..ir import steps
from ..ir.plan import Argument, Builder, Call, Constant, Member, Named, Plan, Value
from ..kernels.choice import kernel_for
from ..kernels.site import BARE, Setting, Site, bare
from ..passes.decoding import (
    WEIGHTS,
    AttendCached,
    CacheOperands,
    Project,
    Tail,
    Unsuited,
    for_decoding,
)

# A kernel can go on a CPU's tape. A view's results share its only tensor's memory.
Kind = Literal["kernel", "view", "in place", "other"]
_KERNELS: dict[type, tuple[Any, Callable[..., Any]]] = {
    Project: (arguments.DecodeLinear, bare("decode_linear")),
    AttendCached: (arguments.DecodeAttention, bare("decode_attention")),
}
_LOOK_UPS = (steps.Get, steps.Size, steps.Collect, steps.CacheLength, CacheOperands)
_CONTAINERS = (tuple, list, slice)


class Traced(NamedTuple):
    call: Call
    kind: Kind
    stale: str | None  # an argument of the model that it reads, which later steps would not renew


def _items(x: Any) -> Sequence[Any]:
    return (x.start, x.stop, x.step) if isinstance(x, slice) else x


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, _CONTAINERS):
            found += tensors_in(_items(x))
    return found


class Trace:
    def __init__(self, layers: Container[int]) -> None:
        self.layers = layers  # the ids of the modules that have to run from a plan
        self._traced: list[Traced] = []
        self._new_values = Builder().new_values
        # By a tensor's id. Each entry holds its tensor, so that no other can get that id.
        self._made: dict[int, tuple[Tensor, int]] = {}
        self._stale: dict[int, tuple[Tensor, str]] = {}
        self._tails: dict[int, tuple[Tail, Sequence[Any]]] = {}  # of the layer that made it

    def mark_stale(self, x: Tensor, name: str) -> None:
        self._stale[id(x)] = x, name

    def stale_among(self, tensors: Sequence[Tensor]) -> str | None:
        return next((self._stale[id(x)][1] for x in tensors if id(x) in self._stale), None)

    def _value_of(self, x: Any) -> Value:
        if isinstance(x, Tensor):
            # An alias keeps the memory, even if the model's weight is given other memory.
            return self._made[id(x)][1] if id(x) in self._made else Constant(x.detach())
        if not (isinstance(x, _CONTAINERS) and tensors_in([x])):
            return None if x is None else Constant(x)
        inputs, outputs = tuple(map(self._value_of, _items(x))), self._new_values(1)
        self._traced.append(Traced(Call(steps.Collect(type(x)), inputs, outputs), "other", None))
        return outputs[0]

    def add(self, run: Callable[..., Any], args: Sequence[Any], result: Any, kind: Kind) -> None:
        """Notes a call that has been made. One of the kind "other" may turn out to be a view."""
        tensors, is_tuple = tensors_in(args), isinstance(result, (tuple, list))
        results = result if is_tuple else [result]
        if stale := self._stale and self.stale_among(tensors):
            for x in tensors_in([*results, *tensors[: kind == "in place"]]):
                self.mark_stale(x, stale)
        if kind == "other" and any(result is x for x in tensors):
            return
        if kind == "other" and len(tensors) == 1:
            storage = tensors[0].untyped_storage()
            if all(x.untyped_storage() is storage for x in results):
                if id(tensors[0]) not in self._made:
                    return
                kind = "view"
        call = Call(run, tuple(map(self._value_of, args)), self._new_values(len(results)))
        if is_tuple and len(results) == 1:
            call = call._replace(run=lambda *given: run(*given)[0])
        self._traced.append(Traced(call, kind, stale or None))
        if kind == "in place":
            self._tails.clear()
        else:
            self._made |= {id(x): (x, at) for x, at in zip(results, call.outputs, strict=True)}

    def run_step(self, op: Any, args: Sequence[Any]) -> Any:
        """Runs a step of a plan."""
        if isinstance(op, _LOOK_UPS) and not (isinstance(op, steps.Get) and op.name in ("T", "mT")):
            return op(*args)
        kind: Kind = "other"
        if type(op) in _KERNELS:
            (named, run), lead = _KERNELS[type(op)], args[0]
            early = decode.may_start_early(lead) and not self._makes_weights(op, args)
            args = call = named(*args, **vars(op), starts_early=early)
            if not lead.is_cpu and _is_plain_product(call):
                return self.run_step(steps.Linear(), (lead, call.w_first, call.b_first)), None
            if decode.route_of(call) != "native":
                raise Unsuited("its kernels cannot run on this device, or in this dtype")
            kind = "kernel"
        else:
            kernel = kernel_for(op, _site_of(op, args))
            run, args = kernel.run, (*args, *[None] * kernel.takes_seed, *kernel.constants)
            kind = "kernel" if run is BARE.add_norm else kind
            if kernel.extras:
                run = functools.partial(_without_extras, run)
        result = run(*args)
        if tensors_in([result]):
            self.add(run, args, result, kind)
        return result

    def _makes_weights(self, op: Any, args: Sequence[Any]) -> bool:
        """A kernel that starts early must not read a weight that this very step computes."""
        return isinstance(op, Project) and any(id(x) in self._made for x in args[WEIGHTS])

    def run_layer(self, plan: Plan, leaves: Sequence[Any], members: dict[Member, Any]) -> Any:
        x = leaves[0]
        if x.dim() != 3 or x.shape[1] != 1:
            raise Unsuited("its layers get more than one token of each sequence")
        dtypes = {y.dtype for y in members.values() if isinstance(y, Tensor) and y.dim() == 2}
        # The last layer's tail has run already. It is dropped if only this layer read its result.
        tail, operands = self._tails.get(id(x), ((), ()))
        decoding = for_decoding(plan, dtypes == {x.dtype} and decode.fuses_products(x), tail)
        values: dict[Any, Any] = {None: None}
        values |= {Argument(at): y for at, y in enumerate(leaves)} | members
        values |= {Argument(-1 - at): y for at, y in enumerate(operands)}
        for op, inputs, outputs in decoding.steps:
            args = [y.value if type(y) is Constant else values[y] for y in inputs]
            result = self.run_step(op, args)
            values.update(zip(outputs, result if op.results > 1 else [result], strict=True))
        if decoding.tail:
            operands = [values[y] for y in decoding.tail_operands]
            self._tails[id(values[plan.hidden])] = decoding.tail, operands
        return values[plan.result]

    def calls_for(self, result: Tensor) -> tuple[list[Traced], Value]:
        """In their order, less those that nothing needs."""
        needed, kept = {value := self._value_of(result)}, []
        for traced in reversed(self._traced):
            if traced.kind == "in place" or not needed.isdisjoint(traced.call.outputs):
                if traced.stale:
                    raise Unsuited(f"its own code computes with {traced.stale}")
                needed.update(traced.call.inputs)
                kept.append(traced)
        return kept[::-1], value


def _is_plain_product(call: Any) -> bool:
    if not isinstance(call, arguments.DecodeLinear):
        return False
    return not (call.norm or call.activation) and call.w_second is call.residual is None


def _without_extras(run: Callable[..., Any], *args: Any) -> Any:
    return run(*args)[0]


def _site_of(op: Any, args: Sequence[Any]) -> Any:
    """Only the steps that have a route read it."""
    products = (steps.Linear, steps.Qkv, steps.AddProduct, steps.FeedForward)
    if not isinstance(op, (steps.Norm, steps.Rotary, *products)):
        return None
    x, dtypes = args[0], [y.dtype if isinstance(y, Tensor) else None for y in args]
    mode = routing.current_mode()
    return Site(
        setting=Setting(x.device, None, mode, False, False, x.shape[:-1].numel(), 1, "dense"),
        entries=BARE,
        dtypes=Named(dtypes, op.input_names),
        result_dtype=torch.promote_types(x.dtype, dtypes[1] or x.dtype),
        width=x.shape[-1],
    )
