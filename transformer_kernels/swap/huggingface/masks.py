"""The masks that travel from transformers' mask function to our attention function.

Where it can, a mask is one row of padding for all queries, `[batch, 1, 1, keys]`, which the kernels
can skip by. Two dtypes that SDPA refuses mark such a row as ours.
"""

from typing import Any

import torch
from torch import Tensor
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
    stock_mask = stock_masks.ALL_MASK_ATTENTION_FUNCTIONS[stock]
    pattern, padding = arguments.get("mask_function"), arguments.get("attention_mask")
    keys = arguments["kv_length"]
    causal = pattern is stock_masks.causal_mask_function and 1 < arguments["q_length"] == keys
    if stock_mask is not (stock_masks.sdpa_mask if stock == "sdpa" else stock_masks.eager_mask):
        return stock_mask(**arguments)
    # A caller that allows no skip wants every element, to compute with.
    if pattern is stock_masks.bidirectional_mask_function:
        if not arguments.get("allow_is_bidirectional_skip"):
            return stock_mask(**arguments)
        arguments["q_length"] = 1
    else:
        # A hook or a user's layer that computes with a row of padding would lose the causality.
        return stock_mask(**arguments)

    # Eager attention masks with the lowest float, and T5 does under SDPA too.
    finite = stock == "eager" or getattr(arguments.get("config"), "model_type", None) == "t5"
    fits = padding is None or (padding.dim() == 2 and padding.shape[1] == keys)
    if arguments.get("kv_offset") or not (fits and _is_exact(padding, causal, finite)):
        return stock_mask(**arguments)
    if padding is not None and not (can_read(padding) and padding.all()):
        return padding.to(CAUSAL_AND_PADDING if causal else PADDING).view(-1, 1, 1, keys)
    # Where SDPA would get no mask, each layer's own `is_causal` decides.
    if not causal or (stock == "sdpa" and stock_mask(**arguments) is None):
        return None
    return torch.ones(1, 1, 1, 1, dtype=CAUSAL_AND_PADDING, device=arguments["device"])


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


def for_stock_code(stock: str, mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """The mask as the stock attention function takes it."""
    if mask is None or not _is_ours(mask):
        return mask
    causal = mask.dtype == CAUSAL_AND_PADDING
    visible = mask.bool() & band_mask(query.shape[2], key.shape[2], causal, None, "top_left", query)
    if stock == "sdpa":
        return visible
    return torch.where(visible, 0.0, torch.finfo(query.dtype).min).to(query.dtype)
