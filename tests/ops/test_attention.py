import math

import pytest
import torch

import transformer_kernels as tk

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("attention")


def heads(dtype, queries, keys=None, dim=32, batch=1, count=2, key_count=None, value_dim=None):
    keys = queries if keys is None else keys
    return {
        "query": torch.randn(batch, count, queries, dim).to(dtype),
        "key": torch.randn(batch, key_count or count, keys, dim).to(dtype),
        "value": torch.randn(batch, key_count or count, keys, value_dim or dim).to(dtype),
    }


def check(backend, tensors, **options):
    return check_op(backend, "attention", **tensors, **options)


def run(backend, tensors, **options):
    arguments = {**tensors, **options}.items()
    moved = {key: x.to(backend.device) if torch.is_tensor(x) else x for key, x in arguments}
    return tk.functional.attention(**moved).cpu()


def lengths_mask(lengths, keys):
    return torch.arange(keys) < torch.tensor(lengths)[:, None]


# One short of and one past the tiles of every backend, and cross attention both ways.
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 197), (63, 63), (129, 127), (197, 5), (17, 300)]
)
def test_any_lengths(backend, dtype, queries, keys):
    check(backend, heads(dtype, queries, keys, dim=64))


# 1 and 7 are odd for bfloat16 pairs, 40 and 80 are not powers of two, and 256 is the limit.
@pytest.mark.parametrize("dim", [1, 7, 8, 40, 80, 128, 256])
def test_any_head_size(backend, dtype, dim):
    check(backend, heads(dtype, 43, 70, dim, count=1))


@pytest.mark.parametrize(
    ("length", "dim"), [(1, 8), (43, 32), (63, 40), (127, 80), (129, 128), (197, 8)]
)
def test_causal_with_a_distance_bias(backend, dtype, length, dim):
    """The bias is large above the diagonal, and its rows are not aligned."""
    distance = torch.arange(length) - torch.arange(length)[:, None]
    check(backend, heads(dtype, length, dim=dim, count=1), bias=distance.to(dtype), is_causal=True)


def test_values_may_have_their_own_head_size(backend, dtype):
    check(backend, heads(dtype, 20, 33, dim=24, value_dim=48))


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (3, 9), (9, 3), (197, 197), (140, 270)])
def test_causal(backend, dtype, queries, keys, align):
    check(backend, heads(dtype, queries, keys, count=1), is_causal=True, align=align)


def test_decoding_in_chunks_equals_one_pass(backend):
    tensors = heads(torch.float32, 9)
    whole = run(backend, tensors, is_causal=True)
    for first, end in [(0, 5), (5, 8), (8, 9)]:
        chunk = {
            name: x[:, :, first if name == "query" else 0 : end] for name, x in tensors.items()
        }
        out = run(backend, chunk, is_causal=True, align="bottom_right")
        torch.testing.assert_close(out, whole[:, :, first:end])


@pytest.mark.parametrize(
    "options",
    [
        {"window": (0, 0)},
        {"window": (5, 3)},
        {"window": (200, None)},
        {"window": (None, 17), "align": "bottom_right"},
        {"window": (100, 100), "is_causal": True, "align": "bottom_right"},
        {"window": (2**40, 2**40)},
    ],
    ids=str,
)
def test_sliding_window(backend, dtype, options):
    check(backend, heads(dtype, 270, 330, dim=16, count=1), **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["right", "left", "holes"])
def test_key_padding(backend, dtype, kind, is_causal):
    key_mask = lengths_mask([290, 1, 0, 131], 290)
    if kind == "left":
        key_mask = key_mask.flip(1)
    if kind == "holes":
        key_mask &= torch.rand(4, 290) < 0.7
        key_mask[0, 30:230] = False
    tensors = heads(dtype, 40, 290, dim=16, batch=4, count=1)
    check(backend, tensors, key_mask=key_mask, is_causal=is_causal, align="bottom_right")


SCORE_SHAPES = [(2, 2, 43, 110), (2, 1, 43, 110), (43, 110), (2, 43, 110), (2, 1, 1, 110), (43, 1)]


@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
def test_boolean_mask(backend, dtype, shape):
    check(backend, heads(dtype, 43, 110, batch=2), attn_mask=torch.rand(shape) < 0.6)


