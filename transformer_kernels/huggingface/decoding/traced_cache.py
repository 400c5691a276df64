"""The cache as a traced step meets it, and as a module does that the step calls."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ...engine.ir.masks import Mask
from ...engine.passes.decoding import LENGTH_AFTER_WRITE, NeedsRealMasks, Unsuited
from ...engine.redirect import without_redirect
from ...engine.runtime.child_log import Diverged
from ...engine.runtime.rewind import SavedTables
from ...engine.runtime.trace import Trace
from .cache import Buffers, has_keys, window_of
from .states import tables_of


def _refuse_update(*_: Any, **__: Any) -> Any:
    raise Unsuited("code with no plan writes to its cache")


def _without_keys(layer: Any, **methods: Any) -> Any:
    made = copy.copy(layer)
    vars(made).update(methods, keys=None, values=None, update=_refuse_update)
    return made


class TrueCache:
    """The real part of a cache, in which the layers that lie in rings give only their lengths."""

    def __init__(self, buffers: Buffers, part: Any) -> None:
        self._buffers, self._part = buffers, part
        self._made, self._rings = copy.copy(part), 0
        self._written = [0]  # in a list, which the layers can hold without holding this object

    def after(self, written: int) -> Any:
        """As it is once the step has written to so many rings."""
        buffers, self._written[0] = self._buffers, written
        if buffers.position is not None and self._rings != len(buffers.layers):
            self._made.layers, self._rings = [*self._part.layers], len(buffers.layers)
            for rank, index in enumerate(buffers.layers):
                layer = self._part.layers[index]
                length = functools.partial(_true_length, buffers, self._written, rank)
                sizes = functools.partial(_true_mask_sizes, length, window_of(layer))
                made = _without_keys(layer, get_seq_length=length, get_mask_sizes=sizes)
                self._made.layers[index] = made
        return self._made


def _true_length(buffers: Buffers, written: list[int], rank: int) -> int:
    return buffers.length + (rank < written[0])


def _true_mask_sizes(length: Any, window: int | None, queries: int) -> tuple[int, int]:
    held = min(length(), window - 1) if window else length()
    return held + queries, length() - held


def _asked(cache: TrueCache, written: int, index: int, method: str, *args: Any) -> Any:
    """Numbers as tensors, so that what is worked out from them is part of the trace."""
    found = getattr(cache.after(written).layers[index], method)(*args)
    numbers = found if isinstance(found, tuple) else (found,)
    return tuple(torch.tensor(x, device="cpu") for x in numbers)


def _into_slots(buffers: Buffers, by_slot: Tensor, x: Tensor) -> None:
    """`x` has a number for each key that the cache would return."""
    end = buffers.length + (buffers.position is not None)
    if x.shape[-1] != min(end, by_slot.shape[-1]):
        raise Diverged("its mask is not as long as its cache")
    first = (end - x.shape[-1]) % by_slot.shape[-1]
    by_slot[..., : x.shape[-1]] = x.roll(first, -1) if first else x


class TracedCache:
    """One part of a cache while a step is traced. A layer gets a ring when a plan asks for it.

    `real` is 0 at the padding, which light masks hand on. It is None if there is none.
    """

    def __init__(self, trace: Trace, buffers: Buffers, part: Any, real: Tensor | None) -> None:
        self._trace, self._buffers, self._part, self._real = trace, buffers, part, real
        self.true, self.capacity = TrueCache(buffers, part), buffers.capacity
        self._probe: Tensor | None = None
        self._handed_on: dict[Any, bool] = {}  # whether each `Mask` has the probe's padding
        self._by_slot: dict[Any, tuple[Tensor, Tensor]] = {}
        self.stand_in = copy.copy(part)
        self.stand_in.layers = [self._layer(*x) for x in enumerate(part.layers)]
        self._tables = SavedTables(tables_of(self.stand_in.layers))

    def _layer(self, index: int, layer: Any) -> Any:
        """It shares the real one's recurrent states, which traced code may write to."""
        made = copy.copy(layer)
        if isinstance(layer, DynamicLayer):
            methods: Any = {"get_seq_length": self._length, "get_mask_sizes": self._mask_sizes}
            methods |= {"operands": self._operands, "masks": self._masks}
            made = _without_keys(
                layer, **{name: functools.partial(x, index) for name, x in methods.items()}
            )
        vars(made).update({k: x.copy() for k, x in vars(made).items() if isinstance(x, dict)})
        return made

    def finish(self) -> None:
        if self._tables.changed():
            raise Unsuited("its own code changes its cache in a way that no trace sees")
        unread = [i for i, x in enumerate(self._part.layers) if has_keys(x)]
        if not self._trace.has_real_masks and set(unread) - set(self._buffers.layers):
            raise NeedsRealMasks("no plan reads some keys of its cache")

    def close(self) -> None:
        """Its layers refer back to it, and that cycle would keep the trace and the weights."""
        self.stand_in.layers.clear()
        del self._tables

    @property
    def written(self) -> int:
        return len(self._buffers.layers)

    def _ask(self, index: int, method: str, *args: Any) -> Any:
        ask = functools.partial(_asked, self.true, self.written, index, method, *args)
        self._trace.add(ask, (), found := without_redirect(ask), "other")
        return found

    def _length(self, index: int) -> Any:
        if self._trace.has_real_masks:
            return self._ask(index, "get_seq_length")[0]
        if self._buffers.position is not None and index in self._buffers.layers:
            raise NeedsRealMasks(LENGTH_AFTER_WRITE)
        return self._buffers.position

    def _mask_sizes(self, index: int, queries: Any) -> Any:
        if not self._trace.has_real_masks:
            return 1, 0
        count, offset = self._ask(index, "get_mask_sizes", queries)
        self._trace.lengths.add(without_redirect(int, count))
        return count, offset if self._part.layers[index].is_sliding else 0

    def _operands(self, index: int, use: str) -> tuple[Any, ...]:
        buffers = self._buffers
        if use != "read shared":
            writes = use != "read memory"
            if writes != (buffers.position is not None) or (writes and index in buffers.layers):
                raise Unsuited("its layers share keys, or write to their cross-attention cache")
            buffers.load_layer(index, self._part.layers[index], is_joined=use == "write latent")
        keys, values = buffers.layers[index]
        if use == "write latent":  # the whole row is the key, and its start the value
            whole = (*keys.shape[:3], keys.shape[3] + values.shape[3])
            keys, values = keys.as_strided(whole, keys.stride()), keys
        return keys, values, buffers.position

    def probe(self, batch: int, length: int, device: torch.device) -> Tensor:
        """A mask to give the model, which shows whether it hands its padding to attention."""
        self._probe = torch.ones(batch, length, dtype=torch.long, device=device)
        self._probe[0, 0] = 0
        return self._probe

    def counts_keys(self, x: Tensor) -> bool:
        return x.shape[-1] == self._buffers.length + 1

    def by_slot(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """A buffer that each step fills from `x`, whose last axis counts the keys."""
        shape = shape or (*x.shape[:-1], self.capacity)
        if (key := (id(x), shape)) not in self._by_slot:
            self._by_slot[key] = x, (made := x.new_zeros(shape))
            fill = functools.partial(_into_slots, self._buffers, made)
            self._trace.add(fill, (x,), fill(x), "in place")
        return self._by_slot[key][1]

    def _masks(self, index: int, mask: Any, bias: Tensor | None, finite: bool) -> tuple[Any, Any]:
        """The bias and the mask of keys, by slot."""
        batch, _, count, _ = self._buffers.layers[index][0].shape
        if bias is not None and self._part.layers[index].is_sliding:  # its slots are out of order
            raise Unsuited("its layers add a position bias within a sliding window")
        if not isinstance(mask, Tensor):
            return bias, self._key_mask_for(mask, count)
        if not self._trace.has_real_masks:
            raise NeedsRealMasks("its own code makes its masks")
        is_boolean = mask.dtype == torch.bool
        if mask.dim() != 4 or mask.shape[1:3] != (1, 1) or (is_boolean and finite):
            raise Unsuited("its mask is not one row for each sequence")
        mask = self.by_slot(mask, (batch, 1, 1, count))
        if is_boolean:
            return bias, mask
        return (mask if bias is None else self._trace.run_call(torch.add, bias, mask)), None

    def _key_mask_for(self, mask: Mask | None, count: int) -> Tensor | None:
        buffers, window = self._buffers, 0 if mask is None else mask.band.left + 1
        if window and (buffers.position is None or window < count):
            raise NeedsRealMasks("its cache keeps more tokens than its sliding window sees")
        if mask not in self._handed_on:
            real = None if mask is None or mask.padding is None else mask.padding.real
            is_probe = real is not None and self._probe is not None
            is_probe = is_probe and torch.equal(real, self._probe != 0)  # type: ignore[arg-type]
            is_rounded_up = not (self._real is None or buffers.borrows) and buffers.position is None
            if not is_probe and (is_rounded_up or not (real is None or real.all())):
                raise NeedsRealMasks("its own code changes its mask")
            self._handed_on[mask] = is_probe
        if not self._handed_on[mask] or self._real is None:
            return None
        if count not in buffers.key_masks:
            buffers.load_key_mask(count, self._real)
            buffers.open_slot()
        return buffers.key_masks[count]
