"""Cheap launches. A launcher runs once for each layout of its operands, and is then replayed.

Checking arguments and finding Triton's compiled kernel takes several times as long as launching it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import gate
from ..out_of_memory import is_out_of_memory
from .dropout import Dropout, numbers_of
from .private import binary_of, in_order, starter, with_scratch
from .tile_choice import with_fallback

Launcher = Callable[[Any], tuple[Tensor, ...]]  # of an op's named arguments
Picker = Callable[[list[Any]], tuple[Any, ...]]

_MAX_PLANS = 4096  # each length of a growing cache has its own
_NO_DROPOUT = (0.0, 1.0)
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit on a grid's first axis, the only one that we use
# Triton compiles assertions only when it debugs, and would then also check each integer operation.
ASSERTING = {"debug": True, "sanitize_overflow": False}


class _Plan(NamedTuple):
    """A replay makes a list of the addresses, dropout's numbers and the constants.

    It adds each tuple of arguments. That is picked from the list by an `itemgetter`, inner tuples
    first, so no Python runs.
    """

    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    constants: list[Any]
    launches: list[tuple[Callable[..., None], list[Picker]]]
    was_admitted: bool  # by the gate, and not merely recorded while that was open


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class _Recording(threading.local):
    launches: list[_Launch]
    only_compiles = False
    watched: list[Any] | None = None
    heard: list[tuple[Any, int, tuple[Any, ...]]] | None = None


_recording = _Recording()
_plans: dict[tuple[Any, ...], _Plan] = {}


def forget() -> None:
    """For when the tile tables have changed."""
    _plans.clear()


@contextlib.contextmanager
def watching(only_compiles: bool = False) -> Iterator[list[Any]]:
    """For the tuner. Yields the compiled kernels of the launchers that run inside the block.

    With `only_compiles` the kernels just go to Triton's cache. Nothing runs, so the operands may
    be on the CPU, and the results hold garbage.
    """
    forget()
    kernels: list[Any] = []
    _recording.watched, _recording.only_compiles = kernels, only_compiles
    try:
        yield kernels
    finally:
        _recording.watched, _recording.only_compiles = None, False


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[Any, int, tuple[Any, ...]]]]:
    """For the replay of a whole layer. Launchers run in full inside the block.

    It yields each launch's compiled kernel, programs and arguments. The kernel is None if it was
    interpreted, or if torch's ops took its place.
    """
    launches = _recording.heard = []
    try:
        yield launches
    finally:
        _recording.heard = None


def note_fallback() -> None:
    if _recording.heard is not None:
        _recording.heard.append((None, 0, ()))


def launch(kernel: Any, programs: int, *args: Any, **keywords: Any) -> None:
    """The kernel starts once the launcher has returned. With no programs it is only compiled."""
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the call needs {programs} programs, and a GPU's limit is {MAX_PROGRAMS}")
    keywords["enable_fp_fusion"] = True  # Triton 3.9 warns that its default will change
    _recording.launches.append(_Launch(kernel, programs, args, keywords))


def _start(launches: list[_Launch]) -> list[tuple[Any, int, tuple[Any, ...]]]:
    """Returns the compiled kernel, programs and arguments of those that had programs."""
    started = []
    for kernel, programs, args, keywords in launches:
        if _recording.only_compiles:
            kernel.warmup(*args, grid=(programs,), **keywords)
            compiled = None
        else:
            compiled = with_scratch(kernel[(programs,)], *args, **keywords)
        if _recording.watched is not None:
            _recording.watched.append(compiled)
        if programs:
            started.append((compiled, programs, in_order(kernel, args, keywords)))
    return started


def _binaries_of(launches: list[_Launch]) -> gate.Binaries:
    return tuple((binary_of(x.kernel, x.args, x.keywords), x.programs > 0) for x in launches)


def _is_gated(input: Tensor) -> bool:
    """The tuner judges its own kernels, and must hear of their errors."""
    return _recording.watched is None and gate.keeper.watches(input)


def _pickers(
    arguments: tuple[Any, ...], addresses: list[int], constants: list[Any]
) -> list[Picker]:
    """The last one gives the arguments. It adds to `constants`, and keeps no tensor alive."""
    pickers: list[Picker] = []

    def place_of(x: Any) -> int:
        """A tuple's place is not known yet, so it is counted backwards from -1 for now."""
        if isinstance(x, Tensor):
            return addresses.index(x.data_ptr())
        if not (isinstance(x, tuple) and x):
            constants.append(x)
            return len(addresses) + len(_NO_DROPOUT) + len(constants) - 1
        if type(x) is Dropout:
            places = [place_of(x.seed), len(addresses), len(addresses) + 1]
        else:
            places = [place_of(item) for item in x]
        # When this picker runs, the tuples made so far are the last items of the list.
        first, *others = (place if place >= 0 else -place - 1 - len(pickers) for place in places)
        pickers.append(itemgetter(first, *others) if others else lambda values: (values[first],))
        return -len(pickers)

    place_of(arguments)
    return pickers


