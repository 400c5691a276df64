"""The build, the import and the memory promise, each in a process of its own."""

import os
import re
import subprocess
import sys

import pytest

from .support.servers import ROOT


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


USE = """
import torch, transformer_kernels as tk
model = tk.accelerate(torch.nn.LayerNorm(8))
with tk.backend("native"), torch.no_grad():
    assert tk.verify(model, torch.randn(4, 8)).ok
"""


def test_needs_no_gpu_triton_or_transformers():
    absent = "import sys; sys.modules.update(triton=None, transformers=None)"
    assert python(absent + USE + "print('ran')", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def test_import_loads_nothing_heavy():
    heavy = "{'triton', 'transformers', 'torch._dynamo'}"
    assert python(f"import sys, transformer_kernels; print({heavy} & set(sys.modules))") == "set()"


def test_binary_links_the_stable_abi_only():
    library = ROOT / "transformer_kernels/_ops.so"
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    needed = " ".join(re.findall(r"Shared library: \[(.*)\]", dynamic))
    assert "libtorch_cpu.so" in needed and not re.search("cuda|python|c10", needed)
    symbols = subprocess.check_output(["nm", "-DCu", library], text=True)
    assert "aoti_torch_" in symbols and not re.search(r"\b(at|c10|torch)::", symbols)
    # CPython's own tests list its stable ABI, but a distribution may leave them out.
    listed = pytest.importorskip("test.test_stable_abi_ctypes").SYMBOL_NAMES
    of_python = set(re.findall(r"\b_?Py\w+", symbols)) - {"PyInit__ops"}
    assert of_python and of_python <= {*listed, "PyModule_Create2"}


def test_no_instruction_set_shares_a_function_with_another():
    """The linker keeps one copy of an inline function, and might keep the AVX-512 one."""
    objects = [
        x for x in ROOT.glob("build/temp*/*/*.o") if x.parent.name.startswith(("avx", "neon"))
    ]
    assert objects
    for path in objects:
        listing = subprocess.check_output(["nm", "-C", "--defined-only", path], text=True)
        shared = re.findall(r"^\w+ [TW] (.*)$", listing, re.MULTILINE)
        assert [name for name in shared if f"::{path.parent.name}::" not in name] == []


@pytest.mark.parametrize("length", [4096, pytest.param(16384, marks=pytest.mark.slow)])
def test_attention_needs_under_100_mb_beyond_its_operands(length):
    code = f"""
import torch, transformer_kernels as tk
from transformer_kernels.bench.memory import peak_bytes
query, key, value = torch.randn(3, 1, 12, {length}, 64)
with tk.backend("native"):
    peak = peak_bytes(lambda: tk.functional.attention(query, key, value), query.device)
print(peak - query.nbytes)  # the output's size
"""
    assert int(python(code)) < 100e6 * length / 16384
