"""The positions of a stack's result that a head may read, and a batch that tells them apart."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .choices import PICKED_BY

# From the model's arguments, its config and the real tokens. None if the call lacks what it takes.
Reads = Callable[[Mapping[str, Any], Any, Tensor], Tensor | None]


def _column(real: Tensor, index: int) -> Tensor:
    reads = torch.zeros(real.shape, dtype=torch.bool, device="cpu")
    reads[:, index] = True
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


class Head(NamedTuple):
    reads: Reads
    chosen_by: Set[str] = frozenset()  # the arguments whose part in that `reads` accounts for


_LABELS = {"labels", "shift_labels", "num_items_in_batch"}
# The first one that covers what a head reads is taken, so the narrow ones come first.
HEADS = {
    "first token": Head(lambda arguments, config, real: _column(real, 0)),
    "last position": Head(lambda arguments, config, real: _column(real, -1)),
    "last token": Head(_last_token, {f"{PICKED_BY}input_ids"}),
    "labelled tokens": Head(_labelled("labels"), _LABELS),
    "tokens before labels": Head(_labelled("labels", shift=1), _LABELS),
    "tokens with shifted labels": Head(_labelled("shift_labels"), _LABELS),
    "real tokens": Head(
        lambda arguments, config, real: torch.zeros_like(real, device="cpu"),
        {"attention_mask", f"{PICKED_BY}attention_mask", "labels"},
    ),
}

# Every column is padding in some row, and unlabelled in some row. Labels, and the last token that
# is not the pad token, also fall on padding. So no kind of head passes for another.
REAL = torch.tensor(
    [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]], device="cpu"
).bool()
PAD_TOKENS = torch.tensor(
    [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]], device="cpu"
).bool()
LABELLED = torch.tensor(
    [[0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0]], device="cpu"
).bool()
