"""`tk.nn`, and torch's layers after `accelerate`, against torch's slow path."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_kernels as tk
from transformer_kernels.backends.torch_private import LAYER_BLOCKS
from transformer_kernels.nn.drop_in import DROP_INS

from ..support.models import Kernels, assert_same
from ..support.servers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:Support for mismatched")
each_layout = pytest.mark.parametrize("batch_first", [False, True])


@pytest.fixture(params=["tk.nn", "accelerate"])
def make(request, device):
    """Builds torch's module and ours, with the same random weights."""

    def build(recipe):
        stock = recipe(nn).to(device)
        with torch.no_grad():
            for parameter in stock.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.02)
        if request.param == "accelerate":
            return stock, tk.accelerate(copy.deepcopy(stock))
        ours = recipe(tk.nn).to(device)
        ours.load_state_dict(stock.state_dict())
        stock.load_state_dict(ours.state_dict())
        return stock, ours

    return build


def compare(pair, *args, **kwargs):
    """Outputs, and the gradients of weights, inputs and float masks. Counts our kernels."""
    device = next(pair[0].parameters()).device
    moved = {
        id(x): x.to(device)
        .detach()
        .requires_grad_(x.is_floating_point() and bool(x.isfinite().all()))
        for x in (*args, *kwargs.values())
        if torch.is_tensor(x)
    }
    args = [moved.get(id(x), x) for x in args]
    kwargs = {key: moved.get(id(x), x) for key, x in kwargs.items()}
    results = []
    with tk.backend("native"), Kernels() as kernels:
        for module in pair:
            out = module(*args, **kwargs)
            outs = [x for x in (out if isinstance(out, tuple) else [out]) if x is not None]
            total = sum((x * torch.arange(x.numel()).view(x.shape).to(x).cos()).sum() for x in outs)
            leaves = [*module.parameters(), *(x for x in moved.values() if x.requires_grad)]
            results.append([*outs, *torch.autograd.grad(total, leaves, materialize_grads=True)])
    for theirs, ours in zip(*results, strict=True):
        assert_same(ours, theirs, atol=1e-4 * max(1, theirs.norm().item() / 10))
    return kernels.calls


def tokens(batch_first, length, width=32, batch=3):
    return torch.randn((batch, length, width) if batch_first else (length, batch, width))


