"""The products of a backward pass, and a projection's gradients in terms of them."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import cuda
from ..backends.torch_private import constant_when_compiling, is_batched

# `product(input, weight, start, dtype)` is `start + input @ weight.T` of matrices, and may
# overwrite `start`. With none, the result may be of `dtype`, which saves its taker a cast.
Product = Callable[[Tensor, Tensor, Tensor | None, torch.dtype | None], Tensor]


@constant_when_compiling
def cublas_widens(dtype: torch.dtype, device_index: int) -> bool:
    """Whether cuBLAS gives a product of such matrices as float32. Where it cannot, it raises."""
    if dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return dtype is torch.bfloat16 and cuda.architecture(device_index) >= 80


def on_torch(
    input: Tensor, weight: Tensor, start: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """Only for use below autograd. cuBLAS alone can give a wider dtype than it is given."""
    if start is not None and is_batched(input):  # which has no form that writes in place
        return start + F.linear(input, weight)
    wanted = dtype if start is None else start.dtype
    if input.is_cuda and wanted is torch.float32 and cublas_widens(input.dtype, input.get_device()):
        if start is None:
            return torch.mm(input, weight.T, out_dtype=wanted)
        return torch.addmm(start, input, weight.T, out_dtype=wanted, out=start)
    if start is None:
        return F.linear(input, weight)
    if start.dtype is input.dtype:
        return start.addmm_(input, weight.T)
    return start.add_(F.linear(input, weight))


def as_rows(x: Tensor) -> Tensor:
    # `flatten` would fail on the batched gradients of `jacobian(vectorize=True)`.
    *leading, width = x.shape
    return x.reshape(math.prod(leading), width)


def weight_gradient(
    product: Product, grad_rows: Tensor, rows: Tensor, weight: Tensor, dtype: torch.dtype | None
) -> Tensor:
    """In the weight's own layout, which autograd then keeps without a copy."""
    outer, inner = weight.stride()
    if outer < inner:
        return product(rows.T, grad_rows.T, None, dtype).T
    return product(grad_rows.T, rows.T, None, dtype)


def projection_gradients(
    product: Product,
    needs: Sequence[bool],
    dtypes: Sequence[torch.dtype | None],
    input: Tensor | None,
    weight: Tensor,
    grad_out: Tensor,
    held: Tensor | None = None,
) -> list[Tensor | None]:
    """Of the input, the weight and the bias. The first is added to `held`, maybe in place."""
    grad_rows = as_rows(grad_out)
    grads: list[Tensor | None] = [held, None, None]
    if needs[0]:
        total = product(grad_rows, weight.T, None if held is None else as_rows(held), dtypes[0])
        grads[0] = total.view(*grad_out.shape[:-1], weight.shape[1])
    if needs[1]:
        assert input is not None
        grads[1] = weight_gradient(product, grad_rows, as_rows(input), weight, dtypes[1])
    if needs[2]:
        grads[2] = grad_rows.sum(0, dtype=dtypes[2])
    return grads


def qkv_gradients(
    product: Product,
    needs: Sequence[bool],
    dtypes: Sequence[torch.dtype | None],
    input: Tensor | None,
    weights: Sequence[Tensor],
    grad_outputs: Sequence[Tensor | None],
    held: Tensor | None = None,
) -> Sequence[Tensor | None]:
    """Of the input, and then of each weight and its bias. The first is added to `held`."""
    grads: list[Tensor | None] = []
    for weight, grad in zip(weights, grad_outputs, strict=True):
        own: Sequence[Tensor | None] = (None, None)
        if grad is not None:
            operands = itemgetter(0, len(grads) + 1, len(grads) + 2)
            held, *own = projection_gradients(
                product, operands(needs), operands(dtypes), input, weight, grad, held
            )
        grads += own
    return held, *grads
