"""The CPU's routes: guesses by the processor's vendor, and over them what the tuner measured."""

import itertools
import sys
from collections.abc import Collection, Mapping
from typing import Literal

import torch

from ..backends.checks import DECODE_QUERIES
from ..backends.tuning import Winners, ours_from, winners_from

Table = dict[str, dict[str, Winners]]  # by op, and by case: a precision and then a use

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

# Each op's uses. Sizes count tokens, and for attention the queries of one sequence.
USES = {
    "linear": ("inference", "training"),
    "feed_forward": ("inference", "training"),
    "decode_linear": ("inference",),  # a step of generation: its norms and products, fused
    "attention": (
        *map(" ".join, itertools.product(("dense", "padded", "packed"), ("inference", "training"))),
        *("scored inference", "scored training", "dense decode", "padded decode", "scored decode"),
    ),
}

# Under so many elements torch's own op wins: it costs a few microseconds less to reach.
SMALL = {
    "attention": 1 << 18,
    "layer_norm": 1 << 16,
    "projection_weight": 1 << 14,
    "projection_input": 1 << 9,
}

_FEW_ROWS = 4  # for which the time goes to reading weights, whoever has the faster arithmetic


def left_to_torch_on(vendor: str, has_amx: bool) -> dict[str, Collection[torch.dtype]]:
    """Measured on AMD, where MKL is slow. The others follow published figures."""
    # Our kernels use neither AMX nor Arm's 16-bit instructions.
    special = [torch.bfloat16] if has_amx else []
    if vendor == "arm":
        special = [torch.bfloat16, torch.float16]
    linear = special if vendor == "amd" else list(PRECISIONS)
    return {"attention": special, "feed_forward": special, "linear": linear}


def _guess(op: str, use: str, on_torch: Collection[str]) -> Winners:
    """`on_torch` has the ops whose large calls torch is expected to win in this precision."""
    if op in ("feed_forward", "decode_linear") and "feed_forward" in on_torch:
        return {0: "ours", _FEW_ROWS + 1: "torch"}
    if op == "decode_linear" and "linear" in on_torch:
        return {0: "ours", DECODE_QUERIES + 1: "torch"}
    return {0: "torch" if op in on_torch and not use.endswith("decode") else "ours"}


def guesses(left_to_torch: Mapping[str, Collection[torch.dtype]]) -> Table:
    """It holds every case that there is. Those of the op "small" are the rows of `SMALL`."""
    table: Table = {op: {} for op in (*USES, "small")}
    for dtype, precision in PRECISIONS.items():
        on_torch = [op for op, dtypes in left_to_torch.items() if dtype in dtypes]
        for op, uses in USES.items():
            table[op] |= {f"{precision} {use}": _guess(op, use, on_torch) for use in uses}
        for row, limit in SMALL.items():
            if row != "attention" or dtype == torch.float32:  # it has no shortcut in 16 bits
                table["small"][f"{precision} {row}"] = winners_from(limit)
    return table


class CpuRoutes:
    """A table of routes, laid out so that a call needs only look-ups."""

    def __init__(self, guessed: Table, measured: Table | None = None) -> None:
        """Measured cases that this release does not have are skipped."""
        self.table: Table = {
            op: {case: (measured or {}).get(op, {}).get(case, x) for case, x in cases.items()}
            for op, cases in guessed.items()
        }
        # What an op and a dtype settle by themselves. Where there is no entry, our kernel runs.
        self.by_dtype: dict[str, dict[torch.dtype, Literal["torch", "either"]]] = {}
        for op in ("linear", "feed_forward", "attention"):
            self.by_dtype[op] = {}
            for dtype, precision in PRECISIONS.items():
                cases = [self.table[op][f"{precision} {use}"] for use in USES[op]]
                winners = {winner for case in cases for winner in case.values()}
                if "torch" in winners:
                    # The other ops keep dropout on our kernels, so they have to see each call.
                    always = op == "linear" and "ours" not in winners
                    self.by_dtype[op][dtype] = "torch" if always else "either"
        self.depend_on_size = any("either" in x.values() for x in self.by_dtype.values())

        self.small: dict[tuple[str, torch.dtype], int] = {}
        for row, (dtype, precision) in itertools.product(SMALL, PRECISIONS.items()):
            if winners_of_row := self.table["small"].get(f"{precision} {row}"):
                least = ours_from(winners_of_row)
                self.small[row, dtype] = sys.maxsize if least is None else least
