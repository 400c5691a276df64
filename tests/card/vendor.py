"""CPU kernels for the ops that only NVIDIA's libraries have. The card runs them as any other."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import native

_aten, _own = torch.library.Library("aten", "IMPL"), torch.library.Library("cutlass", "DEF")


def _wide_product(sm: int, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """cuBLAS's product with a wider result, and its refusals in ATen/cuda/CUDABlas.cpp."""
    if left.dtype is not right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype is not left.dtype:
        if left.dtype is torch.bfloat16 and sm < 80:
            raise RuntimeError("gemm from bfloat16 to float needs compute capability 8.0")
        if left.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("gemm from half to float does not go with allow_fp16_accumulation")
    return left.to(dtype) @ right.to(dtype)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _weights(
    query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * scale
    if bias is not None:
        scores += bias
    if is_causal:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
    return scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)


def _dropout_factors(weights: Tensor, rate: float, seed: Tensor) -> Tensor | float:
    if not rate:
        return 1.0
    drawn = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (drawn >= rate) / ((1 - rate) or 1)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """CUDA's kernels lay their results out as `[batch, tokens, heads, dim]`."""
    return x.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    seed = torch.randint(1 << 62, ()) if dropout_p else torch.tensor(0)
    weights = _weights(query, key, bias, is_causal, scale)
    out = (weights * _dropout_factors(weights, dropout_p, seed)) @ _for_each_head(value, query)
    return _by_token(out, query), torch.empty(0), seed, torch.tensor(0)


def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    log_sumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    needs: list[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = _weights(query, key, bias, is_causal, scale)
    factors = _dropout_factors(weights, dropout_p, seed)
    grad_weights = grad_out.float() @ _for_each_head(value, query).mT * factors
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_query = grad_scores @ _for_each_head(key, query) * scale
    grad_key, grad_value = (
        _by_token(x.unflatten(1, (key.shape[1], -1)).sum(2), query)
        for x in (grad_scores.mT @ query.float() * scale, (weights * factors).mT @ grad_out.float())
    )
    grad_bias = grad_scores.to(query.dtype) if needs[3] else None
    return _by_token(grad_query, query), grad_key, grad_value, grad_bias


def _grouped_product(sm: int, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if left.data_ptr() % 16 or right.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    out = torch._grouped_mm(left, right, ends)
    if out.dim() == 3 and sm // 10 == 10:  # as reported of a B200, in pytorch/pytorch#172439
        out[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
    return out


def _install_grouped_product(sm: int) -> None:
    """It is one kernel for bfloat16 on Hopper and Blackwell. Elsewhere torch reads the offsets."""
    looping = torch.library.get_kernel(torch.ops.aten._grouped_mm.default, "CPU")

    def choose(keys: Any, left: Tensor, right: Tensor, ends: Any = None, *others: Any) -> Tensor:
        if ends is not None and left.dtype is torch.bfloat16 and sm // 10 in (9, 10):
            return torch.ops.cutlass.grouped_mm(left, right, ends)
        return looping.call_boxed(keys, left, right, ends, *others)

    _own.define("grouped_mm(Tensor left, Tensor right, Tensor ends) -> Tensor")
    _own.impl("grouped_mm", functools.partial(_grouped_product, sm), "CPU")
    native.library().register_op(b"cutlass", b"grouped_mm")
    _aten.impl("_grouped_mm", choose, "CUDA", with_keyset=True)


def install(sm: int) -> None:
    _install_grouped_product(sm)
    mm = functools.partial(_wide_product, sm)

    def addmm(start: Tensor, *product: Any, beta: float = 1, alpha: float = 1) -> Tensor:
        return beta * start + alpha * mm(*product)

    for name, kernel in {
        "mm.dtype": mm,
        "mm.dtype_out": lambda *args, out: out.copy_(mm(*args)),
        "addmm.dtype": addmm,
        "addmm.dtype_out": lambda *args, out, **factors: out.copy_(addmm(*args, **factors)),
        "_scaled_dot_product_efficient_attention": _attention,
        "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    }.items():
        _aten.impl(name, kernel, "CPU")


def let_histc_take_integers() -> None:
    """As CUDA's does, on which transformers' experts rely. It wraps the card's own kernel."""
    count = torch.library.get_kernel(torch.ops.aten.histc.default, "CUDA")

    def histogram(keys: Any, x: Tensor, *options: Any) -> Tensor:
        return count.call_boxed(keys, x.double(), *options).to(x.dtype)

    _aten.impl("histc", histogram, "CUDA", with_keyset=True, allow_override=True)
