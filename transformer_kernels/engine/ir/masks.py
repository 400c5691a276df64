"""A mask that is described and not stored, and how any mask reaches the attention kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...functional.mask_copies import kept
from .packing import Packing, Padding, can_read


class Band(NamedTuple):
    """How far a query sees on each side, where negative is endless, and where sequences start."""

    left: int = -1
    right: int = -1
    bottom_right: bool = False
    offsets: Tensor | None = None
    longest: int = 0
    shared: dict[Any, Any] | None = None  # what one layer has derived from the masks, for the next

    def window(self) -> tuple[int | None, int | None] | None:
        if self.left < 0 and self.right < 0:
            return None
        return None if self.left < 0 else self.left, None if self.right < 0 else self.right


_ENDLESS, _CAUSAL = Band(), Band(right=0)


class Visibility(NamedTuple):
    """The masks as the kernels take them, each four-dimensional."""

    bias: Tensor | None = None
    attn_mask: Tensor | None = None
    key_mask: Tensor | None = None
    band: Band = _ENDLESS


class Mask:
    """Stands for the mask that `make_stock` would give. All the layers of a stack share one."""

    def __init__(
        self,
        make_stock: Callable[[], Tensor | None] | None,
        dtype: torch.dtype,
        padding: Padding | None = None,
        band: Band = _ENDLESS,
        queries: int = 0,
    ) -> None:
        self.dtype = dtype  # of the stock mask: bool, or a float that is added to the scores
        self.padding, self.band, self.queries = padding, band, queries
        self.documents: Tensor | None = None  # [batch, length]: tokens see only their own number
        self.is_described = True  # or else only the stock mask says what it is
        # Where the stock mask would be None, the layer's own `is_causal` would have to be this.
        self.implied_causal: bool | None = None
        # Whether the stock mask is None if no token is padding. Stock waits for a GPU to find out.
        self.may_vanish = False
        self.packing: Packing | None = None
        self.last_layer = 0  # the id of the layer after which the tokens go back to their places
        self.first_tokens = False  # whether nothing else of that layer's result is read
        self._make_stock = make_stock
        self._stock: tuple[Tensor | None] | None = None
        self._packed: dict[bool, Visibility] = {}
        self._compact: dict[tuple[bool, bool, bool], Visibility | None] = {}

    def stock(self) -> Tensor | None:
        assert self._make_stock is not None  # `tk.nn` makes only masks that the kernels can take
        if torch.compiler.is_compiling():
            return self._make_stock()
        if self._stock is None:
            self._stock = (self._make_stock(),)
        return self._stock[0]

    def __getitem__(self, index: Any) -> "Mask":
        """All the queries or the last, for a model that runs its later layers on fewer tokens."""
        whole = slice(None)
        if index == (whole, whole, slice(0, None), whole):
            return self
        if index != (whole, whole, slice(-1, None), whole):
            raise TypeError("the mask is indexed")
        band = Band(self.band.left, self.band.right or -1, bottom_right=True)
        make_stock = lambda: x if (x := self.stock()) is None else x[index]  # noqa: E731
        last = Mask(make_stock, self.dtype, self.padding, band, 1)
        last.is_described = self.is_described and self.documents is None
        return last

    @functools.cached_property
    def _is_full(self) -> bool:
        """Tokenizers give a mask of ones, and the vendor's fastest attention takes no mask."""
        if self.padding is None:
            return True
        real = self.padding.on_host()
        return real is not None and bool(real.all())

    def kind(self) -> str:
        """As the routes name it."""
        if not self.is_described:
            return "scored"
        plain = self.padding is self.documents is None and self.band.left < 0 >= self.band.right
        return "dense" if plain or (self.may_vanish and self._is_full) else "padded"

    def packed(self, causal: bool, bias: Tensor | None) -> Visibility:
        """A bias is by position, so it needs every sequence's tokens to come first in its row."""
        assert self.packing is not None
        if causal not in self._packed:
            left, right = self.band.left, 0 if causal else self.band.right
            band = Band(left, right, False, self.packing.offsets, self.packing.longest, {})
            self._packed[causal] = Visibility(band=band)
        if bias is None:
            return self._packed[causal]
        bias, length = _four_dimensional(bias), self.packing.shape[1]
        bias = bias if bias.shape[3] <= length else bias[..., :length]  # a cache's unused slots
        return Visibility(bias, band=self._packed[causal].band._replace(longest=length))

    def compact(self, causal: bool, finite: bool, has_bias: bool) -> Visibility | None:
        """None if only the stock mask gives the stock result."""
        if (key := (causal, finite, has_bias)) in self._compact:
            return self._compact[key]
        found, is_traced = self._work_out(finite, has_bias), torch.compiler.is_compiling()
        if found is not None:
            left, right, bottom_right, offsets, longest, _ = found.band
            shared: dict[Any, Any] | None = None if is_traced else {}
            band = Band(left, 0 if causal else right, bottom_right, offsets, longest, shared)
            found = Visibility(found.bias, found.attn_mask, found.key_mask, band)
        if not is_traced:  # Dynamo allows no writes from inside a checkpoint
            self._compact[key] = found
        return found

    def _work_out(self, finite: bool, has_bias: bool) -> Visibility | None:
        if not self.is_described:
            return None if finite else _of_boolean(self.stock(), _ENDLESS)
        if self.documents is not None:
            usable = can_read(self.documents) and not has_bias
            return Visibility(band=self._of_documents(self.documents)) if usable else None
        if self.may_vanish and self._is_full:
            return Visibility(band=_CAUSAL if self.band.right == 0 else _ENDLESS)
        if self.padding is None:
            return Visibility(band=self.band)
        real, banded = self.padding.real, self.band.left >= 0 or self.band.right >= 0
        # Otherwise a GPU is waited for only where that decides between a row and a whole mask.
        host = self.padding.on_host() if real.is_cpu or (banded and finite) else None
        if host is not None and host.all():
            return Visibility(band=self.band)
        if not finite or (host is not None and self._every_query_sees_a_key(host)):
            return Visibility(key_mask=real[:, None, None], band=self.band)
        if banded:
            return None
        dtype = torch.float32 if self.dtype == torch.bool else self.dtype
        row = torch.zeros_like(real, dtype=dtype).masked_fill(~real, torch.finfo(dtype).min)
        return Visibility(bias=row[:, None, None])

    def _every_query_sees_a_key(self, real: Tensor) -> bool:
        """A finite mask gives a query that sees none the mean of all values, and not zeros."""
        (left, right), keys = self.band[:2], real.shape[1]
        if left < 0:
            reach = keys - self.queries + 1 + right if right >= 0 else None
            return bool(real[:, :reach].any(dim=1).all())
        right = keys if right < 0 else right
        # Entry i counts the real keys before query i's window, which ends `span` entries later.
        before, span = F.pad(real, (left + 1, right)).cumsum(dim=1), left + right + 1
        first = keys - self.queries
        return bool((before[:, first + span : keys + span] > before[:, first:keys]).all())

    def _of_documents(self, documents: Tensor) -> Band:
        starts = F.pad(documents.diff(dim=1) != 0, (1, 0), value=True).flatten().cpu()
        offsets = F.pad(starts.nonzero().squeeze(1), (0, 1), value=starts.numel()).int()
        on_device = offsets.to(documents.device, non_blocking=True)
        return Band(self.band.left, self.band.right, False, on_device, int(offsets.diff().max()))


