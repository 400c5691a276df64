"""Whether a step of generation may take its two fused ops. Only the decoding loop calls them."""

from typing import Any

import torch
from torch import Tensor

from ..backends import checked, ops
from ..backends.arguments import DecodeAttention, DecodeLinear
from ..backends.checks import DECODE_QUERIES, KERNEL_DTYPES
from ..reference import decode as reference
from . import routing
from .problems import Problem, Samples, copy_of


def may_start_early(x: Tensor) -> bool:
    """Dependent launch can race where no interpreter sees it, so a card must have been checked."""
    return x.is_cuda and checked.is_checked(x.get_device())


def fuses_products(x: Tensor) -> bool:
    """For tokens like these. Where it is false, the products take their usual routes."""
    rows = x.shape[:-1].numel()
    if not x.is_cpu:
        return rows <= DECODE_QUERIES
    if routing.current_mode() != "auto" or x.dtype not in KERNEL_DTYPES:
        return True
    return routing.pays_on_cpu("decode_linear", x, "inference", rows)


def route_of(call: DecodeLinear | DecodeAttention) -> routing.Route:
    route = routing.choose("decoding", [x for x in call if isinstance(x, Tensor)])
    return "native" if route == "either" else route


def decode_linear_trial(
    samples: Samples,
    kinds: Any,
    tokens: int,
    is_dense: bool,
    features: int = 1200,
    units: int = 48,
) -> list[Problem]:
    """`kinds` is a call with a dtype in place of each tensor."""
    count = 1 if kinds.activation else 3 - (kinds.w_second, kinds.w_third).count(None)
    shapes: dict[str, Any] = {"residual": (tokens, count * units)}
    shapes |= dict.fromkeys(("input", "branch_residual"), (tokens, features))
    shapes |= dict.fromkeys(("norm_weight", "norm_bias", "branch_weight"), (features,))
    made = {name: samples.normal(getattr(kinds, name), *shape) for name, shape in shapes.items()}
    for name in ("first", "second", "third"):
        weight = samples.normal(getattr(kinds, f"w_{name}"), units, features, scale=0.03)
        made[f"w_{name}"] = weight if weight is None or is_dense else weight.T.contiguous().T
        made[f"b_{name}"] = samples.normal(getattr(kinds, f"b_{name}"), units)
    results = 1 + kinds.keep_stream
    problem = Problem(
        kinds._replace(**made),
        lambda call: ops.decode_linear(*call)[:results],
        lambda call, _: reference.decode_linear(call)[:results],
    )
    return [problem]


def _attended_by_kernel(call: DecodeAttention) -> list[Tensor]:
    return [ops.decode_attention(*call), call.cached_keys, call.cached_values]


def _attended_by_torch(call: DecodeAttention, _: Any) -> list[Tensor]:
    return [reference.decode_attention(call), call.cached_keys, call.cached_values]


def decode_attention_trial(
    samples: Samples, kinds: Any, group: int, dim: int, value_dim: int
) -> list[Problem]:
    """With a short cache, and with one that is split."""
    problems = []
    for slots in (80, 1104):
        shapes: dict[str, Any] = {"query": (2, 1, 2 * group, dim), "bias": (1, 2 * group, 1, slots)}
        shapes |= {"key": (2, 1, 2, dim), "value": (2, 1, 2, value_dim), "sinks": (2 * group,)}
        shapes |= dict.fromkeys(("cos", "sin"), (2, 1, dim - kinds.rotary_start))
        shapes |= dict.fromkeys(("query_weight", "key_weight"), (dim,))
        shapes |= {"cached_keys": (2, 2, slots, dim), "cached_values": (2, 2, slots, value_dim)}
        call = kinds._replace(
            **{k: samples.normal(getattr(kinds, k), *x, scale=0.5) for k, x in shapes.items()},
            position=kinds.position and torch.tensor(slots - 9, device=samples.device),
            key_mask=samples.mask(kinds.key_mask is not None, 2, 1, 1, slots),
        )
        # The copy makes latent values a view of the keys.
        problems.append(Problem(copy_of(call), _attended_by_kernel, _attended_by_torch))
    return problems
