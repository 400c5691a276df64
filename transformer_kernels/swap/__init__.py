"""Swaps the kernels into a loaded model, in place, and out again."""

from .accelerate import accelerate, restore
from .explain import Report, explain
from .verify import Verification, verify

__all__ = ["Report", "Verification", "accelerate", "explain", "restore", "verify"]
