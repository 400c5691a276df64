"""The tile tables. tiles.json maps kernel, architecture and case to a tile."""

import json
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

    def options(self) -> dict[str, int]:
        """The launch arguments that every kernel takes."""
        return {
            "ROWS": self.rows,
            "COLS": self.cols,
            "num_warps": self.warps,
            "num_stages": self.stages,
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
_SMALLEST = 86


def _look_up(kernel: str, lead: Tensor, case: str) -> Tile:
    tables = TABLES[kernel]
    table = tables.get(cuda.architecture(lead.get_device()), tables[_SMALLEST])
    return table[f"{'fp32' if lead.dtype == torch.float32 else '16bit'} {case}"]


def for_attention(kernel: str, query: Tensor, head_block: int, extras: bool) -> Tile:
    """`extras` are a bias, a full mask or dropout, which each hold another tile of scores."""
    return _look_up(kernel, query, f"d{max(head_block, 64)} {'extras' if extras else 'plain'}")


def for_feed_forward(kernel: str, input: Tensor, gated: bool) -> Tile:
    return _look_up(kernel, input, "gated" if gated else "plain")