@pytest.mark.parametrize("shape", SCORE_SHAPES, ids=str)
def test_float_mask_is_added(backend, dtype, shape):
    check(backend, heads(dtype, 43, 110, batch=2), attn_mask=torch.randn(shape).to(dtype))


@pytest.mark.parametrize(
    "shape", [(1, 4, 70, 70), (3, 1, 70, 70), (1, 1, 1, 70), (1, 4, 1, 70)], ids=str
)
def test_bias_gradient_is_summed_over_what_it_broadcasts_to(backend, dtype, shape):
    tensors = heads(dtype, 70, dim=16, batch=3, count=4, key_count=2)
    options = {"key_mask": lengths_mask([70, 9, 40], 70), "enable_gqa": True, "dropout_p": 0.1}
    check(backend, tensors, bias=torch.randn(shape).to(dtype), frozen=list(tensors), **options)


def test_block_diagonal_mask(backend, dtype):
    document = torch.arange(260) // 100
    check(backend, heads(dtype, 260, dim=16, count=1), attn_mask=document[:, None] == document)


def test_every_option_at_once(backend, dtype):
    check(
        backend,
        heads(dtype, 70, 150, batch=2, count=4, key_count=2),
        attn_mask=torch.rand(70, 150) < 0.9,
        # T5's position bias has its heads innermost.
        bias=torch.randn(70, 150, 4).permute(2, 0, 1)[None].to(dtype),
        key_mask=lengths_mask([150, 99], 150),
        window=(90, None),
        is_causal=True,
        align="bottom_right",
        enable_gqa=True,
        scale=0.3,
        dropout_p=0.2,
    )


def test_float32_bias_with_narrow_heads(backend):
    check(backend, heads(torch.bfloat16, 30), bias=torch.randn(1, 2, 30, 30))


def test_minus_infinity_in_a_bias_masks(backend, dtype):
    bias = torch.zeros(20, 120).masked_fill(torch.rand(20, 120) < 0.5, -torch.inf)
    bias[3], bias[4, :100] = -torch.inf, -torch.inf
    out = check(backend, heads(dtype, 20, 120), attn_mask=bias.to(dtype))
    assert (out[:, :, 3] == 0).all()


def test_row_of_lowest_floats_is_the_mean_of_the_values(backend):
    """Eager models mask with a finite number, and so must their replacement."""
    tensors = heads(torch.float32, 5, 130)
    bias = torch.zeros(5, 130)
    bias[2] = torch.finfo(torch.float32).min
    value = tensors["value"].requires_grad_()
    out = run(backend, tensors, attn_mask=bias)[:, :, 2]
    torch.testing.assert_close(out, value.mean(2))
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), value)[0], torch.full_like(value, 1 / 130)
    )


@pytest.mark.parametrize("key_count", [1, 2])
def test_grouped_heads(backend, dtype, key_count):
    check(backend, heads(dtype, 33, batch=2, count=6, key_count=key_count), enable_gqa=True)


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.2])
def test_any_scale(backend, dtype, scale):
    check(backend, heads(dtype, 33, dim=16), scale=scale, is_causal=True)


@pytest.mark.real_speed
@pytest.mark.parametrize(("keys", "count"), [(2, 2), (80, 1)])  # threads share a lone head
def test_gradients_where_one_key_has_most_of_the_weight(backend, dtype, keys, count):
    """They are small differences of large terms. With these sizes torch takes its exact route."""
    if backend.runs_gpu_code:
        pytest.skip("the Triton kernels take one of the terms from the rounded output")
    tensors = heads(dtype, 4, keys, count=count, dim=65, value_dim=63)
    bias = torch.zeros(keys, dtype=dtype)
    bias[0] = 6 + math.log(keys - 1)
    check(backend, tensors, frozen=["bias"] * (count == 1), bias=bias)


def test_large_scores_do_not_overflow(backend, dtype):
    tensors = heads(dtype, 33, 150, dim=64)
    check(backend, {name: x * 10 for name, x in tensors.items()})


