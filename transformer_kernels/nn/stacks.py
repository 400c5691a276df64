"""Stacks of layers, and the whole Transformer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import gradients, routing
from . import children
from .attention import project, project_out
from .drop_in import drop_in, stock_type
from .layers import encode, has_stock_blocks
from .packing import Packing

_TOKEN_WISE = {
    "activation": children.read_activation,
    **dict.fromkeys(("linear1", "linear2"), children.read_linear),
    **dict.fromkeys(("norm1", "norm2"), children.read_norm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), children.read_dropout),
}


def _torch_would_nest(
    encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None
) -> bool:
    """Whether torch's encoder would take its nested-tensor path, which returns zeros at padding."""
    if mask is not None or padding is None or src.dim() != 3 or padding.shape != src.shape[:2]:
        return False
    first = encoder.layers[0]
    if not getattr(encoder, "use_nested_tensor", False) or first.training:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if gradients.are_needed(src, *first.parameters()) or not routing.can_read(padding):
        return False
    padded = padding.bool()
    return not encoder.mask_check or not (padded[:, :-1] & ~padded[:, 1:]).any()


def _can_run_packed(layer: Any) -> bool:
    """Packed tokens go past the `forward` of the layer and of its attention.

    Its other children must be plain too: a hook or a user's own layer might look across tokens.
    """
    stock, attention = nn.TransformerEncoderLayer, getattr(layer, "self_attn", None)
    if stock_type(layer) is not stock or stock_type(attention) is not nn.MultiheadAttention:
        return False
    extra_keys = layer.self_attn.bias_k is not None or layer.self_attn.add_zero_attn
    undisturbed = all(map(children.is_undisturbed, (layer, layer.self_attn)))
    if extra_keys or layer.training or not (undisturbed and has_stock_blocks(layer, stock)):
        return False
    return all(read(children.find(layer, name)) is not None for name, read in _TOKEN_WISE.items())


def _attend_packed(module: Any, packing: Packing, is_causal: bool, x: Tensor) -> Tensor:
    rate = module.dropout if module.training else 0.0
    heads = packing.attend(*project(module, x, x, x), is_causal=is_causal, dropout_p=rate)
    return project_out(module, heads)


def _is_causal_mask(mask: Tensor | None) -> bool:
    if mask is None or mask.dim() != 2 or mask.requires_grad or not routing.can_read(mask):
        return False
    blocked = True if mask.dtype == torch.bool else -torch.inf
    return torch.equal(mask, torch.full_like(mask, blocked).triu(1))


@drop_in
class TransformerEncoder(nn.TransformerEncoder):
    """`nn.TransformerEncoder` on the fused layers.

    Where torch's takes its nested-tensor path, this one skips the padding too, and returns what
    that does at padded positions: zeros, then the final norm.
    """

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        fused = all(stock_type(layer) is nn.TransformerEncoderLayer for layer in self.layers)
        if not (fused and children.is_dense(src)):  # a user's own layer expects torch's float masks
            return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
        is_causal = _is_causal_mask(mask) if is_causal is None else is_causal

        zeroed = packing = None
        if padding is not None and _torch_would_nest(self, src, mask, padding):
            zeroed = padding = padding.bool()
            packing = Packing.of(~padding, src) if all(map(_can_run_packed, self.layers)) else None
        if packing is not None:
            x = packing.pack(src)
            for layer in self.layers:
                x = encode(
                    layer, x, functools.partial(_attend_packed, layer.self_attn, packing, is_causal)
                )
            x = packing.unpack(x)
        else:
            x = src
            for layer in self.layers:
                x = layer(x, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
            if zeroed is not None:
                x = x.masked_fill(zeroed.unsqueeze(-1), 0)
        return x if self.norm is None else self.norm(x)


@drop_in
class TransformerDecoder(nn.TransformerDecoder):
    """`nn.TransformerDecoder` on the fused layers."""


@drop_in
class Transformer(nn.Transformer):
    """`nn.Transformer` on the fused layers."""
