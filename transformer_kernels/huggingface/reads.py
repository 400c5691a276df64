"""The positions of a stack's result that a head may read, and a batch that tells them apart."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# From the model's arguments, its config and the real tokens. None if the call lacks what it takes.
Reads = Callable[[Mapping[str, Any], Any, Tensor], Tensor | None]


def _columns(part: slice) -> Reads:
    def reads(arguments: Mapping[str, Any], config: Any, real: Tensor) -> Tensor:
        marks = torch.zeros(real.shape, dtype=torch.bool, device="cpu")
        marks[:, part] = True
        return marks

    return reads


def _last_token(arguments: Mapping[str, Any], config: Any, real: Tensor) -> Tensor | None:
    """Classifiers find it by `pad_token_id`, and not by the mask."""
    ids, pad = arguments.get("input_ids"), getattr(config.get_text_config(), "pad_token_id", None)
    if ids is None or pad is None or ids.shape != real.shape:
        return None
    positions = torch.arange(ids.shape[1], device=ids.device)
    return positions == (positions * (ids != pad)).amax(dim=1, keepdim=True)


def _labelled(name: str, shift: int = 0) -> Reads:
    def reads(arguments: Mapping[str, Any], config: Any, real: Tensor) -> Tensor | None:
        labels = arguments.get(name)
        if not isinstance(labels, Tensor) or labels.shape != real.shape:
            return None
        return F.pad(labels[:, shift:] != arguments.get("ignore_index", -100), (0, shift))

    return reads


# The first kind that covers what a head reads is taken, so the narrow ones come first.
READS = {
    "first token": _columns(slice(1)),
    "last position": _columns(slice(-1, None)),
    "last token": _last_token,
    "labelled tokens": _labelled("labels"),
    "tokens before labels": _labelled("labels", shift=1),
    "tokens with shifted labels": _labelled("shift_labels"),
    "real tokens": _columns(slice(0)),  # which are always computed, so none needs a mark
}
# A head that picks tokens by an index may land on these by chance, as a sample's zeros do on 0.
NEVER_PICKED = ("first token", "last position", "real tokens")

# Every column is padding in some row, and unlabelled in some row. Labels, and the last token that
# is not the pad token, also fall on padding. So no kind of head passes for another.
REAL, PAD_TOKENS, LABELLED = torch.tensor(
    [
        [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]],
        [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]],
        [[0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0]],
    ],
    device="cpu",
).bool()
