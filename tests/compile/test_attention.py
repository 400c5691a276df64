"""Attention as people spell it: fused where that is exact, and left with a reason elsewhere."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_kernels as tk

from ..support.compiling import WITH_INDUCTOR, WITHOUT_INDUCTOR
from .comparing import Function, compare, results, vector

BATCH, HEADS, QUERIES, KEYS, DIM = 2, 3, 19, 23, 8
INF, LOWEST = math.inf, torch.finfo(torch.float32).min
INDUCTOR = pytest.param(WITH_INDUCTOR, id="inductor", marks=pytest.mark.slow)
EACH_WAY = pytest.mark.parametrize("how", [pytest.param(WITHOUT_INDUCTOR, id="alone"), INDUCTOR])


def operands(blind_row=False, device="cpu"):
    """Query, key, value, and which keys each query of a sequence sees."""
    heads = [torch.randn(BATCH, HEADS, n, DIM, device=device) for n in (QUERIES, KEYS, KEYS)]
    seen = torch.rand(BATCH, 1, QUERIES, KEYS, device=device) < 0.6
    seen[..., 0] = True
    seen[1, :, 4] = not blind_row
    return *(x.requires_grad_() for x in heads), seen


def added(seen, low):
    return torch.where(seen, 0.0, low)


def with_scores(edit):
    def attend(m, q, k, v, seen):
        return edit(m, q @ k.transpose(-1, -2), seen).softmax(-1) @ v

    return Function(attend, bias=vector(HEADS, QUERIES, KEYS), gain=vector(HEADS, 1, 1))


def fill_in_place(m, s, seen):
    s /= 3
    s.masked_fill_(~seen, -INF)
    s += m.bias
    return s


def take_off_the_maximum(m, s, seen):
    s = s.masked_fill(~seen, LOWEST)
    return s - s.amax(dim=-1, keepdim=True).detach()


EDITS = {
    "nothing": lambda m, s, seen: s,
    "scale on the left": lambda m, s, seen: 0.3 * s,
    "negative scale": lambda m, s, seen: s * -0.3,
    "scale as a constant tensor": lambda m, s, seen: s / torch.sqrt(torch.tensor(8.0)),
    "scale from NumPy": lambda m, s, seen: s * (1 / np.sqrt(DIM)),
    "learned scale for each head": lambda m, s, seen: s * m.gain.exp(),
    "learned temperature": lambda m, s, seen: s / m.gain,
    "fill with -inf": lambda m, s, seen: s.masked_fill(seen == 0, -INF),
    "fill with -1e9": lambda m, s, seen: s.masked_fill(~seen, -1e9),
    "fill with -1e4": lambda m, s, seen: s.masked_fill(mask=~seen, value=-1e4),
    "fill and then scale": lambda m, s, seen: s.masked_fill(~seen, -1e20) / 8,
    "two fills": lambda m, s, seen: s.masked_fill(~seen, -1e4).masked_fill(~seen[:, :, 1:2], -1e9),
    "where": lambda m, s, seen: torch.where(seen, s, torch.full([], LOWEST)),
    "where the other way": lambda m, s, seen: torch.where(~seen, torch.full_like(s, -INF), s),
    "where as a method": lambda m, s, seen: s.where(seen, -INF),
    "added -inf": lambda m, s, seen: s + added(seen, -INF),
    "added lowest": lambda m, s, seen: added(seen, LOWEST) + s,
    "subtracted": lambda m, s, seen: s - 1e9 * (1 - seen.float()),
    "bias and then scale": lambda m, s, seen: (s + m.bias) * 0.5,
    "bias and -inf": lambda m, s, seen: (s + m.bias).masked_fill(~seen, -INF),
    "bias and a finite fill": lambda m, s, seen: (s + m.bias).masked_fill(~seen, -1e9),
    "softcap": lambda m, s, seen: torch.tanh(s / 5) * 5 + added(seen, -INF),
    "in place": fill_in_place,
    "maximum taken off": take_off_the_maximum,
}


@pytest.mark.parametrize("name", EDITS)
def test_a_spelling_of_the_scores_is_fused(name):
    found = compare(with_scores(EDITS[name]), *operands())
    assert found.kernels["attention_forward"] == found.kernels["attention_backward"] == 1


@pytest.mark.parametrize("name", EDITS)
def test_a_row_that_sees_no_key_gives_what_the_code_gives(name):
    model, inputs = with_scores(EDITS[name]), operands(blind_row=True)
    # With a NaN among the outputs, every gradient that it reaches is lost in either case.
    is_finite = bool(model(*inputs).isfinite().all())
    assert compare(model, *inputs, learns=is_finite).kernels["attention_forward"] == 1


@pytest.mark.parametrize("mode", ["auto", "native"])
@pytest.mark.parametrize("name", ["fill with -inf", "added -inf", "fill with -1e9"])
@pytest.mark.parametrize("how", [INDUCTOR])
def test_such_a_row_under_inductor(name, mode, how):
    model, inputs = with_scores(EDITS[name]), operands(blind_row=True)
    compare(model, *inputs, learns="inf" not in name, mode=mode, how=how)


def einsum(m, q, k, v, seen):
    weights = torch.einsum("b h i d, b h j d -> b h i j", q, k).masked_fill(~seen, -INF).softmax(-1)
    return torch.einsum("...ij,...jd->...id", weights, v)


def einsum_of_tokens(m, q, k, v, seen):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    weights = F.softmax(torch.einsum("nqhd,nkhd->nhqk", q, k), dim=3)
    return torch.einsum("nhqk,nkhd->nqhd", weights, v).reshape(BATCH, QUERIES, -1)


def merged_heads(m, q, k, v, seen):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    scores = scores.view(len(q), -1, *scores.shape[1:]).masked_fill(~seen, -INF) + m.bias
    return torch.bmm(scores.view(-1, *scores.shape[2:]).softmax(-1), v.flatten(0, 1))


def baddbmm(m, q, k, v, seen):
    start = m.bias.repeat(BATCH, 1, 1)
    scores = torch.baddbmm(start, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.3)
    return scores.softmax(-1) @ v.flatten(0, 1)


def windows(m, q, k, v, seen):
    """As in Swin: the batch holds each image's windows, and each window has a mask of its own."""
    q, k, v = (torch.cat([x, 2 * x, -x]) for x in (q, k, v))
    scores = ((q * 0.3) @ k.mT + m.bias).view(3, BATCH, HEADS, QUERIES, KEYS)
    scores = scores + added(seen, -100.0).unsqueeze(0)
    return scores.view(-1, HEADS, QUERIES, KEYS).softmax(-1) @ v


