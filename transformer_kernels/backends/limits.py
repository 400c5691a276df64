"""What the kernels ask of a tensor beyond its shape and dtype. csrc/bindings asks the same.

torch's own ops have none of these limits, so only `outputs` applies them.
"""

import math

from torch import Tensor, nn

from .checks import MAX_HEAD_SIZE

LENGTH_LIMIT = 1 << 28  # positions and reaches are added in 32 bits
SIZE_LIMIT = 1 << 30  # of a matrix's rows and of its width, which are counted in 32 bits


def _reaches(size: int, limit: int) -> bool:
    """A symbolic size gets no guard: the kernel checks it when it runs."""
    return isinstance(size, int) and size >= limit


def sizes(**tensors: Tensor) -> None:
    """Each is `[..., features]`."""
    for name, x in tensors.items():
        rows = math.prod(max(size, 1) for size in x.shape[:-1] if isinstance(size, int))
        if _reaches(rows, SIZE_LIMIT) or _reaches(x.shape[-1], SIZE_LIMIT):
            raise ValueError(
                f"{name} has shape {list(x.shape)}, "
                f"and the limit is {SIZE_LIMIT - 1} rows of as many elements"
            )


def heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, size in (("query", query.shape[-1]), ("value", value.shape[-1])):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} has head size {size}, and the kernels take 1 to {MAX_HEAD_SIZE}"
            )
    along = 2 if query.dim() == 4 else 0
    for name, length in (("query", query.shape[along]), ("key", key.shape[along])):
        if _reaches(length, LENGTH_LIMIT):
            raise ValueError(f"{name} has {length} tokens, and the limit is {LENGTH_LIMIT - 1}")
    sizes(query=query)


def sequences(count: int, head_count: int) -> None:
    if _reaches(count * max(head_count, 1), SIZE_LIMIT):
        raise ValueError(
            f"cu_seqlens_q has {count} sequences, "
            f"and the limit for these heads is {(SIZE_LIMIT - 1) // max(head_count, 1)}"
        )


def _has_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and not x.is_meta and x.numel() > 0


def _span(x: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def is_stored(x: Tensor) -> bool:
    """Sharding and offloading free a tensor's storage and leave its shape."""
    if not _has_memory(x):
        return True
    return x.storage_offset() * x.itemsize + _span(x) <= x.untyped_storage().nbytes()


def stored(name: str, x: Tensor) -> None:
    if not is_stored(x):
        raise ValueError(f"{name} is larger than its storage, which may have been freed")


def _are_same(x: Tensor, other: Tensor) -> bool:
    alike = (x.dtype, x.shape, x.stride()) == (other.dtype, other.shape, other.stride())
    return alike and x.data_ptr() == other.data_ptr()


def apart(written_name: str, written: Tensor, **others: Tensor | None) -> None:
    """The others lie wholly before or after `written`. A product's `start` may also be it."""
    if not _has_memory(written):
        return
    first = written.data_ptr()
    for name, x in others.items():
        if x is None or not _has_memory(x) or (name == "start" and _are_same(x, written)):
            continue
        if first - _span(x) < x.data_ptr() < first + _span(written):
            raise ValueError(f"{name} overlaps {written_name}, which is written to")
