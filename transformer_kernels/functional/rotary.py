"""Rotary position embedding, for queries and keys in one kernel."""

from torch import Tensor

from ..backends import checks
from ..reference.rotary import rotate
from . import routing, self_check, trials
from .rotary_gradients import rotary_forward


def route_of(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool
) -> routing.Route:
    route = routing.choose("rotary", (query, key, cos, sin))
    if route != "either":
        return route
    return self_check.route(trials.rotary, query, key, cos, interleaved)


def of_tokens(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor | None]:
    """On `[batch, length, heads, dim]`, as the op is."""
    checks.rotary(query, key, cos, sin)
    if route_of(query, key, cos, sin, interleaved) == "native":
        query_out, key_out = rotary_forward(query, key, cos, sin, interleaved, False)
        return query_out, None if key is None else key_out
    tables = (cos.unsqueeze(2), sin.unsqueeze(2), interleaved)
    return rotate(query, *tables), None if key is None else rotate(key, *tables)


def rotary(
    query: Tensor, cos: Tensor, sin: Tensor, *, key: Tensor | None = None, interleaved: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`query * cos + turned(query) * sin` on `[batch, heads, length, dim]`, in the query's dtype.

    `turned` makes each pair of features (a, b) into (-b, a). `cos` and `sin` are `[length, width]`
    or `[batch, length, width]`, and features past that width stay as they are. A pair's features
    are `width / 2` apart, or with `interleaved` neighbours. With `key`, both results are returned.
    """
    checks.are_tensors(query=query, cos=cos, sin=sin)
    checks.are_tensors_or_none(key=key)
    checks.operand("query", query, query, rank=4)
    checks.operand("key", key, query, rank=4)
    cos, sin = (x.unsqueeze(0) if x.dim() == 2 else x for x in (cos, sin))
    by_token = None if key is None else key.transpose(1, 2)
    query, key = of_tokens(query.transpose(1, 2), by_token, cos, sin, interleaved)
    return query.transpose(1, 2) if key is None else (query.transpose(1, 2), key.transpose(1, 2))
