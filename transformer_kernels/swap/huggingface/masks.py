"""The masks that travel from transformers' mask function to our attention function.

Where it can, a mask is one row of padding for all queries, `[batch, 1, 1, keys]`, which the kernels
can skip by. Two dtypes that SDPA refuses mark such a row as ours.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface
from transformers import masking_utils as stock_masks

from ...functional.routing import can_read
from ...reference.attention import band_mask

PADDING = torch.int8
CAUSAL_AND_PADDING = torch.uint8


def _is_ours(mask: Tensor) -> bool:
    return mask.dtype in (PADDING, CAUSAL_AND_PADDING) and mask.shape[1:3] == (1, 1)


def _is_exact(padding: Tensor | None, causal: bool, finite: bool) -> bool:
    """Whether our row gives the stock result. A finite mask does only if each query sees a key."""
    if not finite or padding is None:
        return True
    return can_read(padding) and bool((padding[:, 0] if causal else padding.any(dim=1)).all())


def encode(stock: str, **arguments: Any) -> Tensor | None:
    """`stock` names the kind of attention that the model was loaded with."""
    pattern, padding = arguments.get("mask_function"), arguments.get("attention_mask")
    queries, keys = arguments["q_length"], arguments["kv_length"]
    causal = pattern is stock_masks.causal_mask_function and 1 < queries == keys
    if pattern is stock_masks.bidirectional_mask_function:
        arguments["q_length"] = 1
    elif not causal:
        return AttentionMaskInterface()[stock](**arguments)

    # Eager attention masks with the lowest float, and T5 does under SDPA too.
    finite = stock == "eager" or getattr(arguments.get("config"), "model_type", None) == "t5"
    fits = not arguments.get("kv_offset") and (padding is None or padding.shape[-1] == keys)
    if fits and _is_exact(padding, causal, finite):
        if padding is not None and not (can_read(padding) and padding.all()):
            return padding.to(CAUSAL_AND_PADDING if causal else PADDING).view(-1, 1, 1, keys)
        if causal:
            return torch.ones(1, 1, 1, 1, dtype=CAUSAL_AND_PADDING, device=arguments["device"])
        return None
    return AttentionMaskInterface()[stock](**arguments)


def decode(
    stock: str, mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor | None, bool]:
    """The mask as `tk.functional.attention` takes it, and whether it is causal besides."""
    if mask is None or mask.is_floating_point():
        return mask, False
    if _is_ours(mask):
        causal = mask.dtype == CAUSAL_AND_PADDING
        return None if causal and mask.shape[-1] == 1 else mask.bool(), causal
    if stock == "eager":
        return mask.to(dtype), False  # its code adds whatever it is given
    if bias is not None:
        return torch.where(mask, 0.0, torch.finfo(torch.float32).min), False
    return mask, False


def for_eager_code(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """The mask as the stock eager function takes it."""
    if mask is None or not _is_ours(mask):
        return mask
    causal = mask.dtype == CAUSAL_AND_PADDING
    visible = mask.bool() & band_mask(query.shape[2], key.shape[2], causal, None, "top_left", query)
    return torch.where(visible, 0.0, torch.finfo(query.dtype).min).to(query.dtype)
