"""Checks of arguments. The rules for each op's operands are in csrc/bindings, and only there."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.feed_forward import ACTIVATIONS
from .arguments import ARGUMENTS
from .extension import check_ops
from .torch_private import WithoutDispatchModes, WithoutFunctionModes, assert_on_device

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in KERNEL_DTYPES}
MAX_HEAD_SIZE = 256
MAX_CACHED_KEY_SIZE, MAX_CACHED_VALUE_SIZE = 576, 512  # of `decode_attention`
MAX_SPLIT_HEAD_SIZE = 128  # a larger float32 head's bfloat16 parts overflow a GPU's registers
LARGEST_FACTOR = 1e38  # the kernels hold it as float32
SHORT_BATCH = 256  # tokens, for which large tiles would leave most of a GPU idle
SHORT_GROUP = 48  # choices for each expert, under which tall tiles would be mostly empty
DECODE_QUERIES = 16  # the most that the decode kernels take
MASK_BLOCK = 64  # the queries and the keys in one block of a mask's summary

OP_OF = {arguments: op for op, arguments in ARGUMENTS.items()}


def _run_check(op: str, arguments: Sequence[Any]) -> None:
    with WithoutFunctionModes(), WithoutDispatchModes():
        if op.startswith("linear_cross_entropy"):
            call = ARGUMENTS[op](*arguments)
            options = (call.label_smoothing, call.logit_scale, call.softcap)
            check_ops.linear_cross_entropy(
                call.input, call.weight, call.bias, call.target, *options
            )
        else:
            getattr(check_ops, op)(*arguments)


def for_kernel(call: Any) -> None:
    """All that a kernel asks of its arguments: their storage and its size limits too."""
    _run_check(OP_OF[type(call)], call)


@functools.lru_cache(1024)
def _check_described(op: str, described: tuple[Any, ...]) -> None:
    with WithoutFunctionModes(), WithoutDispatchModes():
        stand_ins = [
            torch.empty((), dtype=x[1], device="meta").expand(x[0]) if type(x) is tuple else x
            for x in described
        ]
    _run_check(op, stand_ins)


def shapes(call: Any) -> None:
    """The shapes, dtypes and devices of a call that may run on torch's ops, which have no limits.

    A trace has symbols for sizes, and leaves the errors to the ops that it calls.
    """
    if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():
        return
    described, device = [], call[0].device
    for name, x in zip(call._fields, call, strict=True):
        if isinstance(x, Tensor):
            if x.device != device:
                raise ValueError(f"{name} must be on the device {device}, not {x.device}")
            if x.is_nested or torch.SymInt in map(type, x.shape):
                return
            x = (x.shape, x.dtype)
        elif isinstance(x, (torch.SymInt, torch.SymFloat)):
            return
        described.append(x)
    _check_described(OP_OF[type(call)], tuple(described))


def offsets(side: str, cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> None:
    """Reads the values, so on a GPU it is only for routes that wait for them anyway."""
    values = cu_seqlens.cpu()
    with WithoutFunctionModes(), WithoutDispatchModes():
        check_ops.offsets(side, values, tokens, max_seqlen)


def offsets_on_device(side: str, cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> None:
    lengths = cu_seqlens.long().diff()
    in_range = ((lengths >= 0) & (lengths <= max_seqlen)).all()
    assert_on_device(
        in_range & (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens),
        f"cu_seqlens_{side} must rise from 0 to the token count, in steps of at most max_seqlen",
    )


def expert_indices(indices: Tensor, experts: int) -> None:
    """For routes that wait for the values anyway. The message is the CPU kernel's."""
    if len(outside := indices[(indices < 0) | (indices >= experts)]):
        raise ValueError(
            f"expert_indices holds {outside[0].item()}, and there are {experts} experts"
        )


def expert_indices_on_device(indices: Tensor, experts: int) -> None:
    in_range = ((indices >= 0) & (indices < experts)).all()
    assert_on_device(in_range, "expert_indices must be at least 0 and under the count of experts")


def is_stored(x: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage and leave its shape."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    end = (x.storage_offset() + last + 1) * x.itemsize
    return x.numel() == 0 or end <= x.untyped_storage().nbytes()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def are_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(x).__name__}")


def are_tensors_or_none(**arguments: object) -> None:
    for name, x in arguments.items():
        if x is not None and not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor or None, not {type(x).__name__}")


def operand(
    name: str,
    tensor: Tensor | None,
    input: Tensor,
    dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
    rank: int | None = None,
) -> None:
    """For an argument that is reshaped before an op sees it, and may be absent.

    With no `dtype`, any that goes with `input`'s will do.
    """
    if tensor is None:
        return
    if tensor is not input and tensor.device != input.device:
        raise ValueError(f"{name} must be on the device {input.device}, not {tensor.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {_name(dtype)}, not {_name(tensor.dtype)}")
    if dtype is None and not (
        tensor.dtype in KERNEL_DTYPES or input.dtype == tensor.dtype == torch.float64
    ):
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {_name(tensor.dtype)}")
    if rank is not None and tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, not shape {list(tensor.shape)}")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def broadcasts(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is None:
        return
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(have != want and have != 1 for have, want in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, which does not broadcast to {list(shape)}"
        )


def fraction(name: str, value: float) -> None:
    if value is None or not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")


def dropout_rate(dropout_p: float) -> None:
    fraction("dropout_p", dropout_p)


def activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name}")


def factor(name: str, value: float) -> float:
    if not (isinstance(value, (int, float)) and 0 < value <= LARGEST_FACTOR):
        raise ValueError(f"{name} must be above 0 and finite, not {value}")
    return float(value)


def softcap_for_op(value: float | None) -> float:
    """The ops take 0 for none."""
    return 0.0 if value is None else factor("softcap", value)
