"""Rotary embedding, after an RMSNorm of each head that has a weight.

A program takes some heads of one token: the query's, the key's, or the value's, which it copies.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from .head_parts import load_parts, load_row, mean_of, plus, scaled, store_parts, times
from .replay import ASSERTING, launch, replayed
from .view import block_size, blocks_in, view_of

_ELEMENTS = 2048  # for each program: a 16-byte load of each half for each of 128 threads
_MAX_PARTS = 1024  # of the weights' gradients, for each block of heads


@triton.jit
def _turned(
    x, cos, sin, batch, token, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BACK: tl.constexpr
):
    """With BACK each pair's matrix is transposed, which gives the input's gradient."""
    c = load_row(cos, batch, token, 2 * HALF, HALF, x[0].shape[1], 1, INTERLEAVED)
    s = load_row(sin, batch, token, 2 * HALF, HALF, x[0].shape[1], 1, INTERLEAVED)
    if BACK:
        first, second = x[0] * c[0] + x[1] * s[1], x[1] * c[1] - x[0] * s[0]
    else:
        first, second = x[0] * c[0] - x[1] * s[0], x[1] * c[1] + x[0] * s[1]
    return first, second, x[2]


@triton.jit
def _forward_heads(
    source, target, weight, cos, sin, batch, token, slot, rows, inside, eps, offset,
    ROUND_FIRST: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    x = load_parts(source, batch, token, rows, inside, DIM, HALF, PAIRS, REST, INTERLEAVED)
    if weight is not None:
        x = scaled(x, tl.rsqrt(mean_of(times(x, x), DIM, HALF) + eps))
        if ROUND_FIRST:
            NARROW: tl.constexpr = source.data.dtype.element_ty
            x = (x[0].to(NARROW), x[1].to(NARROW), x[2].to(NARROW))
        w = load_row(weight, 0, 0, DIM, HALF, PAIRS, REST, INTERLEAVED)
        x = times(x, plus(w, (offset, offset, offset)))
    if cos is not None:
        x = _turned(x, cos, sin, batch, token, HALF, INTERLEAVED, False)
    store_parts(target, batch, slot, rows, inside, x, DIM, HALF, INTERLEAVED)


@triton.jit(do_not_specialize=["length", "capacity"])
def rotary_forward_kernel(
    query, key, value, cos, sin, query_weight, key_weight, query_out, key_out, value_out, start,
    length, capacity, query_heads, key_heads, eps, offset, ROUND_FIRST: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """With `start`, the key and the value go to a cache, from that slot on."""
    query_blocks, key_blocks = tl.cdiv(query_heads, HEADS), tl.cdiv(key_heads, HEADS)
    blocks = query_blocks + key_blocks * (1 if value is None else 2)
    block, place = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    batch, token = place // length, place % length
    rows, slot, key_limit = block * HEADS + tl.arange(0, HEADS)[:, None], token, key_heads
    if start is not None:
        first = tl.load(start)
        fits = (first >= 0) & (first <= capacity - length)
        tl.device_assert(fits, "start leaves no room for the new tokens in the cache")
        slot, key_limit = tl.where(fits, first, 0) + token, tl.where(fits, key_heads, 0)
    if block < query_blocks:
        _forward_heads(
            query, query_out, query_weight, cos, sin, batch, token, token, rows, rows < query_heads,
            eps, offset, ROUND_FIRST, DIM, HALF, PAIRS, REST, INTERLEAVED,
        )  # fmt: skip
    elif block < query_blocks + key_blocks:
        if key is not None:
            own = rows - query_blocks * HEADS
            _forward_heads(
                key, key_out, key_weight, cos, sin, batch, token, slot, own, own < key_limit,
                eps, offset, ROUND_FIRST, DIM, HALF, PAIRS, REST, INTERLEAVED,
            )  # fmt: skip
    elif value is not None:
        own = rows - (query_blocks + key_blocks) * HEADS
        _forward_heads(
            value, value_out, None, None, None, batch, token, slot, own, own < key_limit,
            eps, offset, ROUND_FIRST, DIM, HALF, PAIRS, REST, INTERLEAVED,
        )  # fmt: skip


@triton.jit
def _backward_heads(
    grad, source, weight, cos, sin, grad_heads, first_head, rows, heads, places, length, eps,
    offset, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """For the tokens in the range `places`. Returns their share of the weight's gradient."""
    pairs = tl.zeros([rows.shape[0], PAIRS], tl.float32)
    total, inside = (pairs, pairs, tl.zeros([rows.shape[0], REST], tl.float32)), rows < heads
    for place in range(places[0], places[1], places[2]):
        batch, token = place // length, place % length
        g = load_parts(grad, batch, token, rows, inside, DIM, HALF, PAIRS, REST, INTERLEAVED)
        if cos is not None:
            g = _turned(g, cos, sin, batch, token, HALF, INTERLEAVED, True)
        if weight is not None:
            x = load_parts(source, batch, token, rows, inside, DIM, HALF, PAIRS, REST, INTERLEAVED)
            inverse = tl.where(inside, tl.rsqrt(mean_of(times(x, x), DIM, HALF) + eps), 0.0)
            normal = scaled(x, inverse)
            total = plus(total, times(g, normal))
            w = load_row(weight, 0, 0, DIM, HALF, PAIRS, REST, INTERLEAVED)
            g = times(g, plus(w, (offset, offset, offset)))
            g = scaled(plus(g, scaled(normal, -mean_of(times(g, normal), DIM, HALF))), inverse)
        store_parts(grad_heads, batch, token, first_head + rows, inside, g, DIM, HALF, INTERLEAVED)
    return (
        tl.sum(total[0], axis=0, keep_dims=True),
        tl.sum(total[1], axis=0, keep_dims=True),
        tl.sum(total[2], axis=0, keep_dims=True),
    )


