"""Each kind of check is shown a fault, and must fail."""

import shutil

import pytest
import torch
import triton
import triton.language as tl

import transformer_kernels as tk
from transformer_kernels.backends.triton import tiles

from ..support import servers
from ..support.accuracy import assert_accurate, check_op
from ..support.backends import BACKENDS, redirected, served
from ..support.interpreter import interpreting
from ..support.offline import compiling_for
from . import calls
from .test_triton_compiles import assert_fast
from .test_triton_compiles import compiling_for as compiling_without_notices


def test_accuracy_rule_tells_the_two_gelus_apart():
    x = torch.linspace(-4, 4, 1000)
    gelu = torch.nn.functional.gelu
    with pytest.raises(AssertionError, match="worst error"):
        assert_accurate(gelu(x, approximate="tanh"), gelu(x), gelu(x.double()))


def test_accuracy_rule_fails_on_nan():
    x = torch.ones(4)
    with pytest.raises(AssertionError):
        assert_accurate(x * torch.tensor([1, 1, torch.nan, 1]), x, x)


def test_a_backend_that_ran_no_kernel_fails():
    with (
        pytest.raises(AssertionError, match="ran no kernel"),
        redirected(["linear_forward"], print),
    ):
        torch.nn.functional.linear(torch.ones(2), torch.ones(2, 2))


def test_a_write_to_an_input_is_seen():
    def scribble(op, input, weight, bias, residual):
        return input.zero_() @ weight.T

    backend = next(iter(BACKENDS.values()))
    with pytest.raises(AssertionError, match="input was written to"):  # noqa: SIM117
        with redirected(["linear_forward"], scribble), tk.backend("native"):
            tensors = {"input": torch.ones(2, 2), "weight": torch.ones(2, 2)}
            check_op(backend, "linear", frozen=list(tensors), **tensors)


@triton.jit
def _scale(source, target, loaded, stored):
    cols = tl.arange(0, 8)
    tl.store(target + cols, tl.load(source + cols, cols < loaded) * 3.0, cols < stored)


def test_interpreter_computes_and_rounds_bfloat16():
    source, target = torch.randn(8).bfloat16(), torch.empty(8).bfloat16()
    with interpreting():
        _scale[(1,)](source, target, 8, 8)
    assert torch.equal(target, source * 3)


@pytest.mark.parametrize(("loaded", "stored", "what"), [(6, 5, "load"), (5, 6, "store")])
def test_interpreter_sees_an_access_out_of_bounds(loaded, stored, what):
    with interpreting(), pytest.raises(Exception, match=f"out-of-bounds {what}"):
        _scale[(1,)](torch.ones(5), torch.ones(5), loaded, stored)


def test_interpreter_leaves_masked_lanes_undefined():
    target = torch.zeros(8)
    with interpreting():
        _scale[(1,)](torch.ones(8), target, 5, 8)
    assert target[5:].isnan().all()


def _attention_with_tile(monkeypatch, architecture, tile):
    monkeypatch.setitem(tiles.TABLES["attention_forward"][architecture], "16bit d128 plain", tile)
    with compiling_for(architecture) as launches:
        calls.attention(torch.bfloat16, 128)
    return launches[0]


def test_a_tile_too_large_for_shared_memory_is_refused(monkeypatch):
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        _attention_with_tile(monkeypatch, 86, tiles.Tile(64, 64, 4, 8))


def test_a_spill_is_seen(monkeypatch):
    launch = _attention_with_tile(monkeypatch, 80, tiles.Tile(128, 32, 2, 1))
    with pytest.raises(AssertionError, match="spills"):
        assert_fast(launch, 80)


def test_a_tile_that_misses_hoppers_tensor_cores_is_seen(monkeypatch):
    launch = _attention_with_tile(monkeypatch, 90, tiles.Tile(16, 16, 1, 1))
    with pytest.raises(AssertionError, match="no tensor cores"):
        assert_fast(launch, 90)


def test_serialised_tensor_cores_are_seen(monkeypatch):
    table = tiles.TABLES["tma_forward"][90]
    monkeypatch.setitem(table, "16bit gated", table["16bit gated"]._replace(two_loops=False))
    with pytest.raises(AssertionError, match="serialized"), compiling_without_notices(90):
        calls.feed_forward(torch.bfloat16, gated=True)


CUDA_FAULTS = {
    "overrun": ("(Packed ? 0 : i) < width", "(Packed ? 0 : i) <= width", "heap-buffer-overflow"),
    "misaligned": ("(m.data) % 16 == 0", "(m.data) % 2 == 0", "misaligned address"),
    "race": ("= values[k];\n  __syncthreads();", "= values[k];", "worst error"),
    "deadlock": (
        "= values[k];\n  __syncthreads();",
        "= values[k];\n  if (lane) __syncthreads();",
        "deadlock",
    ),
}


@pytest.mark.skipif(servers.missing("nvcc") is not None, reason="nvcc is not installed")
@pytest.mark.parametrize(
    "fault", [pytest.param(f, marks=[] if f == "race" else [pytest.mark.slow]) for f in CUDA_FAULTS]
)
def test_fibers_catch_a_fault_in_the_cuda_source(tmp_path, fault):
    right, wrong, symptom = CUDA_FAULTS[fault]
    csrc = shutil.copytree(servers.CSRC, tmp_path / "csrc")
    header = csrc / "cuda/row.cuh"
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    x = torch.randn(3 * 2000 + 1)[1:] if fault == "misaligned" else torch.randn(3 * 2000)
    with served(servers.fibers_command(csrc, fault)), tk.backend("native"):  # noqa: SIM117
        with pytest.raises((AssertionError, RuntimeError), match=symptom):
            check_op(
                BACKENDS["cuda_fibers"], "layer_norm", input=x.view(3, -1), normalized_shape=(2000,)
            )
