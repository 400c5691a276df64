"""A step of generation's attention: rotary, the write to the cache, and the softmax over it.

A program takes the query heads that share a key head. The position is read on the device, so a
graph can replay the launch. A long cache is split, and decode.py's second kernel merges the parts.

A head over 256 features whose size is no power of two is held as a block and a tail, such as 512
and 64. In latent attention the values are the keys' first features, which are then read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import arguments, outputs
from ..checks import MAX_HEAD_SIZE
from . import decode, tile_choice
from .early_start import early_options, wait_for_inputs
from .replay import launch, replayed
from .scores import LOG2E, tanh, view_of_stats
from .softmax import fold_sinks, write_rows
from .view import block_size, blocks_in, dot_precision, load, load_vector, store, view_of

_MIN_SPLIT_SLOTS = 512  # for fewer, the second launch costs more than splitting saves


@triton.jit
def _turned_heads(
    source, weight, cos, sin, batch, head, real, dims, rest, eps, offset, ROUND_FIRST: tl.constexpr,
    DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The features `dims`. If a head has others, the norm counts those in `rest` too.

    Each feature's partner is loaded too, which costs less than a shuffle between threads.
    """
    NARROW: tl.constexpr = source.data.dtype.element_ty
    x = load(source, batch, 0, head, dims, real & (dims < DIM)).to(tl.float32)
    if cos is not None:
        turn = dims - START
        turns = turn < 2 * HALF if START == 0 else (turn >= 0) & (turn < 2 * HALF)
        STEP: tl.constexpr = 1 if INTERLEAVED else HALF
        leads = turn % 2 == 0 if INTERLEAVED else turn < HALF
        others = tl.where(leads, dims + STEP, dims - STEP)
        partner = load(source, batch, 0, head, others, real & turns).to(tl.float32)
        if weight is not None:
            squares = tl.sum(x * x, axis=1, keep_dims=True)
            if rest is not None:
                more = load(source, batch, 0, head, rest, real & (rest < DIM)).to(tl.float32)
                squares += tl.sum(more * more, axis=1, keep_dims=True)
            inverse = tl.rsqrt(squares / DIM + eps)
            x, partner = x * inverse, partner * inverse
            if ROUND_FIRST:
                x, partner = x.to(NARROW).to(tl.float32), partner.to(NARROW).to(tl.float32)
            x *= load_vector(weight, dims, dims < DIM) + offset
            partner *= load_vector(weight, others, turns) + offset
        c = load(cos, 0, batch, 0, turn, turns).to(tl.float32)
        s = load(sin, 0, batch, 0, turn, turns).to(tl.float32)
        x = tl.where(turns, x * c + partner * tl.where(leads, -s, s), x)
    return x.to(NARROW)


@triton.jit
def _seen(key_mask, batch, slots, inside):
    return inside if key_mask is None else load(key_mask, batch, 0, 0, slots, inside) != 0


@triton.jit
def _scores(products, bias, softcap, scale, batch, head, real, slots, seen):
    scores = products * scale if softcap is None else softcap * tanh(products * (scale / softcap))
    if bias is not None:
        scores += load(bias, batch, head, 0, slots, real & seen).to(tl.float32)
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _decayed(state, scores):
    """The state and the scores' weights, both relative to the new maximum."""
    acc, row_max, row_sum = state
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    # A row that has seen no key yet has a maximum of -inf, and -inf - -inf is NaN.
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    weights, decay = tl.exp2((scores - shift[:, None]) * LOG2E), tl.exp2((row_max - shift) * LOG2E)
    return acc * decay[:, None], new_max, row_sum * decay + tl.sum(weights, axis=1), weights


