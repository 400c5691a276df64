"""Until a card has been timed, torch keeps the work on which ours saves no launch or traffic."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.functional import routing

from ..support.models import assert_same
from .test_routes import journal_of


def is_ours(call):
    return any(op.startswith("transformer_kernels") for op in journal_of(call).names("op"))


@pytest.mark.parametrize(
    ("queries", "options", "hides_keys"),
    [
        (20, {"window": (19, 0)}, False),
        (20, {"window": (18, 0)}, True),
        (20, {"window": (19, 19)}, False),
        (20, {"window": (19, 18)}, True),
        (1, {"is_causal": True, "align": "bottom_right"}, False),
        (2, {"is_causal": True, "align": "bottom_right"}, True),
        (1, {"window": (19, 0), "align": "bottom_right"}, False),
        (1, {"window": (18, 0), "align": "bottom_right"}, True),
    ],
    ids=str,
)
def test_a_band_that_hides_no_key_is_no_mask(queries, options, hides_keys):
    heads = [torch.randn(1, 2, length, 16, device="cuda") for length in (queries, 20, 20)]
    assert is_ours(lambda: tk.functional.attention(*heads, **options)) == hides_keys
    assert_same(*(x.attention(*heads, **options) for x in (tk.functional, tk.reference)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_lone_norm_is_ours_only_if_its_weight_learns_or_needs_a_cast(monkeypatch, name):
    monkeypatch.setitem(routing._SMALL_ON_A_GPU, "layer_norm", 0)
    x, norm = torch.randn(4, 32, device="cuda"), getattr(tk.functional, name)
    assert not is_ours(lambda: norm(x, (32,), x[0]))
    assert is_ours(lambda: norm(x, (32,), x[0].clone().requires_grad_()))
    assert is_ours(lambda: norm(x.half(), (32,), x[0]))
