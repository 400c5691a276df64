"""Dropout on its own. On the CPU torch's is slow, and saves a mask as large as its input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Dropout
from ..reference.dropout import draw_seed, drop_rows
from . import gradients, routing


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout`, with our random stream on the CPU. On a GPU it is torch's own."""
    checks.dropout_rate(p)
    checks.are_tensors(input=input)
    if not (training and p):
        return input
    ours = input.is_cpu and not input.is_nested and input.dim() > 0
    route = routing.choose("dropout", (input,)) if ours else "torch"
    if route == "torch":
        return F.dropout(input, p, inplace=inplace)
    if route == "native":
        out = dropout_forward(input, draw_seed(p, input.device), p)
    else:
        out = drop_rows(input, p, None)
    if inplace:
        return input.copy_(out)
    # torch keeps a permuted input's strides, and the caller's next `view` may count on them.
    return out if input.is_contiguous() else torch.empty_like(input).copy_(out)


def _save(ctx: Any, call: Dropout, output: Tensor) -> None:
    ctx.dropout_p = call.dropout_p
    ctx.save_for_backward(call.seed)


def _backward(ctx: Any, grad_out: Tensor) -> Sequence[Tensor]:
    return [dropout_forward(grad_out, *ctx.saved_tensors, ctx.dropout_p)]


dropout_forward = gradients.register("dropout_forward", _save, _backward)
