"""Casts all of a layer's weights for autocast in one launch, and their gradients back in one."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import bare_apply, copy_each, is_batched


def copies_in(dtype: torch.dtype, triples: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The copies of each leading triple lie end to end, so that one product can take them."""
    copies: list[Tensor] = []
    for at in range(0, 3 * triples, 3):
        first, second, third = tensors[at : at + 3]
        sizes = (first.shape[0], second.shape[0], third.shape[0])
        copies += first.new_empty(sum(sizes), *first.shape[1:], dtype=dtype).split_with_sizes(sizes)
    for x in tensors[3 * triples :]:
        copies.append(torch.empty_like(x, dtype=dtype))
    copy_each(copies, tensors)
    return tuple(copies)


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, triples: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtype, copies = tensors[0].dtype, copies_in(dtype, triples, *tensors)
        if not all(needs := ctx.needs_input_grad[2:]):
            ctx.mark_non_differentiable(*compress(copies, map(operator.not_, needs)))
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        if any(x is None or is_batched(x) for x in grads):
            return None, None, *grads  # autograd then casts them one by one
        return None, None, *cast_all(ctx.dtype, 0, *grads)


cast_all = bare_apply(_CastAll)  # `copies_in`, for tensors of one dtype that may need gradients
