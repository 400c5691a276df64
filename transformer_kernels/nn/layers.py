"""The encoder and decoder layers. Children that are not plain are called, as torch does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.ir.masks import Band, Mask
from ..engine.ir.packing import Padding
from ..engine.plain import is_dense, why_not_plain
from ..engine.state import stock_type
from . import planned
from .attention import sorted_masks
from .drop_in import drop_in

_ATTENTIONS = ("self_attn", "multihead_attn")


def _as_floats(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _for_a_child(layer: Any, module: nn.Module, x: Tensor, given: Sequence[Any]) -> list[Any]:
    """torch's encoder layer hands on float masks, and a user's own attention may add to them."""
    memory, mask, padding, is_causal = given
    if isinstance(layer, nn.TransformerEncoderLayer):
        mask, padding = _as_floats(mask, x.dtype), _as_floats(padding, x.dtype)
    return [memory, mask, padding, is_causal]


def _for_the_kernels(module: Any, x: Tensor, given: Sequence[Any], batched: bool) -> list[Any]:
    memory, mask, padding, is_causal = given
    source = x if memory is None else memory
    batch_axis = 0 if module.batch_first else 1
    batch, queries, keys = (
        x.shape[batch_axis],
        x.shape[1 - batch_axis],
        source.shape[1 - batch_axis],
    )
    if source.dim() != 3 or source.shape[batch_axis] != batch:
        raise ValueError(f"memory must have the batch size of tgt, not shape {list(source.shape)}")
    scores = (batch, module.num_heads, queries, keys)
    visible, added, is_causal = sorted_masks(scores, padding, mask, is_causal, batched)
    added = None if added is None else added.to(x.dtype)
    if not is_causal and (visible is None or mask is not None):
        return [memory, visible, added, None]
    real = None if visible is None else Padding(visible[:, 0, 0])
    return [memory, Mask(None, torch.bool, real, Band(right=0 if is_causal else -1)), added, None]


def _run(layer: Any, x: Tensor, *attentions: Sequence[Any]) -> Tensor | None:
    """Each attention is given as its memory, mask, padding mask and causality."""
    if not is_dense(x) or x.dim() not in (2, 3):
        return None
    batched, axis = x.dim() == 3, 0
    if not batched:
        modules = [getattr(layer, name) for name in _ATTENTIONS[: len(attentions)]]
        if any(stock_type(m) is not nn.MultiheadAttention or why_not_plain(m) for m in modules):
            return None
        if any(m.bias_k is not None or m.add_zero_attn for m in modules):
            return None
        axis = 0 if layer.self_attn.batch_first else 1
        x = x.unsqueeze(axis)
        attentions = tuple(
            (None if given[0] is None else given[0].unsqueeze(axis), *given[1:])
            for given in attentions
        )

    def prepare(called: Sequence[str]) -> list[Any]:
        arguments = [x]
        for name, given in zip(_ATTENTIONS, attentions, strict=False):
            module = getattr(layer, name)
            if name in called:
                arguments += _for_a_child(layer, module, x, given)
            else:
                arguments += _for_the_kernels(module, x, given, batched)
        return arguments

    out = planned.run(layer, x, [y for given in attentions for y in given], prepare)
    return out if batched or out is None else out.squeeze(axis)


def _encode_nested(layer: Any, src: Tensor) -> Tensor | None:
    """torch's own encoder hands its layers a nested tensor in place of a padding mask."""
    lengths = [len(row) for row in src.unbind()]
    x = torch.nested.to_padded_tensor(src, 0.0)
    padding = (torch.arange(x.shape[1]) >= torch.tensor(lengths)[:, None]).to(x.device)
    out = _run(layer, x, (None, None, padding, False))
    if out is None:
        return None
    return torch.nested.as_nested_tensor([row[:n] for row, n in zip(out, lengths, strict=True)])


@drop_in
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`nn.TransformerEncoderLayer` on the fused kernels, in training and inference."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        unmasked = src_mask is None and src_key_padding_mask is None and not is_causal
        if type(src) is Tensor and src.is_nested and unmasked:
            out = _encode_nested(self, src)
        else:
            out = _run(self, src, (None, src_mask, src_key_padding_mask, is_causal))
        if out is not None:
            return out
        stock = nn.TransformerEncoderLayer
        return stock.forward(self, src, src_mask, src_key_padding_mask, is_causal)


@drop_in
class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`nn.TransformerDecoderLayer` on the fused kernels, in training and inference."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = (None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        out = _run(self, tgt, own, cross) if is_dense(memory) and memory.numel() else None
        if out is not None:
            return out
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        stock = nn.TransformerDecoderLayer
        return stock.forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
