"""The tiles to try for each entry of the tile tables."""

from typing import Any

from ..backends.triton.tiles import Tile


def _tiles(text: str, **fields: Any) -> list[Tile]:
    """Words of rows, columns, warps and stages, then perhaps `r` and a cap on registers."""
    tiles = []
    for word in text.split():
        sizes, _, cap = word.partition("r")
        rows, cols, warps, stages = map(int, sizes.split(","))
        tiles.append(Tile(rows, cols, warps, stages, registers=int(cap or 0), **fields))
    return tiles


_OVER_KEYS = {
    "d64": "128,64,4,3 128,64,4,2 128,128,4,2 128,64,8,3 128,64,8,3r128 128,128,8,3 128,32,8,3r128 "
    "64,64,4,3 64,64,4,3r168 64,64,4,2r128 64,128,4,2 64,128,4,2r168 64,32,4,3r128 128,32,4,3",
    "d128": "128,64,8,3 128,128,8,2 128,32,8,3 64,64,4,3 64,64,4,2 64,128,4,2 64,32,4,3",
    "d256": "128,32,8,2 128,64,8,2 64,32,4,2 64,32,8,1",
}
_OVER_QUERIES = {
    "d64": "64,128,8,2 64,128,8,3 32,128,8,3 32,128,4,3 64,64,4,2 64,64,4,3 64,64,4,2r168 "
    "32,64,4,3 32,64,4,3r168 32,64,4,3r128",
    "d128": "32,128,8,3 64,128,8,2 32,64,4,3 64,64,4,2",
    "d256": "16,64,8,1 32,128,8,2 32,64,4,2",
}


def _for_experts(kernel: str, size: str) -> list[Tile]:
    if kernel == "moe_few":
        sizes, depths = "16,16,4,4 16,16,4,6 16,16,8,3 16,16,8,4 16,16,8,6 16,32,8,3", [32, 64, 128]
    elif size == "few":
        sizes, depths = "16,32,2,4 16,32,4,3 16,32,4,4 16,32,4,6 16,64,4,4", [64, 128, 256]
    elif size == "short":
        sizes, depths = "16,128,4,4 32,64,4,4 32,128,4,4 64,64,4,4 64,128,4,3", [64, 128]
    else:
        sizes = "128,128,8,3 128,128,8,3r128 128,128,8,4 128,128,4,3 128,256,8,3 128,256,8,4"
        sizes, depths = f"{sizes} 256,128,8,3 64,128,4,3 64,256,4,3", [32, 64]
    return [tile for depth in depths for tile in _tiles(sizes, depth=depth)]


def tiles_for(kernel: str, case: str) -> list[Tile]:
    precision, kind, *_ = case.split()
    if kernel == "cross_entropy":
        return _tiles(
            "1,2048,4,1 1,4096,4,1 1,4096,8,1 1,8192,8,1 1,8192,16,1 1,8192,16,1r64 1,16384,32,1"
        )
    if kernel == "matvec":
        if kind == "few":
            sizes, depths = "16,16,2,1 16,16,4,1 16,32,4,1 16,64,4,1", [64, 128, 256, 512]
        elif case.endswith(("int8", "4bit")):
            # A block is as deep as one run of codes for each thread, so no thread needs another's.
            run = 16 if case.endswith("int8") else 32
            shapes = [(cols, warps) for warps in (1, 2, 4) for cols in (1, 2, 4, 8)]
            return [Tile(1, cols, warps, 1, depth=32 * warps * run) for cols, warps in shapes]
        elif case.endswith("conv1d"):
            sizes, depths = "1,8,4,1 1,16,4,1 1,16,8,1 1,32,8,1", [128, 256, 512]
        else:
            sizes, depths = "1,1,4,1 1,2,4,1 1,4,4,1 1,8,4,1 1,8,8,1", [512, 1024, 2048]
        return [tile for depth in depths for tile in _tiles(sizes, depth=depth)]
    if kernel.startswith("moe"):
        return [] if precision == "fp32" else _for_experts(kernel, kind)
    if kernel == "cache_attention":
        sizes = "16,16,8,2 16,16,8,3 16,32,4,2 16,32,8,2 16,32,8,3 16,64,8,2"
        sizes += " 32,32,8,2 32,64,8,2 64,32,8,2" * case.endswith("latent")
        return [] if precision == "fp32" else _tiles(sizes)
    if kernel == "decode":
        sizes = (
            "16,32,4,2 16,64,4,2 16,64,8,2"
            if precision == "fp32"
            else (
                "16,64,4,3 16,128,4,2 16,128,4,3 16,64,2,3 16,32,1,3 64,64,4,3"
                if case.endswith("few")
                else "64,64,4,3 64,128,4,2 32,64,4,3 64,32,4,3"
            )
        )
        return [tile for count in (1, 2, 4) for tile in _tiles(sizes, programs_per_sm=count)]
    if precision == "fp32":
        if kernel not in ("attention_forward", "query_backward", "key_backward") or kind == "d256":
            return []  # torch's own kernels are faster without tensor cores
        sizes = "64,32,4,1 64,32,4,2 64,64,4,1 128,32,8,1 128,32,8,2 32,32,4,1"
        if kernel != "key_backward":
            return _tiles(sizes)
        return _tiles(
            "32,64,4,1 64,64,4,1 64,64,8,1 32,32,4,1",
            scores_by_query=True,
            values_apart=kind != "d64",
        )
    if kernel in ("attention_forward", "query_backward"):
        return _tiles(_OVER_KEYS[kind])
    if kernel == "key_backward":
        forms = {"d64": [False], "d128": [False, True], "d256": [True]}[kind]
        extra = _tiles("64,64,4,2 64,64,4,3 128,64,8,2 64,128,8,2", scores_by_query=True) * (
            kind == "d64" and "plain" not in case
        )
        return extra + [
            tile for apart in forms for tile in _tiles(_OVER_QUERIES[kind], values_apart=apart)
        ]
    if kernel == "bias_backward":
        return _tiles("64,64,4,1 64,64,4,2 64,64,4,3 128,64,8,2 128,64,8,3 64,128,4,2 64,32,4,2")
    if kernel.startswith("tma") and kind == "gated":
        # With two sums in one flattened loop, ptxas waits for each tensor-core instruction.
        form = {"depth": 64, "two_loops": kernel == "tma_forward"}
        pairs = _tiles("128,64,4,3 128,64,4,2", programs_per_sm=2, **form)
        return pairs + _tiles("128,64,8,4 128,128,8,3 128,128,8,4", **form)
    if kernel.startswith("tma"):
        pairs = _tiles(
            "128,128,4,3 128,128,4,2 128,128,8,2r128 128,128,8,3r128 64,256,4,2",
            depth=64,
            programs_per_sm=2,
        )
        pairs += _tiles("128,128,4,4 128,128,8,4r128", depth=32, programs_per_sm=2) + _tiles(
            "64,128,4,2", depth=64, programs_per_sm=3
        )
        every = pairs + _tiles("128,256,8,3 128,256,8,4 128,128,8,4", depth=64)
        return every + [t._replace(two_loops=True) for t in pairs]
    if case.endswith("short"):
        return [
            t for depth in (64, 128) for t in _tiles("64,32,4,4 64,64,4,4 32,32,4,4", depth=depth)
        ]
    wide = "128,128,8,3r128 128,128,4,3 128,256,8,3 128,128,8,4 " * (kind != "gated")
    return _tiles(wide + "128,64,4,3 128,64,8,4r128 64,128,4,3 128,128,8,3 64,64,4,4", depth=64)
