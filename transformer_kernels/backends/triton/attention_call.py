"""The arguments that all attention kernels take, for dense and for packed batches."""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import arguments, checks
from . import tile_choice, tiles
from .dropout import dropout_of
from .scores import Masks
from .view import View, block_size, dot_precision, view_of

# Lengths never become compile-time constants, or each new one would compile again.
RUNTIME_INTEGERS = ["heads", "blocks", "queries", "keys", "left", "right", "bottom_right"]

Forward = arguments.Attention | arguments.PackedAttention
Backward = arguments.AttentionBackward | arguments.PackedAttentionBackward
Call = TypeVar("Call", bound=Forward | Backward)


def _as_bytes(mask: Tensor | None) -> View | None:
    return None if mask is None else view_of(mask.view(torch.uint8))


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float
    attn_mask: Tensor | None = None
    mask_blocks: Tensor | None = None
    key_mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None

    @classmethod
    def of(cls, call: Forward | Backward) -> "AttentionCall":
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: x for name, x in call._asdict().items() if name in names})

    @property
    def is_packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        return self.query.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.numel() - 1

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    @property
    def longest_query(self) -> int:
        return self._longest(self.query, self.max_seqlen_q)

    @property
    def longest_key(self) -> int:
        return self._longest(self.key, self.max_seqlen_k)

    def _longest(self, x: Tensor, limit: int | None) -> int:
        return self.length(x) if limit is None else min(limit, self.length(x))

    def length(self, x: Tensor) -> int:
        return x.shape[0 if self.is_packed else 2]

    def view(self, x: Tensor | None) -> View | None:
        """A packed tensor is one batch that all sequences share."""
        return view_of(x.transpose(0, 1) if x is not None and self.is_packed else x)

    def tile(self, kernel: str, kind: str | None = None) -> tiles.Tile:
        if kind is None:
            operands = (self.bias, self.alibi_slopes, self.attn_mask)
            scored = self.softcap or any(x is not None for x in operands)
            kind = "scored" if scored else "dropout" if self.dropout_p else "plain"
        head_block = block_size(max(self.query.shape[-1], self.value.shape[-1]), 64)
        return tile_choice.look_up(kernel, self.query, f"d{head_block} {kind}")

    def _masks(self) -> Masks:
        width = None if self.bias is None and self.attn_mask is None else self.longest_key
        if self.bias is not None and self.bias.shape[3] > 1:
            width = self.bias.shape[3]
        return Masks(
            softcap=self.softcap or None,
            alibi_slopes=view_of(self.alibi_slopes),
            bias=view_of(self.bias),
            attn_mask=_as_bytes(self.attn_mask),
            width=width,
            height=self.longest_query if self.is_packed and self.bias is not None else None,
            blocks=view_of(self.mask_blocks),
            key_mask=_as_bytes(self.key_mask),
            q_starts=view_of(self.cu_seqlens_q),
            k_starts=view_of(self.cu_seqlens_k),
        )

    def arguments(self, tile: tiles.Tile) -> dict[str, Any]:
        queries, keys = self.length(self.query), self.length(self.key)
        endless = queries + keys
        dim, value_dim = self.query.shape[-1], self.value.shape[-1]
        is_plain = self.bias is None and self.alibi_slopes is None and not self.softcap
        # Three bfloat16 parts hold all of a float32's bits, and multiply on tensor cores.
        can_split = max(dim, value_dim) <= checks.MAX_SPLIT_HEAD_SIZE
        return {
            "query": self.view(self.query),
            "key": self.view(self.key),
            "value": self.view(self.value),
            "masks": self._masks(),
            "dropout": dropout_of(self.dropout_p, self.seed),
            "heads": self.query.shape[1],
            "GROUP": self.group,
            "queries": queries,
            "keys": keys,
            "left": endless if self.left < 0 else min(self.left, endless),
            "right": endless if self.right < 0 else min(self.right, endless),
            "bottom_right": int(self.bottom_right),
            "scale": self.scale,
            # Folding a scale into the exponent keeps the maximum only if the scale is positive.
            "FOLD": is_plain and self.scale > 0,
            "DIM": dim,
            "VALUE_DIM": value_dim,
            "DIM_BLOCK": block_size(dim),
            "VALUE_BLOCK": block_size(value_dim),
            "PRECISION": dot_precision(self.query, exact="bf16x6" if can_split else "ieee"),
            **tile.options(),
        }


def with_dense_bias(call: Call) -> Call:
    """T5's bias has its heads innermost. Every sequence reads it, so one copy soon pays."""
    bias = call.bias
    if bias is None or bias.dim() != 4 or bias.stride(3) == 1 or 0 in bias.stride():
        return call
    is_shared = bias.shape[2] > checks.DECODE_QUERIES and bias.shape[0] < call.query.shape[0]
    if not (is_shared and checks.is_stored(bias)):
        return call
    return call._replace(bias=bias.contiguous())  # type: ignore[return-value]