@triton.jit(do_not_specialize=["tokens", "length"])
def rotary_backward_kernel(
    grad_query, grad_key, grad_value, query, key, cos, sin, query_weight, key_weight, grad_heads,
    partials, tokens, length, query_heads, key_heads, value_heads, eps, offset,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    REST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """A program takes every n-th token, and leaves one partial sum for each of the two weights."""
    query_blocks, key_blocks = tl.cdiv(query_heads, HEADS), tl.cdiv(key_heads, HEADS)
    blocks = query_blocks + key_blocks + tl.cdiv(value_heads, HEADS)
    block = tl.program_id(0) % blocks
    places = (tl.program_id(0) // blocks, tokens, tl.num_programs(0) // blocks)
    rows, pairs = block * HEADS + tl.arange(0, HEADS)[:, None], tl.zeros([1, PAIRS], tl.float32)
    for_query = (pairs, pairs, tl.zeros([1, REST], tl.float32))
    for_key = for_query
    if block < query_blocks:
        for_query = _backward_heads(
            grad_query, query, query_weight, cos, sin, grad_heads, 0, rows, query_heads, places,
            length, eps, offset, DIM, HALF, PAIRS, REST, INTERLEAVED,
        )  # fmt: skip
    elif block < query_blocks + key_blocks:
        if grad_key is not None:
            for_key = _backward_heads(
                grad_key, key, key_weight, cos, sin, grad_heads, query_heads,
                rows - query_blocks * HEADS, key_heads, places, length, eps, offset,
                DIM, HALF, PAIRS, REST, INTERLEAVED,
            )  # fmt: skip
    elif grad_value is not None:
        _backward_heads(
            grad_value, None, None, None, None, grad_heads, query_heads + key_heads,
            rows - (query_blocks + key_blocks) * HEADS, value_heads, places, length, eps, offset,
            DIM, HALF, PAIRS, REST, INTERLEAVED,
        )  # fmt: skip
    if partials is not None:
        row, own = tl.zeros([1, 1], tl.int32), tl.program_id(0)
        store_parts(partials, 0, own, row, row == 0, for_query, DIM, HALF, INTERLEAVED)
        store_parts(partials, 0, own, row + 1, row == 0, for_key, DIM, HALF, INTERLEAVED)


def _count_of(heads: Tensor | None) -> int:
    return 0 if heads is None else heads.shape[2]


def _shared_arguments(
    call: arguments.Rotary | arguments.RotaryBackward | arguments.RotaryIntoCache,
    *operands: Tensor | None,
) -> tuple[int, dict[str, Any]]:
    """The blocks of heads in each token, and what both kernels take. The query comes first."""
    query, key, *_ = operands
    assert query is not None
    dim, half = query.shape[3], call.cos.shape[2] // 2
    heads = min(block_size(max(map(_count_of, operands)), 1), max(_ELEMENTS // block_size(dim), 1))
    return sum(blocks_in(_count_of(x), heads) for x in operands), {
        "cos": view_of(call.cos.unsqueeze(2)),
        "sin": view_of(call.sin.unsqueeze(2)),
        "query_weight": view_of(call.query_weight),
        "key_weight": view_of(call.key_weight),
        "length": query.shape[1],
        "query_heads": query.shape[2],
        "key_heads": _count_of(key),
        "eps": call.eps,
        "offset": call.weight_offset,
        "HEADS": heads,
        "DIM": dim,
        "HALF": half,
        "PAIRS": block_size(half, least=1),
        "REST": block_size(dim - 2 * half, least=1),
        "INTERLEAVED": call.interleaved,
    }


@replayed
def rotary_forward(call: arguments.Rotary) -> tuple[Tensor, ...]:
    query_out, key_out = outputs.rotary_forward(call)
    if query_out.numel() or key_out.numel():
        blocks, shared = _shared_arguments(call, call.query, call.key)
        launch(
            rotary_forward_kernel,
            call.query.shape[0] * call.query.shape[1] * blocks,
            query=view_of(call.query),
            key=view_of(call.key),
            query_out=view_of(query_out),
            key_out=None if call.key is None else view_of(key_out),
            **dict.fromkeys(("value", "value_out", "start", "capacity")),
            ROUND_FIRST=call.round_first,
            **shared,
        )
    return query_out, key_out


@replayed
def _into_cache(call: arguments.RotaryIntoCache) -> tuple[Tensor, ...]:
    query_out = outputs.rotary_into_cache(call)
    if call.query.numel() or call.key.numel():
        blocks, shared = _shared_arguments(call, call.query, call.key, call.value)
        launch(
            rotary_forward_kernel,
            call.query.shape[0] * call.query.shape[1] * blocks,
            query=view_of(call.query),
            key=view_of(call.key),
            value=view_of(call.value),
            query_out=view_of(query_out),
            key_out=view_of(call.cached_keys.transpose(1, 2)),
            value_out=view_of(call.cached_values.transpose(1, 2)),
            start=call.start,
            capacity=call.cached_keys.shape[2],
            ROUND_FIRST=call.round_first,
            **shared,
            **ASSERTING,
        )
    return (query_out,)


def rotary_into_cache(call: arguments.RotaryIntoCache) -> Tensor:
    return _into_cache(call)[0]


@replayed
def _backward(call: arguments.RotaryBackward) -> tuple[Tensor, ...]:
    """The weights' gradients come back as a partial sum for each program."""
    grad_heads, partials = outputs.rotary_backward(call)
    blocks, shared = _shared_arguments(call, call.grad_query, call.grad_key, call.grad_value)
    parts = tokens = grad_heads.shape[0] * grad_heads.shape[1] if grad_heads.numel() else 0
    if partials.dim() == 2:
        parts = min(tokens, _MAX_PARTS)
        partials = partials.new_empty(parts * blocks, *partials.shape)
    if parts:
        launch(
            rotary_backward_kernel,
            parts * blocks,
            grad_query=view_of(call.grad_query),
            grad_key=view_of(call.grad_key),
            grad_value=view_of(call.grad_value),
            query=view_of(call.query),
            key=view_of(call.key),
            grad_heads=view_of(grad_heads),
            partials=view_of(partials if partials.numel() else None),
            tokens=tokens,
            value_heads=_count_of(call.grad_value),
            **shared,
        )
    return grad_heads, partials


def rotary_backward(call: arguments.RotaryBackward) -> tuple[Tensor, Tensor]:
    grad_heads, partials = _backward(call)
    return grad_heads, partials.sum(0) if partials.dim() == 3 else partials
