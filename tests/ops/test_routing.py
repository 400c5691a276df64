"""Which route a call takes, and that all routes give one answer."""

import functools
import threading

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import extension, ops
from transformer_kernels.check import baselines
from transformer_kernels.functional import routing, sdpa

from ..support.accuracy import place
from ..support.backends import BACKENDS
from ..support.models import Kernels
from .test_attention import heads, lengths_mask
from .test_packed_attention import packed


def kernels_of(function):
    with Kernels() as kernels:
        function()
    return list(kernels.calls)


def test_modes_nest_and_end():
    norm = functools.partial(tk.functional.rms_norm, torch.randn(4, 8), (8,))
    with tk.backend("reference"):
        with tk.backend("native"):
            assert kernels_of(norm) == ["add_norm_forward"]
        assert kernels_of(norm) == []
    assert kernels_of(norm) == ["add_norm_forward"]
    with pytest.raises(ValueError, match="mode"), tk.backend("fast"):
        pass


def test_blocks_in_two_threads_may_end_in_any_order():
    first = tk.backend("reference")
    thread = threading.Thread(target=first.__enter__)
    thread.start()
    thread.join()
    with tk.backend("reference"):
        first.__exit__(None, None, None)
    assert kernels_of(lambda: tk.functional.rms_norm(torch.randn(4, 8), (8,)))


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.ones(1, 1, 8, 8).double(), "not torch.float64"),
        (torch.ones(1, 1, 8, 8, device="meta"), "not on meta"),
        (torch.ones(1, 1, 8, 257), "head sizes 1 to 256"),
    ],
    ids=["dtype", "device", "head size"],
)
def test_native_says_why_it_cannot_run_and_auto_still_does(x, reason):
    assert tk.functional.attention(x, x, x).shape == x.shape
    with tk.backend("native"), pytest.raises(RuntimeError, match=reason):
        tk.functional.attention(x, x, x)


OPTIONS = [
    {},
    {"is_causal": True},
    {"is_causal": True, "align": "bottom_right"},
    {"alibi_slopes": torch.rand(2, 2).double(), "align": "bottom_right"},
    {"sinks": torch.randn(2).double(), "is_causal": True},
    {"window": (2, 1), "key_mask": lengths_mask([9, 3], 9)},
    {"bias": torch.randn(2, 6, 9).double(), "attn_mask": torch.rand(6, 9) < 0.5, "scale": 0.4},
]


@pytest.mark.parametrize("mode", ["auto", "reference"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))
def test_attention_without_a_kernel(mode, options):
    tensors = heads(torch.float64, 6, 9, batch=2, key_count=1)
    with tk.backend(mode):
        out = tk.functional.attention(**tensors, **options)
    torch.testing.assert_close(out, baselines.attention(**tensors, **options, enable_gqa=True))


@pytest.mark.parametrize("mode", ["auto", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"window": (1, 1), "align": "bottom_right"},
        {"sinks": torch.randn(2).double()},
        {
            "bias": torch.randn(4, 2, 5, 6).double(),
            "alibi_slopes": torch.rand(2).double(),
            "align": "bottom_right",
        },
    ],
    ids=lambda options: ",".join(options),
)
def test_packed_attention_without_a_kernel(mode, options):
    arguments = packed(torch.float64, [3, 0, 5, 2], [4, 2, 0, 6]) | options
    with tk.backend(mode):
        out = tk.functional.packed_attention(**arguments)
    torch.testing.assert_close(out, baselines.packed_attention(**arguments))


@pytest.mark.parametrize("mode", ["auto", "native", "reference"])
def test_autocast_gives_torchs_dtypes(device, mode):
    x, w = torch.randn(1, 2, 20, 16, device=device), torch.randn(16, 16, device=device)
    calls = {
        "attention": (x, x, x.bfloat16()),
        "feed_forward": (x, w, w[0], w, None),
        "layer_norm": (x.bfloat16(), (16,), w[0], w[1]),
        "rms_norm": (x.bfloat16(), (16,), w[0].bfloat16()),
        "add_norm": (x.bfloat16(), x, w[0]),
    }
    with torch.autocast(device, torch.bfloat16), tk.backend(mode):
        for name, args in calls.items():
            assert (
                getattr(tk.functional, name)(*args).dtype == getattr(baselines, name)(*args).dtype
            )


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    "options", [{"key_mask": lengths_mask([5], 8)}, {"is_causal": True}], ids=str
)
def test_no_route_reads_keys_that_no_query_sees(device, kind, queries, options):
    arguments = heads(kind, queries, 8, count=4, key_count=2) | options | {"enable_gqa": True}
    arguments = {name: place(x, device) for name, x in arguments.items()}
    arguments["key"][:, :, 5:] = arguments["value"][:, :, 5:] = torch.nan
    assert tk.functional.attention(**arguments).isfinite().all()
    assert tk.functional.attention(**arguments, scale=-0.2).isfinite().all()


def test_a_row_with_no_key_is_zero_on_cudnn_too(device, monkeypatch):
    if device == "cpu":
        stock = sdpa.F.scaled_dot_product_attention

        def like_cudnn(query, key, value, mask, *args, **kwargs):
            return stock(
                query, key, value, torch.where(mask, 0, -65504.0).to(query), *args, **kwargs
            )

        monkeypatch.setattr(sdpa.F, "scaled_dot_product_attention", like_cudnn)
        monkeypatch.setattr(sdpa, "_may_be_cudnn", lambda query: True)
    monkeypatch.setattr(routing, "choose", lambda *args: "torch")
    tensors = {name: x.to(device) for name, x in heads(torch.bfloat16, 8).items()}
    real = lengths_mask([5], 8).flip(1).to(device)
    out = tk.functional.attention(**tensors, key_mask=real, is_causal=True)
    assert not out[:, :, :3].any() and out[:, :, 3:].any(-1).all()


def test_each_instruction_set_is_its_own_code():
    widths = set()
    for isa in extension.CPU_ISAS:
        with BACKENDS[isa].active():
            widths.add(ops.burn_cpu(True, 1))
    assert len(widths) == len(extension.CPU_ISAS)


@pytest.mark.parametrize(
    ("built", "card", "runs"),
    [
        ("8.0", 86, True),
        ("8.6", 80, False),
        ("8.0", 90, False),
        ("9.0+PTX", 120, True),
        ("9.0a", 100, False),
    ],
)
def test_which_cards_a_build_serves(monkeypatch, built, card, runs):
    monkeypatch.setattr(extension, "CUDA_ARCHITECTURES", (built,))
    assert extension.has_cuda_code_for(card) == runs
