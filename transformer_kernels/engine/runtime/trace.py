"""Runs one step of generation, and keeps its calls so that later steps can repeat them.

A tensor that no call of the trace has made is a constant: a weight, or a buffer whose values the
loop changes in place. Shapes stay as they are, unless they are marked as varying.
"""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...backends import arguments
from ...backends.checks import KERNEL_DTYPES
from ...functional import decode, moe, quantised, routing
from ...reference.quantised import Quantised
from ..ir import cache_steps, steps
from ..ir.children import CallChild
from ..ir.plan import Argument, Builder, Call, Constant, Member, Plan, Value
from ..kernels.site import BARE, Setting, bare
from ..passes import decoding
from ..passes.decoding import AttendCached, LookUp, MixExperts, Project, Unsuited
from ..plain import is_dense
from .child_log import Diverged
from .current import current
from .lowering import general_program, kernel_calls
from .operands import CONTAINERS, items_of, tensors_in
from .program import Program, generate
from .signature import BY_VALUE

# A kernel can go on a CPU's tape. A view's results share its only tensor's memory.
Kind = Literal["kernel", "view", "in place", "other"]
_KERNELS: dict[type, tuple[Any, Callable[..., Any]]] = {
    Project: (arguments.DecodeLinear, bare("decode_linear")),
    AttendCached: (arguments.DecodeAttention, bare("decode_attention")),
}
_QUANTISED_LINEAR = bare("quantised_linear")
_LOOK_UPS = (steps.Collect, steps.Unpack, cache_steps.CacheLength, LookUp)
_NO_KERNELS = "its kernels cannot run on this device, or in this dtype"


class Traced(NamedTuple):
    call: Call
    kind: Kind
    stale: str | None  # an argument of the model that it reads, which later steps would not renew
    layer: int  # counted from 1. Outside the layers it is 0.


