"""Programmatic dependent launch: from Hopper on, a kernel may start before the last one ends."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import cuda


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Before this, a kernel may write nothing, and read nothing that an earlier one writes.

    The next kernel is let in only afterwards, so it never overlaps the one before this.
    """
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def early_options(is_asked_for: bool, input: Tensor) -> dict[str, Any]:
    early = is_asked_for and cuda.architecture(input.get_device()) >= 90
    return {"EARLY": early, "launch_pdl": early}
