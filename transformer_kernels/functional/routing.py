"""Who computes a call: our kernel, torch's own ops or the reference."""

import contextlib
import functools
import json
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..backends import capture, cuda, extension, tuning
from ..backends.checks import KERNEL_DTYPES
from ..backends.torch_private import TRACED, constant_when_compiling, under_transform
from .cpu_routes import PRECISIONS, SMALL, CpuRoutes, guesses, left_to_torch_on

Mode = Literal["auto", "native", "reference"]
Route = Literal["native", "torch", "reference", "either"]  # the op settles "either" by its sizes


_DENSE, _STRIDED = (Tensor, nn.Parameter), torch.strided


class _Setting:
    # Process-wide, like torch's sdpa_kernel: checkpointing reruns a forward on autograd's thread,
    # and must take the same route there.
    mode: Mode = "auto"


_setting = _Setting()
_open_blocks: dict[object, Mode] = {}


@contextlib.contextmanager
def backend(mode: Mode) -> Iterator[None]:
    """Chooses who computes the ops inside the block, for the whole process.

    "auto" takes the fastest route. "native" runs our kernel or raises an error that says why it
    cannot. "reference" runs `tk.reference`.
    """
    if mode not in ("auto", "native", "reference"):
        raise ValueError(f"mode must be 'auto', 'native' or 'reference', not {mode!r}")
    token = object()
    _setting.mode = _open_blocks[token] = mode
    try:
        yield
    finally:
        # Blocks in different threads may end in any order.
        del _open_blocks[token]
        _setting.mode = ["auto", *_open_blocks.values()][-1]


class _Dummies(threading.local):
    are_running = False


_dummies = _Dummies()


@contextlib.contextmanager
def on_torch() -> Iterator[None]:
    """Leaves this thread's calls to torch's ops, whatever the mode. The swap runs dummies so."""
    _dummies.are_running = True
    try:
        yield
    finally:
        _dummies.are_running = False


@constant_when_compiling
def _is_on_torch() -> bool:
    return _dummies.are_running


def current_mode() -> Mode:
    return _setting.mode


GUESSED_CPU_ROUTES = guesses(left_to_torch_on(extension.CPU_VENDOR, extension.CPU_HAS_AMX))
CPU_ROUTES = CpuRoutes(GUESSED_CPU_ROUTES, tuning.for_cpu().tuning.routes)


@functools.cache
def _untuned_routes_of(vendor: str) -> CpuRoutes:
    return CpuRoutes(guesses(left_to_torch_on(vendor, has_amx=False)))


@contextlib.contextmanager
def routed_as(vendor: str) -> Iterator[None]:
    """For benchmarks: the routes of an untuned "intel", "amd" or "arm" processor with no AMX.

    It holds for the whole process. A model keeps the steps of generation that it has traced.
    """
    global CPU_ROUTES
    own, CPU_ROUTES = CPU_ROUTES, _untuned_routes_of(vendor)
    try:
        yield
    finally:
        CPU_ROUTES = own


# The GPU's counterpart of `cpu_routes.SMALL`. These counts are estimates.
_SMALL_ON_A_GPU = {
    "attention": 1 << 18,
    "layer_norm": 1 << 22,
    "projection_weight": 0,
    "projection_input": 0,
}

# By architecture, op and case: the size from which our GPU kernel is faster, if it ever
# is. `tune --ship` writes an architecture's table, and "default" follows published figures.
ROUTES_PATH = Path(__file__).with_name("routes.json")
ROUTES = json.loads(ROUTES_PATH.read_text())


@functools.cache
def _tuned_sizes(device_index: int) -> dict[tuple[str, str], int | None]:
    routes = tuning.for_gpu(device_index).tuning.routes
    return {(op, case): tuning.ours_from(x) for op in routes for case, x in routes[op].items()}


@constant_when_compiling
def _size_that_pays(op: str, device_index: int, wide: bool, kind: str) -> int | None:
    case = f"{'fp32' if wide else '16bit'} {kind}"
    if (op, case) in (tuned := _tuned_sizes(device_index)):
        return tuned[op, case]
    measured = ROUTES.get(str(cuda.architecture(device_index)), {}).get(op, {})
    return measured[case] if case in measured else ROUTES["default"][op].get(case)


