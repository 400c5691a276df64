"""Moves a padded batch's real tokens end to end, and back."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import capture
from ...functional import routing
from ...functional.mask_copies import kept

# In a fuller batch, moving the tokens costs what skipping the rest saves.
_WORTHWHILE = 0.97


def can_read(mask: Tensor) -> bool:
    """Whether a mask's values may choose a route. A capture's rehearsal must not let them."""
    return routing.can_read(mask) and not capture.hides_values()


class Padding:
    """Which tokens of a batch are real. All that is asked about them takes one sync together."""

    def __init__(self, real: Tensor) -> None:
        self.real: Tensor = kept(real)  # [batch, length]
        self._starts_real: bool | None = None

    @functools.cached_property
    def _copy(self) -> Tensor:
        return self.real.cpu()

    def on_host(self) -> Tensor | None:
        """None while compiling or capturing a graph."""
        return self._copy if can_read(self.real) else None

    def starts_with_real_tokens(self) -> bool:
        """False too where the answer cannot be read."""
        if self._starts_real is None and (real := self.on_host()) is not None:
            self._starts_real = bool(real[:, 0].all())
        return bool(self._starts_real)

    def fetch_with(self, other: Tensor) -> Tensor:
        """Brings another mask of this shape to the host in the same transfer."""
        self._copy, other = torch.stack([self.real, other.to(self.real.device)]).cpu()
        return other


def _to_device(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=True)


class Packing:
    """Packed tokens are `[1, tokens, features]`."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        lengths = real.sum(dim=1)
        self.shape = real.shape
        self.count, self.longest = int(lengths.sum()), int(lengths.max())
        self.keeps_positions = not (real[:, 1:] > real[:, :-1]).any()  # all padding is at the end
        self.offsets = _to_device(F.pad(lengths.cumsum(0), (1, 0)).int(), device)
        self.tokens = _to_device(real.flatten().nonzero().squeeze(1), device)
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def of(cls, padding: Padding, reads: Tensor | None, windowed: bool = False) -> "Packing | str":
        """Or why packing cannot be done, would not pay, or would change what is read.

        `reads` marks the positions whose results must stay as they are. With None, the caller has
        given up the padded positions. A window counts positions, so it allows no holes.
        """
        if not can_read(padding.real):
            return "its mask could not be read, since the call is or may become a graph"
        if reads is not None and not reads.is_cpu:
            reads = padding.fetch_with(reads)
        real = padding.on_host()
        if real is None or not 0 < real.sum() <= _WORTHWHILE * real.numel():
            return "the batch was nearly full, or had no real token"
        if reads is not None and not real.any(dim=1).all():
            return "a sequence had no real token"
        if reads is not None and (unreal := reads & ~real).any():
            start = ", as a sequence started with padding" if unreal[:, 0].any() else ""
            return f"the model read a padded position{start}"
        if windowed and (F.pad(real, (1, 1)).diff(dim=1).sum(dim=1) > 2).any():
            return "it has a window, and a sequence had padding between its tokens"
        return cls(real, padding.real.device)

    def pack(self, x: Tensor) -> Tensor:
        if x.shape[1] != self.shape[1] or x.shape[0] != self.shape[0]:
            return x  # an earlier layer has packed it
        return x.reshape(1, -1, x.shape[-1]).index_select(1, self.tokens)

    def pack_once(self, x: Tensor) -> Tensor:
        """For what every layer is given, such as rotary's cosines. Its batch may broadcast."""
        if x.requires_grad:  # a checkpoint's second run must save what its first did
            return self.pack(x.expand(*self.shape, -1))
        if id(x) not in self._packed:
            self._packed[id(x)] = x, self.pack(x.expand(*self.shape, -1))
        return self._packed[id(x)][1]

    def unpack(self, x: Tensor) -> Tensor:
        """Zeros at the padded positions."""
        if x.shape[:2] == self.shape:
            return x
        spread = x.new_zeros(self.shape.numel(), x.shape[-1])
        return spread.index_copy_(0, self.tokens, x.squeeze(0)).view(*self.shape, -1)

    def first_tokens(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.offsets[:-1]).transpose(0, 1)