def later_view(m, q, k, v, seen):
    """The kernel's result has its heads side by side, and torch's is contiguous."""
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT).softmax(-1) @ v).view(-1, DIM)


def edits_its_result(m, q, k, v, seen):
    out = (q @ k.mT).softmax(-1) @ v
    out[:, 0] = 0
    return out


FORMS = {
    **{x.__name__: x for x in (einsum, einsum_of_tokens, merged_heads, baddbmm, windows)},
    **{x.__name__: x for x in (later_view, edits_its_result)},
    "einsum with shared keys": lambda m, q, k, v, _: torch.einsum(
        "bhij,bjd->bhid", torch.einsum("bhid,bjd->bhij", q, k[:, 0]).softmax(axis=-1), v[:, 0]
    ),
    "einsum with features first": lambda m, q, k, v, _: torch.einsum(
        "bts,bcs->bct", (q[0] @ k[0].mT).softmax(-1), v[0].mT
    ),
    "weights on the right": lambda m, q, k, v, _: v.mT @ (q @ k.mT).softmax(-1).transpose(2, 3),
    "one head": lambda m, q, k, v, _: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    "shared keys": lambda m, q, k, v, _: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "narrow values": lambda m, q, k, v, _: (q @ k.mT).softmax(-1) @ v[..., :5],
    "wide softmax": lambda m, q, k, v, _: (q @ k.mT).softmax(-1, torch.float64).float() @ v,
    "SDPA": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen, scale=0.2),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_of_the_products_is_fused(name):
    found = compare(Function(FORMS[name], bias=vector(HEADS, QUERIES, KEYS)), *operands())
    assert found.kernels["attention_backward"] == 1, found.left


def through_a_view(m, q, k, v, seen):
    scores = q @ k.mT
    scores[:, 0].masked_fill_(~seen[:, 0], -INF)
    return scores.softmax(-1) @ v


def returns_its_weights(m, q, k, v, seen):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def chooses_a_kernel(m, q, k, v, seen):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


def two_masks(m, s, seen):
    return s.masked_fill(~seen, -1e4) + added(seen[:, :, :1], -1e4)


def rounded_to(dtype):
    return Function(lambda m, q, k, v, _: (q @ k.mT).softmax(-1).to(dtype).float() @ v)