@triton.jit(do_not_specialize=["heads", "capacity", "blocks", "splits"])
def cache_attention_forward_kernel(
    query, key, value, cos, sin, query_weight, key_weight, cached_keys, cached_values, position,
    bias, key_mask, sinks, out, stats, parts, heads, capacity, blocks, splits, scale, softcap, eps,
    offset, ROUND_FIRST: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, START: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    DIM_BLOCK: tl.constexpr, TAIL: tl.constexpr, VALUE_BLOCK: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    index, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    flat_head, split = index // splits * GROUP, index % splits
    batch, key_head = flat_head // heads, flat_head % heads // GROUP
    member, dims = block * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    tail = DIM_BLOCK + tl.arange(0, TAIL)[None, :] if TAIL > 0 else None
    value_dims = tl.arange(0, VALUE_BLOCK)[None, :]
    head, real = key_head * GROUP + member, member < GROUP
    q = _turned_heads(
        query, query_weight, cos, sin, batch, head, real, dims, tail, eps, offset, ROUND_FIRST, DIM,
        START, HALF, INTERLEAVED,
    )  # fmt: skip
    if TAIL > 0:
        q_tail = _turned_heads(
            query, query_weight, cos, sin, batch, head, real, tail, dims, eps, offset, ROUND_FIRST,
            DIM, START, HALF, INTERLEAVED,
        )  # fmt: skip
    acc, row_sum = tl.zeros([ROWS, VALUE_BLOCK], tl.float32), tl.zeros([ROWS], tl.float32)
    row_max = tl.full([ROWS], float("-inf"), tl.float32)

    filled, slot = capacity, -1
    if key is not None:
        # The new key goes from registers into the first split's softmax. No program reads its
        # slot, so none has to wait for the one that writes it.
        at = tl.maximum(tl.load(position), 0)
        filled, slot = tl.minimum(at, capacity).to(tl.int32), (at % capacity).to(tl.int32)
        one = tl.zeros([1, 1], tl.int32)
        is_first, own_head = one + split == 0, one + key_head
        writes = is_first & (one + block == 0)
        k = _turned_heads(
            key, key_weight, cos, sin, batch, own_head, is_first, dims, tail, eps, offset,
            ROUND_FIRST, DIM, START, HALF, INTERLEAVED,
        )  # fmt: skip
        if value is None:
            v = k
        else:
            v = load(value, batch, 0, own_head, value_dims, is_first & (value_dims < VALUE_DIM))
        store(cached_keys, batch, key_head, one + slot, dims, writes & (dims < DIM), k)
        if value is not None:
            is_written = writes & (value_dims < VALUE_DIM)
            store(cached_values, batch, key_head, one + slot, value_dims, is_written, v)
        is_seen = _seen(key_mask, batch, one + slot, is_first)
        product = tl.sum(q.to(tl.float32) * k.to(tl.float32), axis=1, keep_dims=True)
        if TAIL > 0:
            k_tail = _turned_heads(
                key, key_weight, cos, sin, batch, own_head, is_first, tail, dims, eps, offset,
                ROUND_FIRST, DIM, START, HALF, INTERLEAVED,
            )  # fmt: skip
            store(cached_keys, batch, key_head, one + slot, tail, writes & (tail < DIM), k_tail)
            product += tl.sum(q_tail.to(tl.float32) * k_tail.to(tl.float32), 1, keep_dims=True)
        score = _scores(product, bias, softcap, scale, batch, head, real, one + slot, is_seen)
        acc, row_max, row_sum, weight = _decayed((acc, row_max, row_sum), score)
        acc += weight * tl.where(is_seen, v.to(tl.float32), 0.0)
    elif position is not None:
        filled = tl.minimum(tl.maximum(tl.load(position), 0), capacity - 1).to(tl.int32) + 1

    share = tl.cdiv(tl.cdiv(filled, splits), COLS) * COLS
    for start in range(split * share, tl.minimum((split + 1) * share, filled), COLS):
        slots = start + tl.arange(0, COLS)
        seen = _seen(key_mask, batch, slots, (slots < filled) & (slots != slot))
        row, is_read = slots[:, None], seen[:, None]
        keys = load(cached_keys, batch, key_head, row, dims, is_read & (dims < DIM))
        if key is not None and value is None:
            values = keys
        else:
            is_value = is_read & (value_dims < VALUE_DIM)
            values = load(cached_values, batch, key_head, row, value_dims, is_value)
        products = tl.dot(q, tl.trans(keys), input_precision=PRECISION)
        if TAIL > 0:
            tails = load(cached_keys, batch, key_head, row, tail, is_read & (tail < DIM))
            products = tl.dot(q_tail, tl.trans(tails), products, input_precision=PRECISION)
        scores = _scores(
            products, bias, softcap, scale, batch, head, real, slots[None, :], seen[None, :]
        )
        acc, row_max, row_sum, weights = _decayed((acc, row_max, row_sum), scores)
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision=PRECISION)

    has_sink = member < tl.where(split == 0, GROUP, 0)
    state = fold_sinks((acc, row_max, row_sum), sinks, head, has_sink, scale, False)
    if splits == 1:
        row_stats = view_of_stats(stats, None, heads, 1)
        write_rows(state, out, row_stats, None, batch, head, 0 * head, real, VALUE_DIM)
    else:
        decode.write_part(state, parts, (batch * heads + head).to(tl.int64) * splits + split, real)


