"""What runs this package's ops on the card."""

import contextlib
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

    def queue(kernel: Any, *args: Any, **options: Any) -> None:
        leaves, structure = tree_flatten((args, options))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if any(x.get_device() != torch.cuda.current_device() for x in tensors):
            raise ValueError(f"{kernel.__name__} is given a tensor that is not on the current card")
        blanks = [torch.Tensor if isinstance(x, torch.Tensor) else x for x in leaves]
        launches.append((kernel, blanks, structure))
        torch.ops.card.interpret(tensors, len(launches) - 1)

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
