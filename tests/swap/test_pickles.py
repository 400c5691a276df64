"""Pickles of accelerated models: today's, and those of format version 1."""

import gzip
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.engine.state import Options, options_of

from ..support.models import assert_same, batch, pair, plans_run, run, whole_layers

# By name: a tiny model that commit 6134d9d accelerated, its options, inputs and first output.
VERSION_1 = Path(__file__).with_name("pickles") / "version_1.pt.gz"
NAMES = ["classifier", "zeroed", "loss", "T5", "GPT-1", "BART", "torch"]


@pytest.fixture(scope="module")
def stored():
    return torch.load(io.BytesIO(gzip.decompress(VERSION_1.read_bytes())), weights_only=False)


def names_of_ours(model):
    texts = (x for _, x, _ in pickletools.genops(pickle.dumps(model)) if isinstance(x, str))
    return {text for text in texts if "transformer_kernels" in text}


@pytest.mark.parametrize("name", NAMES)
def test_version_1_opens_whole_and_accelerated(stored, name):
    model, options, inputs, expected = stored[name]
    assert stored.keys() == set(NAMES) and options_of(model) == Options(**options)
    with plans_run() as ran, torch.no_grad():
        assert_same(model(**inputs)[0], expected)
    assert whole_layers(ran) and "has no plan" not in str(tk.explain(model))
    assert names_of_ours(model) == {"transformer_kernels.swap.generated"}
    assert names_of_ours(tk.restore(pickle.loads(pickle.dumps(model)))) == set()


def test_a_pickle_names_only_stock_classes_and_the_options():
    options = {"skip_padding": False, "fused_loss": "always"}
    fast = pair("GPT2LMHeadModel", options=options)[1]
    run(fast, batch())
    assert names_of_ours(fast) == {"transformer_kernels.swap.generated"}
    assert options_of(pickle.loads(pickle.dumps(fast))) == Options(**options)


def test_pickles_load_in_a_process_that_has_imported_nothing(tmp_path):
    stock, fast = pair("BertModel")
    inputs = batch()
    torch.save({"now": (fast, {}, inputs, stock(**inputs)[0])}, tmp_path / "now.pt")
    (tmp_path / "old.pt").write_bytes(gzip.decompress(VERSION_1.read_bytes()))
    code = """import sys, torch
for path in sys.argv[1:]:
    for model, _, inputs, expected in torch.load(path, weights_only=False).values():
        with torch.no_grad():
            torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=2e-5)
"""
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "old.pt", tmp_path / "now.pt"], check=True
    )
