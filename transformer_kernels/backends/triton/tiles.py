"""The tile tables. tiles.json maps kernel, architecture and case to a tile."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import cuda

PATH = Path(__file__).with_name("tiles.json")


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
            "enable_fp_fusion": True,  # not the default in every Triton
        }


TABLES = {
    kernel: {
        int(architecture): {case: Tile(**tile) for case, tile in cases.items()}
        for architecture, cases in architectures.items()
    }
    for kernel, architectures in json.loads(PATH.read_text()).items()
}
# A card with no table of its own takes the one that needs the least shared memory.
SMALLEST = 86


def _without_defaults(tile: Tile) -> dict[str, int]:
    return {k: x for k, x in tile._asdict().items() if x != Tile._field_defaults.get(k)}


def save() -> None:
    """Writes the tables as they now are, a tile to a line."""
    named = {
        kernel: {
            architecture: {case: _without_defaults(tile) for case, tile in cases.items()}
            for architecture, cases in architectures.items()
        }
        for kernel, architectures in TABLES.items()
    }
    text = json.dumps(named, indent=2)
    PATH.write_text(re.sub(r"{([^{}]*)}", lambda m: f"{{{' '.join(m[1].split())}}}", text) + "\n")


def look_up(kernel: str, input: Tensor, case: str) -> Tile:
    tables = TABLES[kernel]
    table = tables.get(cuda.architecture(input.get_device()), tables[SMALLEST])
    return table[f"{'fp32' if input.dtype == torch.float32 else '16bit'} {case}"]
