"""Swaps the kernels into a loaded model, in place, and out again."""

from . import migration  # noqa: F401  (it registers the names that old pickles hold)
from .accelerate import accelerate, restore
from .comparison import Verification
from .explain import Report, explain
from .verify import verify

__all__ = ["Report", "Verification", "accelerate", "explain", "restore", "verify"]
