"""The library obeys a sound tuning file, and runs on its defaults beside any other."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cuda, hardware, tuning
from transformer_kernels.backends.triton import tile_choice, tiles
from transformer_kernels.backends.triton.tiles import Tile
from transformer_kernels.bench import machine
from transformer_kernels.functional import routing
from transformer_kernels.functional.cpu_routes import CpuRoutes, guesses, left_to_torch_on

from .gpu_proofs import calls
from .support.models import Kernels, assert_same
from .support.offline import compiling_for
from .support.rehearsal import NAME
from .support.servers import ROOT
from .swap.test_families import family_pair, inputs_for
from .swap.test_generation import prompts_for

# As the first release with a tuner wrote it, but for entries that no release knows. Never edit it.
VERSION_1 = (Path(__file__).parent / "tuning_files/version_1.json").read_text()
HALVES = torch.empty(0, dtype=torch.bfloat16)
LOSS_TILE = '"16bit rows": {"rows": 1, "cols": 2048, "warps": 4, "stages": 1}'


def forget_files():
    for cached in (tuning.for_cpu, tuning.for_gpu, tuning._stored, routing._tuned_sizes):
        cached.cache_clear()


@pytest.fixture
def card_file(monkeypatch, tmp_path):
    """Where a card that has just been found looks for its file."""
    monkeypatch.setenv("TK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hardware, "gpu_name", lambda index: NAME)
    monkeypatch.setattr(cuda, "architecture", lambda index: 90)
    monkeypatch.setattr(tile_choice, "_failed", set())
    forget_files()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "transformer_kernels")
        yield tuning.path_for("cuda", NAME)
    forget_files()


def loss_tile():
    return tile_choice.look_up("cross_entropy", HALVES, "rows")


def test_the_tests_never_read_the_developers_own_files():
    assert not tuning.folder().is_dir()


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    monkeypatch.setenv("TK_CACHE_DIR", "~/tuned")
    assert tuning.folder() == Path("/home/ada/tuned")
    monkeypatch.delenv("TK_CACHE_DIR")
    assert tuning.folder() == Path("/scratch/transformer_kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning.folder() == Path("/home/ada/.cache/transformer_kernels")


def test_processors_that_hide_their_names_have_files_of_their_own(monkeypatch):
    xeon, arm = {"model name": "Xeon", "cpu family": "6"}, {"CPU implementer": "0x41"}
    every = [xeon | {"model": "85"}, xeon | {"model": "106"}]
    every += [arm | {"CPU part": "0xd0c"}, arm | {"CPU part": "0xd40"}]
    monkeypatch.setattr(hardware, "processor_fields", iter(every).__next__)
    assert len({tuning.path_for("cpu", hardware.cpu_name()) for _ in every}) == 4


def test_a_version_1_file_opens_and_what_no_longer_exists_is_skipped(card_file):
    card_file.write_text(VERSION_1)
    assert loss_tile() == Tile(rows=1, cols=2048, warps=4, stages=1)
    assert tile_choice.look_up("key_backward", HALVES, "d128 plain") == Tile(
        rows=32, cols=64, warps=4, stages=3, registers=168, values_apart=True
    )
    untuned = tile_choice.look_up("key_backward", HALVES, "d64 plain")
    assert untuned == tiles.TABLES["key_backward"][90]["16bit d64 plain"]
    assert [routing.pays_on_gpu("linear", HALVES, "qkv", n) for n in (2047, 2048)] == [False, True]
    assert not routing.pays_on_gpu("attention", HALVES, "d64 padded", 1 << 40)
    assert routing.pays_on_gpu("attention", HALVES, "d128 padded", 1)


def test_another_cards_file_in_the_same_folder_is_passed_over(card_file):
    other = VERSION_1.replace(NAME, "Other (sm_90)")
    tuning.path_for("cuda", "Other (sm_90)").write_text(other)
    assert loss_tile() == tiles.TABLES["cross_entropy"][90]["16bit rows"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (VERSION_1, "", "it is not JSON"),
        (VERSION_1[200:], "", "it is not JSON"),
        (VERSION_1, "[" * 100_000, "it is not JSON"),
        (VERSION_1, "[]", "must be an object"),
        ('"format_version": 1', '"format_version": 2, "more": 0', "format version 2"),
        ('"format_version": 1', '"format_version": "1"', "format_version must be"),
        (NAME, "Other (sm_90)", "it is for 'Other"),
        (f'"{NAME}"', "null", "does not name its hardware"),
        ('"routes"', '"route"', "unknown field 'route'"),
        (LOSS_TILE, '"16bit rows": [1, 2048, 4, 1]', "cross_entropy 16bit rows must be an object"),
        ('"values_apart"', '"apart"', "unknown field 'apart'"),
        ('"stages": 3, ', "", "lacks the field 'stages'"),
        ('"cols": 64', '"cols": 48', "key_backward 16bit d128 plain cannot have cols 48"),
        ('"cols": 64', '"cols": 64.0', "cannot have cols 64.0"),
        ('"stages": 3', '"stages": true', "cannot have stages true"),
        ("168", "300", "cannot have registers 300"),
        ('"values_apart": true', '"values_apart": "no"', 'cannot have values_apart "no"'),
        ('"2048": "ours"', '"2k": "ours"', "linear 16bit qkv must map sizes"),
        ('"2048": "ours"', '"2048": ["ours"]', "linear 16bit qkv must map sizes"),
        ('"0": "torch", ', "", "must start at size 0"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_ignored_with_one_warning(card_file, old, new, cause):
    card_file.write_text(VERSION_1.replace(old, new))
    with pytest.warns(RuntimeWarning) as seen:
        assert loss_tile() == tiles.TABLES["cross_entropy"][90]["16bit rows"]
        assert routing.pays_on_gpu("attention", HALVES, "d64 padded", 1)
        tuning.for_gpu(1)  # a second card of the same kind
    (warning,) = seen
    assert str(card_file) in str(warning.message) and cause in str(warning.message)


def test_a_file_that_cannot_be_read_is_ignored_too(card_file):
    card_file.mkdir()
    with pytest.warns(RuntimeWarning, match="Is a directory"):
        assert loss_tile() == tiles.TABLES["cross_entropy"][90]["16bit rows"]


def test_an_interrupted_write_leaves_the_old_file_whole(card_file, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    card_file.write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuning.write(card_file, tuning.Tuning(NAME))
    assert card_file.read_text() == VERSION_1 and list(card_file.parent.iterdir()) == [card_file]


def test_a_file_reads_back_as_it_was_written(card_file):
    card_file.write_text(VERSION_1)
    first = tuning.read(card_file, NAME)
    tuning.write(card_file, first)
    assert tuning.read(card_file, NAME) == first


def test_a_launch_takes_the_tuned_tile(card_file):
    card_file.write_text(VERSION_1)
    with compiling_for(90) as launches:
        calls.cross_entropy(torch.bfloat16)
    assert [x.kernel.metadata.num_warps for x in launches] == [4]


@pytest.mark.parametrize(
    "tile",
    [
        Tile(64, 64, 4, 3),  # a product's tile needs a depth
        pytest.param(Tile(128, 128, 8, 16, depth=64), marks=pytest.mark.slow),  # 512 KB
    ],
    ids=["does not compile", "does not fit"],
)
def test_a_tuned_tile_that_fails_gives_way_to_the_shipped_one(card_file, tile):
    tuning.write(card_file, tuning.Tuning(NAME, tiles={"hidden_forward": {"16bit plain": tile}}))
    with compiling_for(90) as launches:
        with pytest.warns(RuntimeWarning, match=f"hidden_forward 16bit plain.*{card_file}"):
            calls.feed_forward(torch.bfloat16, gated=False, training=True)
        calls.feed_forward(torch.bfloat16, gated=False, training=True, length=336)
    shipped = tiles.TABLES["hidden_forward"][90]["16bit plain"]
    assert [x.kernel.metadata.num_stages for x in launches] == [shipped.stages] * 2


@pytest.mark.parametrize("error", [ValueError("bad input"), torch.OutOfMemoryError("full")])
def test_a_fault_of_the_call_itself_does_not_cost_it_the_tuned_tile(card_file, error):
    def launcher():
        loss_tile()
        raise error

    card_file.write_text(VERSION_1)
    with pytest.raises(type(error)):
        tile_choice.with_fallback(launcher)
    assert loss_tile().cols == 2048


def test_info_names_the_file_in_use_and_one_that_is_ignored(card_file):
    assert machine.facts()["tuning"] == f"none for this hardware in {card_file.parent}"
    path = tuning.path_for("cpu", hardware.cpu_name())
    tuning.write(path, tuning.Tuning(hardware.cpu_name()))
    forget_files()
    assert machine.facts()["tuning"] == str(path)
    path.write_text("{")
    forget_files()
    with pytest.warns(RuntimeWarning):
        assert machine.facts()["tuning"].startswith(f"{path} (ignored: it is not JSON")


def test_a_new_process_obeys_the_processors_file(card_file):
    routes = {"linear": {"fp32 inference": {0: "torch", 8: "ours"}, "retired": {0: "torch"}}}
    name = hardware.cpu_name()
    tuning.write(tuning.path_for("cpu", name), tuning.Tuning(name, routes=routes))
    card_file.write_text("A card's file is not read before its first call.")
    code = """
