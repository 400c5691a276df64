"""`cuda_graphs=True`: a call of inference that repeats is captured once and then replayed."""

from .cache import obstacle, run, why_not

__all__ = ["obstacle", "run", "why_not"]