@each_layout
def test_any_strides(backend, dtype, layout):
    tensors = heads(dtype, 35, 50, batch=2)
    tensors |= {"bias": torch.randn(2, 1, 35, 50).to(dtype), "attn_mask": torch.rand(35, 50) < 0.8}
    tensors["key_mask"] = lengths_mask([50, 20], 50)
    check(backend, {name: layout(x) for name, x in tensors.items()})


def test_token_major_input_gives_token_major_output(backend):
    query, key, value = torch.randn(2, 9, 3, 4, 16).permute(2, 0, 3, 1, 4)
    out = check(backend, {"query": query, "key": key, "value": value})
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((5, 8), (7, 8), (5, 7)),
        ((3, 5, 8), (3, 7, 8), (3, 1, 7)),
        ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 1, 2, 5, 7)),
        ((2, 3, 5, 8), (1, 1, 7, 8), (7,)),
        ((1, 1, 5, 8), (2, 3, 7, 8), (5, 7)),
        ((2, 3, 5, 8), (7, 8), (2, 1, 5, 7)),
    ],
    ids=str,
)
def test_batches_broadcast_as_in_sdpa(backend, query, key, mask):
    tensors = {"query": torch.randn(query), "key": torch.randn(key), "value": torch.randn(key)}
    check(backend, tensors, attn_mask=torch.randn(mask))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty(backend, batch, queries, keys):
    mask = torch.ones(queries, keys, dtype=torch.bool)
    tensors = heads(torch.float32, queries, keys, batch=batch) | {"bias": torch.ones(queries, keys)}
    leaves = [x.requires_grad_() for x in tensors.values()]
    out = run(backend, tensors, attn_mask=mask)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), leaves))
    assert torch.equal(out, torch.zeros(batch, 2, queries, 32))


def test_row_with_no_visible_key_is_zero(backend, dtype):
    mask = torch.ones(7, 7, dtype=torch.bool)
    mask[4] = False
    left_padding = lengths_mask([7, 4], 7).flip(1)
    tensors = heads(dtype, 7, dim=16, batch=2)
    out = check(backend, tensors, attn_mask=mask, key_mask=left_padding, is_causal=True)
    assert (out[:, :, 4] == 0).all() and (out[1, :, :3] == 0).all()
    assert (out[0, :, :4] != 0).any(-1).all()


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("options", "unseen"),
    [
        ({"attn_mask": lengths_mask([5] * 5, 8)}, slice(5, 8)),
        ({"key_mask": torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]]).bool()}, slice(0, 3)),
        ({"key_mask": torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1]]).bool()}, slice(2, 4)),
        ({"is_causal": True}, slice(5, 8)),
        ({"window": (1, 0), "align": "bottom_right"}, slice(0, 2)),
    ],
    ids=["mask", "left padding", "hole", "causal", "window"],
)
def test_keys_that_no_query_sees_may_hold_garbage(backend, dtype, options, unseen, garbage):
    tensors = heads(dtype, 5, 8)
    expected = run(backend, tensors, **options)
    tensors["key"][:, :, unseen] = tensors["value"][:, :, unseen] = garbage
    leaves = [x.requires_grad_() for x in tensors.values()]
    out = run(backend, tensors, **options)
    assert torch.equal(out, expected)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), leaves))


def test_nan_in_a_query_shows_in_its_row_only(backend, dtype):
    tensors = heads(dtype, 20)
    tensors["query"][0, 1, 7, 3] = torch.nan
    expected = torch.zeros(1, 2, 20, 32, dtype=torch.bool)
    expected[0, 1, 7] = True
    assert torch.equal(run(backend, tensors).isnan(), expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_uses_the_reference_mask(backend, dtype, is_causal):
    check(backend, heads(dtype, 140, 205, batch=2), dropout_p=0.3, is_causal=is_causal)


@pytest.mark.real_speed
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (300, 40)}], ids=str)
def test_long_sequences(backend, dtype, options):
    check(backend, heads(dtype, 1100, dim=64, count=3), **options)


@pytest.mark.real_speed
@pytest.mark.parametrize(("batch", "count"), [(65537, 1), (1, 65537)])
def test_more_heads_than_a_grid_axis_holds(backend, batch, count):
    tensors = heads(torch.float32, 2, dim=16, batch=batch, count=count)
    check(backend, tensors)


