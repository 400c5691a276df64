"""Fused attention, layer norm and feed-forward kernels that drop into PyTorch models."""

import torch

# Before our modules, which would fail on a missing name or symbol. This compares as a version.
if torch.__version__ < "2.11.0.dev0":
    raise ImportError(
        f"transformer_kernels needs torch 2.11 or newer, and this is {torch.__version__}: "
        "upgrade torch. There is no need to rebuild."
    )

from . import functional, nn, reference
from .bench.benchmark import benchmark
from .functional.routing import backend
from .swap import accelerate, explain, restore
from .verify.verify import verify

__all__ = [
    "accelerate",
    "backend",
    "benchmark",
    "explain",
    "functional",
    "nn",
    "reference",
    "restore",
    "verify",
]
