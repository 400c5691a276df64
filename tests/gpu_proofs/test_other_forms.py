"""The forms of a kernel that no table holds now, and that the tuner may choose."""

import pytest
import torch

from transformer_kernels.backends.triton import replay, tiles

from ..ops.test_attention import heads, lengths_mask
from ..ops.test_feed_forward import block
from ..support.accuracy import check_op
from ..support.backends import BACKENDS


@pytest.fixture
def flipped(monkeypatch):
    forms = {
        "key_backward": "scores_by_query",
        "tma_forward": "two_loops",
        "tma_backward": "two_loops",
    }
    for kernel, form in forms.items():
        for case, tile in tiles.TABLES[kernel][90].items():
            other = tile._replace(**{form: not getattr(tile, form)})
            monkeypatch.setitem(tiles.TABLES[kernel][90], case, other)
    monkeypatch.setattr(replay, "_plans", {})
    with BACKENDS.get("gpu", BACKENDS["triton_interpreter"]).active() as backend:
        yield backend


@pytest.mark.parametrize(
    "options", [{"dropout_p": 0.2}, {"bias": torch.randn(150, 150)}], ids=["dropout", "bias"]
)
def test_attention(flipped, options):
    masks = {"key_mask": lengths_mask([141], 150), "is_causal": True}
    check_op(flipped, "attention", **heads(torch.bfloat16, 150), **masks, **options)


def test_feed_forward(flipped):
    check_op(flipped, "feed_forward", **block(torch.bfloat16, (300,), 72, 264))