@pytest.mark.slow
@pytest.mark.real_speed
def test_long_backward_passes_repeat_bit_for_bit(backend):
    tensors = heads(torch.bfloat16, 1024, dim=64, batch=2, count=8)
    leaves = [x.requires_grad_() for x in tensors.values()]
    out = run(backend, tensors)
    first, *others = (torch.autograd.grad(out, leaves, out, retain_graph=True) for _ in range(4))
    assert all(all(map(torch.equal, other, first)) for other in others)


# A cap of 50 is Gemma 2's, which keeps tanh near zero. One of 0.5 saturates it.
@pytest.mark.parametrize("softcap", [50.0, 0.5])
def test_softcap(backend, dtype, softcap):
    tensors = heads(dtype, 70, 110, count=4, key_count=2)
    check(backend, tensors, softcap=softcap, enable_gqa=True, window=(50, 20))


def test_a_bias_and_the_masks_come_after_the_softcap(backend):
    tensors = heads(torch.float32, 37, batch=2) | {"bias": torch.randn(1, 2, 37, 37) * 3}
    masks = {"key_mask": lengths_mask([37, 9], 37), "is_causal": True}
    check(backend, tensors, softcap=1.5, dropout_p=0.1, **masks)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (2, 0)}], ids=str)
def test_a_softcap_on_torchs_ops(options):
    tensors = heads(torch.float64, 9, count=4, key_count=2) | {"enable_gqa": True, "softcap": 0.7}
    results = (source.attention(**tensors, **options) for source in (tk.functional, tk.reference))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("softcap", [0, -1.0, math.inf, math.nan, "50"])
def test_a_bad_softcap_is_named(softcap):
    with pytest.raises(ValueError, match="softcap"):
        tk.functional.attention(**heads(torch.float32, 3), softcap=softcap)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(2, 150), (70, 131)])
def test_alibi(backend, dtype, queries, keys, align):
    tensors = heads(dtype, queries, keys, batch=2, key_count=1) | {
        "alibi_slopes": torch.rand(2, 2) / 8
    }
    check_op(backend, "attention", ["alibi_slopes"], **tensors, align=align, enable_gqa=True)


def test_learned_alibi_slopes_get_their_gradient(backend):
    check(backend, heads(torch.float32, 20, 33), alibi_slopes=torch.rand(2) / 8, is_causal=True)


def peaked(dtype, queries, keys, lead, **sizes):
    """Each query's score for one key is `lead` above the others', which are near 0."""
    tensors = heads(torch.float32, queries, keys, **sizes)
    tops = tensors["key"][:, :, torch.randperm(keys)[:queries]]
    tensors["query"] = lead * tops * 32**0.5 / tops.square().sum(-1, keepdim=True)
    return {name: x.to(dtype) for name, x in tensors.items()}


def exact_gradients(source, tensors, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    torch.manual_seed(1)
    source.attention(**leaves, **options).sum().backward()
    return [leaves[name].grad.double().cpu() for name in ("query", "key", "bias")]


@pytest.mark.parametrize("lead", [8, 16, 30])
@pytest.mark.parametrize("queries", [3, 20])
def test_rows_on_which_one_key_has_most_weight(backend, dtype, queries, lead):
    """A learned bias makes torch use its unfused ops, whose term for each row is the more exact."""
    bias = torch.zeros(queries, 200).to(dtype)
    check(backend, peaked(dtype, queries, 200, lead, count=1), bias=bias)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"softcap": 60.0}], ids=str)
