"""Registers the Triton launchers for CUDA tensors. Triton is imported on the first call."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from . import checks, gate
from .arguments import ARGUMENTS
from .extension import CUDA_ARCHITECTURES, NAMESPACE
from .out_of_memory import is_out_of_memory

HAS_TRITON = importlib.util.find_spec("triton") is not None

# Each op, and the module of backends/triton that has a launcher of its name.
TRITON_OPS = {
    "attention_forward": "attention",
    "packed_attention_forward": "attention",
    "attention_backward": "attention_backward",
    "packed_attention_backward": "attention_backward",
    "summarise_mask": "mask_blocks",
    "linear_forward": "linear",
    "qkv_forward": "linear",
    "product_into": "linear",
    "feed_forward_forward": "feed_forward",
    "feed_forward_backward": "feed_forward_backward",
    "moe_forward": "moe",
    "moe_backward": "moe_backward",
    "add_norm_forward": "norm",
    "add_norm_backward": "norm_backward",
    "rotary_forward": "rotary",
    "rotary_backward": "rotary",
    "rotary_into_cache": "rotary",
    "decode_linear": "matvec",
    "quantised_linear": "matvec",
    "widen_weight": "weights",
    "decode_attention": "cache_attention",
    "cross_entropy_rows": "cross_entropy",
}
NVCC_OPS = ("add_norm_forward", "add_norm_backward") if CUDA_ARCHITECTURES else ()


@functools.cache
def architecture(device_index: int) -> int:
    """86 for sm_86. A CPU tensor's -1 means the first GPU, for which the tuner compiles so."""
    major, minor = torch.cuda.get_device_capability(max(device_index, 0))
    return 10 * major + minor


@functools.cache
def multiprocessors(device_index: int) -> int:
    return torch.cuda.get_device_properties(max(device_index, 0)).multi_processor_count


def triton_obstacle() -> str | None:
    if not HAS_TRITON:
        return "Triton is not installed: install the version that torch asks for"
    from .triton import toolchain

    return toolchain.obstacle()


@functools.cache
def _launcher(op: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"{__package__}.triton.{TRITON_OPS[op]}"), op)


def launch_triton(op: str, *args: Any) -> Any:
    call: Any = tuple.__new__(ARGUMENTS[op], args)  # a NamedTuple's own constructor runs Python
    try:
        device = args[0].get_device()
        if device < 0 or device == torch.cuda.current_device():
            return _launcher(op)(call)
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device):
            return _launcher(op)(call)
    except gate.Stopped as stop:
        binaries, fault = stop.binaries, stop.fault
    except (AttributeError, IndexError):
        # A replay runs no checks, so a launcher looks at its arguments before they are checked.
        checks.for_kernel(call)
        raise
    except RuntimeError as error:
        # The driver needs memory of its own to load and launch a kernel, and Triton reports a lack
        # of it as a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to launch {op}") from error
    # Outside the handler, whose traceback keeps the launcher's results alive.
    return gate.keeper.resume(op, call, binaries, fault)


_library = torch.library.Library(NAMESPACE, "IMPL")
for _op in TRITON_OPS.keys() - NVCC_OPS:
    _library.impl(_op, functools.partial(launch_triton, _op), "CUDA")