def padding(length):
    return torch.arange(length) >= torch.tensor([length, 2, length // 2])[:, None]


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


@pytest.mark.parametrize(("stock", "ours"), DROP_INS.items(), ids=lambda cls: cls.__name__)
def test_signatures_are_torchs(stock, ours):
    assert getattr(tk.nn, stock.__name__) is ours and issubclass(ours, stock)
    for method in ("__init__", "forward"):
        theirs, mine = (
            inspect.signature(getattr(cls, method)).parameters.values() for cls in (stock, ours)
        )
        assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in theirs]


def test_the_same_seed_gives_torchs_weights():
    states = []
    for source in (nn, tk.nn):
        torch.manual_seed(0)
        states.append(source.Transformer(16, 2, 1, 1, 24).state_dict())
    assert_same(*states, rtol=0, atol=0)


MASKS = {
    "none": dict,
    "padding": lambda: {"key_padding_mask": padding(9)},
    "float padding": lambda: {
        "key_padding_mask": torch.randn(3, 9),
        "attn_mask": torch.randn(7, 9),
    },
    "bool": lambda: {"attn_mask": torch.ones(7, 9).triu(2).bool(), "key_padding_mask": padding(9)},
    "per head": lambda: {"attn_mask": torch.randn(12, 7, 9), "key_padding_mask": padding(9)},
    "causal": lambda: {"attn_mask": torch.ones(7, 9).triu(1).bool(), "is_causal": True},
    "a wrong hint": lambda: {"attn_mask": torch.randn(7, 9), "is_causal": True},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("weights", [None, "mean", "heads"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"add_bias_kv": True, "add_zero_attn": True},
        {"kdim": 8, "vdim": 24},
    ],
    ids=lambda options: ",".join(options),
)
def test_attention_options(make, options, weights, masks):
    pair = make(lambda source: source.MultiheadAttention(32, 4, **options))
    first = options.get("batch_first", False)
    key = tokens(first, 9, options.get("kdim", 32))
    value = tokens(first, 9, 24) if "vdim" in options else key
    asked = {"need_weights": weights is not None, "average_attn_weights": weights == "mean"}
    kernels = compare(pair, tokens(first, 7), key, value, **asked, **MASKS[masks]())
    assert kernels["attention_backward"] == (weights is None)


@each_layout
@pytest.mark.parametrize("need_weights", [False, True])
def test_unbatched_and_empty_attention(make, batch_first, need_weights):
    pair = make(lambda source: source.MultiheadAttention(32, 4, batch_first=batch_first))
    x = torch.randn(9, 32)
    compare(pair, x, x, x, padding(9)[2], need_weights, torch.randn(4, 9, 9))
    x = tokens(batch_first, 9, batch=0).to(pair[1].in_proj_weight)
    assert pair[1](x, x, x, need_weights=need_weights)[0].shape == x.shape


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_with_no_key_and_causality_with_no_mask(need_weights):
    module, x = tk.nn.MultiheadAttention(32, 4), tokens(False, 5)
    nn.init.normal_(module.out_proj.bias)
    blocked = torch.ones(3, 5, dtype=torch.bool)
    assert_same(module(x, x, x, blocked, need_weights)[0], module.out_proj.bias.expand_as(x))
    hinted = module(x, x, x, need_weights=need_weights, is_causal=True)
    assert_same(hinted, module(x, x, x, None, need_weights, causal(5)))


def test_training_weights_are_those_after_dropout():
    module, x = tk.nn.MultiheadAttention(32, 4, dropout=0.5), tokens(False, 40)
    assert 0.45 < (module(x, x, x, average_attn_weights=False)[1] == 0).float().mean() < 0.55
    assert (module.eval()(x, x, x, average_attn_weights=False)[1] > 0).all()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("query", torch.zeros(5, 3, 31)),
        ("key", torch.zeros(5, 2, 32)),
        ("attn_mask", torch.zeros(3, 4, 5, 5)),
        ("attn_mask", torch.zeros(5, 5).long()),
        ("key_padding_mask", torch.zeros(5, 3).bool()),
    ],
)
def test_bad_attention_arguments(name, bad):
    good = dict.fromkeys(["query", "key", "value"], torch.zeros(5, 3, 32))
    with pytest.raises(ValueError, match=name):
        tk.nn.MultiheadAttention(32, 4)(**good | {name: bad})


@each_layout
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
        {"bias": False, "activation": nn.GELU("tanh")},
        {"activation": torch.tanh},
    ],
    ids=["default", "pre-norm", "no bias", "own activation"],
)
def test_transformer(make, batch_first, training, options):
    sizes = (32, 4, 2, 2, 48, 0.0)
    pair = make(
        lambda source: source.Transformer(*sizes, batch_first=batch_first, **options).train(
            training
        )
    )
    masks = {"src_key_padding_mask": padding(9), "memory_key_padding_mask": padding(9)}
    masks |= {"tgt_mask": causal(7), "memory_mask": torch.randn(7, 9)}
    kernels = compare(pair, tokens(batch_first, 9), tokens(batch_first, 7), **masks)
    assert (kernels["attention_backward"], kernels["add_norm_backward"]) == (6, 12)
    assert kernels["feed_forward_backward"] == (0 if options.get("activation") is torch.tanh else 4)


def test_base_sizes(make):
    pair = make(lambda source: source.Transformer(512, 8, 1, 1, dropout=0.0, activation="gelu"))
    compare(
        pair,
        tokens(False, 130, 512),
        tokens(False, 70, 512),
        src_mask=causal(130),
        tgt_mask=causal(70),
    )


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("name", ["dropout", "dropout1", "dropout2", "dropout3", "self_attn"])
def test_each_dropout_stays_where_it_was(make, name, norm_first):
    """A rate of 1 makes dropout exact."""
    pair = make(
        lambda source: source.TransformerDecoderLayer(32, 4, 48, 0.0, norm_first=norm_first)
    )
    for layer in pair:
        setattr(getattr(layer, name), "dropout" if name == "self_attn" else "p", 1.0)
    compare(pair, tokens(False, 7), tokens(False, 9))


def encoders(make, norm):
    def recipe(source):
        layer = source.TransformerEncoderLayer(32, 4, 48, batch_first=True)
        return source.TransformerEncoder(layer, 2, source.LayerNorm(32) if norm else None).eval()

    return make(recipe)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("side", "hooked"), [("right", False), ("right", True), ("left", False)])
