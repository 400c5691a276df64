"""`cuda_graphs=True`: a call of inference that repeats is captured once and then replayed."""

from .rules import drop_graphs, extend

__all__ = ["drop_graphs", "extend"]
