"""The one accuracy rule, which the command and the tests share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Of two equally accurate kernels, one's worst error is twice the other's in about one small draw
# of 200. So after a miss the rule decides on this many draws together, the failed one among them.
DRAWS = 8

# How each measure sizes a tensor, and its floor in roundings.
_MEASURES: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "worst": (lambda x: x.abs().max(), 4),
    "RMS": (lambda x: x.square().mean().sqrt(), 2),
}

# Results and gradients by name: ours, those of torch's own ops, and the reference's in float64.
Draw = Sequence[dict[str, Tensor]]


class Fault(Exception):
    """Fails a case. Its message says all, so the report shows no traceback."""


class Grade(NamedTuple):
    share_of_limit: float  # the largest that any error takes
    fault: str | None = None


def grade(ours: Tensor, baseline: Tensor, exact: Tensor, name: str = "output") -> Grade:
    """Against float64, our worst and RMS errors are at most twice torch's, plus a few roundings."""
    if (ours.shape, ours.dtype) != (baseline.shape, baseline.dtype):
        found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (ours, baseline))
        return Grade(math.inf, f"{name} is {found}, and torch's is {wanted}")
    if ours.numel() == 0:
        return Grade(0.0)
    info, share = torch.finfo(ours.dtype), 0.0
    ours, baseline, exact = (x.detach().cpu().double() for x in (ours, baseline, exact))
    if not baseline.isfinite().all():
        return Grade(math.inf, f"torch's {name} is not finite, so it sets no bound")
    for label, (size, roundings) in _MEASURES.items():
        floor = roundings * info.eps / 2 * (size(exact) + info.tiny)
        error, limit = float(size(ours - exact)), float(2 * size(baseline - exact) + floor)
        share = max(share, math.inf if math.isnan(error / limit) else error / limit)
        if not error <= limit:
            return Grade(share, f"{name}: {label} error {error:.3g} is above {limit:.3g}")
    return Grade(share)


def _grade_together(draws: Sequence[Draw]) -> Grade:
    ours, baseline, exact = (
        {name: torch.stack([draw[name] for draw in rival]) for name in rival[0]}
        for rival in zip(*draws, strict=True)
    )
    if not ours.keys() == baseline.keys() == exact.keys():
        return Grade(math.inf, f"it gave {list(ours)}, and torch gave {list(baseline)}")
    grades = [grade(ours[name], baseline[name], exact[name], name) for name in ours]
    return max(grades, key=lambda x: (x.fault is not None, x.share_of_limit))


def grade_draws(first: Draw, another: Callable[[int], Draw]) -> Grade:
    """`another(number)` gives the same problem with other roundings, and is called after a miss."""
    found = _grade_together([first])
    return _grade_together([first, *map(another, range(1, DRAWS))]) if found.fault else found
