"""Each op's checked, empty outputs: its fake for torch.compile, and its Triton launcher's start."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import arguments, checks
from .extension import NAMESPACE

Function = TypeVar("Function", bound=Callable)

_DTYPES = {name: dtype for dtype, name in checks.DTYPE_NAMES.items()}


def _outputs(function: Function) -> Function:
    """Registers the function as the fake of the op of its name, and puts the checks before it."""
    named = arguments.ARGUMENTS[function.__name__]

    def fake(*args: Any) -> Any:
        checks.shapes(call := named(*args))
        return function(call)

    @functools.wraps(function)
    def checked(call: Any) -> Any:
        checks.for_kernel(call)
        return function(call)

    torch.library.register_fake(f"{NAMESPACE}::{function.__name__}", fake)
    return cast(Function, checked)


def _wanted(needs: int, count: int) -> list[bool]:
    return [bool(needs & (1 << index)) for index in range(count)]


def _result(
    is_wanted: bool, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    return like.new_empty(shape if is_wanted else (0,), dtype=dtype)


def _dtype_of_sum(input: Tensor, residual: Tensor | None) -> torch.dtype:
    return input.dtype if residual is None or residual.dtype == input.dtype else torch.float32


def _projected(input: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0], dtype=_dtype_of_sum(input, residual))


def _heads_like(x: Tensor, dim: int) -> Tensor:
    """Token-major input gives token-major output, which the next projection reads with no copy."""
    if x.dim() == 4 and x.stride(1) < x.stride(2):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1], dim).transpose(1, 2)
    return x.new_empty(*x.shape[:-1], dim)


@_outputs
def attention_forward(call: arguments.Attention) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = call.query.shape
    stats = call.query.new_empty(batch, heads, 2, queries, dtype=torch.float32)
    return _heads_like(call.query, call.value.shape[-1]), stats


@_outputs
def packed_attention_forward(call: arguments.PackedAttention) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = call.query.shape
    stats = call.query.new_empty(heads, 2, tokens, dtype=torch.float32)
    return _heads_like(call.query, call.value.shape[-1]), stats


def _attention_gradients(
    call: arguments.AttentionBackward | arguments.PackedAttentionBackward,
) -> tuple[Tensor, ...]:
    *for_heads, for_bias = _wanted(call.needs, 4)
    query, bias_shape = call.query, (0,) if call.bias is None else call.bias.shape
    if call.joined:
        tokens = (query.shape[0], *query.shape[2:-1])
        heads = query.shape[1] + 2 * call.key.shape[1]
        grads = [query.new_empty(*tokens, heads, query.shape[-1])]
        grads += [query.new_empty(0), query.new_empty(0)]
    else:
        grads = [
            _heads_like(x, x.shape[-1]) if is_wanted else x.new_empty(0)
            for x, is_wanted in zip((query, call.key, call.value), for_heads, strict=True)
        ]
    return *grads, _result(for_bias, query, bias_shape, torch.float32)


@_outputs
def attention_backward(call: arguments.AttentionBackward) -> tuple[Tensor, ...]:
    return _attention_gradients(call)


@_outputs
def packed_attention_backward(call: arguments.PackedAttentionBackward) -> tuple[Tensor, ...]:
    return _attention_gradients(call)


@_outputs
def summarise_mask(call: arguments.SummariseMask) -> tuple[Tensor, Tensor]:
    mask, block = call.attn_mask, checks.MASK_BLOCK
    batch, heads, queries, keys = mask.shape
    down, across = (queries + block - 1) // block, (keys + 16 * block - 1) // (16 * block) * 16
    blocks = mask.new_empty(batch, heads, down, across, dtype=torch.int32)
    return blocks, mask.new_empty(batch, heads, 1, keys)


@_outputs
def add_norm_forward(call: arguments.AddNorm) -> tuple[Tensor, Tensor]:
    input, dtype = call.input, _dtype_of_sum(call.input, call.residual)
    out = input.new_empty(input.shape, dtype=_DTYPES.get(call.out_dtype, dtype))
    return out, _result(call.keep_sum, input, input.shape, dtype)


@_outputs
def add_norm_backward(call: arguments.AddNormBackward) -> tuple[Tensor, Tensor, Tensor]:
    for_input, for_residual, for_affine, third_row = _wanted(call.needs, 4)
    total = call.sum
    return (
        _result(for_input, total, total.shape, _DTYPES[call.input_dtype]),
        _result(for_residual, total, total.shape),
        _result(for_affine or third_row, total, (2 + third_row, total.shape[-1]), torch.float32),
    )


@_outputs
def linear_forward(call: arguments.Linear) -> Tensor:
    return _projected(call.input, call.weight, call.residual)


@_outputs
def qkv_forward(call: arguments.Qkv) -> tuple[Tensor, ...]:
    return tuple(_projected(call.input, x) for x in (call.w_query, call.w_key, call.w_value))


@_outputs
def product_into(call: arguments.ProductInto) -> None:
    pass


@_outputs
def feed_forward_forward(call: arguments.FeedForward) -> tuple[Tensor, Tensor]:
    kept = (1 if call.w_gate is None else 2) if call.keep_products else 0
    products = call.input.new_empty(kept, math.prod(call.input.shape[:-1]), call.w_in.shape[0])
    return _projected(call.input, call.w_out, call.residual), products


@_outputs
def feed_forward_backward(call: arguments.FeedForwardBackward) -> tuple[Tensor, Tensor, Tensor]:
    for_products, for_hidden, for_biases = _wanted(call.needs, 3)
    count, tokens, units = call.products.shape
    return (
        # The biases' gradients are summed from the products'.
        _result(for_products or for_biases, call.products, (count, tokens, units)),
        _result(for_hidden, call.products, (tokens, units)),
        _result(for_biases, call.products, (count, units), torch.float32),
    )


@_outputs
def moe_forward(call: arguments.Moe) -> tuple[Tensor, Tensor]:
    input, shape = call.input, (call.expert_indices.numel(), call.w_in.shape[1])
    dtype = _dtype_of_sum(input, call.residual)
    out = input.new_empty(*input.shape[:-1], call.w_out.shape[1], dtype=dtype)
    return out, _result(call.keep_products, input, shape)


def _stack_like(is_wanted: bool, weight: Tensor) -> Tensor:
    """In the weight's own layout, which autograd then keeps without a copy."""
    experts, rows, cols = weight.shape
    if is_wanted and weight.stride(1) < weight.stride(2):
        return weight.new_empty(experts, cols, rows).mT
    return _result(is_wanted, weight, weight.shape)