@constant_when_compiling
def _gpu_obstacle(op: str, device_index: int) -> str | None:
    obstacle = _why_not_on(op, device_index)
    if obstacle and _setting.mode == "auto":
        message = f"transformer_kernels leaves {op} to torch's ops: {obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)  # one place, so it is shown once
    return obstacle


@functools.cache
def _why_not_on(op: str, device_index: int) -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs"
    architecture = cuda.architecture(device_index)
    if architecture < 80:
        return f"the GPU is sm_{architecture}, and the kernels need sm_80 or newer"
    if op == "norm" and cuda.NVCC_OPS:
        if extension.has_cuda_code_for(architecture):
            return None
        return f"the build has no code for sm_{architecture}: add it to TORCH_CUDA_ARCH_LIST"
    return cuda.triton_obstacle()


def why_no_triton_on(device_index: int) -> str | None:
    return _why_not_on("attention", device_index)


@constant_when_compiling
def is_exporting() -> bool:
    """Or tracing. Run for real: traced, torch 2.11's is true under torch.compile too."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _obstacle(op: str, tensors: Sequence[Any]) -> str | None:
    """Why no kernel of ours can take this call."""
    input = tensors[0]
    if input.dtype not in KERNEL_DTYPES:
        return f"it takes float32, bfloat16 and float16, not {input.dtype}"
    for x in tensors:
        if x is None:
            continue
        is_ordinary = type(x) in _DENSE or (torch.compiler.is_compiling() and type(x) in TRACED)
        if not is_ordinary or x.is_nested or x.layout != _STRIDED:
            return "it takes ordinary dense tensors"
    if is_exporting():
        return "an exported model holds standard ops only"
    if under_transform():
        return "it does not run under torch.func or forward-mode differentiation"
    if input.is_cpu:
        return None if extension.CPU_ISA else "the processor has neither AVX2 nor NEON"
    if input.is_cuda:
        return _gpu_obstacle(op, input.get_device())
    return f"it runs on CPUs and NVIDIA GPUs, not on {input.device.type}"


def choose(op: str, tensors: Sequence[Any], limit: str | None = None) -> Route:
    """`limit` is a reason of the op's own why its kernel cannot run."""
    mode = _setting.mode
    if _is_on_torch():
        return "torch"
    if mode == "reference":
        return "reference"
    if obstacle := limit or _obstacle(op, tensors):
        if mode == "native":
            raise RuntimeError(f"the {op} kernel cannot run: {obstacle}")
        return "torch"
    input = tensors[0]
    if mode != "auto":
        return "native"
    return "either" if input.is_cuda else CPU_ROUTES.by_dtype.get(op, {}).get(input.dtype, "native")


def small_limit(row: str, x: Tensor) -> int:
    """`row` is one of `cpu_routes.SMALL`."""
    return CPU_ROUTES.small.get((row, x.dtype), SMALL[row]) if x.is_cpu else _SMALL_ON_A_GPU[row]


def is_small(row: str, x: Tensor, times: int = 1) -> bool:
    """Whether "auto" leaves a call to torch by this row of `cpu_routes.SMALL`."""
    if _setting.mode != "auto" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(x) in _DENSE and x.numel() < times * small_limit(row, x)


def pays_on_cpu(op: str, input: Tensor, use: str, size: int) -> bool:
    """`use` is one of the op's in `cpu_routes.USES`, which also says what `size` counts."""
    pays = True
    for start, winner in CPU_ROUTES.table[op][f"{PRECISIONS[input.dtype]} {use}"].items():
        if start == 0 or size >= start:
            pays = winner == "ours"
    return pays


def pays_on_gpu(op: str, input: Tensor, kind: str, size: int) -> bool:
    """`kind` is a case of routes.json less its precision. `size` counts tokens, or scores."""
    least = _size_that_pays(op, input.get_device(), input.dtype == torch.float32, kind)
    return least is not None and flag(size >= least)


def can_read(x: Tensor) -> bool:
    """Whether Python may branch on a tensor's values, which a graph or a trace cannot hold."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
        return False
    if under_transform():
        return False
    return (x.is_cpu or x.is_cuda) and not capture.is_under_way()


def flag(condition: object) -> bool:
    """A plain bool. `bool()` would leave a comparison of sizes or rates symbolic when compiling."""
    return True if condition else False  # noqa: SIM210
