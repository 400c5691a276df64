"""Rotary embedding. A program turns some heads of one token, of the query or of the key."""

import triton
import triton.language as tl
from torch import Tensor

from .. import outputs
from .replay import launch, replayed
from .view import block_size, blocks_in, load, store, view_of

_ELEMENTS = 2048  # for each program: a 16-byte load of each half for each of 128 threads


@triton.jit
def _load_pairs(
    view, batch, token, rows, inside, HALF: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The first and the second feature of each pair, as float32."""
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = load(view, batch, token, rows, cols, inside & (cols < 2 * HALF))
        first, second = tl.split(tl.reshape(both, [both.shape[0], PAIRS, 2]))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        first = load(view, batch, token, rows, cols, inside & (cols < HALF))
        second = load(view, batch, token, rows, cols + HALF, inside & (cols < HALF))
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _turn_heads(
    source, target, factors, batch, token, first_head, heads, HEADS: tl.constexpr,
    HALF: tl.constexpr, PAIRS: tl.constexpr, DIM: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    rows = first_head + tl.arange(0, HEADS)[:, None]
    inside = rows < heads
    a, b = _load_pairs(source, batch, token, rows, inside, HALF, PAIRS, INTERLEAVED)
    a_to_first, b_to_first, a_to_second, b_to_second = factors
    first, second = a * a_to_first + b * b_to_first, a * a_to_second + b * b_to_second
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.reshape(tl.join(first, second), [HEADS, 2 * PAIRS])
        store(target, batch, token, rows, cols, inside & (cols < 2 * HALF), both)
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        store(target, batch, token, rows, cols, inside & (cols < HALF), first)
        store(target, batch, token, rows, cols + HALF, inside & (cols < HALF), second)
    if DIM > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        kept = inside & (rest < DIM)
        store(target, batch, token, rows, rest, kept, load(source, batch, token, rows, rest, kept))


@triton.jit(do_not_specialize=["length"])
def rotary_forward_kernel(
    query, key, cos, sin, query_out, key_out, length, query_heads, key_heads, HEADS: tl.constexpr,
    HALF: tl.constexpr, PAIRS: tl.constexpr, DIM: tl.constexpr, REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    query_blocks = tl.cdiv(query_heads, HEADS)
    blocks = query_blocks + tl.cdiv(key_heads, HEADS)
    block, place = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    batch, token = place // length, place % length

    row = tl.zeros([1, 1], tl.int32)
    cos_a, cos_b = _load_pairs(cos, batch, token, row, row == 0, HALF, PAIRS, INTERLEAVED)
    sin_a, sin_b = _load_pairs(sin, batch, token, row, row == 0, HALF, PAIRS, INTERLEAVED)
    factors = (cos_a, sin_b, -sin_a, cos_b) if TRANSPOSED else (cos_a, -sin_a, sin_b, cos_b)
    if block < query_blocks:
        _turn_heads(
            query, query_out, factors, batch, token, block * HEADS, query_heads, HEADS, HALF, PAIRS,
            DIM, REST, INTERLEAVED,
        )  # fmt: skip
    elif key is not None:
        _turn_heads(
            key, key_out, factors, batch, token, (block - query_blocks) * HEADS, key_heads, HEADS,
            HALF, PAIRS, DIM, REST, INTERLEAVED,
        )  # fmt: skip


@replayed
def rotary_forward(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> tuple[Tensor, ...]:
    query_out, key_out = outputs.rotary_forward(query, key, cos, sin, interleaved, transposed)
    if query_out.numel() or key_out.numel():
        batch, length, query_heads, dim = query.shape
        key_heads, half = 0 if key is None else key.shape[2], cos.shape[2] // 2
        most_heads = max(_ELEMENTS // block_size(dim), 1)
        heads = min(block_size(max(query_heads, key_heads), least=1), most_heads)
        operands = (query, key, cos.unsqueeze(2), sin.unsqueeze(2), query_out)
        launch(
            rotary_forward_kernel,
            batch * length * (blocks_in(query_heads, heads) + blocks_in(key_heads, heads)),
            *map(view_of, (*operands, None if key is None else key_out)),
            length,
            query_heads,
            key_heads,
            HEADS=heads,
            HALF=half,
            PAIRS=block_size(half, least=1),
            DIM=dim,
            REST=block_size(dim - 2 * half, least=1),
            INTERLEAVED=interleaved,
            TRANSPOSED=transposed,
        )
    return query_out, key_out
