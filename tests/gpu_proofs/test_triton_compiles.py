"""Every tile-table entry goes through the real launcher, Triton's compiler and ptxas."""

import contextlib
import functools
import itertools
import re
from collections import Counter

import pytest
import torch

from transformer_kernels.backends.checks import KERNEL_DTYPES
from transformer_kernels.backends.triton.tiles import TABLES

from ..support import offline
from ..support.direct_calls import arguments
from ..support.layouts import from_element_one
from ..support.offline import SHARED_MEMORY, disassemble
from . import calls
from .ptxas import notices_of

TENSOR_CORES = {80: "HMMA", 86: "HMMA", 90: "HGMMA", 100: "UTC.*MMA|HMMA"}
DTYPES = {"16bit": [torch.bfloat16, torch.float16], "fp32": [torch.float32]}
FEATURES = {
    "plain": [(), ("padding",)],
    "dropout": [("dropout", "padding")],
    "scored": [("bias",), ("mask", "padding")],
}
EVERYTHING = ("bias", "alibi", "mask", "padding", "dropout")


each_pass = pytest.mark.parametrize("needs", [0, calls.ALL], ids=["forward", "backward"])


@contextlib.contextmanager
def compiling_for(architecture):
    """Whatever a test here compiles must keep Hopper's tensor cores busy."""
    with offline.compiling_for(architecture) as launches:
        yield launches
    for launch in launches:
        assert not (notices := notices_of(launch.kernel)), f"{launch.kernel.name}: {notices}"


def entries(kernel, quick):
    """Every entry of a table. The quick run takes those that are named."""
    every = [(arch, case) for arch, table in TABLES[kernel].items() for case in table]
    assert set(quick) <= set(every)
    return [
        pytest.param(
            *entry, id="sm_{} {}".format(*entry), marks=[] if entry in quick else [pytest.mark.slow]
        )
        for entry in every
    ]


def assert_fast(launch, architecture):
    """What any tuned 16-bit tile must show."""
    listing, name = disassemble(launch.kernel), launch.kernel.name
    assert listing.count(TENSOR_CORES[architecture]), f"{name} uses no tensor cores"
    assert listing.count(r"(LDG|LDGSTS)\..*128|UTMALDG"), f"{name} has no 16-byte loads"
    if architecture in (80, 90):
        assert listing.stack_bytes == 0, f"{name} spills {listing.stack_bytes} bytes"


def test_each_architecture_has_a_table_with_the_same_cases():
    assert TABLES["query_backward"][90].keys() == TABLES["key_backward"][90].keys()
    assert TABLES["hidden_backward"][90].keys() <= TABLES["hidden_forward"][90].keys()
    for kernel, tables in TABLES.items():
        assert tables.keys() == ({90} if kernel.startswith("tma") else SHARED_MEMORY.keys())
        assert len({tuple(table) for table in tables.values()}) == 1


def check_attention(architecture, case, needs):
    precision, head, kind = case.split()
    dim, dtypes = int(head[1:]), DTYPES[precision]
    if precision == "16bit" and dim <= 128:
        with compiling_for(architecture) as launches:
            for index, features in enumerate(FEATURES[kind] if architecture in (80, 90) else []):
                calls.attention(dtypes[index % 2], dim, features, needs=needs)
            if kind != "scored":
                calls.packed_attention(dtypes[0], dim, FEATURES[kind][0], needs=needs)
        for launch in launches:
            assert_fast(launch, architecture)
    with compiling_for(architecture) as launches:  # the most shared memory that this entry can need
        features = EVERYTHING if kind == "scored" else FEATURES[kind][-1]
        calls.attention(dtypes[-1], dim, features, bias_dtype=torch.float32, needs=needs)
    for launch in launches if precision == "16bit" or dim <= 128 else ():
        assert disassemble(launch.kernel).count(r"(HG?|UTC.*)MMA"), "no tensor cores"


