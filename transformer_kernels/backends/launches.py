"""Hears which kernels an op launches, and launches them again without the op."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import cuda
from .extension import direct

CHECKS = "tk_checks"  # the namespace of the ops that only check their arguments

Heard = list[tuple[bytes, list[int]]]  # each launch of a CPU kernel, and the addresses in it

# The bindings of the other ops also read values, or write some themselves.
_ONLY_LAUNCH = frozenset(
    f"{op}_{way}"
    for op in ("attention", "add_norm", "linear", "qkv", "feed_forward", "moe", "rotary", "dropout")
    for way in ("forward", "backward")
) | {"product_into", "quantised_linear", "quantised_linear_backward", "widen_weight"}

on_cpu = direct.run_kernels


def heard_on_cpu(op: Callable[..., Any], *args: Any) -> tuple[Any, Heard]:
    direct.begin_listening()
    try:
        result = op(*args)
    finally:
        heard = direct.end_listening()
    return result, [(launch, array("Q", addresses).tolist()) for launch, addresses in heard]


def are_all_of(op: str, result: Any) -> bool:
    """Whether a CPU op's launches are all that it does. A bias's gradient starts as zeros."""
    return op in _ONLY_LAUNCH and not (op == "attention_backward" and result[-1].numel())


def packed(launch: bytes, places: Iterable[tuple[int, int]]) -> tuple[bytes, bytes]:
    """As `on_cpu` takes it. A place is the index of a tensor, and the bytes into that."""
    return launch, array("q", itertools.chain.from_iterable(places)).tobytes()


def heard_on_gpu(device: torch.device) -> contextlib.AbstractContextManager[list[Any]]:
    """See `triton.replay.listening`."""
    if device.type != "cuda" or not cuda.HAS_TRITON:
        return contextlib.nullcontext([])
    from .triton import replay

    return replay.listening()


def on_gpu(compiled: Any, programs: int) -> Callable[..., None]:
    """Takes the arguments of a launch that was heard. A tensor may be its address."""
    from .triton import private

    return functools.partial(private.with_scratch, private.starter(compiled, programs))
