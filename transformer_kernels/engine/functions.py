"""The names by which function modes know torch's calls."""

from typing import Any


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The questions to a tensor that read none of its values.
SIZES = words("shape size numel __len__")
FACTS = SIZES | words("""dim ndim dtype device is_floating_point is_nested is_cpu is_cuda is_meta
requires_grad layout is_contiguous""")


def name_of(function: Any) -> str:
    """`x.shape` reaches a mode as its descriptor's `__get__`."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name
