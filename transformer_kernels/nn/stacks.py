"""Stacks of layers, and the whole Transformer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import capture
from ..engine.ir.masks import Band, Mask
from ..engine.ir.packing import Packing, Padding, can_read
from ..engine.plain import is_dense, why_not_plain
from ..engine.redirect import without_redirect
from ..engine.state import stock_type
from ..functional import gradients
from . import planned
from .drop_in import drop_in


def _torch_may_nest(encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor) -> bool:
    """Whether torch's encoder takes its nested-tensor path, if all the padding is at the end."""
    if mask is not None or src.dim() != 3 or padding.shape != src.shape[:2]:
        return False
    first = encoder.layers[0]
    if not getattr(encoder, "use_nested_tensor", False) or first.training:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if torch.overrides.has_torch_function((src,)):  # under any mode, a default device's too
        return False
    is_captured = not torch.compiler.is_compiling() and capture.hides_values()
    is_known = can_read(padding) or is_captured
    return is_known and not gradients.are_needed(src, *first.parameters())


def _zeroed(encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor) -> Tensor | None:
    """The positions at which that path returns zeros. A graph must work them out in each replay."""
    if not _torch_may_nest(encoder, src, mask, padding):
        return None
    padded = padding.bool()
    if not encoder.mask_check:
        return padded
    nests = ~(padded[:, :-1] & ~padded[:, 1:]).any()
    if capture.hides_values() and padding.dtype == torch.bool:
        return padded & nests
    return padded if nests else None


def _run_packed(layers: Any, x: Tensor, real: Tensor, is_causal: bool) -> Tensor | None:
    """Packed tokens bypass each layer's `forward`, so nothing may watch a layer or a child."""
    mask = Mask(None, torch.bool, Padding(real), Band(right=0 if is_causal else -1))
    given = [None, mask, None, None]
    if any(why_not_plain(layer) or not planned.is_whole(layer, x, given) for layer in layers):
        return None
    if isinstance(packing := Packing.of(Padding(real), reads=None), str):
        return None
    mask.packing = packing
    for layer in layers:
        x = planned.run(layer, x, given, lambda _, x=x: [x, *given])  # type: ignore[assignment, misc]
    return mask.packing.unpack(x)


def _is_causal_mask(mask: Tensor | None) -> bool:
    if mask is None or mask.dim() != 2 or mask.requires_grad or not can_read(mask):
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
        if not (fused and is_dense(src)):  # a user's own layer expects torch's float masks
            return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
        is_causal = _is_causal_mask(mask) if is_causal is None else is_causal

        x, zeroed = None, None
        if padding is not None:
            zeroed = without_redirect(_zeroed, self, src, mask, padding)
        if padding is not None and zeroed is not None:
            padding = padding.bool()
            x = _run_packed(self.layers, src, ~padding, is_causal)
        if x is None:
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
