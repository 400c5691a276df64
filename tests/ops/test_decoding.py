"""The two fused ops of a step of generation, and the tape that replays them on a CPU."""

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels.backends import ops
from transformer_kernels.backends.arguments import DecodeAttention, DecodeLinear
from transformer_kernels.backends.extension import tape_ops
from transformer_kernels.functional.problems import copy_of
from transformer_kernels.reference import decode as reference
from transformer_kernels.reference.feed_forward import ACTIVATIONS

from ..support.accuracy import assert_accurate, place

on_backends = pytest.mark.family("decoding")


def widened(call):
    return copy_of(call, in_float64=True)


def placed(call, device):
    copy = call._make(place(x, device) for x in call)
    if isinstance(call, DecodeAttention) and call.key is not None and call.value is None:
        return copy._replace(cached_values=copy.cached_keys[..., : call.cached_values.shape[3]])
    return copy


def linear_call(dtype, tokens, features, widths, conv1d=False, biased=True, **options):
    def normal(*shape, scale=1.0):
        return (torch.randn(shape) * scale).to(dtype)

    layers = []
    for units in widths:
        weight = normal(units, features, scale=features**-0.5)
        layers += weight.T.contiguous().T if conv1d else weight, normal(units) if biased else None
    width = widths[0] if options.get("activation") else sum(widths)
    residual = normal(tokens, 1, width) if options.pop("residual", False) else None
    norm = options.get("norm")
    affine = (normal(features) if norm else None, normal(features) if norm == "layer" else None)
    tensors = (normal(tokens, 1, features) + 0.5, *affine, *layers, *[None] * (6 - len(layers)))
    branch = (normal(features), normal(tokens, 1, features)) if options.pop("branch", 0) else ()
    plain = DecodeLinear(
        *tensors, residual, *(branch or (None, None)), "", 1e-5, 0.0, False, False, "", False
    )
    return plain._replace(**options)


LINEARS = {
    "norm and qkv": {"widths": (72, 24, 40), "norm": "rms", "round_first": True, "biased": False},
    "a post-norm": {"widths": (50,), "norm": "layer", "keep_stream": True},
    "residual": {"widths": (70,), "residual": True},
    "gated": {"widths": (67, 67), "norm": "rms", "weight_offset": 1.0, "activation": "silu"},
    "plain hidden": {"widths": (96,), "norm": "layer", "activation": "gelu_tanh"},
    "a branch": {"widths": (40, 8, 8), "norm": "rms", "branch": True, "keep_stream": True},
    "a branch, unkept": {"widths": (9,), "norm": "rms", "branch": True, "round_first": True},
    "two and a residual": {"widths": (3, 33), "residual": True},
}


def check_linear(backend, call):
    given = placed(call, backend.device)
    ours = ops.decode_linear(*given)
    results = zip(ours, *map(reference.decode_linear, (call, widened(call))), strict=True)
    for found, baseline, exact in list(results)[: 1 + call.keep_stream]:
        assert_accurate(found, baseline, exact)
    for before, after in zip(call, given, strict=True):
        assert not torch.is_tensor(before) or torch.equal(before, after.cpu())


@on_backends
@pytest.mark.parametrize("case", LINEARS)
@pytest.mark.parametrize(
    ("tokens", "conv1d"), [(1, False), (1, True), (5, False), (16, True), (19, False)]
)
def test_linear(backend, dtype, case, tokens, conv1d):
    check_linear(backend, linear_call(dtype, tokens, 83, conv1d=conv1d, **LINEARS[case]))


@on_backends
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_on_a_row_of_several_blocks(backend, activation):
    check_linear(backend, linear_call(torch.float32, 1, 1100, (40, 40), activation=activation))


@on_backends
def test_a_long_float32_sum_for_a_few_tokens_stays_accurate(backend):
    check_linear(backend, linear_call(torch.float32, 5, 4096, (32,)))


@on_backends
@pytest.mark.real_speed
@pytest.mark.parametrize("case", ["norm and qkv", "gated", "a branch"])
@pytest.mark.parametrize(("tokens", "conv1d"), [(1, False), (3, True), (12, False), (80, True)])
def test_linear_at_a_real_size(backend, dtype, case, tokens, conv1d):
    options = LINEARS[case] | {"widths": [32 * x + 1 for x in LINEARS[case]["widths"]]}
    check_linear(backend, linear_call(dtype, tokens, 1536, conv1d=conv1d, **options))


