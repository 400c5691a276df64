"""Fused attention, layer norm and feed-forward kernels that drop into PyTorch models."""

from . import functional, reference
from .functional.routing import backend
