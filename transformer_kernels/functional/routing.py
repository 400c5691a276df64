"""Who computes a call: our kernel, torch's own ops or the reference."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import cuda, extension
from ..backends.checks import KERNEL_DTYPES
from ..backends.torch_private import constant_when_compiling, under_transform

Mode = Literal["auto", "native", "reference"]
Route = Literal["native", "torch", "reference"]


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


def is_auto() -> bool:
    return _setting.mode == "auto"


class Work(NamedTuple):
    """What the routing table may read."""

    dtype: torch.dtype
    rows: int = 0  # tokens, or for attention the queries of one sequence
    width: int = 0  # features, or the head size
    masked: bool = False  # by more than causality


def _torch_has_matrix_unit(work: Work) -> bool:
    """AMX, and Arm's 16-bit instructions, which our kernels do not use."""
    if extension.CPU_VENDOR == "arm":
        return work.dtype != torch.float32
    return extension.CPU_HAS_AMX and work.dtype == torch.bfloat16


# When "auto" prefers torch's kernel. The CPU rows were measured on AMD processors, where MKL is
# slow. The others follow published figures until `make gpu-check` has measured them.
_TORCH_IS_FASTER: dict[tuple[str, str], Callable[[Work], bool]] = {
    ("attention", "cpu"): lambda work: (
        (work.rows < 4 and not work.masked) or _torch_has_matrix_unit(work)
    ),
    ("linear", "cpu"): lambda work: extension.CPU_VENDOR != "amd",
    ("feed_forward", "cpu"): _torch_has_matrix_unit,
    ("attention", "cuda"): lambda work: (
        not work.masked or (work.dtype == torch.float32 and work.rows >= 16)
    ),
    ("feed_forward", "cuda"): lambda work: (
        work.dtype == torch.float32 or work.rows < 512 or work.width > 2048
    ),
}


@constant_when_compiling
def _gpu_obstacle(op: str, device_index: int) -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs"
    architecture = cuda.architecture(device_index)
    if architecture < 80:
        return f"the GPU is sm_{architecture}, and the kernels need sm_80 or newer"
    if op == "norm" and cuda.NVCC_OPS:
        if extension.has_cuda_code_for(architecture):
            return None
        return f"the build has no code for sm_{architecture}: add it to TORCH_CUDA_ARCH_LIST"
    return None if cuda.HAS_TRITON else "Triton is not installed"


@constant_when_compiling
def _is_exporting() -> bool:
    """Run for real: traced, torch 2.11's is true under torch.compile too."""
    return torch.compiler.is_exporting()


def _obstacle(op: str, tensors: Sequence[Tensor | None]) -> str | None:
    """Why no kernel of ours can take this call."""
    lead = tensors[0]
    assert lead is not None
    if lead.dtype not in KERNEL_DTYPES:
        return f"it takes float32, bfloat16 and float16, not {lead.dtype}"
    for x in tensors:
        if x is None:
            continue
        if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.layout != torch.strided:
            return "it takes ordinary dense tensors"
    if _is_exporting() or torch.jit.is_tracing():
        return "an exported model holds standard ops only"
    if under_transform():
        return "it does not run under torch.func or forward-mode differentiation"
    if lead.is_cpu:
        return None if extension.CPU_ISA else "the processor has neither AVX2 nor NEON"
    if lead.is_cuda:
        return _gpu_obstacle(op, lead.get_device())
    return f"it runs on CPUs and NVIDIA GPUs, not on {lead.device.type}"


def choose(
    op: str, tensors: Sequence[Tensor | None], work: Work | None = None, limit: str | None = None
) -> Route:
    """`work` is None if torch has no fused op for the call. `limit` is a reason of the op's own."""
    mode = _setting.mode
    if mode == "reference":
        return "reference"
    obstacle = limit or _obstacle(op, tensors)
    if mode == "native":
        if obstacle:
            raise RuntimeError(f"the {op} kernel cannot run: {obstacle}")
        return "native"
    return "torch" if obstacle or (work and prefers_torch(op, tensors[0], work)) else "native"


def prefers_torch(op: str, lead: Any, work: Work) -> bool:
    rule = _TORCH_IS_FASTER.get((op, "cpu" if lead.is_cpu else "cuda"))
    return rule is not None and is_auto() and rule(work)


def can_read(x: Tensor) -> bool:
    """Whether Python may branch on a tensor's values, which a graph or a trace cannot hold."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
        return False
    if under_transform():
        return False
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


def flag(condition: object) -> bool:
    """A plain bool. `bool()` would leave a comparison of sizes or rates symbolic when compiling."""
    return True if condition else False  # noqa: SIM210
