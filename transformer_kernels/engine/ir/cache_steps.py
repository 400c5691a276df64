"""The steps that write and read keys and values which outlive a layer's call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .steps import Op


def heads_first(tokens: Tensor, heads: int) -> Tensor:
    """From `[batch, length, features]` to the layout of a cache."""
    return torch.unflatten(tokens, 2, (heads, -1)).transpose(1, 2)


def as_tokens(cached: Tensor) -> Tensor:
    return cached.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class UpdateCache(Op):
    """`cache.update(keys, values, ...)`, with the layer's other arguments."""

    result_names = ("keys", "values")
    has_effects = True

    heads: int
    dim: int  # of the keys
    keywords: tuple[str, ...]

    def __call__(self, cache: Any, key: Tensor, value: Tensor, *others: Any) -> Any:
        count = len(others) - len(self.keywords)
        keywords = dict(zip(self.keywords, others[count:], strict=True))
        key, value = heads_first(key, self.heads), heads_first(value, self.heads)
        return cache.update(key, value, *others[:count], **keywords)


@dataclass(frozen=True)
class FromCache(Op):
    """Keys or values as a cache holds them, as tokens for steps other than attention."""

    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return as_tokens(x).to(self.dtype)


@dataclass(frozen=True)
class Share(Op):
    """Leaves a layer's keys and values in a dict, heads first, for later layers to attend to."""

    has_effects = True

    heads: int
    cached: bool  # they are as a cache returns them already

    def __call__(self, shared: Any, name: Any, key: Tensor, value: Tensor) -> None:
        if not self.cached:
            key, value = heads_first(key, self.heads), heads_first(value, self.heads)
        shared[name] = key, value


@dataclass(frozen=True)
class ReadShared(Op):
    result_names = ("keys", "values")

    def __call__(self, shared: Any, name: Any) -> tuple[Tensor, Tensor]:
        return shared[name]


@dataclass(frozen=True)
class ReadCache(Op):
    result_names = ("keys", "values")

    def __call__(self, cache: Any, layer: int) -> tuple[Tensor, Tensor]:
        return cache.layers[layer].keys, cache.layers[layer].values


@dataclass(frozen=True)
class MarkCache(Op):
    """Notes that the cache holds this layer's cross-attention keys."""

    has_effects = True

    def __call__(self, cache: Any, layer: int) -> None:
        cache.is_updated[layer] = True


@dataclass(frozen=True)
class CacheLength(Op):
    """As a tensor, which is what a static cache gives."""

    has_effects = True  # it must be read before the update

    def __call__(self, cache: Any, *index: int) -> Tensor:
        length = cache.get_seq_length(*index)
        return length if isinstance(length, Tensor) else torch.full((), length, device="cpu")