def _blocks_of(call: arguments.DecodeAttention) -> dict[str, int]:
    dim, value_dim = call.cached_keys.shape[3], call.cached_values.shape[3]
    block, is_latent = block_size(dim), call.key is not None and call.value is None
    if MAX_HEAD_SIZE < dim < block and not (is_latent and 2 * value_dim > block):
        block //= 2
    tail = block_size(dim - block) if dim > block else 0
    value_block = block if is_latent else block_size(value_dim)
    return {"DIM_BLOCK": block, "TAIL": tail, "VALUE_BLOCK": value_block}


@replayed
def _launch(call: arguments.DecodeAttention) -> tuple[Tensor, ...]:
    out, (batch, _, heads, dim) = outputs.decode_attention(call), call.query.shape
    if not batch:
        return (out,)
    _, key_heads, capacity, value_dim = call.cached_values.shape
    sizes, widest = _blocks_of(call), max(dim, value_dim)
    if widest <= MAX_HEAD_SIZE:
        tile = tile_choice.look_up("decode", out, f"d{block_size(widest, least=64)} few")
    else:
        kind = "latent" if call.key is not None and call.value is None else "plain"
        tile = tile_choice.look_up("cache_attention", out, f"d512 {kind}")
    blocks = blocks_in(heads // key_heads, tile.rows)
    programs = batch * key_heads * blocks
    splits = decode.split_count(tile, out, programs, capacity // _MIN_SPLIT_SLOTS)
    by_head = out.view(batch, heads, 1, value_dim)
    stats = out.new_empty(batch, heads, 2, 1, dtype=torch.float32)
    parts = decode.room_for_parts(by_head, splits, sizes["VALUE_BLOCK"])
    launch(
        cache_attention_forward_kernel,
        programs * splits,
        *map(view_of, (call.query, call.key, call.value, call.cos, call.sin)),
        *map(view_of, (call.query_weight, call.key_weight, call.cached_keys, call.cached_values)),
        call.position,
        *map(view_of, (call.bias, call.key_mask, call.sinks, by_head)),
        *(stats, parts, heads, capacity, blocks, splits),
        scale=call.scale,
        softcap=call.softcap or None,
        eps=call.eps,
        offset=call.weight_offset,
        ROUND_FIRST=call.round_first,
        GROUP=heads // key_heads,
        DIM=dim,
        VALUE_DIM=value_dim,
        START=call.rotary_start,
        HALF=0 if call.cos is None else call.cos.shape[2] // 2,
        INTERLEAVED=call.interleaved,
        PRECISION=dot_precision(out),
        **sizes,
        **tile.options(),
        **early_options(call.starts_early, out),
    )
    if splits > 1:
        decode.merge(parts, by_head, stats, LOG2E.value)
    return out, stats, parts


def decode_attention(call: arguments.DecodeAttention) -> Tensor:
    return _launch(call)[0]
