"""What dense and packed attention share: their options, checked and in the ops' form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Attention, PackedAttention
from ..reference.attention import Alignment, Window
from .routing import flag, pays_on_cpu, pays_on_gpu

Masks = tuple[Tensor | None, Tensor | None, Tensor | None]  # bias, attn_mask, key_mask


class Options(NamedTuple):
    """The trailing arguments of the attention ops. A negative reach is endless."""

    scale: float
    left: int
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float = 0.0  # 0 stands for none

    def is_plain_causal(self, queries: int, keys: int) -> bool:
        """Whether the band is what SDPA's `is_causal` means."""
        if self.left >= 0 or self.right != 0 or self.softcap:
            return False
        if self.scale <= 0:  # SDPA scales its -inf too
            return False
        return not self.bottom_right or flag(queries == keys)

    def without_idle_edges(self, queries: int, keys: int) -> "Options":
        """An edge of the band that hides no key would keep the call from the vendor's kernel."""
        shift = keys - queries if self.bottom_right else 0
        left = -1 if self.left >= queries - 1 + shift else self.left
        return self._replace(left=left, right=-1 if self.right >= keys - 1 - shift else self.right)

    def as_keywords(self) -> dict[str, Any]:
        """The same options as `tk.reference` takes them."""
        return {
            "scale": self.scale,
            "window": tuple(None if reach < 0 else reach for reach in (self.left, self.right)),
            "align": "bottom_right" if self.bottom_right else "top_left",
            "dropout_p": self.dropout_p,
            "softcap": self.softcap or None,
            "enable_gqa": True,
        }


def options_in(call: Attention | PackedAttention) -> Options:
    return Options(
        call.scale, call.left, call.right, call.bottom_right, call.dropout_p, call.softcap
    )


def options_of(
    dim: int,
    scale: float | None,
    is_causal: bool,
    window: Window | None,
    align: Alignment,
    dropout_p: float,
    softcap: float | None,
) -> Options:
    if dropout_p != 0:
        checks.dropout_rate(dropout_p)
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', not {align!r}")
    left = right = -1
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not is_pair or any(x is not None and (not isinstance(x, int) or x < 0) for x in window):
            raise ValueError(
                f"window must be (left, right), each None or a count of keys, not {window!r}"
            )
        left, right = (-1 if reach is None else reach for reach in window)
    scale = (dim or 1) ** -0.5 if scale is None else scale
    right, cap = 0 if is_causal else right, checks.softcap_for_op(softcap)
    return Options(scale, left, right, align == "bottom_right", dropout_p, cap)


def sdpa_is_better(
    call: Attention | PackedAttention, kind: str, scores: int, training: bool, decoding: bool
) -> bool:
    query = call.query
    if call.softcap or call.alibi_slopes is not None or call.sinks is not None:  # not in SDPA
        return False
    # Its kernels round the dropout rate, and their backward passes need not repeat.
    if call.dropout_p or (training and torch.are_deterministic_algorithms_enabled()):
        return False
    if query.is_cpu:
        use = "training" if training else "decode" if decoding else "inference"
        if isinstance(call, PackedAttention):
            return not pays_on_cpu("attention", query, f"packed {use}", call.max_seqlen_q)
        return not pays_on_cpu("attention", query, f"{kind} {use}", query.shape[2])
    dim, is_grouped = query.shape[-1], query.shape[1] != call.key.shape[1]
    if query.dtype == torch.float32 and is_grouped and dim <= checks.MAX_SPLIT_HEAD_SIZE:
        return False  # its float32 kernel takes no groups, so the keys would be copied
    head = "d64" if dim <= 64 else "d128" if dim <= 128 else "d256"
    use = " training" if training else " decode" if decoding else ""
    return not pays_on_gpu("attention", query, f"{head} {kind}{use}", scores)


def head_size_limit(dim: int, value_dim: int) -> str | None:
    if 1 <= dim <= checks.MAX_HEAD_SIZE and 1 <= value_dim <= checks.MAX_HEAD_SIZE:
        return None
    return f"it takes head sizes 1 to {checks.MAX_HEAD_SIZE}"


def refuse_groups(query_heads: int, name: str, heads: int) -> None:
    raise ValueError(
        f"{name} has {heads} heads and query has {query_heads}: grouped heads need "
        f"enable_gqa=True, and query heads must be a multiple of {name} heads"
    )
