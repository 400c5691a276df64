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
    split: int = 1  # programs for each multiprocessor, or for key_backward the count of launches
    registers: int = 0  # a cap for each thread, which lets more programs share a multiprocessor
    other_form: int = 0  # key_backward has scores by query, and the bulk kernels keep two loops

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
        int(architecture): {case: Tile(*tile) for case, tile in cases.items()}
        for architecture, cases in architectures.items()
    }
    for kernel, architectures in json.loads(PATH.read_text()).items()
}
# A card with no table of its own takes the one that needs the least shared memory.
SMALLEST = 86


def save() -> None:
    """Writes the tables as they now are, a tile to a line."""
    text = json.dumps(TABLES, indent=2)
    PATH.write_text(
        re.sub(r"\[([^]]*)]", lambda tile: f"[{' '.join(tile[1].split())}]", text) + "\n"
    )


def look_up(kernel: str, lead: Tensor, case: str) -> Tile:
    tables = TABLES[kernel]
    table = tables.get(cuda.architecture(lead.get_device()), tables[SMALLEST])
    return table[f"{'fp32' if lead.dtype == torch.float32 else '16bit'} {case}"]