def test_a_peaked_rows_small_gradients_are_right_to_their_own_size(backend, options):
    tensors = peaked(torch.bfloat16, 20, 200, 30, count=1) | {"bias": torch.zeros(20, 200)}
    tensors = {name: x.to(backend.device) for name, x in tensors.items()}
    wide = {name: x.double() for name, x in tensors.items()}
    both = ((tk.functional, tensors), (tk.reference, wide))
    for ours, exact in zip(*(exact_gradients(*x, **options) for x in both), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.real_speed
def test_peaked_rows_when_the_threads_split_one_heads_keys(backend, dtype):
    check(backend, peaked(dtype, 150, 400, 12, count=1))


def documents(lengths):
    numbers = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return numbers[:, None] == numbers


MASKS = {
    "documents": lambda: documents([130, 7, 163]),
    "causal documents": lambda: documents([200, 100]).tril(),
    "holes": lambda: ~documents([64, 128, 108]),
    "stripes": lambda: (torch.arange(300)[:, None] // 64 + torch.arange(300) // 64) % 2 == 0,
    "one column": lambda: torch.arange(300)[:, None] < 200,
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_with_empty_and_full_blocks(backend, dtype, kind):
    check(backend, heads(dtype, 300, dim=16, count=1), attn_mask=MASKS[kind]())


@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.mT.contiguous().mT], ids=["rows", "columns"]
)
def test_a_masks_summary(backend, layout):
    mask = torch.stack([documents([130, 7, 163]).tril(), MASKS["holes"]()])[:, None, :200]
    blocks, seen = torch.ops.transformer_kernels.summarise_mask(layout(mask).to(backend.device))
    rows = [
        [[int(x.any()) + int(x.all()) for x in row.split(64, 1)] for row in own.split(64)]
        for own in mask[:, 0]
    ]
    assert blocks[:, 0, :, :5].tolist() == rows and not blocks[..., 5:].any()
    assert torch.equal(seen.cpu(), mask.any(2, keepdim=True))


def test_another_documents_blocks_are_never_read(backend):
    """A NaN there would spread if they were only multiplied by zero.

    A document lies between the two, since a block may straddle a border.
    """
    tensors = {
        k: x.to(backend.device) for k, x in heads(torch.bfloat16, 768, dim=16, count=1).items()
    }
    for x in tensors.values():
        x[:, :, :384] = torch.nan
        x.requires_grad_()
    mask = documents([384, 192, 192]).to(backend.device)
    out = tk.functional.attention(**tensors, attn_mask=mask)
    for x in (out, *torch.autograd.grad(out.sum(), list(tensors.values()))):
        assert x[:, :, 576:].isfinite().all()


@pytest.mark.parametrize("dim", [16, 256])
def test_joined_gradients_are_the_three_side_by_side(backend, dim):
    ops, options = torch.ops.transformer_kernels, (*[None] * 7, 0.3, -1, 0, False, 0.0, 0.0)
    operands = [
        x.to(backend.device)
        for x in heads(torch.bfloat16, 20, dim=dim, batch=2, count=4, key_count=2).values()
    ]
    out, stats = ops.attention_forward(*operands, *options)
    apart, joined = (
        ops.attention_backward(out, out, stats, *operands, *options, 7, x) for x in (False, True)
    )
    assert torch.equal(joined[0], torch.cat(apart[:3], dim=1).transpose(1, 2))


# With 3 queries the decode kernels run, and with a bias the scale is not folded into the exponent.
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"softcap": 2.0, "dropout_p": 0.25}, {"scale": -0.3}],
    ids=["causal", "capped", "negative"],
)
def test_sinks(backend, dtype, queries, options):
    tensors = heads(dtype, queries, 130, count=4, key_count=2)
    sinks = torch.tensor([-2.0, 0.5, 3.0, 9.0]).to(dtype)
    check(backend, tensors, sinks=sinks, enable_gqa=True, **options)


def test_the_sinks_gradient_among_many_keys_of_equal_weight(backend):
    """One running sum of equal weights rounds the same way again and again."""
    tensors = heads(torch.float32, 20, 192, dim=8, count=16)
    tensors["query"].zero_()
    check(backend, tensors, sinks=torch.linspace(2, 3, 16))


@pytest.mark.parametrize("queries", [3, 20])
def test_extreme_sinks_and_a_row_with_no_visible_key(backend, queries):
    tensors = heads(torch.float32, queries, 9, batch=2, count=3)
    seen = torch.tensor([[True], [False]]).expand(2, 9)
    out = check(backend, tensors, sinks=torch.tensor([-torch.inf, 1.0, 200.0]), key_mask=seen)
    assert out[0, :2].all() and not out[1].any()


@pytest.mark.parametrize("keys", [1, 30])
def test_a_bias_that_is_the_same_for_every_key_learns_against_sinks(backend, keys):
    scores = {"sinks": torch.tensor([-1.0, 2.0]), "bias": torch.randn(2, 1, 1, 1)}
    check(backend, heads(torch.float32, 20, keys, batch=2), **scores)