def _record(
    launcher: Launcher, call: Any, addresses: list[int]
) -> tuple[tuple[Tensor, ...], _Plan | None] | gate.Stopped:
    """A refusal is returned, since `with_fallback` would blame an error on the tuned tiles."""
    wanted = _recording.launches = []
    try:
        results = launcher(call)
    finally:
        del _recording.launches
    is_gated = _is_gated(call[0])
    if is_gated and wanted and not gate.keeper.admits(call[0], binaries := _binaries_of(wanted)):
        return gate.Stopped(binaries)
    try:
        launches = _start(wanted)
    except Exception as error:  # a compiler or driver fault of any kind
        if not is_gated or is_out_of_memory(error):
            raise
        raise gate.Stopped(binaries, f"{type(error).__name__}: {error}") from error
    if _recording.heard is not None:
        _recording.heard += launches
    if any(compiled is None for compiled, _, _ in launches):  # interpreted, or only compiled
        return results, None
    addresses = addresses + [x.data_ptr() for x in results]
    constants: list[Any] = []
    steps = [
        (starter(compiled, programs), _pickers(arguments, addresses, constants))
        for compiled, programs, arguments in launches
    ]
    layouts = [(x.shape, x.stride(), x.dtype) for x in results]
    return results, _Plan(layouts, constants, steps, was_admitted=is_gated)


def replayed(launcher: Launcher) -> Launcher:
    """For a function that only checks its arguments, makes empty tensors and calls `launch`.

    It must return every tensor that it makes, and a view that it passes to a kernel must start
    where its base does.
    """

    @functools.wraps(launcher)
    def run(call: Any) -> tuple[Tensor, ...]:
        first, addresses = call[0], [0]
        facts: list[Any] = [launcher]
        for x in call:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                # Operands that start at one address cannot be told apart when recording.
                twin = addresses.index(address)
                # A view into freed storage keeps its offset, and Triton checks no bare address.
                freed = address == x.storage_offset() * x.itemsize
                x = (x.shape, x.stride(), x.dtype, x.device, address & 15, twin, freed)
            facts.append(x)
        # A rate may follow a schedule, so all those that drop anything share one recording.
        numbers = _NO_DROPOUT
        if 0 < getattr(call, "dropout_p", 0) <= 1 and (numbers := numbers_of(call.dropout_p))[0]:
            facts[1 + call._fields.index("dropout_p")] = Dropout
        if first.dtype is torch.float32:
            facts.append(torch.backends.cuda.matmul.fp32_precision)
        key = tuple(facts)
        plan = _plans.get(key) if _recording.heard is None else None
        if plan is None or (not plan.was_admitted and _is_gated(first)):
            outcome = with_fallback(functools.partial(_record, launcher, call, addresses))
            if isinstance(outcome, gate.Stopped):
                raise gate.Stopped(outcome.binaries)
            results, plan = outcome
            if len(_plans) >= _MAX_PLANS:
                forget()
            if plan is not None:
                _plans[key] = plan
            return results

        made = []
        for shape, strides, dtype in plan.results:
            made.append(first.new_empty_strided(shape, strides, dtype=dtype))
        values: list[Any] = [*addresses, *map(Tensor.data_ptr, made), *numbers, *plan.constants]
        for start, pickers in plan.launches:
            for pick in pickers:
                values.append(pick(values))
            with_scratch(start, *values[-1])
        return tuple(made)

    return run
