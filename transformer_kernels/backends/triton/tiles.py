"""The shipped tile tables. tiles.json maps kernel, architecture and case to a tile."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

PATH = Path(__file__).with_name("tiles.json")

_POWERS_OF_TWO = [1 << exponent for exponent in range(17)]
_POSSIBLE = {
    "rows": _POWERS_OF_TWO,
    "cols": _POWERS_OF_TWO,
    "warps": (1, 2, 4, 8, 16, 32),
    "stages": range(1, 17),
    "depth": (0, *_POWERS_OF_TWO),
    "registers": (0, *range(24, 256)),
    "programs_per_sm": range(1, 33),
}


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    depth: int = 0  # of a matrix product's step; attention takes the whole head
    registers: int = 0  # a cap for each thread, which lets more programs share a multiprocessor
    programs_per_sm: int = 1  # where the kernel chooses its count of programs
    values_apart: bool = False  # key_backward runs twice, since both sums do not fit the registers
    scores_by_query: bool = False  # key_backward multiplies as the forward pass does, to the bit
    two_loops: bool = False  # a TMA kernel's loops over tiles and over the depth stay apart

    def options(self) -> dict[str, int | None]:
        """The launch arguments that every kernel takes."""
        return {
            "ROWS": self.rows,
            "COLS": self.cols,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers or None,
        }

    def named_fields(self) -> dict[str, int]:
        """As a file holds them: those that are not at their defaults."""
        return {k: x for k, x in self._asdict().items() if x != self._field_defaults.get(k)}

    def impossible_field(self) -> str | None:
        """The first whose value no kernel takes on any GPU."""
        for name, value in self._asdict().items():
            kind = int if name in _POSSIBLE else bool
            if type(value) is not kind or value not in _POSSIBLE.get(name, (False, True)):
                return name
        return None


TABLES = {
    kernel: {
        int(architecture): {case: Tile(**tile) for case, tile in cases.items()}
        for architecture, cases in architectures.items()
    }
    for kernel, architectures in json.loads(PATH.read_text()).items()
}
# A card with no table of its own takes the one that needs the least shared memory.
SMALLEST = 86


def table_for(kernel: str, architecture: int) -> dict[str, Tile]:
    """Empty if the kernel is not for that architecture, as the TMA's are only for Hopper."""
    tables = TABLES[kernel]
    return tables.get(architecture) or tables.get(SMALLEST, {})


def as_text(document: dict[str, Any]) -> str:
    """JSON with each innermost object, such as a tile, on one line."""
    text = json.dumps(document, indent=2)
    return re.sub(r"{\n([^{}]*)}", lambda m: f"{{{' '.join(m[1].split())}}}", text) + "\n"
