"""Moves a padded batch's real tokens end to end, and back."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import functional
from ..functional.routing import can_read

# In a fuller batch, moving the tokens costs what skipping the rest saves.
_WORTHWHILE = 0.97


class Packing(NamedTuple):
    tokens: Tensor  # where the real ones lie in the flattened batch
    offsets: Tensor
    longest: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, real: Tensor, like: Tensor, first_tokens: bool = False) -> "Packing | None":
        """None where packing cannot be done or would not pay. It waits for a GPU once.

        `real` is `[batch, length]`. With `first_tokens`, each sequence must start with a real one.
        """
        if not can_read(real):
            return None
        real = real.cpu()
        lengths = real.sum(dim=1)
        if not 0 < lengths.sum() <= _WORTHWHILE * real.numel():
            return None
        if first_tokens and not real[:, 0].all():
            return None
        offsets = F.pad(lengths.cumsum(0), (1, 0)).int().to(like.device)
        tokens = real.flatten().nonzero().squeeze(1).to(like.device)
        return cls(tokens, offsets, int(lengths.max()), tuple(real.shape))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.tokens)

    def unpack(self, x: Tensor) -> Tensor:
        """Zeros at the padded positions."""
        spread = x.new_zeros(self.shape[0] * self.shape[1], x.shape[-1])
        return spread.index_copy_(0, self.tokens, x).unflatten(0, self.shape)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        lengths = (self.offsets, self.offsets, self.longest, self.longest)
        return functional.packed_attention(query, key, value, *lengths, **options)
