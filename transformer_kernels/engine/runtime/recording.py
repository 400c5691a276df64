"""Watches one run of a program, and writes the shortest one that does the same to like inputs.

Of our ops only the launches are left, with addresses. Of torch's, views and buffers are made only
where a tensor is needed. It refuses all that it does not know to depend on layouts alone.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import launches, torch_private
from ...backends.extension import NAMESPACE
from ..functions import FACTS, name_of, words
from ..ir.plan import Argument, Call, Constant
from ..redirect import OwnMode
from .operands import tensors_in, writes
from .program import Inline, Program, generate, in_tuple, values_in

_FACTS = FACTS - {"requires_grad"} | words(
    "stride itemsize element_size nbytes get_device data_ptr storage_offset untyped_storage"
)
_ALLOCATIONS = words("empty empty_like empty_strided new_empty new_empty_strided")
# The layouts of their results follow from those of their operands.
_COMPUTATIONS = words("""linear mm addmm addmm_ add add_ mul mul_ sum sum_to_size cat to contiguous
reshape flatten clone copy_ _foreach_copy_ new_zeros zero_ randint dropout gelu silu relu sigmoid
square repeat_interleave gelu_backward silu_backward threshold_backward""")
# Beyond this the host's share is nothing, and one workspace would outgrow the caches.
_LARGEST_WORKSPACE = 8 << 20
_ALIGNMENT = 64


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    value: Any
    base: Any  # the value whose memory it shares
    offset: int  # from the base's first element, in bytes


class _Refused(Exception):
    pass


def _name_of(function: Any) -> str:
    return name_of(function).removesuffix(".default")


def _with_strides(strides: tuple[int, ...], function: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """SDPA's backends lay their results out differently, and any of them may be turned off."""
    out = function(*args, **kwargs)
    return out if out.stride() == strides else out.new_empty_strided(out.shape, strides).copy_(out)


