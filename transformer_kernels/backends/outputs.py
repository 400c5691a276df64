"""Each op's checked, empty outputs: its fake for torch.compile, and its Triton launcher's start."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import checks, limits
from .extension import NAMESPACE

Function = TypeVar("Function", bound=Callable)

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.KERNEL_DTYPES}


def _fake(function: Function) -> Function:
    """Registers the function, behind the checks that every tensor argument gets."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name, x in (*zip(parameters, args, strict=False), *keywords.items()):
            if isinstance(x, Tensor):
                limits.stored(name, x)
            elif parameters[name].annotation is Tensor:  # the dispatcher lets None through
                raise ValueError(f"{name} must be a tensor, not None")
        return function(*args, **keywords)

    torch.library.register_fake(f"{NAMESPACE}::{function.__name__}", checked)
    return cast(Function, checked)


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


def _stats_shape(query: Tensor) -> tuple[int, ...]:
    if query.dim() == 4:
        return (*query.shape[:2], 2, query.shape[2])
    return (query.shape[1], 2, query.shape[0])


def _attention_outputs(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    stats = query.new_empty(_stats_shape(query), dtype=torch.float32)
    return _heads_like(query, value.shape[-1]), stats


def _check_packed(
    query: Tensor, key: Tensor, value: Tensor, starts: Sequence[Tensor], longest: Sequence[int]
) -> None:
    checks.packed_attention(query, key, value, *starts)
    limits.heads(query, key, value)
    sequences = starts[0].numel() - 1
    limits.sequences(sequences, query.shape[1])
    for side, limit, tokens in zip("qk", longest, (query, key), strict=True):
        if limit < 0 or limit * sequences < tokens.shape[0]:
            raise ValueError(
                f"max_seqlen_{side} is {limit} and cu_seqlens_{side} has {sequences} sequences, "
                f"which cannot hold {tokens.shape[0]} tokens"
            )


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
    softcap: float,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.softcap(softcap)
    checks.attention(query, key, value, bias, attn_mask, key_mask)
    limits.heads(query, key, value)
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
    softcap: float,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.softcap(softcap)
    _check_packed(query, key, value, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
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
    weight_offset: float,
    round_first: bool,
    keep_sum: bool,
    float_out: bool,
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("input", input, seed, dropout_p)
    checks.add_norm(input, residual, weight, bias)
    limits.sizes(input=input)
    dtype = input.dtype if residual is None or residual.dtype == input.dtype else torch.float32
    out = input.new_empty(input.shape, dtype=torch.float32 if float_out else dtype)
    return out, input.new_empty(input.shape if keep_sum else (0,), dtype=dtype)


@_fake
def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_kernel_input("input", input, None, 0.0)
    checks.layer(("weight", "bias"), weight, bias, input, checks.features(input))
    limits.sizes(input=input, weight=weight)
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
    limits.sizes(input=input, w_in=w_in, w_out=w_out)
    kept = (1 if w_gate is None else 2) if keep_products else 0
    products = input.new_empty(kept, math.prod(input.shape[:-1]), w_in.shape[0])
    return input.new_empty(*input.shape[:-1], w_out.shape[0]), products


@_fake
def dropout_forward(input: Tensor, seed: Tensor, dropout_p: float) -> Tensor:
    _check_kernel_input("input", input, seed, dropout_p)
    checks.features(input)
    return input.new_empty(input.shape)


@_fake
def rotary_forward(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    _check_kernel_input("query", query, None, 0.0)
    checks.rotary(query, key, cos, sin)
    limits.sizes(query=query, **({} if key is None else {"key": key}))
    return query.new_empty(query.shape), query.new_empty((0,) if key is None else key.shape)


def _gradient(
    needs: int, index: int, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """Empty unless its bit of `needs` is set."""
    return like.new_empty(shape if needs >> index & 1 else (0,), dtype=dtype)


def _attention_gradients(
    grad_out: Tensor, out: Tensor, stats: Tensor, operands: Sequence[Tensor], needs: int
) -> tuple[Tensor, ...]:
    query, _, value = operands
    for name, x in (("grad_out", grad_out), ("out", out)):
        checks.operand(name, x, query, query.dtype, (*query.shape[:-1], value.shape[-1]))
    checks.operand("stats", stats, query, torch.float32, _stats_shape(query))
    return tuple(
        _heads_like(x, x.shape[-1]) if needs >> index & 1 else x.new_empty(0)
        for index, x in enumerate(operands)
    )


@_fake
def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    stats: Tensor,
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
    softcap: float,
    needs: int,
) -> tuple[Tensor, ...]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.softcap(softcap)
    checks.attention(query, key, value, bias, attn_mask, key_mask)
    limits.heads(query, key, value)
    grads = _attention_gradients(grad_out, out, stats, (query, key, value), needs)
    return *grads, _gradient(needs, 3, query, (0,) if bias is None else bias.shape, torch.float32)


@_fake
def packed_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    stats: Tensor,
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
    softcap: float,
    needs: int,
) -> tuple[Tensor, ...]:
    _check_kernel_input("query", query, seed, dropout_p)
    checks.softcap(softcap)
    _check_packed(query, key, value, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k))
    return _attention_gradients(grad_out, out, stats, (query, key, value), needs)


@_fake
def add_norm_backward(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    sum: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    eps: float,
    rms: bool,
    dropout_p: float,
    weight_offset: float,
    input_dtype: str,
    needs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_kernel_input("grad_out", grad_out, seed, dropout_p)
    checks.operand("weight", weight, grad_out, shape=(checks.features(grad_out, "grad_out"),))
    limits.sizes(grad_out=grad_out)
    checks.operand("sum", sum, grad_out, shape=grad_out.shape)
    checks.operand("grad_sum", grad_sum, grad_out, shape=grad_out.shape)
    if input_dtype not in _DTYPES:
        raise ValueError("input_dtype must be float32, bfloat16 or float16")
    return (
        _gradient(needs, 0, sum, sum.shape, _DTYPES[input_dtype]),
        _gradient(needs, 1, sum, sum.shape),
        _gradient(needs, 2, sum, (2, sum.shape[-1]), torch.float32),
    )


@_fake
def feed_forward_backward(
    grad_out: Tensor,
    w_out: Tensor,
    products: Tensor,
    seed: Tensor | None,
    activation: str,
    dropout_p: float,
    needs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_kernel_input("grad_out", grad_out, seed, dropout_p)
    checks.activation(activation)
    width = checks.features(grad_out, "grad_out")
    checks.operand("w_out", w_out, grad_out, grad_out.dtype, (width, *w_out.shape[-1:]), 2)
    limits.sizes(grad_out=grad_out, w_out=w_out)
    checks.operand("products", products, grad_out, grad_out.dtype, rank=3)
    shape = (2 if products.shape[0] == 2 else 1, math.prod(grad_out.shape[:-1]), w_out.shape[1])
    checks.operand("products", products, grad_out, shape=shape)
    return (
        _gradient(needs | needs >> 2, 0, products, shape),  # the bias sums are taken from these
        _gradient(needs, 1, products, shape[1:]),
        _gradient(needs, 2, products, shape[::2], torch.float32),
    )


def _check_written(name: str, matrix: Tensor) -> None:
    _check_kernel_input(name, matrix, None, 0.0)
    checks.operand(name, matrix, matrix, rank=2)
    limits.sizes(**{name: matrix})
    checks.writable(name, matrix)


@_fake
def product_into(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    _check_written("out", out)
    checks.operand("left", left, out, shape=(out.shape[0], *left.shape[-1:]), rank=2)
    checks.operand("right", right, out, left.dtype, (left.shape[1], out.shape[1]))
    checks.operand("start", start, out, shape=out.shape)
    limits.sizes(left=left)
    limits.apart("out", out, left=left, right=right, start=start)


@_fake
def cross_entropy_rows(
    logits: Tensor,
    target: Tensor,
    factors: Tensor | None,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
) -> Tensor:
    _check_written("logits", logits)
    checks.fraction("label_smoothing", label_smoothing)
    checks.logit_options(logit_scale, softcap)
    checks.operand("target", target, logits, torch.int64, logits.shape[:1])
    checks.operand("factors", factors, logits, torch.float32, logits.shape[:1])
    limits.apart("logits", logits, target=target, factors=factors)
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def _loss_gradients(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float, needs: int
) -> tuple[Tensor, ...]:
    _check_kernel_input("input", input, None, 0.0)
    checks.operand("input", input, input, rank=2)
    checks.linear_cross_entropy(input, weight, bias, target, smoothing)
    limits.sizes(input=input, weight=weight)
    shapes = (input.shape, weight.shape, (0,) if bias is None else bias.shape)
    return tuple(_gradient(needs, i, input, shape, torch.float32) for i, shape in enumerate(shapes))


@_fake
def linear_cross_entropy_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
    reduce: bool,
    needs: int,
) -> tuple[Tensor, ...]:
    checks.logit_options(logit_scale, softcap)
    grads = _loss_gradients(input, weight, bias, target, label_smoothing, needs)
    return input.new_empty(() if reduce else target.shape, dtype=torch.float32), *grads


@_fake
def linear_cross_entropy_backward(
    grad_losses: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
    needs: int,
) -> tuple[Tensor, ...]:
    checks.logit_options(logit_scale, softcap)
    grads = _loss_gradients(input, weight, bias, target, label_smoothing, needs)
    checks.operand("grad_losses", grad_losses, input, torch.float32, input.shape[:1])
    return grads
