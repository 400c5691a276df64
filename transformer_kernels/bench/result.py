"""What `benchmark` measured."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..verify.comparison import Verification
from .profile import Profile

STOCK, ACCELERATED, COMPILE = "stock", "accelerated", "torch.compile"
BACKEND = "our compile backend"


@dataclass(frozen=True)
class Timing:
    ms: float  # the median for one call
    throughput: float  # in the benchmark's unit, for each second
    peak_mb: float  # the most that a call adds
    profile: Profile
    saved_mb: float | None = None  # for the backward pass
    first_token_ms: float | None = None
    share_of_peak: float | None = None  # of the hardware's arithmetic, where the work is counted


@dataclass(frozen=True)
class Benchmark:
    title: str
    batch: str
    unit: str
    timings: dict[str, Timing]  # by the names above. The last two are there on request
    verification: Verification
    hardware: str
    versions: dict[str, str]
    absent: dict[str, str] = field(default_factory=dict)  # why a rival has no timing
    backend_verification: Verification | None = None

    @property
    def verifications(self) -> dict[str, Verification]:
        """By the rivals that are ours."""
        both = {ACCELERATED: self.verification, BACKEND: self.backend_verification}
        return {name: x for name, x in both.items() if x is not None}

    @property
    def ok(self) -> bool:
        return all(x.ok for x in self.verifications.values())

    @property
    def speed_up(self) -> float:
        return self.timings[STOCK].ms / self.timings[ACCELERATED].ms

    def as_dict(self) -> dict[str, Any]:
        """Plain values. JSON has no infinity, so an infinite error is None."""
        text = json.dumps(dataclasses.asdict(self))
        return {
            "speed_up": self.speed_up,
            "same_answers": self.ok,
            **json.loads(text, parse_constant=lambda _: None),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON."""
        write_json(self.as_dict(), Path(path))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a matplotlib figure, and saves it if given a path."""
        from . import plot

        return plot.draw([self], None if path is None else Path(path))

    def __str__(self) -> str:
        from . import tables

        return f"{self.title}, {self.hardware}\n{tables.report([self])}"

    __repr__ = __str__


def write_json(value: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")