import torch, transformer_kernels
from transformer_kernels.functional.linear import route_of
print(*(route_of("plain", [torch.ones(n, 4)]) for n in (7, 8)), torch.cuda.is_initialized())
"""
    command = [sys.executable, "-W", "error:transformer_kernels", "-c", code]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "torch native False\n"


@pytest.fixture
def measured(monkeypatch):
    """Lays routes over those of a processor on which our kernels take everything."""
    return lambda **table: monkeypatch.setattr(routing, "CPU_ROUTES", CpuRoutes(guesses({}), table))


def kernels_of(function, *args, **keywords):
    with Kernels() as kernels:
        function(*args, **keywords)
    return set(kernels.calls)


BETWEEN_16_AND_64 = {0: "torch", 16: "ours", 64: "torch"}


def call_of(op, size):
    if op == "attention":
        return [torch.randn(1, 2, size, 8) for _ in "qkv"]
    x, weight = torch.randn(size, 8), torch.randn(8, 8)
    return [x, weight] if op == "linear" else [x, weight, None, weight, None]


@pytest.mark.parametrize("op", ["linear", "feed_forward", "attention"])
@pytest.mark.parametrize("use", ["inference", "training"])
def test_auto_takes_the_measured_winner_for_each_size_use_and_dtype(measured, op, use):
    case = f"fp32 dense {use}" if op == "attention" else f"fp32 {use}"
    measured(
        **{op: {case: {0: "torch", 32: "ours", 64: "torch"}}}, small={"fp32 attention": {0: "ours"}}
    )

    def is_ours(size, training=use == "training", dtype=torch.float32):
        operands = [
            x if x is None else x.to(dtype).requires_grad_(training) for x in call_of(op, size)
        ]
        return bool(kernels_of(getattr(tk.functional, op), *operands))

    assert [is_ours(size) for size in (31, 32, 63, 64)] == [False, True, True, False]
    assert is_ours(64, training=use != "training") and is_ours(64, dtype=torch.bfloat16)
    with tk.backend("native"):
        assert is_ours(64)


def test_small_calls_follow_the_measured_limit_of_their_dtype(measured):
    measured(small={"fp32 layer_norm": {0: "torch", 64: "ours"}})
    ours = lambda x: bool(kernels_of(tk.functional.layer_norm, x, [8]))  # noqa: E731
    assert ours(torch.randn(8, 8))
    assert not ours(torch.randn(7, 8)) and not ours(torch.randn(8, 8).half())


def test_a_route_that_depends_on_size_compiles_whole(measured):
    measured(linear={"fp32 inference": BETWEEN_16_AND_64})
    graphs = []

    def backend(graph, inputs):
        graphs.append("linear_forward" in graph.code)
        return graph

    linear = lambda x, weight: tk.functional.linear(x, weight)  # noqa: E731
    compiled = torch.compile(linear, backend=backend, fullgraph=True, dynamic=True)
    for size in (9, 10, 16, 63, 64, 500):
        x, weight = call_of("linear", size)
        torch.testing.assert_close(compiled(x, weight), x @ weight.T)
    assert graphs == [False, True, False]


@pytest.mark.parametrize("training", [False, True])
def test_a_planned_layer_follows_the_routes_as_its_batch_changes(measured, training):
    use = "training" if training else "inference"
    measured(**{op: {f"fp32 {use}": BETWEEN_16_AND_64} for op in ("linear", "feed_forward")})
    stock, fast = family_pair("BERT", "cpu", options={"skip_padding": False})
    for batch in (2, 4, 16, 4):
        ids = torch.randint(1, 50, (batch, 6))
        with torch.set_grad_enabled(training), Kernels() as kernels:
            ours = fast.base_model(ids).last_hidden_state
        fused = {"qkv_forward", "feed_forward_forward"}
        assert fused & set(kernels.calls) == (fused if batch == 4 else set())
        assert_same(ours, stock.base_model(ids).last_hidden_state, atol=1e-4)


def test_generation_follows_the_route_of_its_fused_products(measured):
    measured(decode_linear={"fp32 inference": {0: "torch", 4: "ours"}})
    stock, fast = family_pair("Llama", "cpu")
    for batch in (3, 4):
        prompts = prompts_for(stock, batch) | {"min_new_tokens": 6, "max_new_tokens": 6}
        with Kernels() as kernels:
            tokens = fast.generate(**prompts)
        assert kernels.calls["decode_attention"]
        assert bool(kernels.calls["decode_linear"]) == (batch == 4)
        assert torch.equal(tokens, stock.generate(**prompts))


def test_another_vendors_routes_hold_inside_their_block_alone():
    stock, fast = family_pair("BERT", "cpu")
    inputs = inputs_for(stock, 3, 20)
    with torch.no_grad(), routing.routed_as("amd"):
        with routing.routed_as("intel"):
            on_intel = kernels_of(fast, **inputs)
        assert kernels_of(fast, **inputs) - on_intel >= {"qkv_forward"}
    assert "feed_forward_forward" in on_intel and "linear_forward" not in on_intel


@pytest.mark.parametrize(
    ("vendor", "has_amx", "op", "case", "winners"),
    [
        ("amd", False, "linear", "bf16 training", {0: "ours"}),
        ("intel", False, "linear", "fp32 inference", {0: "torch"}),
        ("intel", False, "feed_forward", "bf16 inference", {0: "ours"}),
        ("intel", False, "decode_linear", "fp32 inference", {0: "ours", 17: "torch"}),
        ("intel", True, "feed_forward", "bf16 inference", {0: "ours", 5: "torch"}),
        ("intel", True, "attention", "bf16 padded training", {0: "torch"}),
        ("intel", True, "attention", "fp16 padded training", {0: "ours"}),
        ("arm", False, "attention", "fp16 dense inference", {0: "torch"}),
        ("arm", False, "attention", "fp16 dense decode", {0: "ours"}),
        ("arm", False, "decode_linear", "fp16 inference", {0: "ours", 5: "torch"}),
    ],
)
def test_untuned_routes_are_the_documented_ones(vendor, has_amx, op, case, winners):
    assert guesses(left_to_torch_on(vendor, has_amx))[op][case] == winners


def test_a_shipped_route_for_an_architecture_overrides_the_default(card_file, monkeypatch):
    pays = lambda kind, size: routing.pays_on_gpu("attention", HALVES, kind, size)  # noqa: E731
    monkeypatch.setitem(routing.ROUTES, "90", {})
    assert pays("d64 padded", 1) and not pays("d64 dense", 1 << 40)
    routing.ROUTES["90"]["attention"] = {"16bit d64 padded": None, "16bit d64 dense": 100}
    assert not pays("d64 padded", 1 << 40) and pays("d128 padded", 1)
    assert pays("d64 dense", 100) and not pays("d64 dense", 99)