def test_padding_is_skipped_where_torch_would_nest(make, device, norm, side, hooked):
    torch.backends.mha.set_fastpath_enabled(True)
    stock, ours = encoders(make, norm)
    x, mask = tokens(True, 9).to(device), padding(9).to(device)
    mask = mask if side == "right" else mask.flip(1)
    shapes = []
    if hooked:
        ours.layers[0].register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    with torch.no_grad():
        with tk.backend("native"), Kernels() as kernels:
            out = ours(x, src_key_padding_mask=mask)
        # The simulated card has no nested tensors.
        assert_same(out.cpu(), stock.cpu()(x.cpu(), src_key_padding_mask=mask.cpu()))
    assert kernels.calls["packed_attention_forward"] == (2 if side == "right" and not hooked else 0)
    assert shapes == [x.shape] * hooked


def test_our_layer_inside_torchs_encoder():
    torch.backends.mha.set_fastpath_enabled(True)
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2).eval()
    ours = nn.TransformerEncoder(
        tk.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2
    ).eval()
    ours.load_state_dict(stock.state_dict())
    x = tokens(True, 9)
    with torch.no_grad():
        assert_same(
            ours(x, src_key_padding_mask=padding(9)), stock(x, src_key_padding_mask=padding(9))
        )


@pytest.mark.parametrize("name", ["linear1", "norm2", "dropout1", "self_attn"])
def test_hooks_on_a_layers_children_count(make, name):
    pair = make(lambda source: source.TransformerEncoderLayer(32, 4, 48, 0.0))
    for layer in pair:
        getattr(layer, name).register_forward_pre_hook(
            lambda module, args: (args[0].flip(-1), *args[1:])
        )
    compare(pair, tokens(False, 7))


def test_a_subclass_that_overrides_a_block_keeps_it(make):
    def recipe(source):
        class Layer(source.TransformerEncoderLayer):
            def _ff_block(self, x):
                return super()._ff_block(x).flip(-1)

        return Layer(32, 4, 48, 0.0)

    assert compare(make(recipe), tokens(False, 7))["attention_backward"] == 1


def test_torchs_layers_have_no_blocks_but_those_that_are_checked():
    layers = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    methods = {name for cls in layers for name, x in vars(cls).items() if inspect.isfunction(x)}
    assert methods - {"__init__", "__setstate__", "forward"} == set(LAYER_BLOCKS)


def test_a_users_own_parts_keep_their_class():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4), 1)
    model = tk.nn.Transformer(32, 4, custom_encoder=encoder)
    assert type(encoder.layers[0]) is nn.TransformerEncoderLayer
    assert type(model.decoder.layers[0].multihead_attn) is tk.nn.MultiheadAttention
    assert "a tk.nn layer" in str(tk.explain(model))


def test_autocast_and_compile(make, device):
    pair = make(lambda source: source.TransformerEncoderLayer(32, 4, 48, 0.0, norm_first=True))
    x, mask = tokens(False, 9).to(device), padding(9).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(*(m(x, causal(9).to(device), mask) for m in pair), rtol=0.02, atol=0.02)
    torch.compiler.reset()
    compiled = torch.compile(pair[1], fullgraph=True, backend="aot_eager")
    assert_same(compiled(x, None, mask), pair[0](x, None, mask))


@pytest.mark.parametrize("gated", [False, True])
def test_feed_forward(gated):
    module, x = tk.nn.FeedForward(32, 48, activation="silu", gated=gated), tokens(True, 7)
    hidden = F.silu(module.gate(x)) * module.linear1(x) if gated else F.silu(module.linear1(x))
    with Kernels() as kernels:
        assert_same(module(x), module.linear2(hidden))
        module.linear2.register_forward_hook(lambda module, args, out: -out)
        assert_same(module(x), module.linear2(hidden))
    assert kernels.calls == {"feed_forward_forward": 1, "linear_forward": 2 + gated}


def test_the_samples_that_ship_with_torch():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.nn.torch_samples"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    modules, ops = map(int, done.stdout.split())
    assert modules > 500 and ops > 30


