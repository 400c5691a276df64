"""The kernels of a mixture of experts, through the real launcher, Triton's compiler and ptxas."""

import re

import pytest
import torch

from ..support.offline import disassemble
from . import calls
from .test_triton_compiles import DTYPES, SLOW, assert_fast, compiling_for, entries

BF16, EVERY_GRADIENT = torch.bfloat16, 0b111111
PRODUCTS = ("hidden_forward", "product", "hidden_backward", "weight_backward")
# The models and the count of tokens that take each case of the first product's tiles.
CASES = {
    "long gated": (["qwen", "llama4"], 320),
    "long": (["gpt-oss", "nllb"], 320),
    "short": (["qwen", "gpt-oss"], 17),
    "few": (["qwen", "gpt-oss", "llama4"], 2),
}


def name_of(launch):
    return launch.kernel.name.removeprefix("moe_").removesuffix("_kernel")


def assert_products_are_fast(launches, architecture):
    for launch in launches:
        if name_of(launch) in PRODUCTS:
            assert_fast(launch, architecture)
            # Rows that are gathered or interleaved must still be copied ahead, 16 bytes at a time.
            copies = [x for x in disassemble(launch.kernel).instructions if "LDGSTS" in x]
            assert copies and all("128" in x.rpartition(".")[2] or "128.Z" in x for x in copies)
            buffers = re.findall(r"local_alloc.*memdesc<(\d)x\d+x\d+x", launch.kernel.asm["ttgir"])
            assert len([x for x in buffers if int(x) > 1]) >= 2, (
                f"{name_of(launch)} is not pipelined"
            )


@pytest.mark.parametrize(
    ("architecture", "case"), [x for x in entries("moe_hidden_forward", []) if "few" not in x.id]
)
def test_forward(architecture, case):
    """Covers the table of the second product too."""
    precision, size = case.split(maxsplit=1)
    models, tokens = CASES[size]
    with compiling_for(architecture) as launches:
        for model, dtype in zip(models, DTYPES[precision], strict=False):
            calls.moe(dtype, model, tokens, training=True)
    assert [*map(name_of, launches[:4])] == ["sort", "hidden_forward", "product", "sum"]
    assert_products_are_fast(launches if precision == "16bit" else (), architecture)


@pytest.mark.parametrize(("architecture", "case"), entries("moe_hidden_backward", []))
def test_backward(architecture, case):
    """Covers the table of the weights' gradients too."""
    precision, _ = case.split()
    with compiling_for(architecture) as launches:
        calls.moe(DTYPES[precision][0], "gpt-oss", needs=EVERY_GRADIENT)
        for model in ("qwen", "llama4") if architecture in (80, 90) else ():
            calls.moe(DTYPES[precision][-1], model, needs=EVERY_GRADIENT)
    assert_products_are_fast(launches if precision == "16bit" else (), architecture)
    assert not any(re.search(r"\b(atom|red)\.", x.kernel.asm["ptx"]) for x in launches)


@pytest.mark.parametrize(("architecture", "case"), entries("moe_few", [(90, "16bit few")]))
def test_a_few_tokens_take_two_launches(architecture, case):
    precision, size = case.split()
    models, tokens = CASES[size]
    for model in models[:1] if architecture == 90 else models:
        with compiling_for(architecture) as launches:
            calls.moe(DTYPES[precision][0], model, tokens)
        assert [*map(name_of, launches)] == ["hidden_forward", "few"]
        assert "__assertfail" in launches[0].kernel.asm["ptx"]
        for launch in launches if precision == "16bit" else ():
            listing = disassemble(launch.kernel)
            assert listing.count("HMMA") and listing.count(r"LDGSTS\..*128")
            assert listing.stack_bytes == 0 or architecture == 100


def test_one_token_of_qwen3_keeps_an_h100s_memory_busy():
    """At 3.35 TB/s and 700 ns, 2.3 MB must be under way. All the programs run at once."""
    x, routing = torch.empty(1, 2048, dtype=BF16), torch.zeros(1, 8, dtype=torch.int64)
    w_in, w_out = (torch.empty(128, *s, dtype=BF16) for s in ((1536, 2048), (2048, 768)))
    layers = (w_in, None, w_out, None, x, *calls.MIXTURES["qwen"][3], False)
    with compiling_for(90) as launches:
        calls.launch_triton("moe_forward", x, routing, routing.to(BF16), *layers)
    for launch in launches:
        kernel, (programs,) = launch.kernel, launch.grid
        registers = disassemble(kernel).registers * 32 * kernel.metadata.num_warps
        resident = min((227 << 10) // (kernel.metadata.shared + 1024), (64 << 10) // registers)
        assert 0.9 * 132 <= programs <= resident * 132
        assert programs / (-(-programs // 132) * 132) > 0.9  # each multiprocessor has as many
        # Of the tokens' and the weights' buffers, the second is never the smaller.
        assert programs * kernel.metadata.shared / 2 > 2 * 2.3e6


@SLOW
def test_no_count_of_tokens_or_experts_is_compiled_in_and_offsets_are_64_bit():
    with compiling_for(90) as launches:
        for count in range(2, 17):
            calls.moe(BF16, "gpt-oss", count, experts=count)
            calls.moe(BF16, "gpt-oss", 300 + count, training=True, experts=count)
            calls.moe(BF16, "gpt-oss", 300 + count, needs=EVERY_GRADIENT, experts=count)
    # The partial sums' stride holds the count of choices, which may be a multiple of 16 or not.
    assert len({launch.kernel.hash for launch in launches}) <= len(launches) // 15 + 2
    for launch in launches[: len(launches) // 15]:
        code = launch.kernel.asm["ttir"]
        assert set(re.findall(r"tt\.addptr .*?, (?:tensor<[\dx]+)?(i\d+)>? ", code)) == {"i64"}
        assert len(launch.grid) == 1
        asserts = "__assertfail" in launch.kernel.asm["ptx"]
        assert asserts == (name_of(launch) == "sort" or launch in launches[:2])


@SLOW
def test_odd_shapes_and_each_gradient_alone_compile():
    with compiling_for(90) as launches:
        for model in ("llama4", "nllb"):
            calls.moe(torch.float16, model, 1, features=1, experts=1)
            calls.moe(torch.float16, model, 1, training=True, features=5, experts=1)
        for bit in (1, 2, 4):
            calls.moe(torch.float16, "nllb", 1, needs=1 << bit, features=1, experts=1)
    assert all(launch.kernel.asm["cubin"] for launch in launches)