class Trace:
    """`layers` has the ids of the modules in the model's layers, and `library` of those among them
    that run only a library's code. It may write to `states`, though they outlive the step.
    """

    def __init__(
        self,
        layers: Container[int],
        library: Container[int],
        states: Sequence[Tensor],
        has_real_masks: bool,
        place: Callable[[], str],
    ) -> None:
        self.layers, self.library, self.has_real_masks = layers, library, has_real_masks
        self._states = {x.untyped_storage().data_ptr() for x in states}
        self._place = place  # gives the file and line of the model's code that is running
        self.called: str | None = None  # the first child of a user's that a layer calls, and why
        self.guarded: str | None = None  # the first thing that each step has to test on the host
        self.kernel_rows: set[tuple[int, ...]] = set()  # the first two sizes of their inputs
        self.runs_own_layers = False  # their code, unlike a plan, may mix the sequences
        self.makes_choices = False  # as a router does, which a rounding can turn
        self.lengths: set[int] = set()  # the sizes that may be others in the next step
        self._varying: dict[int, Tensor] = {}
        # As `run_layer` was given them for the running layer.
        self._guards: dict[str, Callable[[], Any]] = {}
        self._run_child: Any = None
        self._traced: list[Traced] = []
        self._layer, self._layer_numbers = 0, itertools.count(1)
        self._new_values = Builder().new_values
        # By a tensor's id. Each entry holds its tensor, so that no other can get that id.
        self._made: dict[int, tuple[Tensor, int]] = {}
        self._stale: dict[int, tuple[Tensor, str]] = {}
        # The tail of the layer that made a tensor, with the tail's operands.
        self._tails: dict[int, tuple[decoding.Tail, Sequence[Any]]] = {}

    def has_made(self, x: Tensor) -> bool:
        return id(x) in self._made

    def may_write(self, x: Tensor) -> bool:
        return self.has_made(x) or x.untyped_storage().data_ptr() in self._states

    def add_guard(self, check: Callable[..., None], args: Sequence[Any], reason: str) -> None:
        self.add(check, args, None, "in place")
        self.guarded = self.guarded or reason

    def varies(self, x: Tensor) -> bool:
        return id(x) in self._varying

    def may_vary(self, x: Tensor, is_likely: bool = False) -> None:
        """Each step tests the shape: here, or if it is likely to vary, where that matters."""
        if is_likely or not self.lengths.isdisjoint(x.shape):
            self._varying[id(x)] = x
        elif x.dim():
            self.fix_shape(x)

    def fix_shape(self, x: Tensor) -> None:
        self._varying.pop(id(x), None)
        self.add_guard(_check_sizes, (x, [*enumerate(x.shape)]), "its shapes may change")

    def growing_axes(self, x: Tensor) -> list[int]:
        """Each step tests the others."""
        fixed = [(at, size) for at, size in enumerate(x.shape) if size not in self.lengths]
        self.add_guard(_check_sizes, (x, fixed), "its shapes change")
        return [at for at, size in enumerate(x.shape) if size in self.lengths]

    def mark_stale(self, x: Tensor, name: str) -> None:
        self._stale[id(x)] = x, name

    def stale_among(self, tensors: Sequence[Tensor]) -> str | None:
        return next((self._stale[id(x)][1] for x in tensors if id(x) in self._stale), None)

    def _value_of(self, x: Any) -> Value:
        if isinstance(x, Tensor):
            # An alias keeps the memory, even if the model's weight is given other memory.
            return self._made[id(x)][1] if id(x) in self._made else Constant(x.detach())
        if type(x) is Quantised or not (isinstance(x, CONTAINERS) and tensors_in([x])):
            return None if x is None else Constant(x)
        inputs, outputs = tuple(map(self._value_of, items_of(x))), self._new_values(1)
        self._traced.append(
            Traced(Call(steps.Collect(type(x)), inputs, outputs), "other", None, self._layer)
        )
        return outputs[0]

    def add(self, run: Callable[..., Any], args: Sequence[Any], result: Any, kind: Kind) -> None:
        """Notes a call that has been made. One of the kind "other" may turn out to be a view."""
        tensors, is_tuple = tensors_in(args), isinstance(result, (tuple, list))
        results = result if is_tuple else [result]
        if stale := self._stale and self.stale_among(tensors):
            for x in tensors_in([*results, *tensors[: kind == "in place"]]):
                self.mark_stale(x, stale)
            stale = f"{stale} ({self._place()})"
        if kind == "other" and len(tensors) == 1:
            storage = tensors[0].untyped_storage()
            if all(x.untyped_storage() is storage for x in results):
                if result is tensors[0] or not self.has_made(tensors[0]):
                    return
                kind = "view"
        call = Call(run, tuple(map(self._value_of, args)), self._new_values(len(results)))
        if is_tuple and len(results) == 1:
            call = call._replace(run=lambda *given: run(*given)[0])
        self._traced.append(Traced(call, kind, stale or None, self._layer))
        if kind == "in place":
            self._tails.clear()
        for x, at in zip(results, call.outputs, strict=True):
            if isinstance(x, Tensor) and not (kind == "in place" and self.has_made(x)):
                self._made[id(x)] = x, at

    def run_call(self, run: Any, *args: Any) -> Any:
        """Makes one call of a layer's program, and notes it."""
        if isinstance(run, CallChild):
            is_librarys = id(args[0]) in self.library
            return (self._run_child if is_librarys else self._leave_out)(run, *args)
        if isinstance(run, MixExperts):
            return self._mix(run.experts, *args)
        is_kernel = run in (BARE.add_norm, BARE.moe) or type(run) in _KERNELS
        if type(run) in _KERNELS:
            (named, run), options = _KERNELS[type(run)], vars(run)
            args = call = named(*args, **options, starts_early=decode.may_start_early(args[0]))
            if Quantised in map(type, call):
                run, args = _QUANTISED_LINEAR, (call := quantised.with_scales(call))
            if decode.route_of(call) != "native":
                raise Unsuited(_NO_KERNELS)
            # A kernel that starts early must not read a weight that this very step computes.
            if call.starts_early and self._makes_weights(call):
                args = call._replace(starts_early=False)
        if is_kernel:
            self.kernel_rows.add(args[0].shape[:2])
        result = run(*args)
        if not isinstance(run, _LOOK_UPS) and tensors_in([result]):
            self.add(run, args, result, "kernel" if is_kernel else "other")
        return result

    def _mix(self, op: steps.Experts, *operands: Any) -> Tensor:
        self.makes_choices = True
        call = arguments.Moe._make([*operands, *op.op_options, False])
        if op.transposed:
            w_in, w_out = (
                self.run_call(Tensor.transpose, x, 1, 2) for x in (call.w_in, call.w_out)
            )
            call = call._replace(w_in=w_in, w_out=w_out)
        if moe.route_of(call) != "native":
            return self.run_call(op, *operands)
        return self.run_call(BARE.moe, *call)[0]

    def _makes_weights(self, call: Any) -> bool:
        return any(self.has_made(x) for k, x in call._asdict().items() if k[:2] in ("w_", "b_"))

    def _leave_out(self, op: CallChild, child: Any, x: Tensor, *others: Any) -> Any:
        """Notes a child's call without making it, since the trace may yet be refused."""
        for y in (x, *others):
            is_tokens = isinstance(y, Tensor) and self.has_made(y) and y.shape[:2] == x.shape[:2]
            if op.expected is None or not (is_tokens or type(y) in BY_VALUE or type(y) is int):
                raise Unsuited(f"its plan gives more than tokens to {op.path}")
        assert op.expected is not None
        out = x.new_zeros(*x.shape[:-1], op.expected.width, dtype=op.expected.dtype)
        rest = [x.new_zeros(()) if is_there else None for is_there in op.expected.others or ()]
        result = (out, *rest) if rest else out
        self.add(
            functools.partial(_call_child, op, child, self._layer), (x, *others), result, "in place"
        )
        self.add(self._guards[op.path](), (), None, "in place")
        return result

    def run_layer(
        self,
        plan: Plan,
        leaves: Sequence[Any],
        members: dict[Member, Any],
        guards: dict[str, Callable[[], Any]],
        run_child: Callable[..., Any],
    ) -> Any:
        """`guards` make the test that follows a user's child. `run_child` runs a library's."""
        x = leaves[0]
        if x.dim() != 3 or x.shape[1] != 1:
            raise Unsuited("its layers get more than one token of each sequence")
        if x.dtype not in KERNEL_DTYPES:
            raise Unsuited(_NO_KERNELS)
        for op, (child, *_), _ in plan.steps_of(CallChild):
            if id(members[child]) not in self.library and not self.called:
                self.called = f"its plan calls {op.path}, which {dict(plan.called)[op.path]}"
        dtypes = {y.dtype for y in members.values() if is_dense(y) and y.dim() == 2}
        dtypes |= {step.op.dtype for step in plan.steps_of(CallChild)}
        # The last layer's tail has run already. It is dropped if only this layer read its result.
        tail, operands = self._tails.get(id(x), ((), ()))
        fuses_products = dtypes <= {x.dtype} and decode.fuses_products(x)
        plan, tail, biases = decoding.for_decoding(plan, fuses_products, x.is_cpu, tail)
        members = members | {decoding.tail_operand(at): y for at, y in enumerate(operands)}
        if biases is not None:
            _check_biases(biases, leaves, members)
        members = {key: members[key] for key in plan.members}
        program = _program_for(plan, leaves, members)
        outer = self._layer, self._guards, self._run_child
        self._layer, self._guards, self._run_child = next(self._layer_numbers), guards, run_child
        result, hidden, *operands = program(self, *leaves, *members.values())
        self._layer, self._guards, self._run_child = outer
        if tail:
            self._tails[id(hidden)] = tail, operands
        return result

    def calls_for(self, result: Tensor) -> tuple[list[Traced], Value]:
        """In their order, less those that nothing needs."""
        needed, kept = {value := self._value_of(result)}, []
        for traced in reversed(self._traced):
            if traced.kind == "in place" or not needed.isdisjoint(traced.call.outputs):
                needed.update(traced.call.inputs)
                kept.append(traced)
        if stale := next((x.stale for x in reversed(kept) if x.stale), None):
            raise Unsuited(f"its own code computes with {stale}")
        return kept[::-1], value


