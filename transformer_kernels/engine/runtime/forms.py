"""The form of an argument: its shape, with a word in place of each size that follows the call."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Multiple(NamedTuple):
    """Of the batch size, as where each sequence has a row for each head."""

    factor: int


Form = tuple[int | str | Multiple, ...]
BATCH, QUERIES = Multiple(1), "queries"
# Nothing else in a call says how long these are, so any size fits them.
KEYS, MEMORY, OFFSETS = "keys", "memory", "offsets"
SHARED: Form = ("shared",)  # of a dict that layers leave their keys in, while it is empty


class Example(NamedTuple):
    """An argument of a real call that did not have the form which its rank and name suggest."""

    position: int  # among the call's leaves
    forms: tuple[Form, ...]  # those that it may have, the likeliest first
    shared: tuple[Any, ...] = ()  # of a dict: each name, and its tensors' heads, dim and dtype


def _sizes_of(leaves: Sequence[Any], packed: Any) -> tuple[int, int]:
    """The batch size and the count of queries."""
    leading = leaves[0].shape[:-1]
    batch, *_, queries = leading if len(leading) > 1 else (1, 1, *leading)
    return (batch, queries) if packed is None else tuple(packed.shape)


def _has_cache(leaves: Sequence[Any]) -> bool:
    return any(hasattr(type(x), "get_seq_length") for x in leaves)


def fits(form: Form, x: Any, leaves: Sequence[Any], packed: Any = None) -> bool:
    """A size of 1 broadcasts over the batch. `packed` is the packing of the tokens, if any."""
    if form == SHARED:
        return not x
    batch, queries = _sizes_of(leaves, packed)
    for axis, size in zip(form, x.shape, strict=True):
        if isinstance(axis, Multiple):
            if size != batch * axis.factor and (size != 1 or axis != BATCH):
                return False
        elif axis not in (KEYS, MEMORY, OFFSETS) and size != (queries if axis == QUERIES else axis):
            return False
    return True


def is_doubtful(form: Form, x: Any, leaves: Sequence[Any], packed: Any = None) -> bool:
    """Of a guess on which the layer failed. Tokens as many as the layer's own may be just those."""
    if not fits(form, x, leaves, packed):
        return True
    sizes = dict(zip(form, getattr(x, "shape", ()), strict=False))
    _, queries = _sizes_of(leaves, packed)
    if form == (BATCH, QUERIES) and _has_cache(leaves):  # an empty one leaves as many keys
        return True
    return sizes.get(MEMORY) == queries or sizes.get(KEYS, queries) < queries


def _meanings(x: Tensor, at: int, batch: int, queries: int, has_cache: bool) -> Iterator[Any]:
    size, is_first, is_last = x.shape[at], at == 0, at == x.dim() - 1
    is_integer = not (x.is_floating_point() or x.is_complex())
    if is_first and size == batch and x.dim() > 1:
        yield BATCH
    if size == queries and size > 1 and (is_integer or not is_last):
        yield QUERIES
    if at == 1 and x.dim() == 3 and not is_integer and x.shape[0] == batch:
        yield MEMORY
    if is_first and is_last and is_integer:
        yield OFFSETS
    if is_first and size > batch and size % batch == 0 and size != queries and x.dim() == 3:
        yield Multiple(size // batch)
    if is_last and (size == queries or (has_cache and size > queries)):
        yield KEYS if has_cache else QUERIES
    yield size
    if size == queries == 1:
        yield QUERIES


def example_of(position: int, leaves: Sequence[Any]) -> Example:
    x = leaves[position]
    if isinstance(x, Mapping):
        held = tuple(
            (name, tuple((*y.shape[1::2], y.dtype) for y in both))
            for name, both in x.items()
            if type(both) is tuple and [getattr(y, "ndim", 0) for y in both] == [4, 4]
        )
        return Example(position, (), held)
    has_cache = _has_cache(leaves)
    axes = (_meanings(x, at, *_sizes_of(leaves, None), has_cache) for at in range(x.dim()))
    return Example(position, tuple(itertools.product(*map(dict.fromkeys, axes))))