@pytest.mark.parametrize(
    ("architecture", "case"),
    entries(
        "attention_forward",
        [
            (80, "16bit d64 plain"),
            (86, "fp32 d64 plain"),
            (90, "16bit d64 dropout"),
            (100, "16bit d256 plain"),
        ],
    ),
)
def test_attention(architecture, case):
    check_attention(architecture, case, needs=0)


@pytest.mark.parametrize(
    ("architecture", "case"), entries("key_backward", [(90, "16bit d64 plain")])
)
def test_attention_backward(architecture, case):
    """Covers the tables of the query and bias kernels too."""
    check_attention(architecture, case, needs=calls.ALL)


@pytest.mark.parametrize(("architecture", "case"), entries("decode", [(90, "16bit d64 few")]))
def test_decode(architecture, case):
    precision, head, kind = case.split()
    dim, dtypes, queries = int(head[1:]), DTYPES[precision], {"few": 1, "many": 16}[kind]
    with compiling_for(architecture) as launches:
        calls.decode(dtypes[0], dim, ("padding",), queries=queries)
        calls.decode(dtypes[-1], dim, EVERYTHING, queries=queries, bias_dtype=torch.float32)
    assert [x.kernel.name for x in launches[:2]] == [
        "decode_forward_kernel",
        "merge_forward_kernel",
    ]
    if precision == "16bit" and dim <= 128 and architecture in (80, 90):
        listing = disassemble(launches[0].kernel)
        assert listing.count("HG?MMA") and listing.count(r"LDGSTS\..*128")
        assert listing.stack_bytes == 0


@each_pass
@pytest.mark.parametrize(
    ("architecture", "dim"),
    [
        (90, 64),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((80, 128), (90, 128), (86, 256))),
    ],
)
def test_softcap_alibi_and_a_packed_bias(architecture, dim, needs):
    with compiling_for(architecture) as launches:
        calls.attention(torch.bfloat16, dim, ("softcap", "alibi", "padding"), needs=needs)
        calls.packed_attention(torch.bfloat16, dim, ("bias", "joined"), needs=needs)
    for launch in launches if dim <= 128 else ():
        assert_fast(launch, architecture)
    with compiling_for(architecture):
        calls.decode(torch.bfloat16, dim, ("softcap", "alibi", "padding"))


@pytest.mark.parametrize("features", [(), ("padding",), ("bias", "mask", "padding")], ids=str)
def test_a_growing_cache_compiles_nothing_new(features):
    with compiling_for(90) as launches:
        for keys in (*range(2, 50), 255, 256, 257, 512, 1024, 1025, 16384):
            calls.decode(torch.bfloat16, 64, features, keys)
    assert len({launch.kernel.hash for launch in launches}) == 2
    assert launches[-2].grid > launches[0].grid  # so the keys came to be split


@each_pass
@pytest.mark.parametrize(("architecture", "case"), entries("hidden_forward", [(90, "16bit plain")]))
def test_feed_forward(architecture, case, needs):
    precision, kind, *short = case.split()
    dtypes, options = DTYPES[precision], {"needs": needs, "length": 100 if short else 320}
    with compiling_for(architecture) as launches:
        calls.feed_forward(dtypes[0], kind == "gated", "gelu", **options)
        calls.feed_forward(dtypes[-1], kind == "gated", "silu", training=True, **options)
    if precision == "16bit":
        for launch in launches:
            assert_fast(launch, architecture)


@pytest.mark.parametrize(("architecture", "case"), entries("linear", [(90, "16bit long")]))
def test_projections(architecture, case):
    precision, size = case.split()
    with compiling_for(architecture) as launches:
        calls.projections(DTYPES[precision][0], 100 if size == "short" else 320)
    assert len(launches) == 2
    for launch in launches if precision == "16bit" else ():
        assert_fast(launch, architecture)


@pytest.mark.parametrize("gated", [False, True])
@each_pass
def test_hopper_feed_forwards_go_through_the_tma(gated, needs):
    with compiling_for(90) as launches:
        calls.feed_forward(torch.bfloat16, gated, needs=needs)
    assert_fast(launches[0], 90)
    assert disassemble(launches[0].kernel).count("UTMALDG")