def _check_sizes(x: Tensor, sizes: Sequence[tuple[int, int]]) -> None:
    if any(x.shape[at] != size for at, size in sizes):
        raise Diverged("the shapes of its tensors keep changing")


def _program_for(plan: Plan, leaves: Sequence[Any], members: dict[Member, Any]) -> Program:
    """It takes a trace first, which makes each of its calls."""
    x, mode = leaves[0], routing.current_mode()
    setting = Setting(x.device, None, mode, False, False, len(x), 1, "dense")
    dtypes = tuple(getattr(y, "dtype", None) for y in (*leaves, *members.values()))
    if (key := (setting, dtypes, routing.CPU_ROUTES)) not in plan.programs:
        trace, given = Argument(-1), {Argument(at): y for at, y in enumerate(leaves)} | members
        calls = [
            Call(Trace.run_call, (trace, Constant(run), *inputs), outputs)
            for run, inputs, outputs in kernel_calls(plan, setting, given)
        ]
        plan.programs[key] = generate(calls, [trace, *given], plan.result)
    return plan.programs[key]


def _check_biases(biases: Plan, leaves: Sequence[Any], members: dict[Member, Any]) -> None:
    """A bias is made for all of the cache's slots, so later slots must not change a key's."""
    names = [*members, decoding.KEY_COUNT]
    program = general_program(biases, len(leaves), names)
    few, more = (program(*leaves, *members.values(), count) for count in (2, 3))
    if not all(torch.equal(x[..., :2], y[..., :2]) for x, y in zip(few, more, strict=True)):
        raise Unsuited("its position bias depends on the count of keys")


def _call_child(op: CallChild, child: Any, layer: int, *args: Any) -> Any:
    """The child gets copies, which it may keep.

    What is written to them reaches the layer, also if a later child of that layer writes it.
    """
    log = current.child_log
    lent = log.lent[1] if log.lent[0] == layer else {}
    log.lent = layer, lent
    lent |= {id(x): (x, x.clone()) for x in tensors_in(args) if id(x) not in lent}
    copies = [lent[id(x)][1] if isinstance(x, Tensor) else x for x in args]
    result = op(functools.partial(log.call, child), *copies)
    for x, edited in lent.values():
        x.copy_(edited)
    return result
