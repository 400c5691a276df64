"""The encoder and decoder layers. Children that are not plain are called, as torch does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..backends.torch_private import LAYER_BLOCKS
from . import children
from .drop_in import drop_in, stock_type
from .feed_forward import run_feed_forward

Sublayer = tuple[Callable[[Tensor], Tensor], nn.Module, nn.Module]  # with its dropout and its norm


def has_stock_blocks(layer: nn.Module, stock: type) -> bool:
    """If a subclass overrides one of the blocks, torch's forward must call it."""
    for name in LAYER_BLOCKS:
        if name in layer.__dict__ or getattr(type(layer), name, None) is not getattr(
            stock, name, None
        ):
            return False
    return True


def _drop(x: Tensor, dropout: nn.Module) -> Tensor:
    rate = children.read_dropout(dropout)
    return dropout(x) if rate is None else functional.dropout(x, rate)


def _add_and_norm(
    branch: Tensor, stream: Tensor, dropout: nn.Module, norm: nn.Module, pre_norm: bool
) -> tuple[Tensor, Tensor]:
    """The next sublayer's input, and the residual stream."""
    rate, plain = children.read_dropout(dropout), children.read_norm(norm)
    if rate is None or plain is None:
        total = stream + _drop(branch, dropout)
        normed = norm(total)
        return normed, total if pre_norm else normed
    operands = (branch, stream, plain.weight, plain.bias)
    options: dict[str, Any] = {
        "eps": plain.eps_for(stream.dtype),
        "dropout_p": rate,
        "rms": plain.rms,
    }
    if pre_norm:
        return functional.add_norm(*operands, **options, return_sum=True)
    normed = functional.add_norm(*operands, **options)
    return normed, normed


def _run(x: Tensor, sublayers: Sequence[Sublayer], pre_norm: bool) -> Tensor:
    """In a pre-norm layer, each residual sum is fused with the next sublayer's norm."""
    norms: list[Any] = [norm for _, _, norm in sublayers]
    stream = x
    if pre_norm:
        x, norms = norms[0](x), [*norms[1:], None]
    for (branch, dropout, _), norm in zip(sublayers, norms, strict=True):
        if norm is None:
            return stream + _drop(branch(x), dropout)
        x, stream = _add_and_norm(branch(x), stream, dropout, norm, pre_norm)
    return x


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    return run_feed_forward(x, layer.linear1, None, layer.activation, layer.dropout, layer.linear2)


def _attention(
    module: nn.Module,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Callable[[Tensor], Tensor]:
    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return module(
            x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False,
            is_causal=is_causal,
        )[0]  # fmt: skip

    return attend


def _for_attention(module: nn.Module, mask: Tensor | None, src: Tensor) -> Tensor | None:
    """torch's encoder layer hands on float masks, and a user's own attention may add to them."""
    ours = stock_type(module) is nn.MultiheadAttention and children.is_undisturbed(module)
    if mask is None or mask.dtype != torch.bool or ours:
        return mask
    return torch.zeros_like(mask, dtype=src.dtype).masked_fill_(mask, -torch.inf)


def encode(layer: Any, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    feed = functools.partial(_feed_forward, layer)
    sublayers = [(attend, layer.dropout1, layer.norm1), (feed, layer.dropout2, layer.norm2)]
    return _run(x, sublayers, layer.norm_first)  # type: ignore[arg-type]


def _encode_nested(layer: Any, src: Tensor) -> Tensor:
    """torch's own encoder hands its layers a nested tensor in place of a padding mask."""
    lengths = [len(row) for row in src.unbind()]
    x = torch.nested.to_padded_tensor(src, 0.0)
    padding = (torch.arange(x.shape[1]) >= torch.tensor(lengths)[:, None]).to(x.device)
    out = encode(layer, x, _attention(layer.self_attn, None, None, padding, False))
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
        stock = nn.TransformerEncoderLayer
        if has_stock_blocks(self, stock):
            if children.is_dense(src):
                mask = _for_attention(self.self_attn, src_mask, src)
                padding = _for_attention(self.self_attn, src_key_padding_mask, src)
                return encode(self, src, _attention(self.self_attn, None, mask, padding, is_causal))
            unmasked = src_mask is None and src_key_padding_mask is None and not is_causal
            if type(src) is Tensor and src.is_nested and unmasked:
                return _encode_nested(self, src)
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
        stock = nn.TransformerDecoderLayer
        if not (has_stock_blocks(self, stock) and children.is_dense(tgt)):
            masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
            return stock.forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        own = _attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = _attention(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        sublayers: list[Sublayer] = [
            (own, self.dropout1, self.norm1),
            (cross, self.dropout2, self.norm2),
            (functools.partial(_feed_forward, self), self.dropout3, self.norm3),
        ]
        return _run(tgt, sublayers, self.norm_first)
