"""Dropout on its own. On the CPU torch's is slow, and saves a mask as large as its input."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..reference.dropout import draw_seed, drop_rows
from . import gradients, routing


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`F.dropout`, with our random stream on the CPU. On a GPU it is torch's own."""
    checks.dropout_rate(p)
    if not (training and p):
        return input
    if not input.is_cpu or input.is_nested or input.dim() == 0:
        return F.dropout(input, p)
    route = routing.choose("dropout", (input,))
    if route == "native":
        return dropout_forward(input, draw_seed(p, input.device), p)
    return F.dropout(input, p) if route == "torch" else drop_rows(input, p, None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, seed, ctx.dropout_p = inputs
    ctx.save_for_backward(seed)


def _backward(ctx: Any, grad_out: Tensor) -> Sequence[Tensor]:
    return [dropout_forward(grad_out, *ctx.saved_tensors, ctx.dropout_p)]


dropout_forward = gradients.register("dropout_forward", _save, _backward)
