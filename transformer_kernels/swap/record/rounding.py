"""Notes where a layer's code rounds a size. `length // 512` is the same for every small sample."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Rounding(NamedTuple):
    operands: tuple[Any, ...]
    is_exact: bool  # a division that leaves nothing over


class _Size(int):
    log: list[Rounding]


def traced(x: Any, log: list[Rounding]) -> Any:
    """A size, or a shape, whose arithmetic is noted in `log`. Anything else stays as it is."""
    if isinstance(x, torch.Size):
        return torch.Size([traced(size, log) for size in x])
    if type(x) is int:
        x = _Size(x)
        x.log = log
    return x


def plain(x: Any) -> Any:
    return int(x) if type(x) is _Size else x


def _method(name: str, reflected: bool) -> Callable[[_Size, Any], Any]:
    def method(size: _Size, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        first, second = (plain(other), int(size)) if reflected else (int(size), plain(other))
        result = getattr(operator, f"__{name}__")(first, second)
        # A float may yet be rounded by a call that nothing here sees.
        if name not in ("add", "sub", "mul") or type(result) is not int:
            size.log.append(Rounding((first, second), name == "floordiv" and not first % second))
        return traced(result, size.log)

    return method


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "rshift", "and", "pow"):
    setattr(_Size, f"__{_name}__", _method(_name, reflected=False))
    setattr(_Size, f"__r{_name}__", _method(_name, reflected=True))


def rounds_a_varying_size(first: list[Rounding], second: list[Rounding]) -> bool:
    """Of two runs with other sizes."""
    pairs = zip(first, second, strict=False)
    return any(a.operands != b.operands and not (a.is_exact and b.is_exact) for a, b in pairs)
