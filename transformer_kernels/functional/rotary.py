"""Rotary position embedding, for queries and keys in one kernel."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checks, ops
from ..backends.arguments import Rotary, RotaryIntoCache
from ..reference.rotary import write_to_cache
from . import gradients, routing
from .rotary_gradients import rotary_forward, with_reference


def route_of(call: Rotary) -> routing.Route:
    tensors = (call.query, call.key, call.cos, call.sin, call.query_weight, call.key_weight)
    route = routing.choose("rotary", tensors)
    return "native" if route == "either" else route


def of_tokens(call: Rotary, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
    """On `[batch, length, heads, dim]`, as the op is. The results are of `dtype`, if given."""
    if route_of(call) == "native":
        named = call if dtype is None else call._replace(out_dtype=checks.DTYPE_NAMES[dtype])
        query, key = rotary_forward(*named)
        return query, None if call.key is None else key
    checks.shapes(call)
    return with_reference(call, dtype)


def _by_token(query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, *others: Any) -> Rotary:
    checks.are_tensors(query=query, cos=cos, sin=sin)
    checks.are_tensors_or_none(key=key, query_weight=others[0], key_weight=others[1])
    checks.operand("query", query, query, rank=4)
    checks.operand("key", key, query, rank=4)
    cos, sin = (x.unsqueeze(0) if x.dim() == 2 else x for x in (cos, sin))
    key = None if key is None else key.transpose(1, 2)
    return Rotary(query.transpose(1, 2), key, cos, sin, *others, "")  # type: ignore[call-arg]


def rotary(
    query: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    key: Tensor | None = None,
    interleaved: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`query * cos + turned(query) * sin` on `[batch, heads, length, dim]`, in the query's dtype.

    `turned` makes each pair of features (a, b) into (-b, a). `cos` and `sin` are `[length, width]`
    or `[batch, length, width]`, and features past that width stay as they are. A pair's features
    are `width / 2` apart, or with `interleaved` neighbours. With `key`, both results are returned.

    With `query_weight` or `key_weight`, each of those heads first gets `rms_norm` with that weight,
    `eps`, `weight_offset` and `round_first`.
    """
    norm = (query_weight, key_weight, eps, weight_offset, round_first)
    query, key = of_tokens(_by_token(query, key, cos, sin, *norm, interleaved))
    return query.transpose(1, 2) if key is None else (query.transpose(1, 2), key.transpose(1, 2))


def rotary_into_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    cached_keys: Tensor,
    cached_values: Tensor,
    start: Tensor,
    *,
    interleaved: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    """`rotary`, which returns the query, and writes the key and the value into a static cache.

    The cache is `[batch, heads, capacity, dim]`. `start` is an int64 scalar on the same device, and
    names the first slot to be written. With gradients, torch's ops do the writing.
    """
    cache = {"cached_keys": cached_keys, "cached_values": cached_values, "start": start}
    checks.are_tensors(key=key, value=value, **cache)
    checks.operand("value", value, query, rank=4)
    norm = (query_weight, key_weight, eps, weight_offset, round_first)
    turn = _by_token(query, key, cos, sin, *norm, interleaved)
    call = RotaryIntoCache(
        turn.query, key.transpose(1, 2), value.transpose(1, 2), turn.cos, turn.sin, query_weight,
        key_weight, cached_keys, cached_values, start, eps, weight_offset, round_first, interleaved,
    )  # fmt: skip
    tensors = (query, key, value, cos, sin, query_weight, key_weight, cached_keys, cached_values)
    if not gradients.are_needed(*tensors) and route_of(turn) == "native":
        return ops.rotary_into_cache(*call).transpose(1, 2)
    checks.shapes(call)
    query, turned = of_tokens(turn)
    assert turned is not None
    write_to_cache(turned.transpose(1, 2), value, cached_keys, cached_values, start)
    return query.transpose(1, 2)
