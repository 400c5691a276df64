"""Loads the compiled extension and says what it was built with."""

import os
from pathlib import Path

import torch

NAMESPACE = "transformer_kernels"
_LIBRARY = Path(__file__).parents[1] / "_ops.so"

if not _LIBRARY.exists():
    raise ImportError(
        f"{_LIBRARY.parent} holds no compiled extension. In a checkout, run `make build` or "
        "`pip install -e .`; after `pip install .`, start Python in another folder."
    )
torch.ops.load_library(str(_LIBRARY))

from .. import _facts, _ops  # noqa: E402

ops = getattr(torch.ops, NAMESPACE)
check_ops = torch.ops.tk_checks  # each takes an op's arguments, and only checks them
tape_ops = torch.ops.tk_tapes  # see csrc/bindings/tape.h
direct = _ops  # the functions that go past torch's dispatcher

COMPILER = _facts.compiler
CUDA_ARCHITECTURES = tuple(_facts.cuda_architectures.split())
CPU_ISAS = tuple(_facts.cpu_isas)  # that this processor runs, best first
CPU_VENDOR = _facts.cpu_vendor
CPU_HAS_AMX = _facts.cpu_has_amx

CPU_ISA = os.environ.get("TK_CPU_ISA") or next(iter(CPU_ISAS), None)
if CPU_ISA is not None:
    if CPU_ISA not in CPU_ISAS:
        raise ImportError(f"TK_CPU_ISA is {CPU_ISA}, and this processor runs {', '.join(CPU_ISAS)}")
    ops.select_cpu_isa(CPU_ISA)


def has_cuda_code_for(architecture: int) -> bool:
    """Whether nvcc left machine code or PTX that a card such as sm_86 (86) can run."""
    for entry in CUDA_ARCHITECTURES:
        number = entry.removesuffix("+PTX")
        built = int(number.rstrip("af").replace(".", ""))
        if number.endswith("a"):
            runs = built == architecture
        else:
            portable = entry.endswith("+PTX") and not number.endswith("f")
            runs = built <= architecture and (portable or built // 10 == architecture // 10)
        if runs:
            return True
    return False
