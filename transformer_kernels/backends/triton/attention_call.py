"""The arguments that all attention kernels take, for dense and for packed batches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import limits
from ..checks import DECODE_QUERIES
from . import tiles
from .dropout import dropout_of
from .scores import Masks
from .view import View, block_size, dot_precision, view_of

# Lengths never become compile-time constants, or each new one would compile again.
RUNTIME_INTEGERS = ["heads", "blocks", "queries", "keys", "left", "right", "bottom_right"]


class _PackedMasks(NamedTuple):
    """Masks in another order. Triton 3.6 loses a nested stride of 1 unless a None follows it."""

    softcap: float | None
    q_starts: View | None
    k_starts: View | None
    bias: None = None
    attn_mask: None = None
    width: None = None
    key_mask: None = None


def _as_bytes(mask: Tensor | None) -> View | None:
    return None if mask is None else view_of(mask.view(torch.uint8))


@dataclass(frozen=True)
class AttentionCall:
    query: Tensor
    key: Tensor
    value: Tensor
    longest_query: int
    longest_key: int
    seed: Tensor | None
    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float
    bias: Tensor | None = None
    attn_mask: Tensor | None = None
    key_mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.query.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.numel() - 1

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    def length(self, x: Tensor) -> int:
        return x.shape[2 if self.cu_seqlens_q is None else 0]

    def view(self, x: Tensor | None) -> View | None:
        """A packed tensor is one batch that all sequences share."""
        return view_of(x if x is None or self.cu_seqlens_q is None else x.transpose(0, 1))

    def tile(self, kernel: str, kind: str | None = None) -> tiles.Tile:
        if kind is None:
            scored = self.bias is not None or self.attn_mask is not None or self.softcap
            kind = "scored" if scored else "dropout" if self.dropout_p else "plain"
        head_block = block_size(max(self.query.shape[-1], self.value.shape[-1]), 64)
        return tiles.look_up(kernel, self.query, f"d{head_block} {kind}")

    def _masks(self) -> Masks | _PackedMasks:
        if self.cu_seqlens_q is not None:
            return _PackedMasks(
                self.softcap or None, view_of(self.cu_seqlens_q), view_of(self.cu_seqlens_k)
            )
        attn_mask, key_mask = _as_bytes(self.attn_mask), _as_bytes(self.key_mask)
        width = None if self.bias is None and attn_mask is None else self.longest_key
        return Masks(
            self.softcap or None, view_of(self.bias), attn_mask, width, key_mask, None, None
        )

    def arguments(self, tile: tiles.Tile) -> dict[str, Any]:
        queries, keys = self.length(self.query), self.length(self.key)
        endless = queries + keys
        dim, value_dim = self.query.shape[-1], self.value.shape[-1]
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
            "FOLD": self.bias is None and not self.softcap and self.scale > 0,
            "DIM": dim,
            "VALUE_DIM": value_dim,
            "DIM_BLOCK": block_size(dim),
            "VALUE_BLOCK": block_size(value_dim),
            "PRECISION": dot_precision(self.query),
            **tile.options(),
        }


def with_dense_bias(args: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    """T5's bias has its heads innermost. Every sequence reads it, so one copy soon pays."""
    bias = args[index]
    if bias is None or bias.dim() != 4 or bias.stride(3) == 1 or 0 in bias.stride():
        return args
    worthwhile = bias.shape[2] > DECODE_QUERIES and bias.shape[0] < args[0].shape[0]
    worthwhile = worthwhile and limits.is_stored(bias)
    return (*args[:index], bias.contiguous(), *args[index + 1 :]) if worthwhile else args


def dense_call(*args: Any) -> AttentionCall:
    """From the arguments of attention_forward."""
    query, key, value, bias, attn_mask, key_mask, *options = args
    masks: dict[str, Any] = {"bias": bias, "attn_mask": attn_mask, "key_mask": key_mask}
    return AttentionCall(query, key, value, query.shape[2], key.shape[2], *options, **masks)


def packed_call(*args: Any) -> AttentionCall:
    """From the arguments of packed_attention_forward."""
    query, key, value, starts_q, starts_k, seed, max_seqlen_q, max_seqlen_k, *options = args
    longest = min(max_seqlen_q, len(query)), min(max_seqlen_k, len(key))
    offsets: dict[str, Any] = {"cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k}
    return AttentionCall(query, key, value, *longest, seed, *options, **offsets)
