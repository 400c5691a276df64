"""Attention for a few queries against a cache of keys, where the kernels take a path of its own."""

import pytest
import torch

from ..support.accuracy import check_op
from ..support.layouts import at_odd_address, each_layout
from .test_attention import heads, lengths_mask, run

pytestmark = pytest.mark.family("attention")

CACHED = {"is_causal": True, "align": "bottom_right"}
each_garbage = pytest.mark.parametrize("garbage", [torch.nan, torch.inf])


def check(backend, tensors, **options):
    """The forward pass only."""
    frozen = [*tensors, *options]
    return check_op(backend, "attention", frozen, **tensors, **options, enable_gqa=True)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("group", [1, 3, 8])
@pytest.mark.parametrize("queries", [1, 2, 5, 16])
def test_queries_and_groups(backend, dtype, queries, group):
    check(backend, heads(dtype, queries, 150, count=2 * group, key_count=2), **CACHED)


# Either side of a vector and of a block of keys. 700 keys of one head are split.
@pytest.mark.parametrize("keys", [1, 7, 33, 64, 257, 700])
def test_any_cache_length(backend, dtype, keys):
    check(backend, heads(dtype, 1, keys, dim=64, count=3, key_count=1))


@pytest.mark.real_speed
@pytest.mark.parametrize(("count", "key_count"), [(1, 1), (9, 3), (8, 1)])
@pytest.mark.parametrize("queries", [1, 2, 5, 16])
def test_long_cache(backend, dtype, queries, count, key_count):
    check(backend, heads(dtype, queries, 5000, 64, count=count, key_count=key_count), **CACHED)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 1), (7, 7), (40, 80), (80, 24), (128, 128), (256, 256)]
)
@pytest.mark.parametrize(("queries", "count"), [(1, 1), (2, 3)])
def test_any_head_size(backend, dtype, queries, count, dim, value_dim):
    check(backend, heads(dtype, queries, 70, dim, count=count, key_count=1, value_dim=value_dim))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"window": (0, 0), "align": "bottom_right"},
        {"window": (3, 400)},
        {"window": (130, None), **CACHED},
        {"window": (650, 1), "align": "bottom_right"},
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [1, 5])
def test_bands(backend, dtype, queries, options):
    check(backend, heads(dtype, queries, 700, dim=16, key_count=1), **options)


def test_more_queries_than_keys(backend, dtype):
    out = check(backend, heads(dtype, 5, 2), **CACHED)
    assert (out[:, :, :3] == 0).all()


@pytest.mark.parametrize("kind", ["right", "left", "holes"])
@pytest.mark.parametrize("queries", [1, 2])
def test_key_padding(backend, dtype, queries, kind):
    key_mask = lengths_mask([700, 1, 0, 331], 700)
    if kind == "left":
        key_mask = key_mask.flip(1)
    if kind == "holes":
        key_mask &= torch.rand(4, 700) < 0.7
        key_mask[0, 30:600] = False
    tensors = heads(dtype, queries, 700, dim=16, batch=4, key_count=1)
    assert (check(backend, tensors, key_mask=key_mask, **CACHED)[2] == 0).all()


def test_each_head_of_a_group_has_its_own_key_mask(backend, dtype):
    key_mask = torch.rand(1, 4, 700) < 0.5
    key_mask[0, 0, :400] = key_mask[0, 1, 300:] = key_mask[0, 2] = False
    tensors = heads(dtype, 1, 700, dim=16, count=4, key_count=2)
    expected = check(backend, tensors, attn_mask=key_mask[:, :, None]).cpu()
    assert torch.equal(run(backend, tensors, key_mask=key_mask, enable_gqa=True), expected)


@each_garbage
def test_garbage_does_not_reach_a_head_that_masks_it(backend, dtype, garbage):
    tensors = heads(dtype, 1, 40, key_count=1)
    options = {"key_mask": torch.ones(1, 2, 40, dtype=torch.bool), "enable_gqa": True}
    options["key_mask"][0, 1, 10:20] = False
    expected = run(backend, tensors, **options)
    tensors["key"][:, :, 10:20] = tensors["value"][:, :, 10:20] = garbage
    assert torch.equal(run(backend, tensors, **options)[:, 1], expected[:, 1])


@each_garbage
@pytest.mark.parametrize("given_as", ["key_mask", "attn_mask"])
@pytest.mark.parametrize("queries", [1, 2])
def test_unused_slots_of_a_static_cache_may_hold_garbage(
    backend, dtype, queries, given_as, garbage
):
    used = lengths_mask([411, 37], 700)
    used[0, :21] = used[0, 100:103] = used[0, 150:390] = False
    mask = used if given_as == "key_mask" else used[:, None, None].expand(2, 1, queries, 700)
    tensors = heads(dtype, queries, 700, dim=16, batch=2, key_count=1)
    expected = check(backend, tensors, **{given_as: mask}).cpu()
    for name in ("key", "value"):
        tensors[name].masked_fill_(~used[:, None, :, None], garbage)
    assert torch.equal(run(backend, tensors, **{given_as: mask}, enable_gqa=True), expected)


@each_garbage
def test_keys_before_the_window_may_hold_garbage(backend, dtype, garbage):
    tensors, options = heads(dtype, 2, 300), {"window": (100, None), **CACHED}
    expected = run(backend, tensors, **options)
    tensors["key"][:, :, :198] = tensors["value"][:, :, :198] = garbage
    assert torch.equal(run(backend, tensors, **options), expected)


