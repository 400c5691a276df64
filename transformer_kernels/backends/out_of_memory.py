"""Tells a lack of memory, which may pass, from a fault that will come again."""

import re

import torch

# torch's CPU allocator, cuBLAS and the CUDA driver all raise a plain RuntimeError.
_WORDS = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and _WORDS.search(str(error)) is not None
