"""What runs this package's ops on the card."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from transformer_kernels.backends import cuda, ops
from transformer_kernels.backends.extension import NAMESPACE

from . import native

# `product_into` only calls cuBLAS, so it stays as it is.
_OPS = [name for name in cuda.TRITON_OPS if name != "product_into"]
_LAUNCHED = [name for name in _OPS if name not in cuda.NVCC_OPS]
_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse2)  # see csrc/card.cpp
_libraries: list[torch.library.Library] = []


def _override(library: torch.library.Library, names: list[str], run: Callable[..., Any]) -> None:
    for name in names:
        library.impl(name, functools.partial(run, name), "CUDA", allow_override=True)


def _launch_and_compute(name: str, *args: Any) -> Any:
    cuda.launch_triton(name, *args)
    return getattr(ops, name).default.redispatch(_ON_HOST, *args)


@contextlib.contextmanager
def launches_only() -> Iterator[None]:
    """Our Triton ops cost the host what they would on a card, and their results are garbage.

    No comparison with torch could pass then, so the package makes none.
    """
    with (
        torch.library._scoped_library(NAMESPACE, "IMPL") as library,
        mock.patch("transformer_kernels.functional.self_check.is_needed", lambda x: False),
        mock.patch("transformer_kernels.huggingface.decoding.runner.agree", lambda *_: True),
    ):
        _override(library, _LAUNCHED, cuda.launch_triton)
        yield


class _Binary:
    """What a real launch returns, which starts the kernel again on bare addresses."""

    is_returned = False

    def __init__(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = args + tuple(options[name] for name in kernel.arg_names[len(args) :])
        leaves, self._structure = tree_flatten(given)
        self._kernel = kernel
        self._layouts = [
            (x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else None for x in leaves
        ]

    @staticmethod
    def _tensor_at(address: int, dtype: Any, shape: Any, strides: Any) -> Any:
        if not address:
            return torch.empty(shape, dtype=dtype)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (max(span, 1) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        from ..support.interpreter import interpreting

        def start(*args: Any) -> None:
            pairs = zip(tree_flatten(args)[0], self._layouts, strict=True)
            with torch._C.DisableTorchFunction(), interpreting():
                leaves = [self._tensor_at(x, *layout) if layout else x for x, layout in pairs]
                self._kernel.run(*tree_unflatten(leaves, self._structure), grid=grid, warmup=False)

        return start


def replayable() -> contextlib.AbstractContextManager[Any]:
    """Lets the interpreter's launches be replayed by address. No graph can hold those."""
    return mock.patch.object(_Binary, "is_returned", True)


def _interpreter() -> Callable[..., Any]:
    """Each launch becomes an op of the card, so its devices are checked and graphs can hold it."""
    from triton.runtime.jit import JITFunction

    from ..support.interpreter import interpreting

    launches: list[tuple[Any, list[Any], Any]] = []  # which must keep no tensor alive

    def interpret(tensors: list[torch.Tensor], launch: int) -> None:
        kernel, leaves, structure = launches[launch]
        remaining = iter(tensors)
        leaves = [next(remaining) if x is torch.Tensor else x for x in leaves]
        args, options = tree_unflatten(leaves, structure)
        with interpreting():
            kernel.run(*args, **options)

    def queue(kernel: Any, *args: Any, **options: Any) -> _Binary | None:
        leaves, structure = tree_flatten((args, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if any(x.get_device() != torch.cuda.current_device() for x in tensors):
            raise ValueError(f"{kernel.__name__} is given a tensor that is not on the current card")
        blanks = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves]
        launches.append((kernel, blanks, structure))
        with torch._C.DisableTorchFunction():  # a real launch is no call of torch's
            torch.ops.card.interpret(tensors, len(launches) - 1)
        return _Binary(kernel, args, options) if _Binary.is_returned else None

    def run(name: str, *args: Any) -> Any:
        with mock.patch.object(JITFunction, "run", queue):
            return cuda.launch_triton(name, *args)

    _libraries.append(library := torch.library.Library("card", "DEF"))
    library.define("interpret(Tensor(a!)[] tensors, int launch) -> ()")
    library.impl("interpret", interpret, "CPU")
    native.library().register_op(b"card", b"interpret")
    return run


def install(kernels: str) -> None:
    _libraries.append(library := torch.library.Library(NAMESPACE, "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        # torch warns of the first kernel that is replaced, and a filter reaches only Python's.
        _override(library, _OPS, cuda.launch_triton)
    for name in _OPS:
        native.library().register_op(NAMESPACE.encode(), name.encode())
    _libraries.append(library := torch.library.Library(NAMESPACE, "IMPL"))
    if kernels == "launcher":
        _override(library, _LAUNCHED, _launch_and_compute)
    elif kernels == "interpreter":
        _override(library, _OPS, _interpreter())
