"""Swaps the kernels into a loaded model, in place, and out again."""

from . import migration  # noqa: F401  (it registers the names that old pickles hold)
from .accelerate import accelerate, restore
from .explain import Report, explain

__all__ = ["Report", "accelerate", "explain", "restore"]
