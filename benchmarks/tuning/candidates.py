"""For each entry of the tile tables: the tiles to try, and the launches to try them on."""

from typing import Any

import torch
from torch import Tensor

from transformer_kernels.backends import outputs
from transformer_kernels.backends.arguments import Attention
from transformer_kernels.backends.triton.tiles import Tile

Launch = tuple[str, tuple[Any, ...]]  # an op and its arguments


def _tiles(text: str, **fields: Any) -> list[Tile]:
    """Words of rows, columns, warps and stages, then perhaps `r` and a cap on registers."""
    parts = (word.partition("r") for word in text.split())
    return [
        Tile(*map(int, sizes.split(",")), registers=int(cap or 0), **fields)
        for sizes, _, cap in parts
    ]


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


def tiles_for(kernel: str, case: str) -> list[Tile]:
    precision, kind, *_ = case.split()
    if kernel == "cross_entropy":
        return _tiles(
            "1,2048,4,1 1,4096,4,1 1,4096,8,1 1,8192,8,1 1,8192,16,1 1,8192,16,1r64 1,16384,32,1"
        )
    if kernel == "matvec":
        if kind == "few":
            sizes, depths = "16,16,2,1 16,16,4,1 16,32,4,1 16,64,4,1", (64, 128, 256, 512)
        elif case.endswith("conv1d"):
            sizes, depths = "1,8,4,1 1,16,4,1 1,16,8,1 1,32,8,1", (128, 256, 512)
        else:
            sizes, depths = "1,1,4,1 1,2,4,1 1,4,4,1 1,8,4,1 1,8,8,1", (512, 1024, 2048)
        return [tile for depth in depths for tile in _tiles(sizes, depth=depth)]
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
        return _tiles("128,64,4,3 128,64,4,2", depth=64, programs_per_sm=2) + _tiles(
            "128,64,8,4 128,128,8,3 128,128,8,4", depth=64
        )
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