def test_cache_is_the_start_of_a_longer_buffer(backend, dtype):
    tensors = heads(dtype, 1, 128, batch=2)
    for name in ("key", "value"):
        tensors[name][:, :, 75:] = torch.nan
        tensors[name] = tensors[name][:, :, :75]
    check(backend, tensors)


def test_beams_share_one_encoder_cache(backend, dtype):
    tensors = heads(dtype, 1, 300, batch=3)
    shared = {name: tensors[name][:1].expand(3, -1, -1, -1) for name in ("key", "value")}
    check(backend, tensors | shared, key_mask=lengths_mask([280], 300).expand(3, -1))


@pytest.mark.parametrize("queries", [1, 5])
def test_cross_attention_on_token_major_keys(backend, dtype, queries):
    tensors = heads(dtype, queries, 200, batch=2, count=3)
    tensors = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in tensors.items()}
    check(backend, tensors, key_mask=lengths_mask([200, 77], 200))


@pytest.mark.parametrize("queries", [1, 2, 5])
def test_position_bias_of_t5(backend, dtype, queries):
    bias = torch.randn(9, 700, 3).permute(2, 0, 1)[None, :, -queries:].to(dtype)
    check(backend, heads(dtype, queries, 700, dim=16, count=3), bias=bias, scale=1.0, **CACHED)


@pytest.mark.parametrize("shape", [(2, 4, 2, 150), (2, 1, 2, 150), (4, 1, 150), (2, 1)], ids=str)
@pytest.mark.parametrize("kind", ["boolean", "float"])
def test_masks_broadcast(backend, dtype, kind, shape):
    mask = torch.rand(shape) < 0.6 if kind == "boolean" else torch.randn(shape).to(dtype)
    check(backend, heads(dtype, 2, 150, dim=16, batch=2, count=4, key_count=2), attn_mask=mask)


def test_minus_infinity_in_a_bias_masks(backend, dtype):
    bias = torch.zeros(3, 700)
    bias[0], bias[1, :650], bias[2, 5:] = -torch.inf, -torch.inf, -torch.inf
    out = check(backend, heads(dtype, 3, 700, dim=16, count=1), attn_mask=bias.to(dtype))
    assert (out[:, :, 0] == 0).all()


def test_row_of_lowest_floats_is_the_mean_of_the_values(backend):
    tensors = heads(torch.float32, 1, 700, count=1)
    out = run(backend, tensors, attn_mask=torch.full((1, 700), torch.finfo(torch.float32).min))
    torch.testing.assert_close(out, tensors["value"].mean(2, keepdim=True))


@pytest.mark.parametrize("scale", [30.0, 0.0, -0.2])
def test_any_scale(backend, dtype, scale):
    check(backend, heads(dtype, 2, 700, dim=16, count=1), scale=scale, **CACHED)


@each_layout
def test_any_strides(backend, dtype, layout):
    tensors = heads(dtype, 2, 90, batch=2, key_count=1)
    tensors |= {"bias": torch.randn(2, 1, 2, 90).to(dtype), "attn_mask": torch.rand(2, 90) < 0.8}
    tensors["key_mask"] = lengths_mask([90, 20], 90)
    check(backend, {name: layout(x) for name, x in tensors.items()})


def test_empty_cache_gives_zeros(backend):
    assert torch.equal(run(backend, heads(torch.float32, 1, 0)), torch.zeros(1, 2, 1, 32))


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_nan_shows_in_its_head_only(backend, dtype, name):
    tensors = heads(dtype, 1, 700, dim=16, count=3)
    tensors[name][0, 1, 0 if name == "query" else 600] = torch.nan
    expected = torch.zeros(1, 3, 1, 16, dtype=torch.bool)
    expected[0, 1] = True
    assert torch.equal(run(backend, tensors).isnan(), expected)


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
def test_gradients(backend, dtype, biased, dropout_p):
    """The backward pass reads the statistics that the forward pass left."""
    tensors = heads(dtype, 2, 700, dim=16, batch=2, key_count=1)
    tensors["bias"] = torch.randn(1, 2, 2, 700).to(dtype) if biased else None
    options = {"key_mask": lengths_mask([690, 0], 700), "dropout_p": dropout_p, **CACHED}
    check_op(backend, "attention", **tensors, **options, enable_gqa=True)


@pytest.mark.real_speed
@pytest.mark.parametrize("threads", [1, 2, 3], indirect=True)
@pytest.mark.parametrize("key_count", [1, 2, 5])
def test_result_is_repeatable_on_any_number_of_threads(backend, threads, key_count):
    tensors = heads(torch.float32, 1, 5000, dim=64, count=2 * key_count, key_count=key_count)
    options = {"key_mask": lengths_mask([4321], 5000).flip(1)}
    first = check(backend, tensors, **options).cpu()
    for _ in range(5):
        assert torch.equal(run(backend, tensors, **options, enable_gqa=True), first)


@pytest.mark.real_speed
def test_cache_at_an_odd_address(backend, dtype):
    tensors = heads(dtype, 1, 70)
    odd = {name: at_odd_address(x) for name, x in tensors.items()}
    assert torch.equal(run(backend, odd), run(backend, tensors))


@pytest.mark.parametrize("queries", [1, 5])
def test_softcap(backend, dtype, queries):
    check(backend, heads(dtype, queries, 700, count=4, key_count=1), softcap=1.5, **CACHED)
