"""Everything that can run a kernel, behind one interface. The op tests run over all of them."""

import contextlib
import functools
import platform
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda, extension, ops
from transformer_kernels.engine.runtime import replay

from . import servers

FAMILIES = {
    "attention": [
        f"{kind}attention_{way}" for kind in ("", "packed_") for way in ("forward", "backward")
    ]
    + ["summarise_mask"],
    "norm": ["add_norm_forward", "add_norm_backward"],
    "feed_forward": ["feed_forward_forward", "feed_forward_backward"],
    "moe": ["moe_forward", "moe_backward"],
    "cross_entropy": ["product_into", "cross_entropy_rows"],
    "rotary": ["rotary_forward", "rotary_backward", "rotary_into_cache"],
    "linear": ["linear_forward"],
    "projections": ["qkv_forward", "linear_forward"],
    "decoding": ["decode_linear", "decode_attention"],
    "dropout": ["dropout_forward"],
    "quantised": ["quantised_linear", "quantised_linear_backward", "widen_weight"],
}
ALL_OPS = sorted({op for names in FAMILIES.values() for op in names})
GPU_FAMILIES = (
    "attention",
    "norm",
    "feed_forward",
    "moe",
    "cross_entropy",
    "rotary",
    "projections",
    "decoding",
    "quantised",
)


@contextlib.contextmanager
def redirected(names, run, key="CPU", must_run=True):
    """Sends the ops to `run(name, *args)`, and fails if none of them was then called."""
    called = []

    def record(name, *args):
        called.append(name)
        return run(name, *args)

    # A recording goes past the dispatcher, and so must not outlast the kernels that it heard.
    with (
        torch.library._scoped_library(extension.NAMESPACE, "IMPL") as library,
        mock.patch.object(replay, "_known", {}),
    ):
        for name in names:
            library.impl(name, functools.partial(record, name), key, allow_override=True)
        yield
    assert called or not must_run, "the test ran no kernel of this backend"


@contextlib.contextmanager
def _instruction_set(isa):
    ops.select_cpu_isa(isa)
    try:
        yield
    finally:
        ops.select_cpu_isa(extension.CPU_ISA)


@contextlib.contextmanager
def served(command):
    with contextlib.closing(servers.Server(command)) as server, redirected(ALL_OPS, server.call):
        yield


@contextlib.contextmanager
def widening_products():
    """cuBLAS can multiply 16-bit matrices into a float32 one. This lets the CPU stand in for it."""

    def mm(left, right, out_dtype, *, out):
        return out.copy_(left.to(out_dtype) @ right.to(out_dtype))

    def addmm(start, left, right, out_dtype, *, out, beta=1, alpha=1):
        return out.copy_(start + left.to(out_dtype) @ right.to(out_dtype))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
        library.impl("mm.dtype_out", mm, "CPU")
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield


@contextlib.contextmanager
def _interpreted():
    from .interpreter import interpreting

    with (
        interpreting(),
        widening_products(),
        mock.patch.object(cuda, "architecture", lambda index: 90),
        mock.patch.object(cuda, "multiprocessors", lambda index: 8),
        redirected(cuda.TRITON_OPS, cuda.launch_triton),
    ):
        yield


@dataclass(frozen=True)
class Backend:
    name: str
    switch: Callable
    families: tuple = tuple(FAMILIES)
    device: str = "cpu"
    emulated: bool = False  # thousands of times slower
    slow: bool = False
    programs: tuple = ()

    @property
    def runs_gpu_code(self):
        return self.name.startswith(("triton", "cuda", "gpu"))

    @contextlib.contextmanager
    def active(self):
        if program := servers.missing(*self.programs):
            pytest.skip(f"{program} is not installed")
        with self.switch(), tk.backend("native"):
            yield self


def _available():
    for isa in extension.CPU_ISAS:
        yield Backend(isa, functools.partial(_instruction_set, isa))
    yield Backend("sanitized", lambda: served(servers.sanitized_command()), slow=True)
    if platform.machine() != "aarch64":
        programs = ("aarch64-linux-gnu-g++", "qemu-aarch64")
        neon = lambda: served(servers.neon_command())  # noqa: E731
        yield Backend("neon", neon, emulated=True, slow=True, programs=programs)
    yield Backend("triton_interpreter", _interpreted, GPU_FAMILIES, emulated=True)
    fibers = lambda: served(servers.fibers_command())  # noqa: E731
    yield Backend("cuda_fibers", fibers, ("norm",), emulated=True, programs=("nvcc",))
    if torch.cuda.is_available():
        yield Backend("gpu", contextlib.nullcontext, GPU_FAMILIES, "cuda")
        if cuda.NVCC_OPS:
            triton_norm = lambda: redirected(cuda.NVCC_OPS, cuda.launch_triton, "CUDA")  # noqa: E731
            yield Backend("gpu_triton_norm", triton_norm, ("norm",), "cuda")


BACKENDS = {backend.name: backend for backend in _available()}
