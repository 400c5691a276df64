"""Random quantised weights of every format, and the problems that `check` makes of them."""

from typing import Any

import torch

from ..backends import arguments, checks, ops
from ..reference import quantised as reference
from ..reference.quantised import PLACES, SCALES_IN_GROUP, Quantised
from .decode import decode_linear_trial
from .problems import Problem, Samples
from .quantised import with_scales

FORMATS = ("int8", "int8 per tensor", "4 bits", "4 bits nested", "4 bits interleaved")
_INT8_DEVIATION = 74  # of codes that are drawn evenly


def format_of(weight: Quantised) -> str:
    if weight.levels is None:
        return "int8" if weight.scales.numel() > 1 else "int8 per tensor"
    if weight.scale_levels is not None:
        return "4 bits nested"
    return "4 bits interleaved" if weight.is_interleaved else "4 bits"


def random_weight(
    samples: Samples, format: str, units: int, features: int, block: int = 64
) -> Quantised:
    """Its products are about as large as its inputs. No two levels or scales are alike."""

    def around(size: float, *shape: int) -> Any:
        return size * samples.normal(torch.float32, *shape, scale=0.3).exp()

    size, blocks = features**-0.5, features // block
    if format.startswith("int8"):
        scales = around(size / _INT8_DEVIATION, units if format == "int8" else 1, 1)
        return Quantised(samples.bytes(units, features).view(torch.int8), scales)
    codes, levels = samples.bytes(units, features // 2), samples.normal(torch.float32, 16)
    if format == "4 bits":
        return Quantised(codes, around(size, units * blocks), levels)
    if format == "4 bits interleaved":
        return Quantised(codes, around(size, blocks, units).bfloat16(), levels)
    scale_levels = samples.normal(torch.float32, 256, scale=0.3)
    groups = around(size, -(-units * blocks // SCALES_IN_GROUP))
    scales = samples.bytes(units * blocks)
    return Quantised(codes, scales, levels, scale_levels, groups, around(size))


def linear_trial(
    samples: Samples, kinds: Any, formats: tuple[str, ...], tokens: int, features: int, units: int
) -> list[Problem]:
    """`kinds` is as `decode_linear_trial` takes it. A weight with no format stays ordinary."""
    (plain,) = decode_linear_trial(samples, kinds, tokens, True, features, units)
    weights = {
        f"w_{which}": random_weight(samples, format, units, features)
        for which, format in zip(PLACES, formats, strict=False)
    }
    results = 1 + kinds.keep_stream
    problem = Problem(
        with_scales(plain.call._replace(**weights)),
        lambda call: ops.quantised_linear(*call)[:results],
        lambda call, _: reference.quantised_linear(call)[:results],
    )
    return [problem]


def backward_trial(
    samples: Samples, dtype: torch.dtype, format: str, tokens: int, features: int, units: int
) -> list[Problem]:
    def with_torch(call: arguments.QuantisedLinearBackward, source: Any) -> Any:
        weight = reference.widened(Quantised(*call[1:-1]), call.grad_out.dtype)
        return source.linear(call.grad_out, weight.T, None, residual=call.residual)

    grad_out, residual = (samples.normal(dtype, tokens, x) for x in (units, features))
    weight = random_weight(samples, format, units, features)
    call = arguments.QuantisedLinearBackward._make([grad_out, *weight.tensors, residual])
    return [Problem(call, lambda call: ops.quantised_linear_backward(*call), with_torch)]


def widening_trial(
    samples: Samples, dtype: torch.dtype, format: str, features: int, units: int
) -> list[Problem]:
    def with_torch(call: arguments.WidenWeight, _: Any) -> Any:
        weight = Quantised(*call[:-1])
        is_exact = any(x is not None and x.dtype == torch.float64 for x in weight.tensors)
        return reference.widened(weight, torch.float64 if is_exact else dtype)

    weight = random_weight(samples, format, units, features)
    call = arguments.WidenWeight._make([*weight.tensors, checks.DTYPE_NAMES[dtype]])
    return [Problem(call, lambda call: ops.widen_weight(*call), with_torch)]