@_outputs
def moe_backward(call: arguments.MoeBackward) -> tuple[Tensor, ...]:
    for_input, for_weights, for_w_in, for_b_in, for_w_out, for_b_out = _wanted(call.needs, 6)
    grad, w_in, w_out = call.grad_out, call.w_in, call.w_out
    return (
        _result(for_input, grad, (*grad.shape[:-1], w_in.shape[2])),
        _result(for_weights, call.expert_weights, call.expert_weights.shape),
        _stack_like(for_w_in, w_in),
        _result(for_b_in, w_in, w_in.shape[:2]),
        _stack_like(for_w_out, w_out),
        _result(for_b_out, w_out, w_out.shape[:2]),
    )


@_outputs
def rotary_forward(call: arguments.Rotary) -> tuple[Tensor, Tensor]:
    query, dtype = call.query, _DTYPES.get(call.out_dtype)
    key_shape = (0,) if call.key is None else call.key.shape
    return query.new_empty(query.shape, dtype=dtype), query.new_empty(key_shape, dtype=dtype)


@_outputs
def rotary_backward(call: arguments.RotaryBackward) -> tuple[Tensor, Tensor]:
    grad = call.grad_query
    batch, length, _, dim = grad.shape
    heads = sum(x.shape[2] for x in (grad, call.grad_key, call.grad_value) if x is not None)
    has_norm = call.query is not None or call.key is not None
    return (
        grad.new_empty(batch, length, heads, dim, dtype=_DTYPES[call.input_dtype]),
        _result(has_norm, grad, (2, dim), torch.float32),
    )


