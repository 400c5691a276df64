"""Tells a leak from a scattered heap, in which resident memory regrows though nothing is kept."""

import ctypes

import torch

from transformer_kernels.bench import memory

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


_mallinfo2 = ctypes.CDLL(None).mallinfo2
_mallinfo2.restype = _MallocInfo


def _bytes_in_use():
    info = _mallinfo2()
    return info.uordblks + info.hblkhd


def grown_bytes(work, device):
    """The most that `work(sample)` had added at its calls of `sample`, or on a GPU at any time."""
    if device != "cpu":
        return memory.peak_bytes(lambda: work(lambda: None), torch.device(device))
    before, samples = _bytes_in_use(), []
    work(lambda: samples.append(_bytes_in_use()))
    return max(samples) - before
