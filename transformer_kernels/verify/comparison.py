"""The rule by which `verify` judges one tensor, and its report."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Roundings that a whole model may add to twice the original's error. An output can be as few as two
# numbers, so the original's error alone may be small by luck.
_ROUNDINGS = {torch.float32: 64, torch.float64: 64, torch.bfloat16: 4, torch.float16: 8}
_MANY = 1024  # values, whose RMS error owes little to luck
_CHUNK = 1 << 22  # values that are held in float64 at a time
_GRADIENTS_SHOWN = 5


class Size(NamedTuple):
    largest: float = 0.0
    rms: float = 0.0


def floor_of(dtype: torch.dtype) -> float:
    """As a share of a tensor's size."""
    return _ROUNDINGS.get(dtype, 4) * torch.finfo(dtype).eps


def _size(chunks: Iterator[Tensor], count: int) -> Size:
    sizes = [(x.abs().max().item(), x.square().sum().item()) for x in chunks if x.numel()]
    squares = sum(size[1] for size in sizes)
    return Size(max((size[0] for size in sizes), default=0.0), math.sqrt(squares / max(count, 1)))


def _chunks(x: Tensor) -> Iterator[Tensor]:
    return (part.double() for part in x.flatten().split(_CHUNK))


def size_of(x: Tensor) -> Size:
    """Of its finite values."""
    return _size((part.nan_to_num(0, 0, 0) for part in _chunks(x)), x.numel())


def distance(x: Tensor, exact: Tensor) -> Size:
    """Infinite if they differ in which values are not finite."""

    def gaps(a: Tensor, b: Tensor) -> Tensor:
        same = (a == b) | (a.isnan() & b.isnan())
        return (a - b).masked_fill_(same, 0).nan_to_num_(torch.inf, torch.inf, torch.inf)

    return _size(map(gaps, _chunks(x), _chunks(exact)), x.numel())


def _offsets(x: Tensor) -> Tensor:
    """Each row's mean, without the infinities that mark the tokens which may not be chosen."""
    finite = x.nan_to_num(nan=torch.nan, posinf=torch.nan, neginf=torch.nan)
    return finite.nanmean(dim=-1, keepdim=True, dtype=torch.float32)


def has_offsets(x: Tensor) -> bool:
    """Whether its rows are long, and further from zero than they are spread, as logits can be."""
    if not (x.is_floating_point() and x.dim() and x.size(-1) >= _MANY):
        return False
    return 2 * size_of(_offsets(x)).rms ** 2 > size_of(x).rms ** 2


def centred(x: Tensor) -> Tensor:
    return x - _offsets(x).nan_to_num()


@dataclass(frozen=True)
class Comparison:
    """One tensor's largest and RMS errors, against the original run in a wider dtype."""

    name: str
    accelerated: float
    original: float
    limit: float
    rms_accelerated: float
    rms_original: float
    rms_limit: float

    @property
    def ok(self) -> bool:
        return self.accelerated <= self.limit and self.rms_accelerated <= self.rms_limit

    @property
    def share_of_limit(self) -> float:
        pairs = ((self.accelerated, self.limit), (self.rms_accelerated, self.rms_limit))
        return max(error / limit if limit else math.inf if error else 0.0 for error, limit in pairs)


def compare(
    name: str,
    ours: Tensor | None,
    stock: Tensor,
    exact: Tensor,
    *,
    floor: float,
    size: Size | None = None,
    slack: Size = Size(),  # noqa: B008  (it cannot be changed)
) -> Comparison:
    """`floor` is a share of `size`, by default the tensor's own. `slack` is added to the limits."""
    if ours is None or (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return Comparison(name, math.inf, 0, 0, math.inf, 0, 0)
    if exact.shape != stock.shape:
        exact = stock
    if not stock.is_floating_point():  # rounding may pick another index, so count how many differ
        wrong, usual = ((x != exact).sum().item() / max(x.numel(), 1) for x in (ours, stock))
        return Comparison(name, wrong, usual, 2 * usual, wrong, usual, 2 * usual)
    original = distance(stock, exact)
    if original.largest == math.inf:  # the wider run says nothing about an overflow
        exact, original = stock, Size()
    size = size or size_of(exact)
    floor = max(floor, floor_of(stock.dtype))
    rms_floor = floor / 4 if stock.numel() >= _MANY and exact is not stock else floor
    error = distance(ours, exact)
    return Comparison(
        name,
        accelerated=error.largest,
        original=original.largest,
        limit=2 * original.largest + floor * size.largest + slack.largest,
        rms_accelerated=error.rms,
        rms_original=original.rms,
        rms_limit=2 * original.rms + rms_floor * size.rms + slack.rms,
    )


@dataclass(frozen=True)
class Verification:
    comparisons: tuple[Comparison, ...]
    widened: bool  # or else the errors are measured against the original as it is
    gradients: tuple[Comparison, ...] = ()  # their median, and then each one

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons + self.gradients)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        median, each = self.gradients[:1], self.gradients[1:]
        worst = sorted(each, key=lambda x: -x.share_of_limit)[:_GRADIENTS_SHOWN]
        shown = [*self.comparisons, *median, *worst]
        width = max(len(x.name) for x in shown)
        columns = f"{'accelerated':>13}{'original':>10}{'limit':>9}"
        lines = [f"{'':{width}}{'largest error':>32}{'RMS error':>32}", " " * width + columns * 2]
        lines += [
            f"{x.name:{width}}{x.accelerated:13.1e}{x.original:10.1e}{x.limit:9.1e}"
            f"{x.rms_accelerated:13.1e}{x.rms_original:10.1e}{x.rms_limit:9.1e}"
            f"  {'ok' if x.ok else 'DIFFERS'}"
            for x in shown
        ]
        if len(worst) < len(each):
            count, differing = len(each), sum(not x.ok for x in each)
            lines.append(f"These are the worst of {count} gradients, of which {differing} differ.")
        if not self.widened:
            lines.append(
                "The model does not run in a wider dtype, so the original is the yardstick."
            )
        return "\n".join(lines)

    __repr__ = __str__
