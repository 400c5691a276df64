"""Norms, feed-forwards, rotary embedding, projections and the loss, as people spell them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from transformer_kernels.engine.capture import spellings
from transformer_kernels.engine.dynamo import translation

from ..support.compiling import WITHOUT_INDUCTOR
from .comparing import Function, compare, vector

WIDTH, CLASSES = 24, 37


def tokens(*shape):
    return torch.randn(shape or (2, 7, WIDTH), requires_grad=True)


def mean(x):
    return x.mean(-1, keepdim=True)


def as_in_llama(m, x):
    wide = x.float()
    return m.gain * (wide * torch.rsqrt(mean(wide.pow(2)) + 1e-6)).to(x.dtype)


def as_in_gemma(m, x):
    wide = x.float()
    return (wide * torch.rsqrt(mean(wide**2) + 1e-6) * (1.0 + m.gain.float())).type_as(x)


def by_var_mean(m, x):
    variance, centre = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
    return (x - centre) * (variance + 1e-5).rsqrt() * m.gain + m.shift


NORMS = {
    "layer_norm": lambda m, x: F.layer_norm(x, (WIDTH,), m.gain, m.shift),
    "rms_norm": lambda m, x: F.rms_norm(x, [WIDTH], m.gain),
    "Llama's": as_in_llama,
    "Gemma's": as_in_gemma,
    "var_mean": by_var_mean,
    "weight first": lambda m, x: (
        m.gain * (x - mean(x)) / torch.sqrt(x.var(-1, False, True) + 1e-5) + m.shift
    ),
    "sum": lambda m, x: x / ((x * x).sum(-1, keepdim=True) / WIDTH + 1e-5) ** 0.5,
    "reciprocal": lambda m, x: x * (1 / torch.sqrt(1e-5 + mean(x.square()))) * m.gain,
}


def with_norm(function):
    return Function(function, gain=vector(WIDTH), shift=vector(WIDTH))


@pytest.mark.parametrize("narrow", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel_with_its_residual(name, narrow):
    def block(m, x, branch):
        total = x + branch
        return NORMS[name](m, total), total * 2

    dtype = torch.bfloat16 if narrow else torch.float32
    inputs = (tokens().detach().to(dtype).requires_grad_() for _ in range(2))
    found = compare(with_norm(block).to(dtype), *inputs, tolerance=3e-2 if narrow else 2e-5)
    assert found.fused == {"residual + norm": 1} and found.kernels["add_norm_backward"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
        lambda m, x: (x - mean(x)) / (x.std(-1, keepdim=True, unbiased=False) + 1e-2),
        lambda m, x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5),
        lambda m, x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-5),
        lambda m, x: x * torch.rsqrt(mean((x * 3).int().float().square()) + 1e-5),
        lambda m, x: x * torch.rsqrt(mean(x.int().float().square()) + 1e-5),
    ],
    ids=["unbiased", "epsilon outside the root", "over tokens", "no mean", "of another", "rounded"],
)
def test_another_formula_is_no_norm(function):
    assert not compare(with_norm(function), tokens()).kernels


def test_a_norms_input_may_be_edited_after_it():
    def block(m, x):
        x = x * 2
        normed = NORMS["weight first"](m, x.clone())
        normed[:, 0] = 0
        centred = x - mean(x)
        other = centred * torch.rsqrt(mean(centred**2) + 1e-5)
        x[:, 1] = 1
        return normed + other + x

    assert compare(with_norm(block), tokens()).kernels["add_norm_backward"] == 2


def test_a_vector_of_flags_is_no_norms_weight():
    def block(m, x, flags):
        return NORMS["sum"](m, x + x.sin() * flags.long()) * flags

    assert compare(with_norm(block), tokens(), torch.rand(WIDTH) < 0.5).kernels["add_norm_forward"]


def test_a_norm_of_a_transposed_input_keeps_its_strides():
    found = compare(with_norm(lambda m, x: as_in_llama(m, x.transpose(0, 1))), tokens())
    assert found.kernels["add_norm_forward"] == 1


def test_a_rewrite_that_differs_from_its_nodes_is_left_out(monkeypatch):
    def misread(node):
        return (found := right(node)) and found._replace(eps=0.1)

    right = spellings.norm
    monkeypatch.setattr(translation.spellings, "norm", misread)
    found = compare(with_norm(as_in_llama), tokens())
    assert not found.kernels and "another result" in found.left


ACTIVATIONS = {
    "erf": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "tanh": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    "tensor constant": lambda x: x * torch.sigmoid(torch.tensor(1.702) * x),
    "swish": lambda x: x / (1 + torch.exp(-x)),
    "in place": lambda x: F.relu(x, inplace=True),
    "squared": lambda x: x.relu() ** 2,
}


def with_layers(function, up=40, down=40):
    layers = {name: nn.Linear(WIDTH, up) for name in ("up", "gate")}
    return Function(function, **layers, down=nn.Linear(down, WIDTH))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_told_by_its_values(name):
    found = compare(with_layers(lambda m, x: x + m.down(ACTIVATIONS[name](m.up(x)))), tokens())
    assert found.fused == {"feed-forward": 1} and found.kernels["feed_forward_backward"] == 1


def halves(m, x):
    value, gate = m.up(x).chunk(2, dim=-1)
    return m.down(value * F.gelu(gate))


def as_in_gpt2(m, x):
    def project(x, layer):
        flat = torch.addmm(layer.bias, x.view(-1, x.size(-1)), layer.weight.T)
        return flat.view(*x.shape[:-1], -1)

    return project(F.gelu(project(x, m.up)), m.down)


FEED_FORWARDS = {
    "gated": with_layers(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x))),
    "halves": with_layers(halves, down=20),
    "addmm": with_layers(as_in_gpt2),
    "matmul": with_layers(lambda m, x: (x @ m.up.weight.T + m.up.bias).relu() @ m.down.weight.T),
}


@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_a_form_of_the_feed_forward_is_fused(name):
    found = compare(FEED_FORWARDS[name], tokens())
    assert found.fused == {"feed-forward": 1} and found.kernels["feed_forward_backward"] == 1


def test_a_hidden_layer_that_is_returned_leaves_two_projections():
    found = compare(with_layers(lambda m, x: (m.down(y := m.up(x).relu()), y)), tokens())
    assert found.fused == {"projections": 2} and not found.kernels["feed_forward_forward"]


def test_a_weight_that_is_edited_between_the_layers_is_read_in_time():
    def block(m, x):
        hidden = m.up(x).relu()
        m.up.weight.mul_(0.5)
        return m.down(hidden)

    model, x = with_layers(block), tokens()
    with torch.no_grad():
        expected = model.down(model.up(x).relu())
        model.compile(**WITHOUT_INDUCTOR)
        torch.testing.assert_close(model(x), expected)


def turned_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), dim=-1)


def as_in_flux(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def by_halves(x, cos, sin):
    (first, second), cos, sin = x.split(4, -1), cos[..., :4], sin[..., :4]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return (
        torch.view_as_real(pairs * torch.complex(cos[..., :4], sin[..., :4])).flatten(3).type_as(x)
    )


def in_part(x, cos, sin):
    first = x[..., :4]
    return torch.cat([first * cos[..., :4] + turned_halves(first) * sin[..., :4], x[..., 4:]], -1)


def as_in_gpt_fast(x, cos, sin):
    pairs, table = x.unflatten(-1, (4, 2)), torch.stack([cos[..., :4], sin[..., :4]], -1)
    real = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    return torch.stack(
        [real, pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]], -1
    ).flatten(3)


def the_other_way(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos[..., :4], sin[..., :4]
    return torch.cat([cos * first + sin * second, first * -sin + second * cos], 3)


ROTATIONS = {
    "halves": lambda x, cos, sin: x * cos + turned_halves(x) * sin,
    "other order": lambda x, cos, sin: sin * turned_halves(x) + cos * x,
    "neighbours": lambda x, cos, sin: (
        x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
    ),
    **{
        x.__name__: x
        for x in (as_in_flux, by_halves, as_complex, in_part, as_in_gpt_fast, the_other_way)
    },
}


@pytest.mark.parametrize("table", [(5, 8), (2, 1, 5, 8), (1, 3, 1, 8)], ids=str)
@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation_is_one_kernel(name, table):
    def turn(m, q, k, cos, sin):
        return ROTATIONS[name](q, cos, sin), ROTATIONS[name](k, cos, sin)

    angles = torch.randn(table)
    found = compare(
        Function(turn), tokens(2, 3, 5, 8), tokens(2, 3, 5, 8), angles.cos(), angles.sin()
    )
    assert found.fused["rotary"] == found.kernels["rotary_backward"] == 2, found.left


def test_a_heads_norm_goes_into_its_rotation_in_bfloat16():
    def turn(m, q, cos, sin):
        return as_in_flux(F.rms_norm(q, (8,), m.gain, 1e-6), cos, sin)

    model, angles = Function(turn, gain=vector(8)).bfloat16(), torch.randn(1, 5, 1, 8)
    q = torch.randn(2, 5, 3, 8).bfloat16().requires_grad_()
    found = compare(model, q, angles.cos(), angles.sin(), tolerance=2e-2)
    assert found.fused == {"rotary": 1} and not found.kernels["add_norm_forward"]


def test_the_projections_of_query_key_and_value_are_one_launch():
    def attend(m, x):
        heads = (layer(x).unflatten(-1, (3, 8)).transpose(1, 2) for layer in m.layers)
        return F.scaled_dot_product_attention(*heads)

    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    assert compare(Function(attend, layers=layers), tokens()).kernels["qkv_forward"] == 1


def shifted(logits, labels):
    logits = logits.float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), labels[..., 1:].reshape(-1))


LOSSES = {
    "flat": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1)),
    "shifted": shifted,
    "every class cut out": lambda x, y: F.cross_entropy(
        x[..., :CLASSES].flatten(0, 1), y.flatten()
    ),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, reduction="none"),
    "options": lambda x, y: nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)(
        x.flatten(0, 1), y.flatten()
    ),
    "softcap": lambda x, y: F.cross_entropy((x / 2).tanh().flatten(0, 1) * 3, y.flatten()),
    "nll": lambda x, y: F.nll_loss(x.log_softmax(-1).view(-1, CLASSES), y.view(-1)),
}


def with_head(function):
    labels = torch.randint(CLASSES, (2, 7))
    labels[0, 2:4] = -100
    return Function(function, head=nn.Linear(WIDTH, CLASSES)), tokens(), labels


@pytest.mark.parametrize("name", LOSSES)
def test_a_projection_and_its_cross_entropy_are_fused(name):
    found = compare(*with_head(lambda m, x, y: LOSSES[name](m.head(x), y)))
    assert found.fused == {"loss": 1} and found.kernels["linear_cross_entropy_forward"] == 1


def test_one_class_of_each_token_is_no_cut_of_the_tokens():
    model = Function(lambda m, x, y: F.cross_entropy(m.head(x)[..., 0], y), head=nn.Linear(9, 9))
    assert "loss" not in compare(model, tokens(2, 9, 9), torch.tensor([3, 8])).fused


def test_logits_that_are_returned_are_computed_once():
    found = compare(*with_head(lambda m, x, y: (LOSSES["flat"](z := m.head(x), y), z)))
    assert found.fused == {"projections": 1} and "logits are also kept" in found.left


def test_a_loss_with_weights_for_its_classes_is_left():
    def loss(m, x, y):
        return F.cross_entropy(m.head(x).flatten(0, 1), y.flatten(), torch.linspace(1, 2, CLASSES))

    assert compare(*with_head(loss)).fused == {"projections": 1}