def test_a_users_own_attention_gets_torchs_float_masks(make):
    class Biased(nn.MultiheadAttention):
        def forward(self, *args, attn_mask, **kwargs):
            return super().forward(
                *args, attn_mask=attn_mask + attn_mask.new_ones(7).cumsum(0), **kwargs
            )

    pair = make(lambda source: source.TransformerEncoderLayer(32, 4, 48, 0.0))
    for layer in pair:
        layer.self_attn.__class__ = Biased
    compare(pair, tokens(False, 7), causal(7).bool())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_gets_stock_classes_and_leaves_ours(make, device):
    stock, ours = encoders(make, norm=True)
    classes, x = [type(module) for module in ours.modules()], tokens(True, 7).to(device)
    assert_same(torch.jit.script(ours)(x), stock(x))
    assert [type(module) for module in ours.modules()] == classes


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("whole_layer", [False, True])
def test_a_float_mask_is_added_in_inference_as_in_training(make, device, whole_layer, need_weights):
    stock, ours = make(
        lambda source: source.TransformerEncoderLayer(16, 2, 24, 0, batch_first=True)
    )
    x, mask = torch.randn(3, 5, 16, device=device), torch.randn(5, 5, device=device)

    def run(layer):
        if whole_layer:
            return layer(x, mask)
        return layer.self_attn(x, x, x, attn_mask=mask, need_weights=need_weights)

    expected = run(stock.train())
    torch.backends.mha.set_fastpath_enabled(True)  # which would read the mask as booleans
    assert_same(run(ours.train()), expected)
    with torch.no_grad():
        assert_same(run(ours.eval()), expected)


def test_asking_for_weights_keeps_causality(make, device):
    _, ours = make(lambda source: source.MultiheadAttention(16, 2, batch_first=True))
    x, masks = torch.randn(1, 6, 16, device=device), {"attn_mask": causal(6).to(device)}
    out, weights = ours(x, x, x, **masks, is_causal=True)
    assert_same(out, ours(x, x, x, **masks, is_causal=True, need_weights=False)[0])
    assert torch.equal(weights, weights.tril())


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ["self_attn", "linear1", "norm1"])
def test_hooks_in_a_packing_encoder_fire_once_in_inference(order, name):
    torch.backends.mha.set_fastpath_enabled(True)
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    stock = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    ours = nn.TransformerEncoder(layer, 1).eval()
    x, mask, shapes = tokens(True, 9), padding(9), []

    def after(module, args, out):
        shapes.append(args[0].shape)
        return (out[0].roll(1, -2), None) if isinstance(out, tuple) else out.roll(1, -2)

    for model in (stock, ours if order == "before" else tk.accelerate(ours)):
        getattr(model.layers[0], name).register_forward_hook(after)
    ours = tk.accelerate(ours) if order == "before" else ours
    with torch.no_grad():
        assert_same(*(model(x, src_key_padding_mask=mask)[~mask] for model in (ours, stock)))
    assert shapes == [x.shape] * 2


def test_dropout_follows_the_mode_that_the_swap_found(device):
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.5, device=device).eval()
    x = tokens(False, 7).to(device)
    assert not any(module.training for module in tk.accelerate(layer).modules())
    assert torch.equal(layer(x), layer(x))
    assert not torch.equal(layer.train()(x), layer(x))


@pytest.mark.parametrize(
    "activation", [nn.GELU(), nn.GELU("tanh"), F.relu, F.silu, lambda x: x * x.sigmoid() ** 2]
)
def test_each_activation_keeps_its_formula(make, device, activation):
    pair = make(lambda source: source.TransformerEncoderLayer(64, 1, 64, 0.0, activation))
    for layer in pair:
        layer.norm1 = layer.norm2 = nn.Identity()
        for name, parameter in layer.named_parameters():
            (nn.init.eye_ if name.endswith(("1.weight", "2.weight")) else nn.init.zeros_)(parameter)
    x = torch.linspace(-4, 4, 640, device=device).view(10, 1, 64)
    with tk.backend("native"):
        assert_same(pair[1](x), x + activation(x), rtol=0, atol=2e-6)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_wide_norm_of_a_narrow_input_keeps_torchs_dtypes(make, device, name, autocast):
    if device == "cuda" and not autocast:
        pytest.skip("torch refuses it on a GPU")
    stock, ours = make(lambda source: getattr(source, name)(256))
    x = torch.randn(8, 256, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, enabled=autocast), tk.backend("native"):
        out, expected = ours(x), stock(x)
    out.sum().backward()
    assert out.dtype == expected.dtype and ours.weight.grad.dtype == torch.float32
    assert (out != expected).float().mean() < 0.01 or torch.allclose(out, expected, atol=1e-5)
