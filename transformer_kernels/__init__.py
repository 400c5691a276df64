"""Fused attention, layer norm and feed-forward kernels that drop into PyTorch models."""

from . import functional, nn, reference
from .functional.routing import backend
from .swap import accelerate, explain, restore, verify

__all__ = ["accelerate", "backend", "explain", "functional", "nn", "reference", "restore", "verify"]
