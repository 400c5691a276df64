"""The steps that only rearrange tokens' features, beyond cutting them into columns and heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .steps import Op


@dataclass(frozen=True)
class Every(Op):
    start: int
    step: int

    def __call__(self, x: Tensor) -> Tensor:
        return x[..., self.start :: self.step]


@dataclass(frozen=True)
class Interleave(Op):
    """The first feature of each input, then the second of each, and so on."""

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.stack(parts, -1).flatten(-2)


@dataclass(frozen=True)
class RepeatHead(Op):
    heads: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.expand(*x.shape[:-2], self.heads, -1)


@dataclass(frozen=True)
class JoinTokens(Op):
    """Makes one token of each `count` neighbours, as a vision tower does with its patches."""

    count: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.count * x.shape[-1])


@dataclass(frozen=True)
class InBatch(Op):
    """Puts the tokens in a batch of one sequence, or takes them out of it."""

    enters: bool

    def __call__(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if self.enters else x.squeeze(0)


@dataclass(frozen=True)
class Align(Op):
    """Puts a tensor that is not computed from tokens in their layout, so that it broadcasts.

    For each of the tokens' axes, down to the heads and the features, `axes` names the one of `x`
    that runs along it. The result has its heads side by side.
    """

    axes: tuple[int | None, ...]

    @property
    def is_positional(self) -> bool:
        """Whether it differs from token to token."""
        return any(axis is not None for axis in self.axes[:-2])

    def __call__(self, x: Tensor) -> Tensor:
        kept = [axis for axis in self.axes if axis is not None]
        sizes = [1 if axis is None else x.shape[axis] for axis in self.axes]
        return x.movedim(kept, tuple(range(len(kept)))).reshape(sizes).flatten(-2)