@_outputs
def rotary_into_cache(call: arguments.RotaryIntoCache) -> Tensor:
    return call.query.new_empty(call.query.shape)


def _projections(call: arguments.DecodeLinear | arguments.QuantisedLinear) -> tuple[Tensor, Tensor]:
    input, others = call.input, () if call.activation else (call.w_second, call.w_third)
    width = sum(x.shape[0] for x in (call.w_first, *others) if x is not None)
    return input.new_empty(*input.shape[:-1], width), _result(call.keep_stream, input, input.shape)


@_outputs
def decode_linear(call: arguments.DecodeLinear) -> tuple[Tensor, Tensor]:
    return _projections(call)


@_outputs
def quantised_linear(call: arguments.QuantisedLinear) -> tuple[Tensor, Tensor]:
    return _projections(call)


def _features_of(call: arguments.QuantisedLinearBackward | arguments.WidenWeight) -> int:
    return call.weight.shape[1] * (1 if call.levels is None else 2)


@_outputs
def quantised_linear_backward(call: arguments.QuantisedLinearBackward) -> Tensor:
    grad, residual = call.grad_out, call.residual
    dtype = grad.dtype if residual is None else torch.promote_types(grad.dtype, residual.dtype)
    return grad.new_empty(*grad.shape[:-1], _features_of(call), dtype=dtype)


@_outputs
def widen_weight(call: arguments.WidenWeight) -> Tensor:
    return call.weight.new_empty(len(call.weight), _features_of(call), dtype=_DTYPES[call.dtype])


@_outputs
def decode_attention(call: arguments.DecodeAttention) -> Tensor:
    batch, _, heads, _ = call.query.shape
    return call.query.new_empty(batch, 1, heads * call.cached_values.shape[3])


@_outputs
def dropout_forward(call: arguments.Dropout) -> Tensor:
    return call.input.new_empty(call.input.shape)


def _statistics(is_wanted: bool, rows: Tensor) -> Tensor:
    """For each row: its entropy, its mean logit, and 1 if its first maximum is its target."""
    return _result(is_wanted, rows, (rows.shape[0], 3), torch.float32)


@_outputs
def cross_entropy_rows(call: arguments.CrossEntropyRows) -> tuple[Tensor, Tensor]:
    losses = call.logits.new_empty(call.logits.shape[0], dtype=torch.float32)
    return losses, _statistics(call.with_statistics, call.logits)


def _loss_gradients(call: arguments.Loss | arguments.LossBackward) -> tuple[Tensor, ...]:
    checks.operand("input", call.input, call.input, rank=2)
    shapes = (call.input.shape, call.weight.shape, (0,) if call.bias is None else call.bias.shape)
    pairs = zip(_wanted(call.needs, 3), shapes, strict=True)
    return tuple(_result(is_wanted, call.input, shape, torch.float32) for is_wanted, shape in pairs)


@_outputs
def linear_cross_entropy_forward(call: arguments.Loss) -> tuple[Tensor, ...]:
    loss = call.input.new_empty(() if call.reduce else call.target.shape, dtype=torch.float32)
    grads = _loss_gradients(call)
    return loss, _statistics(call.with_statistics, call.input), *grads


@_outputs
def linear_cross_entropy_backward(call: arguments.LossBackward) -> tuple[Tensor, ...]:
    grads = _loss_gradients(call)
    checks.are_tensors(grad_losses=call.grad_losses)
    for name in ("grad_losses", "grad_entropy"):
        if (grad := getattr(call, name)) is not None:
            checks.operand(name, grad, call.input, torch.float32, call.target.shape)
            if not checks.is_stored(grad):
                raise ValueError(f"{name} is larger than its storage, which may have been freed")
    return grads


def of(call: Any) -> Any:
    """For a launcher that serves several ops."""
    return globals()[checks.OP_OF[type(call)]](call)
