"""The loop's keys and values, which grow in place, and their way from a cache and back."""

import copy
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...engine.libraries import is_trusted_module
from ...engine.passes.decoding import Unsuited
from .states import states_of

_RING_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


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


def stand_in_that_forgets(
    cache: Any, rings: Container[int]
) -> tuple[Any, dict[int, tuple[Tensor, Tensor]]]:
    """A cache for one step of the model's own, and the new keys and values of the layers `rings`.

    It shares the earlier ones, and drops each layer's longer copy once attention has read it.
    """
    (own, *memory), written = parts_of(cache), {}
    part = copy.copy(own)
    layers = [copy.copy(x) if at in rings else x for at, x in enumerate(own.layers)]

    def update(key: Tensor, value: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = layers[layer_idx]
        both = layer.update(key, value, *args, **kwargs)
        if layer_idx in rings:
            written[layer_idx] = key, value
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
            name = type(layer).__name__
            is_fixed = "Static" in name or "Quantized" in name
            if is_fixed or not is_trusted_module(type(layer).__module__):
                return f"its cache has a {name}"
            if getattr(layer, "record_past", False) or "update" in {*vars(layer), *vars(part)}:
                return "its cache does more than hold keys and values"
    return None


def has_keys(layer: Any) -> bool:
    """A config may count the encoder's layers, and give the cache more than the decoder has."""
    return getattr(layer, "keys", None) is not None and layer.keys.dim() == 4


def length_of(part: Any, default: int) -> int:
    return next((x.get_seq_length() for x in part.layers if has_keys(x)), default)


def shapes_of(part: Any) -> tuple[Any, ...]:
    """All that decides the buffers for a part of a cache, besides the count of slots."""
    keys = [
        has_keys(x)
        and (x.keys.shape[:2], x.keys.shape[3], x.values.shape[3], x.keys.dtype, window_of(x))
        for x in part.layers
    ]
    return *keys, *((x.shape, x.dtype) for x in states_of(part.layers))


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


class Buffers:
    """For the planned layers of one part of a cache. With a position, it is self-attention's.

    A layer with a sliding window has no more slots than that, and uses them as a ring. With a
    `dtype`, the buffers have that one, and the cache gets its own back.
    """

    def __init__(
        self,
        capacity: int,
        position: Tensor | None,
        dtype: torch.dtype | None = None,
        borrows: bool = False,
    ) -> None:
        self.capacity, self.position, self._dtype = capacity, position, dtype
        self._given_dtypes: dict[int, list[torch.dtype]] = {}  # of each layer's keys and values
        self.borrows = borrows  # whether the cache's own tensors are the buffers
        self.length = 0  # of the tokens that came before the step
        self.layers: dict[int, tuple[Tensor, ...]] = {}  # in the order in which a step runs them
        self.key_masks: dict[int, Tensor] = {}  # by the count of slots

    def load(self, part: Any, length: int, real: Tensor | None) -> None:
        """Fills the buffers that it has. `real` is 0 at the padding."""
        self.length = length
        for index in self.layers:
            self.load_layer(index, part.layers[index])
        for count in self.key_masks if real is not None else ():
            self.load_key_mask(count, real)  # type: ignore[arg-type]

    def load_layer(self, index: int, layer: Any, is_joined: bool = False) -> None:
        """With `is_joined`, each token's key and value lie side by side in one row."""
        if not has_keys(layer) or type(layer).update not in _RING_UPDATES:
            raise Unsuited(f"its cache has a {type(layer).__name__}")
        window, held, length = window_of(layer), layer.keys.shape[2], self.length
        if layer.keys.shape[:3] != layer.values.shape[:3]:
            raise Unsuited("its cache's keys and values differ in size")
        if held != min(length, window - 1 if window else length):
            raise Unsuited("the layers of its cache hold different counts of tokens")
        count, given = min(self.capacity, window or self.capacity), (layer.keys, layer.values)
        self._given_dtypes[index] = [x.dtype for x in given]
        if self._dtype is not None:
            given = layer.keys.to(self._dtype), layer.values.to(self._dtype)
        if self.borrows:
            self.layers[index] = given
            return
        if index not in self.layers:
            shape, widths = (*layer.keys.shape[:2], count), [x.shape[3] for x in given]
            if is_joined:
                self.layers[index] = given[0].new_empty(*shape, sum(widths)).split(widths, 3)
            else:
                self.layers[index] = tuple(x.new_empty(*shape, x.shape[3]) for x in given)
        for buffer, x in zip(self.layers[index], given, strict=True):
            _write_ring(buffer, x, length)
        if length <= count and held == length:  # so that the memory is not held twice
            layer.keys, layer.values = (x[:, :, :length] for x in self.layers[index])

    def load_key_mask(self, count: int, real: Tensor) -> None:
        if count not in self.key_masks:
            self.key_masks[count] = real.new_empty(len(real), 1, 1, count, dtype=torch.bool)
        # Each token that is yet to come is real, and a memory's unused slots are not.
        by_slot, length = self.key_masks[count].fill_(self.position is not None).mT, self.length
        _write_ring(by_slot, real[:, None, max(length - count, 0) : length, None], length)

    def store(self, part: Any, rows: Tensor | None, copies: bool) -> None:
        """Makes the cache what the model's own steps would have left. `rows` picks sequences."""
        for index in list(self.layers):
            layer, length = part.layers[index], self.length
            window = window_of(layer)
            held = min(length, window - 1) if window else length
            both = [_read_ring(x, held, length) for x in self.layers[index]]
            if rows is not None:
                both = [x.index_select(0, rows) for x in both]
            elif copies:
                both = [x.clone(memory_format=torch.contiguous_format) for x in both]
            layer.keys, layer.values = map(Tensor.to, both, self._given_dtypes[index])
            if window:
                layer.cumulative_length = length

    def open_slot(self) -> None:
        """In a ring, the new token may take the slot of one that was padding."""
        for count, key_mask in self.key_masks.items():
            if self.position is not None and self.length >= count:
                key_mask[..., self.length % count] = True

    def by_sequence(self) -> Iterator[Tensor]:
        for pair in self.layers.values():
            yield from (x[:, :, : self.length] for x in pair)
        yield from self.key_masks.values()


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
