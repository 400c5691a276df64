"""The loop's keys and values, which grow in place, and their way from a cache and back."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...engine.ir.masks import Mask
from ...engine.passes.decoding import LENGTH_AFTER_WRITE, Unsuited


def parts_of(cache: Any) -> list[Any]:
    """The cache of self-attention, and that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def with_parts(cache: Any, parts: list[Any]) -> Any:
    if type(cache) is not EncoderDecoderCache:
        return parts[0]
    cache = copy.copy(cache)
    cache.self_attention_cache, cache.cross_attention_cache = parts
    return cache


def stand_in_that_forgets(cache: Any) -> tuple[Any, dict[int, tuple[Tensor, Tensor]]]:
    """A cache for one step of the model's own, and the new keys and values that it is given.

    It shares the earlier ones, and drops each layer's longer copy once attention has read it.
    """
    (own, *memory), written = parts_of(cache), {}
    part, layers = copy.copy(own), [*map(copy.copy, own.layers)]

    def update(key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        written[layer_idx], layer = (key, value), layers[layer_idx]
        both = layer.update(key, value)
        layer.keys = layer.values = key.new_zeros(()).expand_as(layer.keys)
        return both

    part.layers, part.update = layers, update
    return with_parts(cache, [part, *memory]), written


def why_not_growable(cache: Any) -> str | None:
    for part in parts_of(cache):
        if type(part) is not DynamicCache:
            return f"its cache is a {type(part).__name__}, and not the default"
        if part.offloading:
            return "its cache is offloaded"
        for layer in part.layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                return f"its cache has a {type(layer).__name__}"
            if getattr(layer, "record_past", False) or "update" in {*vars(layer), *vars(part)}:
                return "its cache does more than hold keys and values"
    return None


def _is_filled(layer: Any) -> bool:
    """A config may count the encoder's layers, and give the cache more than the decoder has."""
    return layer.is_initialized and layer.keys.dim() == 4


def shapes_of(part: Any) -> tuple[Any, ...]:
    """All that decides the buffers for a part of a cache, besides the count of slots."""
    return tuple(
        _is_filled(x) and (x.keys.shape[:2], x.keys.shape[3], x.keys.dtype, _window_of(x))
        for x in part.layers
    )


def _window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


class _StandIn(DynamicLayer):
    """A layer of the cache, as the model's code and its plans meet it while a step is traced."""

    def __init__(self, part: "Buffers", index: int, is_sliding: bool) -> None:
        super().__init__()
        self._part, self._index, self.is_sliding = part, index, is_sliding
        self._is_written = False

    def get_seq_length(self) -> Any:
        if self._is_written:
            raise Unsuited(LENGTH_AFTER_WRITE)
        return self._part.position

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsuited("code with no plan writes to its cache")

    def operands(self, mask: Any, writes: bool, has_bias: bool) -> tuple[Any, ...]:
        part, self._is_written = self._part, writes
        if has_bias and self.is_sliding:  # a ring's slots are not in the order of the positions
            raise Unsuited("its layers add a position bias within a sliding window")
        if writes != (part.position is not None):
            raise Unsuited("its layers share keys, or write to their cross-attention cache")
        keys, values = part.layers[self._index]
        return keys, values, part.position, part.key_mask_for(mask, keys.shape[2])


class Buffers:
    """For one part of a cache. With a position, it is self-attention's.

    A layer with a sliding window has no more slots than that, and uses them as a ring.
    """

    def __init__(self, capacity: int, position: Tensor | None, is_masked: bool) -> None:
        self.capacity, self.position, self._is_masked = capacity, position, is_masked
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # by layer
        self._key_masks: dict[int, Tensor] = {}  # by the count of slots
        self._probe: Tensor | None = None
        self._handed_on: dict[Any, bool] = {}  # whether each `Mask` has the probe's padding
        self._has_unused_slots = False

    def load(self, part: Any, length: int, real: Tensor | None, borrows: bool = False) -> None:
        """`real` is 0 at the padding. With `borrows`, the cache's own tensors are the buffers."""
        for index, layer in enumerate(part.layers):
            if not _is_filled(layer):
                continue
            window, held = _window_of(layer), layer.keys.shape[2]
            if layer.keys.shape != layer.values.shape:
                raise Unsuited("its cache's keys and values differ in size")
            if held != min(length, window - 1 if window else length):
                raise Unsuited("the layers of its cache hold different counts of tokens")
            count = min(self.capacity, window or self.capacity)
            given = (layer.keys, layer.values)
            if borrows:
                self.layers[index] = given
                continue
            if index not in self.layers:
                shape = (*layer.keys.shape[:2], count, layer.keys.shape[3])
                self.layers[index] = layer.keys.new_empty(shape), layer.values.new_empty(shape)
            for buffer, x in zip(self.layers[index], given, strict=True):
                _write_ring(buffer, x, length)
            if length <= count and held == length:  # so that the memory is not held twice
                layer.keys, layer.values = (x[:, :, :length] for x in self.layers[index])
        self._has_unused_slots = self.position is None and self._is_masked and not borrows
        counts = {keys.shape[2] for keys, _ in self.layers.values()}
        for count in counts if self._is_masked and real is not None else ():
            assert real is not None
            if count not in self._key_masks:
                self._key_masks[count] = real.new_empty(len(real), 1, 1, count, dtype=torch.bool)
            # Each token that is yet to come is real, and a memory's unused slots are not.
            by_slot = self._key_masks[count].fill_(self.position is not None).mT
            _write_ring(by_slot, real[:, None, max(length - count, 0) : length, None], length)

    def store(self, part: Any, length: int, rows: Tensor | None, copies: bool) -> None:
        """Makes the cache what the model's own steps would have left. `rows` picks sequences."""
        for index in list(self.layers):
            layer = part.layers[index]
            window = _window_of(layer)
            held = min(length, window - 1) if window else length
            both = [_read_ring(x, held, length) for x in self.layers[index]]
            if rows is not None:
                both = [x.index_select(0, rows) for x in both]
            elif copies:
                both = [x.clone(memory_format=torch.contiguous_format) for x in both]
            layer.keys, layer.values = both
            if window:
                layer.cumulative_length = length

    def open_slot(self, length: int) -> None:
        """In a ring, the new token may take the slot of one that was padding."""
        for count, key_mask in self._key_masks.items():
            if length >= count:
                key_mask[..., length % count] = True

    def by_sequence(self, length: int) -> Iterator[Tensor]:
        for pair in self.layers.values():
            yield from (x[:, :, :length] for x in pair)
        yield from self._key_masks.values()

    def stand_in(self, part: Any) -> Any:
        made = copy.copy(part)
        made.layers = [_StandIn(self, i, layer.is_sliding) for i, layer in enumerate(part.layers)]
        return made

    def probe(self, batch: int, length: int, device: torch.device) -> Tensor:
        """A mask to give the model, which shows whether it hands its padding to attention."""
        self._probe = torch.ones(batch, length, dtype=torch.long, device=device)
        self._probe[0, 0] = 0
        return self._probe

    def key_mask_for(self, mask: Any, count: int) -> Tensor | None:
        if mask is not None and type(mask) is not Mask:
            raise Unsuited("its own code makes its masks")
        window = 0 if mask is None else mask.band.left + 1
        if window and (self.position is None or window < count):
            raise Unsuited("its cache keeps more tokens than its sliding window sees")
        if mask not in self._handed_on:
            real = None if mask is None or mask.padding is None else mask.padding.real
            is_probe = real is not None and self._probe is not None
            is_probe = is_probe and torch.equal(real, self._probe != 0)  # type: ignore[arg-type]
            if not is_probe and (self._has_unused_slots or not (real is None or real.all())):
                raise Unsuited("its own code changes its mask")
            self._handed_on[mask] = is_probe
        return self._key_masks.get(count) if self._handed_on[mask] else None


def _write_ring(ring: Tensor, x: Tensor, end: int) -> None:
    """`x` has the tokens before position `end`, along its third axis."""
    slots, count = ring.shape[2], x.shape[2]
    first = (end - count) % slots
    fitting = min(count, slots - first)
    ring[:, :, first : first + fitting] = x[:, :, :fitting]
    if fitting < count:
        ring[:, :, : count - fitting] = x[:, :, fitting:]


def _read_ring(ring: Tensor, count: int, end: int) -> Tensor:
    first = (end - count) % ring.shape[2]
    start = ring[:, :, first : first + count]
    rest = count - start.shape[2]
    return torch.cat([start, ring[:, :, :rest]], dim=2) if rest else start
