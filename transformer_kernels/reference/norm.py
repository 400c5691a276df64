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


def _normalise(
    input: Tensor, rank: int, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    dims = tuple(range(-rank, 0))
    x = _wide(input)
    if not rms:
        x = x - x.mean(dims, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dims, keepdim=True) + eps)
    if weight is not None:
        x = x * weight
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
    return _normalise(input, len(normalized_shape), weight, bias, eps, rms=False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """See `F.rms_norm`."""
    eps = default_rms_eps(input.dtype) if eps is None else eps
    return _normalise(input, len(normalized_shape), weight, None, eps, rms=True)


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
    seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `tk.functional.add_norm`. `seed` pins the dropout mask."""
    total = drop_rows(_wide(input), dropout_p, seed) + residual
    total = total.to(torch.promote_types(input.dtype, residual.dtype))
    out = _normalise(total, 1, weight, bias, eps, rms)
    return (out, total) if return_sum else out
