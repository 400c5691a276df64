"""Pickles of accelerated models: today's, and stored ones of format versions 1 and 2."""

import functools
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

# By name: a tiny model that an earlier release accelerated, its options, inputs and first output.
# Commit 6134d9d wrote version 1, and c07ef54 version 2.
FILES = {x: Path(__file__).with_name("pickles") / f"version_{x}.pt.gz" for x in (1, 2)}
NAMES = {
    1: ["classifier", "zeroed", "loss", "T5", "GPT-1", "BART", "torch"],
    2: ["classifier", "zeroed", "loss", "T5", "torch", "tk.nn"],
}


@functools.cache
def stored(version):
    return torch.load(io.BytesIO(gzip.decompress(FILES[version].read_bytes())), weights_only=False)


def names_of_ours(model):
    texts = (x for _, x, _ in pickletools.genops(pickle.dumps(model)) if isinstance(x, str))
    return {text for text in texts if "transformer_kernels" in text}


@pytest.mark.parametrize(("version", "name"), [(x, y) for x in NAMES for y in NAMES[x]])
def test_a_stored_model_opens_whole_and_accelerated(version, name):
    model, options, inputs, expected = stored(version)[name]
    assert stored(version).keys() == set(NAMES[version]) and options_of(model) == Options(**options)
    # They were written when graphs were on only if asked for.
    assert all(options_of(part).cuda_graphs != "auto" for part in model.modules())
    with plans_run() as ran, torch.no_grad():
        assert_same(model(**inputs)[0], expected)
    assert whole_layers(ran) and "has no plan" not in str(tk.explain(model))
    if name != "tk.nn":
        assert names_of_ours(model) == {"transformer_kernels.swap.generated"}
        assert names_of_ours(tk.restore(pickle.loads(pickle.dumps(model)))) == set()


@pytest.mark.parametrize("cuda_graphs", ["auto", False])
def test_a_pickle_names_only_stock_classes_and_the_options(cuda_graphs):
    options = {"skip_padding": False, "fused_loss": "always", "cuda_graphs": cuda_graphs}
    fast = pair("GPT2LMHeadModel", options=options)[1]
    run(fast, batch())
    assert names_of_ours(fast) == {"transformer_kernels.swap.generated"}
    assert options_of(pickle.loads(pickle.dumps(fast))) == Options(**options)


def test_pickles_load_in_a_process_that_has_imported_nothing(tmp_path):
    stock, fast = pair("BertModel")
    inputs = batch()
    torch.save({"now": (fast, {}, inputs, stock(**inputs)[0])}, tmp_path / "now.pt")
    for version, file in FILES.items():
        (tmp_path / f"{version}.pt").write_bytes(gzip.decompress(file.read_bytes()))
    code = """import sys, torch
for path in sys.argv[1:]:
    for model, _, inputs, expected in torch.load(path, weights_only=False).values():
        with torch.no_grad():
            torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=2e-5)
"""
    subprocess.run([sys.executable, "-c", code, *sorted(tmp_path.iterdir())], check=True)