@pytest.mark.slow
@pytest.mark.parametrize("conv1d", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_hopper_feed_forwards_that_keep_their_products(gated, conv1d):
    x, weight = torch.zeros(2, 320, 320, dtype=torch.bfloat16)
    weight = weight.T if conv1d else weight
    layers = (weight, None, weight if gated else None, None, weight, None)
    with compiling_for(90) as launches:
        calls.launch_triton("feed_forward_forward", x, *layers, None, None, "silu", 0.0, True)
    assert_fast(launches[0], 90)
    assert disassemble(launches[0].kernel).count("UTMALDG")


def test_every_kernel_asks_for_fused_multiply_adds(monkeypatch):
    """Triton warns of each that leaves it to the default."""
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    with compiling_for(90) as launches:
        calls.summarise_mask()
        calls.rotary(torch.bfloat16)
    assert all(launch.kernel.metadata.enable_fp_fusion for launch in launches)


def test_only_the_check_of_the_offsets_asserts():
    with compiling_for(90) as launches:
        calls.packed_attention(torch.bfloat16, 64, ("checked",))
    assert ["__assertfail" in launch.kernel.asm["ptx"] for launch in launches] == [True, False]


def assert_streams(launches):
    """What a kernel that is bound by memory must show."""
    for launch in launches:
        listing = disassemble(launch.kernel)
        assert listing.stack_bytes == 0
        assert listing.count(r"LDG\..*128")


SLOW = pytest.mark.slow


FORMATS = {"int8": "int8", "4bit": "4 bits nested"}
# For each run of codes, the loads of 1 and of 4 bytes that give its scale.
SCALE_LOADS = {"int8": {}, "4 bits": {4: 1}, "4 bits nested": {1: 1, 4: 2}}


@pytest.mark.parametrize(("architecture", "case"), entries("matvec", [(90, "16bit one linear")]))
def test_matvec(architecture, case):
    precision, count, layout = case.split()
    tokens, format = 1 if count == "one" else 8, FORMATS.get(layout)
    with compiling_for(architecture) as launches:
        calls.matvec(DTYPES[precision][0], tokens, layout == "conv1d", format=format)
    assert len(launches) == 3
    assert_streams(launches if architecture in (80, 90) else ())
    for launch in launches if (precision, count) == ("16bit", "few") else ():
        assert disassemble(launch.kernel).count("HG?MMA")
    for launch in launches if (precision, count) == ("fp32", "few") else ():
        # The interpreter cannot show that the compiler leaves each block's sum apart.
        text = launch.kernel.asm["ttgir"]
        starts = re.findall(r"tt\.dot %\S+, %\S+, (%\w+)", text)
        assert starts and all(f"{x} = arith.constant dense<0.0" in text for x in starts)


def loads_in(kernel):
    """Loads of global memory, by their bytes. Only the last loop counts, if there is one."""
    listing = disassemble(kernel)
    counts = listing.loops[-1] if listing.loops else listing.instructions
    sizes, loads = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}, Counter()
    for name, count in counts.items():
        if name.startswith("LDG"):
            loads[next((sizes[x] for x in name.split(".") if x in sizes), 4)] += count
    return loads