class _Recording(OwnMode):
    def __init__(self, inputs: Sequence[Any], on_gpu: list[Any]) -> None:
        super().__init__()
        self.is_refused = False
        self._on_gpu = on_gpu  # the launches that have yet to be noted
        self._calls: list[Call] = []
        self._optional: set[int] = set()  # views and buffers, which are made only if they are read
        self._sizes: dict[int, int] = {}  # of the buffers
        self._dtypes: dict[Any, torch.dtype] = {}
        self._seen: dict[int, _Seen] = {}
        self._on_cpu: list[tuple[bytes, list[tuple[Any, int]]]] = []  # since the last other call
        self._numbers, self._launch_count, self._is_in_op = itertools.count(), 0, False
        for index, x in enumerate(inputs):
            self._see_input(x, Argument(index))

    def _see(self, x: Tensor, value: Any, base: Any = None, offset: int = 0) -> None:
        self._seen[id(x)] = _Seen(weakref.ref(x), value, value if base is None else base, offset)
        self._dtypes[value] = x.dtype

    def _see_input(self, x: Any, value: Any) -> None:
        if isinstance(x, Tensor):
            self._see(x, value)
        for index, item in enumerate(x) if isinstance(x, tuple) else ():
            self._see_input(item, Inline(f"{{}}[{index}]", (value,)))

    def _find(self, x: Tensor) -> _Seen:
        if (seen := self._seen.get(id(x))) is None or seen.tensor() is not x:
            raise _Refused
        return seen

    def _value_of(self, x: Any, as_address: bool = False) -> Any:
        if isinstance(x, Tensor):
            _, value, base, offset = self._find(x)
            return Inline("{}.data_ptr() + {}", (base, Constant(offset))) if as_address else value
        if isinstance(x, (tuple, list)):
            items = [self._value_of(item, as_address) for item in x]
            if not all(type(item) is Constant for item in items):
                return in_tuple(items)
        return Constant(x)

    def _add_optional(self, run: Any, *inputs: Any) -> int:
        self._optional.add(value := next(self._numbers))
        self._calls.append(Call(run, inputs, (value,)))
        return value

    def _add_buffer(self, x: Tensor) -> None:
        make = functools.partial(
            torch.empty_strided, tuple(x.shape), x.stride(), dtype=x.dtype, device=x.device
        )
        self._see(x, value := self._add_optional(make))
        self._sizes[value] = x.untyped_storage().nbytes()

    def _add_view(self, x: Tensor, source: Tensor) -> None:
        _, _, base, offset = self._find(source)
        offset += int(x.storage_offset() - source.storage_offset()) * x.itemsize
        layout: list[Any] = [Constant(tuple(x.shape)), Constant(x.stride())]
        if offset:
            layout.append(
                Inline("{}.storage_offset() + {}", (base, Constant(offset // x.itemsize)))
            )
        value = self._add_optional(Tensor.as_strided, base, *layout)
        if x.dtype != self._dtypes[base]:  # Triton is given a mask as bytes
            value = self._add_optional(Tensor.view, value, Constant(x.dtype))
        self._see(x, value, base, offset)

    def _add_call(self, run: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._end_cpu_launches()
        inputs = [*map(self._value_of, args)]
        inputs += [Inline(f"{name}={{}}", (self._value_of(x),)) for name, x in kwargs.items()]
        given = set(map(id, tensors_in((*args, *kwargs.values()))))
        made = tensors_in([result])
        outputs = tuple(next(self._numbers) for _ in made)
        if len(made) == 1 and made[0] is not result:
            raise _Refused
        self._calls.append(Call(run, tuple(inputs), outputs))
        for x, value in zip(made, outputs, strict=True):
            if id(x) not in given:
                self._see(x, value)

    def _end_cpu_launches(self) -> None:
        if self._on_cpu:
            bases = dict.fromkeys(base for _, places in self._on_cpu for base, _ in places)
            self._calls.append(Call(launches.on_cpu, (Constant(self._on_cpu), *bases), ()))
            self._on_cpu = []

    def _add_gpu_launches(self) -> None:
        heard, self._on_gpu[:] = [*self._on_gpu], []
        self._launch_count += len(heard)
        for compiled, programs, arguments in heard:
            if compiled is None:  # it was interpreted
                raise _Refused
            inputs = tuple(self._value_of(x, as_address=True) for x in arguments)
            self._calls.append(Call(launches.on_gpu(compiled, programs), inputs, ()))

    def _place_of(self, address: int, operands: list[Tensor], made: list[Tensor]) -> Any:
        """An operand or a result, and the bytes into it. None for a binding's own buffer."""
        for x in made:
            if 0 <= address - x.data_ptr() < x.untyped_storage().nbytes():
                return x, address - x.data_ptr()
        found = [x for x in operands if x.data_ptr() == address]
        is_clear = len({self._find(x).offset for x in found}) == 1
        return (found[0], 0) if is_clear else None

    def _add_cpu_op(self, op: Any, args: Any, result: Any, heard: launches.Heard) -> None:
        operands, made = tensors_in(args), tensors_in([result])
        places = [[self._place_of(x, operands, made) for x in addresses] for _, addresses in heard]
        if not (heard and all(map(all, places)) and launches.are_all_of(_name_of(op), result)):
            return self._add_call(torch_private.entry_of(op)[0], args, {}, result)
        for x in made:
            self._add_buffer(x)
        for (launch, _), own in zip(heard, places, strict=True):
            seen = [(self._find(x), offset) for x, offset in own]
            self._on_cpu.append((launch, [(x.base, x.offset + offset) for x, offset in seen]))

    def _run_gpu_op(self, op: Any, args: Any) -> Any:
        """It follows the op into its Python, where Triton's launches mix with torch's calls."""
        before = len(self._calls), self._launch_count, self._is_in_op
        self._is_in_op = True
        with self:
            result = torch_private.call_past_modes(op, *args)
        self._is_in_op = before[2]
        self._try(self._add_gpu_launches)
        if self._launch_count == before[1]:  # C++ has done it, or else torch's ops
            self._calls[before[0] :], self.is_refused = [], False
            self._try(self._add_call, torch_private.entry_of(op)[0], args, {}, result)
        return result

    def _add_torch_call(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, made = _name_of(function), tensors_in([result])
        if name in _FACTS:
            # Whether two inputs share memory is no part of their layout.
            if name == "untyped_storage" and not self._is_in_op:
                self.is_refused |= not isinstance(self._find(args[0]).base, int)
            return
        if name in _ALLOCATIONS:
            return self._add_buffer(result)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if made and source is not None and not writes(name, kwargs):
            storage = source.untyped_storage()
            if all(x.untyped_storage() is storage and x.itemsize == source.itemsize for x in made):
                for x in made:
                    if x is not source:
                        self._add_view(x, source)
                return
        if name == "scaled_dot_product_attention":
            function = functools.partial(_with_strides, result.stride(), function)
        elif name not in _COMPUTATIONS:
            raise _Refused
        self._add_call(function, args, kwargs, result)

    def _try(self, add: Any, *args: Any) -> None:
        """The run itself goes on after a refusal."""
        try:
            add(*args)
        except _Refused:
            self.is_refused = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, namespace = kwargs or {}, getattr(function, "namespace", None)
        self._try(self._add_gpu_launches)
        if self.is_refused or namespace == launches.CHECKS:
            return function(*args, **kwargs)
        if namespace != NAMESPACE:
            result = function(*args, **kwargs)
            self._try(self._add_torch_call, function, args, kwargs, result)
        elif args[0].is_cpu:
            result, heard = launches.heard_on_cpu(function, *args)
            self._try(self._add_cpu_op, function, args, result, heard)
        else:
            result = self._run_gpu_op(function, args)
        return result

    def program(self, input_count: int, result: Any) -> Program:
        self._end_cpu_launches()
        returned = self._value_of(result)
        as_tensors, needed, calls = {*values_in([returned])}, {*values_in([returned])}, []
        for call in reversed(self._calls):
            if self._optional.isdisjoint(call.outputs) or needed.intersection(call.outputs):
                needed.update(values_in(call.inputs))
                as_tensors.update(() if call.run is launches.on_cpu else values_in(call.inputs))
                calls.append(call)
        # The buffers that only CPU kernels touch are parts of one workspace.
        workspace, size, parts = next(self._numbers), 0, {}
        for value in (x for x in self._sizes if x in needed and x not in as_tensors):
            parts[value] = workspace, size
            size += -(-self._sizes[value] // _ALIGNMENT) * _ALIGNMENT
        if size > _LARGEST_WORKSPACE:
            raise _Refused
        calls = [_placed(x, parts) for x in reversed(calls) if parts.keys().isdisjoint(x.outputs)]
        make = functools.partial(torch.empty, size, dtype=torch.uint8, device="cpu")
        calls = [Call(make, (), (workspace,))] * bool(parts) + calls
        return generate(calls, [*map(Argument, range(input_count))], returned)


def _placed(call: Call, parts: dict[Any, tuple[int, int]]) -> Call:
    """A run of CPU launches as C++ takes it, given where some buffers lie in the workspace."""
    if call.run is not launches.on_cpu:
        return call
    heard: Any = call.inputs[0]
    bases: dict[Any, int] = {}
    packed: list[bytes] = []
    for launch, places in heard.value:
        moved = [(*parts.get(base, (base, 0)), offset) for base, offset in places]
        numbered = [(bases.setdefault(x, len(bases)), start + more) for x, start, more in moved]
        packed += launches.packed(launch, numbered)
    return Call(call.run, (Constant(tuple(packed)), *bases), ())


def record(program: Program, inputs: Sequence[Any], device: torch.device) -> tuple[Any, Any]:
    """What the program gives, and its recording, or None if it did what cannot be replayed."""
    with launches.heard_on_gpu(device) as on_gpu, _Recording(inputs, on_gpu) as recording:
        result = program(*inputs)
    with contextlib.suppress(_Refused):
        return result, None if recording.is_refused else recording.program(len(inputs), result)
    return result, None