def _four_dimensional(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def _of_boolean(mask: Tensor | None, band: Band) -> Visibility:
    if mask is None:
        return Visibility(band=band)
    mask = kept(_four_dimensional(mask))
    if mask.shape[1] == 1 and mask.shape[2] == 1:
        return Visibility(key_mask=mask, band=band)
    return Visibility(attn_mask=mask, band=band)


def visibility_of(
    mask: Mask | Tensor | None, bias: Tensor | None, causal: bool, finite: bool
) -> Visibility:
    """`causal` is the layer's own, and counts from the top left."""
    if bias is not None and (bias.dim() != 4 or torch.is_grad_enabled()):
        bias = kept(_four_dimensional(bias))
    if isinstance(mask, Mask):
        finite = finite or mask.dtype != torch.bool
        found = mask.compact(causal, finite, bias is not None)
        if found is not None:
            if bias is None:
                return found
            return Visibility(bias if found.bias is None else bias + found.bias, *found[1:])
        mask = mask.stock()
    band = _CAUSAL if causal else _ENDLESS
    if mask is None:
        return Visibility(bias, None, None, band)
    mask = mask if mask.dim() == 4 else _four_dimensional(mask)
    if mask.dtype != torch.bool:
        return Visibility(kept(mask) if bias is None else bias + mask, None, None, band)
    if finite:
        lowest = torch.finfo(torch.float32 if bias is None else bias.dtype).min
        return Visibility(torch.where(mask, 0.0 if bias is None else bias, lowest), band=band)
    return Visibility(bias, *_of_boolean(mask, band)[1:])


def first_keys_are_real(mask: Mask | Tensor | None) -> bool:
    """If they are, every query has an earlier key that outweighs a finite causal mask."""
    if mask is None:
        return True
    if isinstance(mask, Mask):
        if mask.packing is not None or (mask.padding is None and mask.is_described):
            return True
        return mask.padding is not None and mask.padding.starts_with_real_tokens()
    return can_read(mask) and bool((mask[..., 0] == (mask.dtype == torch.bool)).all())
