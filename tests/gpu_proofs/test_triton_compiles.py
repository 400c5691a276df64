"""Every tile-table entry goes through the real launcher, Triton's compiler and ptxas."""

import functools
import re

import pytest
import torch

from transformer_kernels.backends.triton.tiles import TABLES

from ..support.offline import SHARED_MEMORY, compiling_for, disassemble
from . import calls

TENSOR_CORES = {80: "HMMA", 86: "HMMA", 90: "HGMMA", 100: "UTC.*MMA|HMMA"}
DTYPES = {"16bit": [torch.bfloat16, torch.float16], "fp32": [torch.float32]}
FEATURES = {
    "plain": [(), ("padding",)],
    "extras": [("bias",), ("mask", "padding"), ("dropout", "padding")],
}
EVERYTHING = ("bias", "mask", "padding", "dropout")


def entries(kernel):
    """The quick run takes one entry in seven, which reaches every architecture."""
    every = [(arch, case) for arch, table in TABLES[kernel].items() for case in table]
    return [
        pytest.param(arch, case, id=f"sm_{arch} {case}", marks=[pytest.mark.slow] if i % 7 else [])
        for i, (arch, case) in enumerate(every)
    ]


def assert_fast(launch, architecture):
    """What any tuned 16-bit tile must show."""
    listing, name = disassemble(launch.kernel), launch.kernel.name
    assert listing.count(TENSOR_CORES[architecture]), f"{name} uses no tensor cores"
    assert listing.count(r"(LDG|LDGSTS)\..*128"), f"{name} has no 16-byte loads"
    if architecture in (80, 90):
        assert listing.stack_bytes == 0, f"{name} spills {listing.stack_bytes} bytes"


def test_each_architecture_has_a_table_with_the_same_cases():
    for tables in TABLES.values():
        assert tables.keys() == SHARED_MEMORY.keys()
        assert len({tuple(table) for table in tables.values()}) == 1


@pytest.mark.parametrize(("architecture", "case"), entries("attention_forward"))
def test_attention(architecture, case):
    precision, head, kind = case.split()
    dim, dtypes = int(head[1:]), DTYPES[precision]
    with compiling_for(architecture) as launches:
        for index, features in enumerate(FEATURES[kind]):
            calls.attention(dtypes[index % len(dtypes)], dim, features)
        calls.packed_attention(dtypes[0], dim, ("dropout",) if kind == "extras" else ())
    if precision == "16bit" and dim <= 128:
        for launch in launches:
            assert_fast(launch, architecture)
    if kind == "extras":
        with compiling_for(architecture):  # the most shared memory that this entry can need
            calls.attention(dtypes[0], dim, EVERYTHING, bias_dtype=torch.float32)


@pytest.mark.parametrize(("architecture", "case"), entries("hidden_forward"))
def test_feed_forward(architecture, case):
    precision, kind = case.split()
    dtypes = DTYPES[precision]
    with compiling_for(architecture) as launches:
        calls.feed_forward(dtypes[0], kind == "gated", "gelu")
        calls.feed_forward(dtypes[-1], kind == "gated", "silu", training=True)
    if precision == "16bit":
        for launch in launches:
            assert_fast(launch, architecture)


@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("width", [768, 8192, 20000])
def test_norm(architecture, width):
    with compiling_for(architecture) as launches:
        calls.add_norm(torch.bfloat16, width, training=True)
        calls.add_norm(torch.float32, width, rms=True)
    for launch in launches:
        listing = disassemble(launch.kernel)
        assert listing.stack_bytes == 0
        assert listing.count(r"LDG\..*128") and listing.count(r"STG\..*128")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_odd_shapes_compile(architecture):
    """The compiler refuses small blocks and constant ones that the interpreter accepts."""
    with compiling_for(architecture) as launches:
        for dim in (1, 32, 40):
            calls.attention(torch.float16, dim, EVERYTHING, length=1 if dim == 1 else 43)
        for activation in ("relu", "gelu_tanh"):
            calls.feed_forward(torch.float16, False, activation, length=1)
        for width in (1, 5):
            calls.add_norm(torch.float16, width, training=True, length=1)
    assert all(launch.kernel.asm["cubin"] for launch in launches)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_torchs_setting(request, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = precision
    with compiling_for(90) as launches:
        calls.attention(torch.float32, 16)
        calls.feed_forward(torch.float32, False)
    for launch in launches:
        assert ("tf32" in launch.kernel.asm["ptx"]) == (precision == "tf32")


def test_fifty_lengths_compile_a_few_kernels():
    with compiling_for(90) as launches:
        for length in range(2, 52):
            calls.attention(torch.bfloat16, 64, ("padding",), length)
            calls.packed_attention(torch.bfloat16, 64, (), length)
            calls.feed_forward(torch.bfloat16, False, length=length)
            calls.add_norm(torch.bfloat16, 768, length=length)
    # Strides that hold a length come in two kinds: multiples of 16, and the rest.
    assert len({launch.kernel.hash for launch in launches}) <= 2 * len(launches) // 50


def test_offsets_are_64_bit_and_counts_are_on_the_first_grid_axis():
    with compiling_for(90) as launches:
        calls.attention(torch.bfloat16, 64, EVERYTHING)
        calls.packed_attention(torch.bfloat16, 64)
        calls.feed_forward(torch.bfloat16, False)
        calls.add_norm(torch.bfloat16, 768)
    for launch in launches:
        assert len(launch.grid) == 1  # the other axes stop at 65,535
        offsets = re.findall(
            r"tt\.addptr .*?, (?:tensor<[\dx]+)?(i\d+)>? ", launch.kernel.asm["ttir"]
        )
        assert set(offsets) == {"i64"}
