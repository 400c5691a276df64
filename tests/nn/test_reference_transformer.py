import copy
import math

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.reference import Transformer, TransformerConfig
from transformer_kernels.reference.transformer import sinusoidal_positions

from ..support.models import Kernels, assert_same

SMALL = {"vocabulary": 30, "width": 32, "heads": 4, "hidden": 48}
SOURCE = torch.tensor([[5, 6, 7, 8, 9], [9, 3, 0, 0, 0]])
TARGET = torch.tensor([[1, 4, 5, 6, 2, 0], [1, 7, 8, 9, 11, 2]])


def small(encoder_layers=2, decoder_layers=2, ops=None, **options):
    layers = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    return Transformer(TransformerConfig(**SMALL, **layers, **options), ops)


def test_the_defaults_are_the_papers_base_model():
    with torch.device("meta"):
        model = Transformer(TransformerConfig(37000))
        layers = nn.Transformer()
    final_norms = 2 * 2 * 512  # which torch adds and the paper does not
    count = sum(x.numel() for x in layers.parameters()) - final_norms + 37000 * 512
    assert sum(x.numel() for x in model.parameters()) == count


def test_positions_follow_the_papers_formula():
    table = sinusoidal_positions(torch.arange(9), 16)
    angle = 7 / 10_000 ** (2 * 3 / 16)
    assert_same(table[7, 6:8], torch.tensor([math.sin(angle), math.cos(angle)]))


def as_torch_layer(layer):
    """A post-norm layer's weights, in torch's own class."""
    decodes = hasattr(layer, "cross_attention")
    cls = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
    theirs = cls(32, 4, 48, 0.0, batch_first=True)
    for name, ours in (("self_attn", "attention"), ("multihead_attn", "cross_attention"))[
        : 1 + decodes
    ]:
        source, target = getattr(layer, ours), getattr(theirs, name)
        parts = (source.query, source.key, source.value)
        target.in_proj_weight.data = torch.cat([x.weight for x in parts])
        target.in_proj_bias.data = torch.cat([x.bias for x in parts])
        target.out_proj = source.out
    theirs.linear1, theirs.linear2 = layer.feed_forward.up, layer.feed_forward.down
    return theirs


def test_it_computes_what_torchs_layers_do():
    model = small().eval()
    x, y = (
        model.embedding(t) * 32**0.5 + sinusoidal_positions(torch.arange(t.shape[1]), 32)
        for t in (SOURCE, TARGET)
    )
    for layer in model.encoder.layers:
        x = as_torch_layer(layer)(x, src_key_padding_mask=SOURCE == 0)
    for layer in model.decoder.layers:
        y = as_torch_layer(layer)(
            y, x, torch.ones(6, 6).triu(1).bool(), None, TARGET == 0, SOURCE == 0
        )
    assert_same(model(SOURCE, TARGET)[TARGET != 0], (y @ model.embedding.weight.T)[TARGET != 0])


def test_pre_norm_normalises_each_sublayers_input():
    model = small(1, 0, pre_norm=True).eval()
    stream, real = model._embed(SOURCE)
    (layer,), x = model.encoder.layers, model.encoder.first_norm(stream)
    stream = stream + layer.attention(x, x, real)
    stream = stream + layer.feed_forward(layer.after_attention.norm(stream))
    assert_same(model.hidden_states(SOURCE), layer.after_feed_forward.norm(stream))


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("layers", [(2, 2), (2, 0), (0, 2)], ids=["both", "encoder", "decoder"])
def test_the_fused_model_matches_in_outputs_and_gradients_with_dropout_on(device, layers, pre_norm):
    plain, fused = (
        small(*layers, ops, pre_norm=pre_norm).to(device) for ops in (None, tk.functional)
    )
    fused.load_state_dict(plain.state_dict())
    source, target = (
        x.to(device) if n else None for x, n in zip((SOURCE, TARGET), layers, strict=True)
    )
    results = []
    with tk.backend("native"), Kernels() as kernels:
        for model in (copy.deepcopy(fused), plain):
            torch.manual_seed(1)
            logits = model(source, target)
            loss = logits.square().mean() if target is None else model.loss(source, target, 0.1)
            results.append([logits, loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_same(*results)
    assert kernels.calls["feed_forward_backward"] == sum(layers)


def test_greedy_decoding_takes_the_likeliest_token_and_pads_after_the_end():
    model = small().eval()
    nn.init.normal_(model.decoder.layers[1].after_feed_forward.norm.weight)
    free = model.greedy_decode(SOURCE, TARGET[:, :1], end_id=-1, max_new_tokens=5)
    assert torch.equal(model(SOURCE, free[:, :-1]).argmax(-1), free[:, 1:])
    ended = model.greedy_decode(SOURCE, TARGET[:, :1], int(free[0, 1]), 5)
    assert ended[0, 1] == free[0, 1] and not ended[0, 2:].any()


def test_left_padding_changes_nothing():
    model, prompt = small(0, 2).eval(), torch.tensor([[4, 5, 6]])
    assert_same(model(None, nn.functional.pad(prompt, (3, 0)))[:, 3:], model(None, prompt))


def test_missing_and_unwanted_inputs():
    with pytest.raises(ValueError, match="target must be given"):
        small()(SOURCE)
    with pytest.raises(ValueError, match="source must be given"):
        small(0, 2)(SOURCE, TARGET)
