"""Which kernels a GPU's calls reach, and what cuBLAS refuses."""

import contextlib

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.bench.families import inputs_for
from transformer_kernels.functional import products

from ..support.accuracy import assert_accurate
from ..support.models import assert_same
from ..swap.test_families import family_pair
from ..swap.test_training import step
from . import journal

SLOW = pytest.mark.slow


def journal_of(call):
    for _ in range(2):  # transformers adds its hooks on a first call
        call()
    with journal.recording() as entries:
        call()
    return entries


def attention_ops(entries):
    return {name for name in entries.names("op") if "attention" in name}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama", {}),
        ("BERT", {}),
        ("Mistral", {"sliding_window": 4096}),
        pytest.param("BART", {}, marks=SLOW),
        pytest.param("ModernBERT", {"local_attention": 512}, marks=SLOW),
    ],
    ids=str,
)
def test_a_mask_of_ones_leaves_attention_to_the_vendor_as_in_stock(name, settings):
    stock, fast = (x.bfloat16() for x in family_pair(name, "cuda", **settings))
    padded = inputs_for(stock, 2, 200)
    full = padded | {key: torch.ones_like(x) for key, x in padded.items() if "mask" in key}
    theirs, ours = (journal_of(lambda x=x: x(**full).loss.backward()) for x in (stock, fast))
    assert attention_ops(ours) == attention_ops(theirs) != set()
    assert len(ours.names("sync")) <= len(theirs.names("sync"))
    kept = attention_ops(journal_of(lambda: fast(**padded)))
    assert any(op.startswith("transformer_kernels") for op in kept)


@pytest.mark.parametrize("window", [12, 13, 14])
def test_a_window_is_dropped_only_if_it_hides_no_key(window):
    stock, fast = family_pair("Mistral", "cuda", sliding_window=window)
    ids = torch.randint(3, 50, (2, 14), device="cuda")
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    assert_same(step(fast, inputs), step(stock, inputs), atol=1e-4)


@pytest.mark.parametrize("held", [False, True])
def test_cublas_gives_a_float32_gradient_and_adds_in_place(held):
    x, weight = torch.randn(2, 8, 8, device="cuda").bfloat16()
    start = torch.randn(8, 8, device="cuda") if held else None
    expected = x.float() @ weight.float().T + (start if held else 0)
    out = products.on_torch(x, weight, start, torch.float32)
    torch.testing.assert_close(out, expected)
    assert out is start or not held


@contextlib.contextmanager
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def gradient(model, inputs, dtype):
    """Of all the parameters that train, end to end."""
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = model(**inputs).loss
    weights = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([x.flatten() for x in grads])


def check_gradient(stock, fast, inputs, dtype):
    ours, theirs = (gradient(model, inputs, dtype) for model in (fast, stock))
    assert_accurate(ours, theirs, gradient(stock, inputs, None))


@pytest.mark.parametrize(("name", "options"), [("BERT", {}), ("Llama", {"fused_loss": True})])
def test_training_with_fp16_accumulation(name, options):
    """It is turned on after a first step, whose programs must not outlive it."""
    stock, fast = family_pair(name, "cuda", options=options)
    inputs = inputs_for(stock, 4, 32)
    check_gradient(stock, fast, inputs, torch.float16)
    with fp16_accumulation():
        check_gradient(stock, fast, inputs, torch.float16)


def test_the_fused_loss_says_why_it_cannot_run_with_fp16_accumulation():
    x, target = torch.randn(8, 8, device="cuda").half(), torch.arange(8, device="cuda")
    with fp16_accumulation(), tk.backend("native"):
        assert tk.functional.linear_cross_entropy(x, x, target).isfinite()
        with pytest.raises(RuntimeError, match="allow_fp16_accumulation"):
            tk.functional.linear_cross_entropy(x.requires_grad_(), x, target)


@SLOW
@pytest.mark.card(sm=75)
@pytest.mark.filterwarnings("ignore:transformer_kernels")
@pytest.mark.parametrize("name", ["T5", "BERT", "Llama"])
def test_training_in_bfloat16_before_sm_80(name):
    stock, fast = family_pair(name, "cuda")
    check_gradient(stock, fast, inputs_for(stock, 4, 32), torch.bfloat16)
