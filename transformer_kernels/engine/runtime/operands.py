"""What a function mode needs to know of a torch call's operands."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..functions import words

CONTAINERS = (tuple, list, slice)
_AUGMENTED = words("""__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__
__ipow__ __imatmul__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__ __setitem__""")


def items_of(x: Any) -> Sequence[Any]:
    return (x.start, x.stop, x.step) if isinstance(x, slice) else x


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Several times as fast as torch's pytree, which does not look into slices either."""
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, CONTAINERS):
            found += tensors_in(items_of(x))
    return found


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the call changes its first operand, or its `out`."""
    is_in_place = name in _AUGMENTED or name[-1] == "_" != name[-2]
    return is_in_place or "out" in kwargs or bool(kwargs.get("inplace"))