@pytest.mark.parametrize(
    ("architecture", "format"),
    [
        pytest.param(*x, marks=[] if x == (90, "4 bits nested") else [SLOW])
        for x in itertools.product(SHARED_MEMORY, SCALE_LOADS)
    ],
)
def test_a_lone_token_loads_each_code_once_and_one_scale_for_16_bytes(architecture, format):
    """At SmolLM2's width, whose rows of 4 bits are a multiple of 16 bytes but not of 64."""
    with compiling_for(architecture) as launches:
        calls.matvec(torch.bfloat16, features=576, format=format, only=2)
    bits, case = (8, "16bit one int8") if format == "int8" else (4, "16bit one 4bit")
    tile, kernel = TABLES["matvec"][architecture][case], launches[0].kernel
    features = tile.depth // (32 * tile.warps)  # of each thread
    runs, pieces = tile.cols * features * bits // 128, features * 16 // 128
    scales = {size: count * runs for size, count in SCALE_LOADS[format].items()}
    assert loads_in(kernel) == {16: runs + pieces} | scales
    # No thread needs what another has loaded.
    assert not [x for x in disassemble(kernel).loops[-1] if x.startswith(("BAR", "STS", "LDS"))]


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(x, marks=SLOW) for x in (80, 86, 100))]
)
def test_widening(architecture):
    with compiling_for(architecture) as launches:
        for dtype, format in zip(KERNEL_DTYPES, SCALE_LOADS, strict=True):
            calls.widen(dtype, format, 576)
    assert_streams(launches)
    for launch in launches:
        listing = disassemble(launch.kernel)
        assert listing.count("STG") == listing.count(r"STG\..*128") > 0


@SLOW
@pytest.mark.parametrize("tokens", [1, 3])
def test_quantised_weights_compile_mixed_unaligned_and_at_odd_sizes(tokens):
    with compiling_for(90) as launches:
        for layout, sizes in ((torch.clone, {"o": 1, "u": 1, "l": 1}), (from_element_one, {})):
            for op in ("quantised_linear", "widen_weight"):
                given = arguments(op, b=1, t=tokens, **sizes).values()
                calls.launch_triton(op, *(layout(x) if torch.is_tensor(x) else x for x in given))
        for features in (1, 5):
            calls.matvec(torch.float16, tokens, features=features, format="int8", only=1)
            calls.widen(torch.float16, "int8 per tensor", features)
    assert len(launches) == 8 and all(launch.kernel.asm["cubin"] for launch in launches)


@SLOW
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("format", FORMATS.values())
def test_an_early_start_asks_for_codes_and_not_for_tokens(tokens, format):
    with compiling_for(90) as launches:
        calls.matvec(torch.bfloat16, tokens, early=True, format=format, only=1)
    kernel = launches[0].kernel
    # Triton 3.6 writes the wait as inline assembly, and later releases have an op for it.
    before, *waits = re.split(r"griddepcontrol\.wait|grid_dependency_wait", kernel.asm["ttgir"])
    assert kernel.metadata.launch_pdl and waits and "tt.store" not in before
    loaded = re.findall(r"tt\.load .*!tt\.ptr<(\w+)>", before)
    assert "i8" in loaded and "bf16" not in loaded


@pytest.mark.parametrize(
    ("architecture", "narrow", "dim"),
    [
        (90, True, 64),
        *(
            pytest.param(*x, marks=SLOW)
            for x in ((80, True, 128), (90, True, 128), (86, True, 256), (86, False, 256))
        ),
        pytest.param(100, False, 40, marks=SLOW),
    ],
)
def test_cache_attention(architecture, narrow, dim):
    precision = torch.bfloat16 if narrow else torch.float32
    with compiling_for(architecture) as launches:
        calls.cache_attention(precision, dim, ("rotary", "norm", "padding"))
        calls.cache_attention(precision, dim, ("cross", "bias", "softcap"), 4096, heads=(6, 6))
    names = [x.kernel.name.removesuffix("_forward_kernel") for x in launches]
    assert names == ["cache_attention", "cache_attention", "merge"]
    for launch in launches[:2] if narrow and dim <= 128 else ():
        listing = disassemble(launch.kernel)
        assert listing.count("HG?MMA") and listing.count(r"LDG(STS)?\..*128")
        assert listing.stack_bytes == 0


