"""Moves a padded batch's real tokens end to end, and back."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import functional

# In a fuller batch, moving the tokens costs what skipping the rest saves.
_WORTHWHILE = 0.97


def is_worth_packing(real: Tensor) -> bool:
    return bool(0 < real.sum() <= _WORTHWHILE * real.numel())


class Packing(NamedTuple):
    tokens: Tensor  # where the real ones lie in the flattened batch
    offsets: Tensor
    longest: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, real: Tensor, like: Tensor) -> "Packing":
        """`real` is `[batch, length]` and on the CPU, so nothing here waits for the GPU."""
        lengths = real.sum(dim=1)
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
