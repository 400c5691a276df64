"""Cheap launches. A launcher runs once for each layout of its operands, and is then replayed.

Checking arguments and finding Triton's compiled kernel takes several times as long as launching it.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .private import in_order, starter, with_scratch

Launcher = Callable[..., tuple[Tensor, ...]]
Filler = Callable[[list[int]], Any]  # makes an argument from the tensors' addresses

_MAX_PLANS = 4096  # each length of a growing cache has its own
MAX_PROGRAMS = 2**31 - 1  # CUDA's limit on a grid's first axis, the only one that we use


class _Plan(NamedTuple):
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    launches: list[tuple[Callable[..., None], Filler]]


class _Recording(threading.local):
    launches: list[tuple[Any, int, tuple[Any, ...]]]


_recording = _Recording()
_plans: dict[tuple[Any, ...], _Plan] = {}


def forget() -> None:
    """For when the tile tables have changed."""
    _plans.clear()


def launch(kernel: Any, programs: int, *args: Any, **keywords: Any) -> None:
    """With no programs the kernel is only compiled."""
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the call needs {programs} programs, and a GPU's limit is {MAX_PROGRAMS}")
    compiled = with_scratch(kernel[(programs,)], *args, **keywords)
    if programs:
        _recording.launches.append((compiled, programs, in_order(kernel, args, keywords)))


def _filler(argument: Any, addresses: list[int]) -> Filler | None:
    """None if the argument holds no tensor."""
    if isinstance(argument, Tensor):
        slot = addresses.index(argument.data_ptr())
        return lambda addresses: addresses[slot]
    if not isinstance(argument, tuple):
        return None
    holes = [(i, fill) for i, x in enumerate(argument) if (fill := _filler(x, addresses))]
    fixed = list(argument)
    for index, _ in holes:
        fixed[index] = None  # a plan must keep no tensor alive

    def filled(addresses: list[int]) -> tuple[Any, ...]:
        values = fixed.copy()
        for index, fill in holes:
            values[index] = fill(addresses)
        return tuple(values)

    return filled if holes else None


def _record(
    launcher: Launcher, args: Sequence[Any], addresses: list[int]
) -> tuple[tuple[Tensor, ...], _Plan | None]:
    launches = _recording.launches = []
    try:
        results = launcher(*args)
    finally:
        del _recording.launches
    if any(compiled is None for compiled, _, _ in launches):  # Triton's interpreter ran them
        return results, None
    addresses = addresses + [x.data_ptr() for x in results]
    steps: list[Any] = [
        (starter(compiled, programs), _filler(arguments, addresses))
        for compiled, programs, arguments in launches
    ]
    return results, _Plan([(x.shape, x.stride(), x.dtype) for x in results], steps)


def replayed(launcher: Launcher) -> Launcher:
    """For a function that only checks its arguments, makes empty tensors and calls `launch`.

    It must return every tensor that it makes, and a view that it passes to a kernel must start
    where its base does.
    """

    @functools.wraps(launcher)
    def run(*args: Any) -> tuple[Tensor, ...]:
        lead, addresses, facts = args[0], [0], [launcher]
        for x in args:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                # Operands that start at one address cannot be told apart when recording.
                twin = addresses.index(address)
                # A view into freed storage keeps its offset, and Triton checks no bare address.
                freed = address == x.storage_offset() * x.itemsize
                x = (x.shape, x.stride(), x.dtype, x.device, address & 15, twin, freed)
            facts.append(x)
        if lead.dtype is torch.float32:
            facts.append(torch.backends.cuda.matmul.fp32_precision)
        key = tuple(facts)
        plan = _plans.get(key)
        if plan is None:
            results, plan = _record(launcher, args, addresses)
            if len(_plans) >= _MAX_PLANS:
                forget()
            if plan is not None:
                _plans[key] = plan
            return results

        results = tuple([lead.new_empty_strided(n, s, dtype=t) for n, s, t in plan.results])
        addresses += [x.data_ptr() for x in results]
        for start, fill in plan.launches:
            with_scratch(start, *fill(addresses))
        return results

    return run
