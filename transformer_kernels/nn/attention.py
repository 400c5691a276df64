from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from ..engine.plain import is_dense
from ..functional.mask_copies import kept, own
from ..reference.attention import band_mask, softmax_or_zeros
from .drop_in import drop_in


def _check_mask(name: str, mask: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if mask is None:
        return
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"{name} must be bool or floating point, not {mask.dtype}")
    if all(mask.shape != shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, not {list(mask.shape)}")


def _project(module: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Query, key and value as `[..., heads, dim]`, in as few products as the inputs allow."""
    width, weight, bias = module.embed_dim, module.in_proj_weight, module.in_proj_bias
    if weight is not None and key is value and query is key:
        parts = functional.linear(query, weight, bias).chunk(3, dim=-1)
    else:
        sizes = [width, 2 * width] if weight is not None and key is value else [width] * 3
        apart = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        weights = apart if weight is None else weight.split(sizes)
        biases = [None] * 3 if bias is None else bias.split(sizes)
        groups = zip((query, key, value), weights, biases, strict=False)
        parts = tuple(x for group in groups for x in functional.linear(*group).split(width, dim=-1))
    # With `unflatten`, the TorchScript ONNX exporter would fix the batch size and the length.
    return tuple(x.view(*x.shape[:-1], module.num_heads, module.head_dim) for x in parts)


def _with_extra_keys(module: Any, x: Tensor, learned: Tensor | None) -> Tensor:
    """What add_bias_kv and add_zero_attn append to the keys, or to the values."""
    if learned is not None:
        row = learned.view(1, module.num_heads, 1, module.head_dim).to(x.dtype)
        x = torch.cat([x, row.expand(x.shape[0], -1, -1, -1)], dim=2)
    return F.pad(x, (0, 0, 0, 1)) if module.add_zero_attn else x


def sorted_masks(
    scores: tuple[int, int, int, int],
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    batched: bool,
    need_weights: bool = False,
) -> tuple[Tensor | None, Tensor | None, bool]:
    """Which keys are visible, what is added, and whether it is causal besides.

    In torch's masks True means blocked, unlike in SDPA's.
    """
    batch, heads, queries, keys = scores
    _check_mask("key_padding_mask", key_padding_mask, (batch, keys) if batched else (keys,))
    _check_mask("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
    # As in torch, the hint replaces the mask only if there is nothing to merge it with.
    is_causal = is_causal and (attn_mask is None or (key_padding_mask is None and not need_weights))
    masks = [] if key_padding_mask is None else [key_padding_mask.reshape(batch, 1, 1, keys)]
    if attn_mask is not None and not is_causal:
        masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (batch, heads)))
    visible = added = None
    for mask in masks:
        if mask.dtype == torch.bool:
            visible = ~mask if visible is None else visible & ~mask
        else:
            added = kept(mask) if added is None else own(added + mask)
    return own(visible), added, is_causal


def _weights(query: Tensor, key: Tensor, visible: Tensor | None, added: Tensor | None) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if visible is None and added is None:
        return scores.softmax(dim=-1)
    scores = scores if added is None else scores + added.to(scores.dtype)
    return softmax_or_zeros(scores if visible is None else scores.masked_fill(~visible, -torch.inf))


@drop_in
class MultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` on the fused kernels.

    `need_weights=True`, torch's default, has to hold every score: pass False where you can. A query
    that sees no key gives `out_proj.bias`, never NaN. `is_causal=True` needs no mask.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if not (is_dense(query) and is_dense(key) and is_dense(value)):
            rest = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
            return nn.MultiheadAttention.forward(self, query, key, value, *rest)
        widths = {"query": self.embed_dim, "key": self.kdim, "value": self.vdim}
        for (name, width), x in zip(widths.items(), (query, key, value), strict=True):
            if x.dim() not in (2, 3) or x.dim() != query.dim() or x.shape[-1] != width:
                raise ValueError(
                    f"{name} must be 3-D, or 2-D if all are unbatched, with {width} features, "
                    f"not {list(x.shape)}"
                )
        batched = query.dim() == 3
        batch_axis = 1 if batched and not self.batch_first else 0
        q, k, v = (
            (x if batched else x.unsqueeze(0)).movedim(batch_axis, 0).transpose(1, 2)
            for x in _project(self, query, key, value)
        )
        batch, heads, queries, _ = q.shape
        keys = k.shape[2]
        if k.shape[0] != batch or v.shape != k.shape:
            raise ValueError("key and value must have one length, and the batch size of query")
        visible, added, is_causal = sorted_masks(
            (batch, heads, queries, keys),
            key_padding_mask,
            attn_mask,
            is_causal,
            batched,
            need_weights,
        )
        k, v = _with_extra_keys(self, k, self.bias_k), _with_extra_keys(self, v, self.bias_v)
        if extra := (self.bias_k is not None) + self.add_zero_attn:
            visible = None if visible is None else F.pad(visible, (0, extra), value=True)
            added = None if added is None else F.pad(added, (0, extra))
        if is_causal and need_weights:
            band = band_mask(queries, k.shape[2], True, None, "top_left", q)
            visible = band if visible is None else visible & band

        rate, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = functional.dropout(_weights(q, k, visible, added), rate)
            out = weights @ v
            weights = weights.mean(dim=1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        else:
            added = None if added is None else added.to(q.dtype)
            out = functional.attention(q, k, v, visible, rate, is_causal, bias=added)
        out = out.transpose(1, 2).movedim(0, batch_axis).flatten(-2)
        # As in torch, `out_proj` is read and never called.
        out = functional.linear(out, self.out_proj.weight, self.out_proj.bias)
        return out if batched else out.squeeze(0), weights
