"""Casts all of a layer's weights for autocast in one launch, and their gradients back in one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.torch_private import bare_apply, copy_each, is_batched


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtype, copies = tensors[0].dtype, []
        for x in tensors:
            copies.append(torch.empty_like(x, dtype=dtype))
        copy_each(copies, tensors)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        if any(x is None or is_batched(x) for x in grads):
            return None, *grads  # autograd then casts them one by one
        return None, *cast_all(ctx.dtype, *grads)


cast_all = bare_apply(_CastAll)  # takes the new dtype, then several tensors of one dtype
