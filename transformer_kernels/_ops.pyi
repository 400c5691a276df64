from typing import Any

from torch import Tensor

def read_probes(code: bytes, keys: tuple[Any, ...], root: Any) -> list[Any]:
    """What each of the probes that check something finds."""

def probes_match(
    code: bytes, keys: tuple[Any, ...], root: Any, expected: list[Any], with_grad: bool
) -> bool:
    """Whether `read_probes` would give `expected`."""

def layout_of(*values: Any) -> bytes | None:
    """All but the addresses and contents of tensors, numbers and tuples. None for anything else."""

def begin_listening() -> None:
    """Notes this thread's calls of CPU kernels from now on."""

def end_listening() -> list[tuple[bytes, bytes]]:
    """Each launch since then, and the addresses that it was given, as 64-bit integers."""

def run_kernels(launches: tuple[bytes, ...], *tensors: Tensor) -> None:
    """Each launch is followed by a pair of integers for each address: a tensor and an offset."""