class Operands:
    """On the CPU they are only compiled for, so few rows will do."""

    def __init__(self, case: str, device: torch.device) -> None:
        self._dtype = torch.float32 if case.startswith("fp32") else torch.bfloat16
        self._device, self._real = device, device.type == "cuda"
        self._seed = torch.tensor([1], device=device)

    def _normal(self, *shape: int) -> Tensor:
        x = torch.empty(shape, dtype=self._dtype, device=self._device)
        return x.normal_() if self._real else x

    def _attention(
        self, needs: int, dim: int, kind: str, length: int, padded: bool, right: int
    ) -> Launch:
        batch, heads = 16384 // length if self._real else 2, 1024 // max(dim, 85)
        q, k, v = (self._normal(batch, length, heads, dim).transpose(1, 2) for _ in "qkv")
        shortest = length // 5 if right < 0 else length
        lengths = torch.linspace(shortest, length, batch, device=self._device).view(-1, 1, 1, 1)
        real = torch.arange(length, device=self._device) < lengths if padded else None
        bias = self._normal(1, heads, length, length) if kind == "scored" else None
        options = (dim**-0.5, -1, right, False, 0.1 * (kind == "dropout"), 0.0)
        arguments = (q, k, v, bias, None, None, None, real, self._seed, *options)
        if not needs:
            return "attention_forward", arguments
        if self._real:
            out, stats = torch.ops.transformer_kernels.attention_forward(*arguments)
        else:
            out, stats = outputs.attention_forward(Attention(*arguments))
        return "attention_backward", (
            self._normal(batch, length, heads, dim).transpose(1, 2),
            out,
            stats,
            *arguments,
            needs,
            False,
        )

    def _decode(self, dim: int, queries: int, batch: int, keys: int) -> Launch:
        k, v = (self._normal(batch, 8, keys, dim) for _ in "kv")
        used = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=self._device)
        options = (dim**-0.5, -1, 0, True, 0.0, 0.0)
        return "attention_forward", (
            self._normal(batch, 32, queries, dim),
            k,
            v,
            *[None] * 4,
            used,
            None,
            *options,
        )

    def _feed_forward(
        self, backward: bool, gated: bool, tokens: int, keep: bool, dense: bool
    ) -> Launch:
        # The TMA kernels take only dense rows.
        x = self._normal(tokens if self._real else min(tokens, 320), 768 if dense else 832)[:, :768]
        weight, bias = self._normal(3072, 768) / 28, self._normal(3072)
        activation = "silu" if gated else "gelu"
        if backward:
            products = self._normal(1 + gated, len(x), 3072)
            return "feed_forward_backward", (
                x,
                weight.view(768, 3072),
                products,
                None,
                activation,
                0.0,
                7,
            )
        gate = (weight.flip(0), bias) if gated else (None, None)
        # The second product is not ours, so it is made small.
        last = (weight.view(768, 3072)[:8], None)
        return "feed_forward_forward", (
            x,
            weight,
            bias,
            *gate,
            *last,
            None,
            None,
            activation,
            0.0,
            keep,
        )

    def _projections(self, tokens: int) -> list[Launch]:
        x, hidden = (
            self._normal(tokens if self._real else min(tokens, 320), n) for n in (768, 3072)
        )
        layers = [y for _ in "qkv" for y in (self._normal(768, 768) / 28, self._normal(768))]
        last = (self._normal(768, 3072) / 55, layers[1])
        return [("linear_forward", (hidden, *last, x)), ("qkv_forward", (x, *layers))]

    def _matvec(self, tokens: int, conv1d: bool) -> list[Launch]:
        """A feed-forward's two products, too large for the L2 cache as a model's weights are."""
        width, hidden = (4096, 14336) if self._real else (256, 512)
        x, absent = self._normal(tokens, width), (None, None)

        def layer(units: int, features: int) -> tuple[Tensor, None]:
            weight = self._normal(units, features) * features**-0.5
            return weight.view(features, units).T if conv1d else weight, None

        first = (x, x[0], None, *layer(hidden, width), *layer(hidden, width), *absent, None)
        second = (self._normal(tokens, hidden), *absent, *layer(width, hidden), *absent, *absent, x)
        return [
            ("decode_linear", (*first, *absent, "rms", 1e-5, 0.0, False, False, "silu", False)),
            ("decode_linear", (*second, *absent, "", 0.0, 0.0, False, False, "", False)),
        ]

    def launches(self, kernel: str, case: str) -> list[Launch]:
        _, kind, *rest = case.split()
        if kernel == "cross_entropy":
            rows = 4096 if self._real else 2
            target = torch.arange(rows, device=self._device)
            logits = self._normal(rows, 50304)[:, :50257]
            return [
                (
                    "cross_entropy_rows",
                    (logits, target, torch.ones_like(target).float(), 0.0, 1.0, 0.0),
                )
            ]
        if kernel == "matvec":
            return self._matvec(1 if kind == "one" else 8, rest == ["conv1d"])
        if kernel == "linear":
            return self._projections(128 if kind == "short" else 12000)
        if kernel.startswith(("hidden", "tma")):
            backward, gated = kernel.endswith("backward"), kind == "gated"
            sizes = [(128, False)] if rest else [(12000, True), (12000, False)][: 2 - backward]
            return [
                self._feed_forward(backward, gated, *size, kernel.startswith("tma"))
                for size in sizes
            ]
        dim = int(kind[1:])
        if kernel == "decode":
            queries = 1 if rest == ["few"] else 16
            return [
                self._decode(dim, queries, *size) for size in ((2, 16384), (16, 4096), (2, 1024))
            ]
        needs = {"query_backward": 1, "key_backward": 6, "bias_backward": 8}.get(kernel, 0)
        # Padded, and causal. Plain attention is also tried with no mask at all.
        variants = [(512, rest != ["scored"], -1), (1024, rest != ["scored"], 0)]
        variants += [(512, False, -1), (1024, False, -1)] * (rest == ["plain"] and dim == 64)
        return [self._attention(needs, dim, rest[0], *variant) for variant in variants]