LEFT = {
    "edit in place": Function(through_a_view),
    "kept, returned": Function(returns_its_weights),
    "sdpa_kernel": Function(chooses_a_kernel),
    "some weight": with_scores(lambda m, s, seen: s.masked_fill(~seen, -5.0)),
    "fill with -inf": with_scores(two_masks),
    "key by key": with_scores(lambda m, s, seen: s * seen),
    "after a mask": with_scores(lambda m, s, seen: (s + m.bias).tanh()),
    "go through relu": with_scores(lambda m, s, seen: s.relu()),
    "the last axis": Function(lambda m, q, k, v, _: (q @ k.mT).softmax(-2) @ v),
    "goes into mul": Function(lambda m, q, k, v, _: ((q @ k.mT).softmax(-1) * 2) @ v),
    "in more than one way": Function(lambda m, q, k, v, _: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v),
    "float8": rounded_to(torch.float8_e4m3fn),
    "bfloat16": rounded_to(torch.bfloat16),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_no_kernel_computes_is_left_with_its_reason(reason):
    found = compare(LEFT[reason], *operands())
    assert not found.kernels["attention_forward"] and reason in found.left


def test_a_fill_that_overflows_its_cast_is_minus_infinity():
    model = with_scores(lambda m, s, seen: s.where(seen, torch.tensor(-1e9).half())).half()
    *heads, seen = operands(blind_row=True)
    compare(model, *(x.half() for x in heads), seen, learns=False, tolerance=1e-2)


def test_a_nan_that_the_code_replaces_reaches_no_query_or_key():
    def attend(m, q, k, v, seen):
        return ((q @ k.mT).masked_fill(~seen, -INF).softmax(-1) @ v.detach()).nan_to_num()

    assert compare(Function(attend), *operands(blind_row=True)).kernels["attention_backward"] == 1


def test_scores_in_float32_with_values_in_bfloat16():
    def attend(m, q, k, v, _):
        return (q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v

    *heads, seen = operands()
    inputs = (*(x.detach().bfloat16().requires_grad_() for x in heads), seen)
    assert compare(Function(attend), *inputs, tolerance=1e-2).kernels["attention_backward"] == 1


@EACH_WAY
@pytest.mark.parametrize("name", ["float", "bool", "SDPA"])
def test_a_mask_may_be_edited_before_the_backward_pass(name, how):
    def attend(q, k, v, mask):
        if name == "SDPA":
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores = q @ k.mT
        scores = scores + mask if name == "float" else scores.masked_fill(~mask, -INF)
        return scores.softmax(-1) @ v

    def gradients(run):
        mask = added(seen, -1e9) if name == "float" else seen.clone()
        out = run(*heads, mask)
        mask[..., 1:9] = -1e9 if name == "float" else False
        return torch.autograd.grad(out.square().sum(), heads)

    *heads, seen = operands()
    with tk.backend("native"):
        ours = gradients(torch.compile(attend, **how))
    torch.testing.assert_close(ours, gradients(attend), rtol=1e-4, atol=1e-4)


def test_dropout_on_the_weights_keeps_its_rate():
    def attend(m, q, k):
        return m.dropout((q @ k.mT).softmax(-1)) @ torch.eye(64)

    model, (q, k) = Function(attend, dropout=nn.Dropout(0.25)), torch.randn(2, 8, 64, 64) / 4
    model.compile(**WITHOUT_INDUCTOR)
    weights, whole = model(q, k), (q @ k.mT).softmax(-1)
    assert "attention" in tk.explain(model).verdict
    assert abs((weights == 0).float().mean() - 0.25) < 0.01
    torch.testing.assert_close(weights[weights > 0], whole[weights > 0] / 0.75)


@EACH_WAY
def test_no_scores_are_saved_for_the_backward_pass(how):
    model, sizes = with_scores(EDITS["fill with -inf"]), []
    model.compile(**how)
    heads = torch.randn(3, 1, 4, 256, DIM, requires_grad=True)
    inputs = (*heads, torch.ones(256, 256).tril().bool())
    results(model, inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        model(*inputs)
    assert sizes and max(sizes) <= 256 * 256  # the mask, where the scores take 16 times that


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "both", "causal"])
@pytest.mark.parametrize("kind", ["layer", "weights unused", "cross"])
def test_torchs_own_modules(kind, masks, learns):
    def call(m, x, memory, padding, later):
        padding, later = (padding if masks in ("padding", "both") else None,
                          later if masks in ("both", "causal") else None)  # fmt: skip
        if kind == "layer":
            return m.layer(x, later, padding, is_causal=masks == "causal")
        keys = memory if kind == "cross" else x
        return m.layer.self_attn(x, keys, keys, padding, kind != "cross", later)[0].contiguous()

    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True, norm_first=learns)
    model, (x, memory) = Function(call, layer=layer).train(learns), torch.randn(2, 3, 9, 32)
    padding = torch.arange(9) >= torch.tensor([9, 4, 1])[:, None]
    found = compare(model, x, memory, padding, torch.ones(9, 9).triu(1).bool(), learns=learns)
    assert found.kernels["attention_forward"] == 1, found.left
    assert found.kernels["feed_forward_forward"] == (kind == "layer")
