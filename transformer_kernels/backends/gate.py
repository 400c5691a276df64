"""Where a Triton launcher asks whether its binaries may start, without importing who decides.

Only the launcher knows which binaries a call needs, since Triton compiles for the operands' strides
and alignment too. functional/self_check.py becomes the keeper when it is imported.
"""

from collections.abc import Hashable
from typing import Any, Protocol

from torch import Tensor

Binaries = tuple[Hashable, ...]  # of one call: for each launch, all that Triton compiles for


class Stopped(Exception):
    """The binaries were not admitted, or else `fault` says why they could not be started."""

    def __init__(self, binaries: Binaries, fault: str | None = None) -> None:
        super().__init__(fault)
        self.binaries, self.fault = binaries, fault


class Keeper(Protocol):
    def watches(self, input: Tensor) -> bool:
        """If not, a launcher starts its kernels unasked, and their errors are the caller's."""

    def admits(self, input: Tensor, binaries: Binaries) -> bool:
        """A launcher asks once for each layout of its operands."""

    def resume(self, op: str, call: Any, binaries: Binaries, fault: str | None) -> Any:
        """The results of a call that was stopped."""


keeper: Keeper
