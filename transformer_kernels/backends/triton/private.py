"""Every use of an undocumented Triton API. tests/test_private_apis.py fails when one moves."""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from torch import Tensor


def start_driver() -> Any:
    """Builds and loads Triton's link to the CUDA driver, as its first launch would."""
    return triton.runtime.driver.active.utils


def _scratch(size: int, alignment: int, stream: int | None) -> Tensor:
    device = triton.runtime.driver.active.get_active_torch_device()
    return torch.empty(size, dtype=torch.int8, device=device)


# Triton keeps its allocator in a context variable.
_allocating = contextvars.Context()
_allocating.run(triton.set_allocator, _scratch)


def with_scratch(start: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """TMA copies keep their descriptors in memory. The user's own allocator stays as it is."""
    return _allocating.copy().run(start, *args, **keywords)


def in_order(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """What a compiled kernel takes: every argument, constants too, and no launch option."""
    return (*args, *(keywords[name] for name in kernel.arg_names[len(args) :]))


def _kind_of(x: Any, is_specialised: bool = True) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.data_ptr() % 16 == 0
    if isinstance(x, tuple):
        return tuple(map(_kind_of, x))
    if type(x) is int:
        return -(2**31) <= x < 2**31, is_specialised and x == 1, is_specialised and x % 16 == 0
    return type(x).__name__


def binary_of(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
    """Equal for two launches if Triton gives them one binary. It compiles nothing to find out."""
    kinds = (
        x if parameter.is_constexpr else _kind_of(x, not parameter.do_not_specialize)
        for parameter, x in zip(kernel.params, in_order(kernel, args, keywords), strict=True)
    )
    options = (item for item in keywords.items() if item[0] not in kernel.arg_names)
    return kernel.__name__, *kinds, *options


def starter(compiled: Any, programs: int) -> Callable[..., None]:
    """Launches what a launch returned, on the stream that is current then, with Triton's hooks.

    It checks nothing against what the kernel was compiled for. A tensor may be its address.
    """
    return compiled[(programs, 1, 1)]