@pytest.mark.parametrize(("architecture", "case"), entries("cache_attention", []))
def test_cache_attention_on_wide_and_latent_heads(architecture, case):
    precision, _, kind = case.split()
    features = ("rotary", "interleaved", "padding", "bias", "sinks")
    features, heads = ((*features, "latent"), (128, 1)) if kind == "latent" else (features, (16, 2))
    with compiling_for(architecture) as launches:
        calls.cache_attention(DTYPES[precision][0], 576, features, 4096, heads, value_dim=512)
    for launch in launches[:1] if precision == "16bit" else ():
        listing = disassemble(launch.kernel)
        assert listing.count("HMMA") and listing.count(r"LDGSTS\..*128")
        assert listing.stack_bytes == 0 or architecture == 100


@SLOW
@pytest.mark.parametrize("architecture", [80, 90])
def test_sinks_and_shared_keys(architecture):
    with compiling_for(architecture) as launches:
        for needs in (0, 0b0001):
            calls.attention(torch.bfloat16, 64, ("sinks", "padding"), needs=needs)
        calls.packed_attention(torch.bfloat16, 64, ("sinks",))
    for launch in launches:
        assert_fast(launch, architecture)
    with compiling_for(architecture) as launches:
        calls.decode(torch.bfloat16, 64, ("sinks", "padding"))
        calls.cache_attention(torch.bfloat16, 64, ("sinks", "rotary", "padding"))
        calls.cache_attention(torch.bfloat16, 256, ("shared", "rotary", "norm"))
    assert not any(disassemble(launch.kernel).stack_bytes for launch in launches)


@SLOW
@each_pass
@pytest.mark.parametrize("architecture", [86, 90])
def test_values_narrower_than_keys(architecture, needs):
    """DeepSeek's, in a prompt."""
    with compiling_for(architecture) as launches:
        calls.attention(torch.bfloat16, 192, ("padding",), needs=needs, value_dim=128)
    for launch in launches:
        assert disassemble(launch.kernel).count(TENSOR_CORES[architecture])


@pytest.mark.parametrize("tokens", [1, pytest.param(8, marks=SLOW)])
def test_an_early_start_reads_only_weights_before_it_waits(tokens):
    with compiling_for(90) as launches:
        calls.matvec(torch.bfloat16, tokens, early=True)
        calls.cache_attention(torch.bfloat16, 64, ("rotary",), early=True)
    for launch in launches:
        assert launch.kernel.metadata.launch_pdl
        before, waits, after = launch.kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert waits and "griddepcontrol.launch_dependents" in after
        assert "st.global" not in before and "launch_dependents" not in before
        # The bytes that each thread asks for are those of its share of the first block of weights.
        loads = re.findall(r"ld\.global\.(\S+)", before)
        assert set(loads) <= {"v4.b32"} and bool(loads) == (
            launch.kernel.name == "matvec_forward_kernel"
        )
    with compiling_for(80) as launches:
        calls.matvec(torch.bfloat16, tokens, early=True)
    assert not any("griddepcontrol" in x.kernel.asm["ptx"] for x in launches)


@each_pass
@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=SLOW)])
@pytest.mark.parametrize(
    "width", [768, *(pytest.param(n, marks=SLOW) for n in (4096, 8192, 20000))]
)
def test_norm(architecture, width, needs):
    with compiling_for(architecture) as launches:
        calls.add_norm(torch.bfloat16, width, training=True, needs=needs)
        calls.add_norm(torch.float32, width, rms=True, needs=needs)
    assert_streams(launches)


@each_pass
@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=SLOW)])
def test_cross_entropy(architecture, needs):
    with compiling_for(architecture) as launches:
        calls.cross_entropy(torch.bfloat16, needs=needs)
        calls.cross_entropy(torch.bfloat16, needs=needs, softcap=30.0)
        calls.cross_entropy(torch.bfloat16, needs=needs, softcap=30.0, entropy=True)
    assert_streams(launches)


@each_pass
@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(x, marks=SLOW) for x in (80, 86, 100))]
)
def test_rotary(architecture, needs):
    with compiling_for(architecture) as launches:
        calls.rotary(torch.bfloat16, needs=needs)
        calls.rotary(torch.bfloat16, needs=needs, normed=True)
        calls.rotary(torch.float16, 64, 32, interleaved=True, needs=needs)
        calls.rotary(torch.float32, 256, 256, heads=(4, 1), needs=needs)
    assert_streams(launches)


