"""LayerNorm, RMSNorm and their fusion with a residual. Statistics are float32 or wider."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .dropout import drop_rows


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def default_rms_eps(dtype: torch.dtype) -> float:
    """As `F.rms_norm` has it: the epsilon of the dtype that the statistics are in."""
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps


def normalise(
    input: Tensor,
    rank: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    dims = tuple(range(-rank, 0))
    x = _wide(input)
    if not rms:
        x = x - x.mean(dims, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + eps)
    if round_first:
        x = _wide(x.to(input.dtype))
    if weight is not None:
        x = x * (_wide(weight) + weight_offset if weight_offset else weight)
    if bias is not None:
        x = x + bias
    return x.to(input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """See `F.layer_norm`."""
    return normalise(input, len(normalized_shape), weight, bias, eps, rms=False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Tensor:
    """See `tk.functional.rms_norm`."""
    eps = default_rms_eps(input.dtype) if eps is None else eps
    return normalise(
        input, len(normalized_shape), weight, None, eps, True, weight_offset, round_first
    )


def add_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    rms: bool = False,
    return_sum: bool = False,
    weight_offset: float = 0.0,
    round_first: bool = False,
    input_scale: float | Tensor = 1.0,
    seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `tk.functional.add_norm`. `seed` pins the dropout mask."""
    total = drop_rows(_wide(input), dropout_p, seed) * input_scale + residual
    total = total.to(torch.promote_types(input.dtype, residual.dtype))
    out = normalise(total, 1, weight, bias, eps, rms, weight_offset, round_first)
    return (out, total) if return_sum else out