def attention_call(
    dtype, slots, position, features=(), heads=(6, 2), dim=24, batch=2, value_dim=None
):
    def normal(*shape, wanted=None):
        return torch.randn(shape).to(dtype) if wanted in (None, *features) else None

    value_dim, is_latent = value_dim or dim, "latent" in features
    width = dim - value_dim if is_latent else dim // 3 if "partial" in features else dim
    angles = torch.randn(batch, 1, width // 2)
    angles = angles.repeat_interleave(2, 2) if "interleaved" in features else angles.repeat(1, 1, 2)
    tables = [f(angles).to(dtype) if "rotary" in features else None for f in (torch.cos, torch.sin)]
    writes = position is not None and "shared" not in features
    key = normal(batch, 1, heads[1], dim) if writes else None
    value = normal(batch, 1, heads[1], value_dim) if writes and not is_latent else None
    cache, key_mask = normal(2, batch, heads[1], slots, max(dim, value_dim)), None
    if "padding" in features:
        key_mask = torch.rand(batch, 1, 1, slots) < 0.7
        key_mask[..., (position or 0) % slots] = True
        cache.masked_fill_(~key_mask.mT, torch.nan)
    if position is not None:  # what has not been written may hold anything
        cache[:, :, :, position + 1 :] = torch.nan
    if writes:
        cache[:, :, :, position % slots] = torch.nan
    keys = cache[0, ..., :dim].clone()
    return DecodeAttention(
        *(normal(batch, 1, heads[0], dim), key, value, *tables),
        *(normal(dim, wanted="norm"), normal(dim, wanted="norm") if writes else None),
        *(keys, keys[..., :value_dim] if is_latent else cache[1, ..., :value_dim].clone()),
        None if position is None else torch.tensor(position),
        normal(1, heads[0], 1, slots, wanted="bias"),
        key_mask,
        normal(heads[0], wanted="sinks"),
        *(dim**-0.5, 2.0 * ("softcap" in features), 1e-6, 0.5, "round" in features),
        *("interleaved" in features, value_dim if is_latent else 0, False),
    )


def on_torch(call):
    """With torch's own attention in the call's dtype, on the cache that the reference writes."""
    turned = call.query.transpose(1, 2)
    if call.cos is not None:
        names = ("query_weight", "eps", "weight_offset", "round_first", "interleaved")
        first, start = turned.roll(-call.rotary_start, -1), call.rotary_start
        options = {x: getattr(call, x) for x in names}
        turned = tk.reference.rotary(first, call.cos, call.sin, **options).roll(start, -1)
    reference.decode_attention(call)
    slots = call.cached_keys.shape[2]
    seen = torch.arange(slots) <= (slots if call.position is None else call.position)
    seen = (seen if call.key_mask is None else seen & call.key_mask).view(-1, 1, 1, slots)
    keys, values = (
        x.masked_fill(~seen.mT, 0).repeat_interleave(turned.shape[1] // x.shape[1], 1)
        for x in (call.cached_keys, call.cached_values)
    )
    scores = turned @ keys.mT * call.scale
    scores = torch.tanh(scores / call.softcap) * call.softcap if call.softcap else scores
    scores = (scores if call.bias is None else scores + call.bias).masked_fill(~seen, -torch.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.view(-1, 1, 1).expand(len(scores), -1, 1, 1)], -1)
    weights = F.softmax(scores, -1, dtype=torch.float32)[..., :slots]
    return (weights.to(values.dtype) @ values).transpose(1, 2).flatten(2)


def check_attention(backend, call):
    given, plain, wide = placed(call, backend.device), placed(call, "cpu"), widened(call)
    out = ops.decode_attention(*given)
    assert_accurate(out, on_torch(plain), reference.decode_attention(wide))
    for name in ("cached_keys", "cached_values"):
        ours, baseline, exact = (getattr(x, name).cpu() for x in (given, plain, wide))
        assert torch.equal(ours.isnan(), exact.isnan())
        assert_accurate(ours.nan_to_num(), baseline.nan_to_num(), exact.nan_to_num(), name)


@on_backends
@pytest.mark.parametrize(
    "features",
    [
        (),
        ("rotary", "padding"),
        ("rotary", "norm", "round"),
        ("rotary", "partial", "norm", "softcap"),
        ("bias", "padding"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("slots", "position"),
    [(8, 0), (150, 131), (70, 69), (7, 7), (70, 215), (75, None)],
    ids=["first", "inside", "last", "ring", "third lap", "cross"],
)
def test_attention(backend, dtype, features, slots, position):
    if position is None:
        features = [x for x in features if x != "norm"]
    check_attention(backend, attention_call(dtype, slots, position, features))


@on_backends
@pytest.mark.parametrize("position", [3, 1090, None])
def test_a_cache_that_is_split(backend, position):
    call = attention_call(torch.float32, 1100, position, ("rotary", "padding"), (2, 1), 16, batch=1)
    check_attention(backend, call)


@on_backends
@pytest.mark.parametrize(("heads", "dim"), [((20, 1), 16), ((3, 3), 256), ((1, 1), 2)])
def test_other_heads(backend, dtype, heads, dim):
    check_attention(backend, attention_call(dtype, 40, 33, ("rotary",), heads, dim))


@on_backends
@pytest.mark.parametrize(
    ("features", "heads", "dim", "value_dim"),
    [
        (("sinks", "rotary", "padding"), (6, 2), 24, 24),
        (("sinks", "bias", "softcap"), (6, 2), 24, 24),
        (("rotary", "interleaved", "partial"), (6, 2), 24, 24),
        (("rotary",), (6, 2), 24, 10),
        (("rotary",), (2, 2), 8, 40),
        (("shared", "rotary", "norm"), (6, 2), 24, 24),
        (("latent", "rotary", "interleaved", "padding"), (6, 1), 30, 22),
        (("latent",), (128, 1), 576, 512),
        (("rotary", "norm"), (4, 1), 512, 512),
    ],
    ids=str,
)
def test_newer_kinds_of_attention(backend, dtype, features, heads, dim, value_dim):
    check_attention(backend, attention_call(dtype, 40, 33, features, heads, dim, 2, value_dim))


@on_backends
@pytest.mark.parametrize("kind", ["sinks", "latent", "shared"])
def test_newer_kinds_in_a_ring_that_is_split(backend, kind):
    call = attention_call(torch.float32, 1100, 1500, (kind, "rotary"), (2, 1), 24, 1, 16)
    check_attention(backend, call)


def test_latent_values_must_be_a_view_of_the_keys():
    call = attention_call(torch.float32, 9, 4, ("latent",), value_dim=16)
    for values in (call.cached_values.clone(), call.cached_keys[..., 8:]):
        with pytest.raises(ValueError, match="cached_values must be a view"):
            ops.decode_attention(*call._replace(cached_values=values))


@on_backends
def test_a_row_with_no_visible_key_is_zero(backend):
    call = attention_call(torch.float32, 9, 4, ("padding",))
    call.key_mask[0] = False
    out = ops.decode_attention(*placed(call, backend.device))
    assert not out[0].any() and out[1].all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [1, 8])
def test_kernels_that_start_early_give_the_same_bits(tokens):
    """Each reads what the one before writes, into memory that the one before that has read."""
    options = LINEARS["residual"] | {"widths": (1024,), "norm": "rms"}
    product = placed(linear_call(torch.bfloat16, tokens, 1024, **options), "cuda")
    attend = placed(attention_call(torch.bfloat16, 64, 40, (), (16, 4), 64, tokens), "cuda")

    def chain(early):
        x = product.input
        for _ in range(100):
            x = ops.decode_linear(*product._replace(input=x, residual=x, starts_early=early))[0]
            query = x.view(tokens, 1, 16, 64)
            mixed = ops.decode_attention(*attend._replace(query=query, starts_early=early))
            x = ops.decode_linear(*product._replace(input=mixed, residual=x, starts_early=early))[0]
        return x

    expected, graph = chain(False), torch.cuda.CUDAGraph()
    assert torch.equal(chain(True), expected)
    with torch.cuda.graph(graph):
        out = chain(True)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_a_tape_follows_its_operands_and_runs_on_the_live_sequences():
    product = linear_call(torch.float32, 3, 16, (48,), norm="rms")
    attend = attention_call(torch.float32, 8, 0, heads=(2, 2), batch=3)

    def step(cache):
        query = ops.decode_linear(*product)[0].view(3, 1, 2, 24)
        return ops.decode_attention(*attend._replace(query=query, key=query, value=query, **cache))

    twin = {name: getattr(attend, name).clone() for name in ("cached_keys", "cached_values")}
    tape_ops.begin()
    out = step({})
    tape = tape_ops.end()
    before = step(twin)
    product.input.normal_()
    attend.position.add_(1)
    tape_ops.replay(tape, 3, 2)
    assert torch.equal(out[:2], step(twin)[:2]) and not torch.equal(out[:2], before[:2])
    assert torch.equal(out[2], before[2]) and attend.cached_keys[2, :, 1].isnan().all()
    tape_ops.drop(tape)
    with pytest.raises(ValueError, match="does not exist"):
        tape_ops.replay(tape, 3, 3)