@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=SLOW)])
def test_a_masks_summary(architecture):
    with compiling_for(architecture) as launches:
        calls.summarise_mask()
    assert_streams(launches)


@SLOW
@each_pass
@pytest.mark.parametrize("architecture", [80, 90])
def test_odd_shapes_compile(architecture, needs):
    """The compiler refuses small blocks and constant ones that the interpreter accepts."""
    with compiling_for(architecture) as launches:
        for dim, length in ((1, 1), (40, 43)):
            calls.attention(torch.float16, dim, EVERYTHING, length, needs=needs)
        for activation in ("relu", "gelu_tanh", "quick_gelu", "relu_squared"):
            calls.feed_forward(torch.float16, False, activation, length=1, needs=needs)
        calls.rotary(torch.float16, 7, 2, heads=(1, 1), length=1, needs=needs, normed=True)
        calls.projections(torch.float16, length=1)
        calls.summarise_mask(1)
        for tokens in () if needs else (1, 3):
            calls.matvec(torch.float16, tokens, features=5)
            calls.cache_attention(torch.float16, 2, ("rotary", "norm", "bias"), tokens, (1, 1))
        for width in (1, 5):
            calls.add_norm(torch.float16, width, training=True, length=1, needs=needs)
            calls.cross_entropy(torch.float32, width, length=1, needs=needs)
    assert all(launch.kernel.asm["cubin"] for launch in launches)


@SLOW
@pytest.mark.parametrize("needs", [1, 2, 4, 8])
def test_each_gradient_compiles_alone(needs):
    with compiling_for(90) as launches:
        calls.attention(torch.bfloat16, 16, ("bias",), needs=needs)
        calls.feed_forward(torch.bfloat16, True, needs=needs)
        calls.add_norm(torch.bfloat16, 64, needs=needs)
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


@pytest.mark.parametrize("needs", [0, pytest.param(calls.ALL, marks=SLOW)])
def test_fifty_lengths_compile_a_few_kernels(needs):
    with compiling_for(90) as launches:
        for length in range(17, 67):
            calls.attention(torch.bfloat16, 64, ("padding",), length, needs=needs)
            calls.packed_attention(torch.bfloat16, 64, (), length, needs=needs)
            calls.feed_forward(torch.bfloat16, False, length=length, needs=needs)
            calls.add_norm(torch.bfloat16, 768, length=length, needs=needs)
    # Triton compiles again when a stride that holds a length starts to be a multiple of 16.
    assert len({launch.kernel.hash for launch in launches}) <= 2 * len(launches) // 50


@pytest.mark.parametrize("needs", [0, pytest.param(calls.ALL, marks=SLOW)])
def test_offsets_are_64_bit_and_counts_are_on_the_first_grid_axis(needs):
    with compiling_for(90) as launches:
        calls.attention(torch.float16, 64, EVERYTHING, bias_dtype=torch.float32, needs=needs)
        calls.packed_attention(torch.bfloat16, 64, needs=needs)
        calls.decode(torch.bfloat16, 64, ("padding",))
        calls.feed_forward(torch.bfloat16, False, needs=needs)
        calls.add_norm(torch.bfloat16, 768, needs=needs)
        calls.projections(torch.bfloat16)
        calls.rotary(torch.bfloat16, needs=needs, normed=True)
        calls.summarise_mask()
        calls.matvec(torch.bfloat16)
        calls.widen(torch.bfloat16, "4 bits nested", 576)
        calls.cache_attention(torch.bfloat16, 64, ("rotary", "padding"))
        calls.cross_entropy(torch.bfloat16, needs=needs)
    for launch in launches:
        assert len(launch.grid) == 1  # the other axes stop at 65,535
        code = launch.kernel.asm["ttir"]
        assert set(re.findall(r"tt\.addptr .*?, (?:tensor<[\dx]+)?(i\d+)>? ", code)) == {"i64"}
