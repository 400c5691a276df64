import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import capture, cross_entropy
from transformer_kernels.check import baselines

from ..support.accuracy import check_op
from ..support.layouts import each_layout

pytestmark = pytest.mark.family("cross_entropy")
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def head(dtype, tokens=(3, 7), width=24, vocabulary=101):
    tensors = {"input": torch.randn(*tokens, width), "bias": torch.randn(vocabulary)}
    tensors["weight"] = torch.randn(vocabulary, width) * width**-0.5
    target = torch.randint(vocabulary, tokens).masked_fill(torch.rand(tokens) < 0.3, -100)
    return {name: x.to(dtype) for name, x in tensors.items()} | {"target": target}


def check(backend, tensors, **options):
    return check_op(backend, "linear_cross_entropy", **tensors, **options)


def on(device, tensors):
    return {k: x.to(device).requires_grad_(x.is_floating_point()) for k, x in tensors.items()}


@pytest.fixture
def rows_per_chunk(monkeypatch):
    def choose(rows):
        monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", {"cpu": 0, "cuda": 0})
        monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", rows)

    return choose


@each_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_reductions_and_smoothing(backend, dtype, rows_per_chunk, reduction, smoothing):
    rows_per_chunk(6)
    check(backend, head(dtype), reduction=reduction, label_smoothing=smoothing)


# A cap of 30 is Gemma 2's, which keeps tanh near zero. One of 0.5 saturates it.
@pytest.mark.parametrize(("scale", "cap"), [(0.0625, None), (8.0, None), (1.0, 30.0), (2.0, 0.5)])
def test_a_logit_scale_and_a_softcap(backend, dtype, scale, cap):
    check(backend, head(dtype), logit_scale=scale, softcap=cap, label_smoothing=0.1)


def test_a_softcap_over_whole_blocks(backend):
    check(backend, head(torch.float32, (3,), 8, 9001), softcap=2.0, reduction="none")


@pytest.mark.parametrize("name", ["logit_scale", "softcap"])
@pytest.mark.parametrize("value", [0, -1.0, torch.inf, torch.nan, "30"])
def test_a_bad_scale_or_cap_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        tk.functional.linear_cross_entropy(**head(torch.float32), **{name: value})


# 8192 is one whole block of the GPU's kernel, and 20,011 is two and an odd tail.
@pytest.mark.parametrize("vocabulary", [2, 8192, 20011])
def test_any_vocabulary(backend, dtype, vocabulary):
    check(backend, head(dtype, (9,), 8, vocabulary) | {"bias": None}, reduction="none")


@pytest.mark.parametrize("frozen", [["input"], ["weight"], ["input", "weight", "bias"]], ids=str)
def test_frozen_operands(backend, frozen):
    check(backend, head(torch.float32), frozen=frozen)


@each_layout
def test_any_strides(backend, layout):
    tensors = {name: layout(x) for name, x in head(torch.float32).items()}
    check(backend, tensors, reduction="none", upstream=layout)


def test_ignore_index_inside_the_vocabulary(backend):
    tensors = head(torch.float32, vocabulary=3)
    check(backend, tensors | {"target": tensors["target"].clamp(min=0)}, ignore_index=1)


def test_large_logits_and_forbidden_labels(backend):
    tensors = head(torch.float32)
    tensors["bias"] = torch.cat([tensors["bias"][:90] + 200, torch.full((11,), -torch.inf)])
    check(backend, tensors | {"target": tensors["target"].clamp(max=89)})


def test_error_does_not_grow_with_the_count_of_chunks(backend, rows_per_chunk):
    tensors = head(torch.bfloat16, (256 if backend.emulated else 2048,), 32, 128)
    rows_per_chunk(8)
    check(backend, tensors)


@each_reduction
@pytest.mark.parametrize("captured", [False, True], ids=["dropped", "masked"])
def test_a_whole_chunk_is_ignored(backend, monkeypatch, rows_per_chunk, reduction, captured):
    """In a captured graph the ignored rows stay. The first chunk starts the sums."""
    monkeypatch.setattr(capture, "is_under_way", lambda: captured)
    rows_per_chunk(4)
    target = torch.tensor([-100] * 4 + [3, -100, 0, 100] + [-100] * 4)
    check(backend, head(torch.float32, (12,)) | {"target": target}, reduction=reduction)


def test_micro_batches_add_up_to_the_batch(backend):
    target = torch.tensor([[5, 0, 9], [-100, 2, 100], [-100, -100, 7], [-100] * 3])
    tensors = on(backend.device, head(torch.float32, (4, 3)) | {"target": target})
    leaves = [tensors[name] for name in ("input", "weight", "bias")]
    sums = [
        tk.functional.linear_cross_entropy(
            **tensors | {name: tensors[name][part] for name in ("input", "target")}, reduction="sum"
        )
        for part in (slice(0, 2), slice(2, 4))
    ]
    losses = sum(sums) / (target != -100).sum().item(), baselines.linear_cross_entropy(**tensors)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, leaves)] for x in losses))


def test_ignored_rows_are_dropped_before_the_product(backend):
    tensors = on(backend.device, head(torch.float32))
    poison = torch.where(tensors["target"] == -100, torch.nan, 0)[..., None]
    loss = tk.functional.linear_cross_entropy(**tensors | {"input": tensors["input"] + poison})
    loss.backward()
    assert tensors["weight"].grad.isfinite().all()
    torch.testing.assert_close(loss, baselines.linear_cross_entropy(**tensors))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_survive_until_the_loss_scale_arrives(backend, reduction):
    tensors = head(torch.float16, (40,), 8, 30000)
    check(backend, tensors, reduction=reduction, upstream=lambda grad: grad * 1024)


@each_reduction
@pytest.mark.parametrize("tokens", [(8,), (0,)], ids=["all ignored", "no tokens"])
def test_nothing_to_predict(device, reduction, tokens):
    tensors = on(device, head(torch.float32, tokens) | {"target": torch.full(tokens, -100)})
    with tk.backend("native"):
        loss = tk.functional.linear_cross_entropy(**tensors, reduction=reduction)
    expected = baselines.linear_cross_entropy(**tensors, reduction=reduction)
    torch.testing.assert_close(loss, expected, equal_nan=True)
    loss.sum().backward()
    assert not any(tensors[name].grad.any() for name in ("input", "weight", "bias"))


@pytest.mark.parametrize("label", [101, -1])
@pytest.mark.parametrize("mode", ["native", "reference"])
def test_a_label_outside_the_vocabulary(device, mode, label):
    tensors = on(device, head(torch.float32))
    tensors["target"][1, 2] = label
    with tk.backend(mode), pytest.raises(ValueError, match=f"target holds the label {label},"):
        tk.functional.linear_cross_entropy(**tensors)


@pytest.mark.parametrize("names", [("input", "weight"), ("input", "weight", "bias")], ids=str)
def test_autocast_with_float32_weights(device, names):
    tensors = on(device, head(torch.float32))
    tensors = {name: tensors[name] for name in (*names, "target")}
    leaves = [tensors[name] for name in names]
    with torch.autocast(device, torch.bfloat16), tk.backend("native"):
        losses = [f.linear_cross_entropy(**tensors) for f in (tk.functional, baselines)]
    ours, theirs = ([loss, *torch.autograd.grad(loss, leaves)] for loss in losses)
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=1e-3)
