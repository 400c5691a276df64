"""Each op's checked, empty outputs: its fake for torch.compile, and its Triton launcher's start."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from . import checks
from .extension import NAMESPACE

Function = TypeVar("Function", bound=Callable)


def _fake(function: Function) -> Function:
    torch.library.register_fake(f"{NAMESPACE}::{function.__name__}", function)
    return function


def _check_kernel_input(name: str, lead: Tensor, seed: Tensor | None, dropout_p: float) -> None:
    if lead.dtype not in checks.KERNEL_DTYPES:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {lead.dtype}")
    checks.dropout_rate(dropout_p)
    checks.operand("seed", seed, lead, torch.int64, (1,))
    if dropout_p and seed is None:
        raise ValueError("seed is needed when dropout_p is not 0")


def _heads_like(x: Tensor, dim: int) -> Tensor:
    """Token-major input gives token-major output, which the next projection reads with no copy."""
    if x.dim() == 4 and x.stride(1) < x.stride(2):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1], dim).transpose(1, 2)
    return x.new_empty(*x.shape[:-1], dim)


def _attention_outputs(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    for name, size in (("query", query.shape[-1]), ("value", value.shape[-1])):
        if not 1 <= size <= checks.MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} has head size {size}, and the kernels take 1 to {checks.MAX_HEAD_SIZE}"
            )
    if query.dim() == 4:
        stats_shape = (*query.shape[:2], 2, query.shape[2])
    else:
        stats_shape = (query.shape[1], 2, query.shape[0])
    return _heads_like(query, value.shape[-1]), query.new_empty(stats_shape, dtype=torch.float32)


@_fake
def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    attn_mask: Tensor | None,
    key_mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.attention(query, key, value, bias, attn_mask, key_mask)
    return _attention_outputs(query, value)


@_fake
def packed_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seed: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.packed_attention(query, key, value, cu_seqlens_q, cu_seqlens_k)
    sequences = cu_seqlens_q.numel() - 1
    for side, limit, tokens in (("q", max_seqlen_q, query), ("k", max_seqlen_k, key)):
        if limit < 0 or limit * sequences < tokens.shape[0]:
            raise ValueError(
                f"max_seqlen_{side} is {limit} and cu_seqlens_{side} has {sequences} sequences, "
                f"which cannot hold {tokens.shape[0]} tokens"
            )
    return _attention_outputs(query, value)


@_fake
def add_norm_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    rms: bool,
    dropout_p: float,
    keep_sum: bool,
    float_out: bool,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("input", input, seed, dropout_p)
    checks.add_norm(input, residual, weight, bias)
    dtype = input.dtype if residual is None or residual.dtype == input.dtype else torch.float32
    out = input.new_empty(input.shape, dtype=torch.float32 if float_out else dtype)
    return out, input.new_empty(input.shape if keep_sum else (0,), dtype=dtype)


@_fake
def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checks.layer(("weight", "bias"), weight, bias, input, checks.features(input))
    return input.new_empty(*input.shape[:-1], weight.shape[0])


@_fake
def feed_forward_forward(
    input: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    keep_products: bool,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("input", input, seed, dropout_p)
    checks.feed_forward(input, w_in, b_in, w_gate, b_gate, w_out, b_out, activation)
    kept = (1 if w_gate is None else 2) if keep_products else 0
    products = input.new_empty(kept, math.prod(input.shape[:-1]), w_in.shape[0])
    return input.new_empty(*input.shape[:-1], w_out.shape[0]), products
