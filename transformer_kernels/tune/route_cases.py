"""The routes that can be measured, and the sizes at which each one is."""

import itertools
from typing import NamedTuple

from ..backends.tuning import Winners, winners_from
from ..functional import cpu_routes, moe_grouped, routing


class Case(NamedTuple):
    architecture: int | None  # None for a CPU
    op: str
    case: str

    @property
    def name(self) -> str:
        return f"route {self.op} {self.case}"

    @property
    def words(self) -> list[str]:
        return self.case.split()

    @property
    def default(self) -> Winners:
        if self.architecture is None:
            return routing.GUESSED_CPU_ROUTES[self.op][self.case]
        own = routing.ROUTES.get(str(self.architecture), {}).get(self.op, {})
        return winners_from((routing.ROUTES["default"][self.op] | own).get(self.case))

    @property
    def has_one_threshold(self) -> bool:
        """Whether the library knows only a size from which our kernel runs."""
        return self.architecture is not None or self.op == "small"

    @property
    def ignores_size(self) -> bool:
        """A planned layer knows neither its cache's length nor those of its packed sequences."""
        return self.architecture is None and not {"decode", "packed"}.isdisjoint(self.words)


def _joined(*choices: tuple[str, ...]) -> list[str]:
    return [" ".join(words).strip() for words in itertools.product(*choices)]


GPU_CASES = {
    "linear": ["16bit qkv", "16bit residual"],
    "feed_forward": _joined(
        ("16bit",), ("narrow", "medium", "wide"), ("plain", "gated"), ("", "training")
    ),
    "moe": _joined(("16bit",), ("narrow", "wide"), ("", "training")),
    "attention": _joined(
        ("16bit", "fp32"),
        ("d64", "d128", "d256"),
        ("dense", "padded", "scored"),
        ("", "training", "decode"),
    ),
}


def cases_of(architecture: int | None) -> list[Case]:
    """Plain products are first: the other ops' rivals and backward passes take their routes."""
    table = routing.GUESSED_CPU_ROUTES if architecture is None else GPU_CASES
    has_rival = architecture is not None and moe_grouped.has_grouped_product(architecture)
    ops = [op for op in table if op != "moe" or has_rival]
    return [Case(architecture, op, case) for op in ops for case in table[op]]


def sizes_of(case: Case) -> list[int]:
    """Rising. They count tokens, elements for "small", and for attention a sequence's keys."""
    if case.op == "small":
        limit = cpu_routes.SMALL[case.words[1]]
        return [limit // 4, limit // 2, limit, limit * 2]
    if case.architecture is not None:
        if case.op == "attention":
            return [1024, 4096, 16384] if "decode" in case.words else [128, 512, 2048]
        return [moe_grouped.LARGE_BATCH if case.op == "moe" else 128, 1024, 4096, 12288]
    if case.op == "attention":
        return [256, 2048] if "decode" in case.words else [32, 128, 512]
    if case.op == "decode_linear":
        return [1, 4, 8, 16, 64]
    return [16, 128, 1024] if "training" in case.words else [1, 4, 16, 64, 256, 1024]
