"""The tuner's path on a GPU, rehearsed without one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from transformer_kernels.backends import cuda, tuning
from transformer_kernels.backends.triton import replay, tile_choice, tiles
from transformer_kernels.backends.triton.tiles import Tile
from transformer_kernels.check import workers
from transformer_kernels.functional import routing
from transformer_kernels.tune import (
    answers,
    launches,
    results,
    route_cases,
    route_jobs,
    route_work,
    target,
    tile_jobs,
    tile_sweep,
)
from transformer_kernels.tune.candidates import tiles_for

from ..card import Card, kernels
from ..support import rehearsal
from ..support.interpreter import interpreting
from ..support.offline import CALLS, compiling_for
from .command import stored, tune

CPU = torch.device("cpu")
SLOW = pytest.mark.slow
CARD_ENTRIES = tile_sweep.entries_of(rehearsal.target({}))


def on_a_card(monkeypatch, fates):
    monkeypatch.setattr(target, "find", lambda device_type: rehearsal.target(fates))


def test_the_commonest_cases_come_first_on_a_card(monkeypatch, capsys):
    on_a_card(monkeypatch, {})
    assert tune("--list", "--only", "^attention_forward .* plain|^tma_forward .* plain") == 0
    assert [name.removesuffix(" plain") for name in capsys.readouterr().out.splitlines()] == [
        "attention_forward 16bit d64",
        "tma_forward 16bit",
        "attention_forward 16bit d128",
        "attention_forward 16bit d256",
        "attention_forward fp32 d64",
        "attention_forward fp32 d128",
    ]


def test_the_tuner_knows_every_shipped_route():
    shipped = {(op, case) for ops in routing.ROUTES.values() for op in ops for case in ops[op]}
    assert shipped and shipped <= {(x.op, x.case) for x in route_cases.cases_of(90)}


def test_a_file_may_hold_every_tile_that_the_tuner_may_choose():
    for entry in CARD_ENTRIES:
        for tile in [entry.table[entry.case], *tiles_for(entry.kernel, entry.case)]:
            assert tile.impossible_field() is None, (entry, tile)


@pytest.fixture
def package_tables(monkeypatch, tmp_path):
    for module, name in ((tiles, "PATH"), (routing, "ROUTES_PATH")):
        monkeypatch.setattr(module, name, Path(shutil.copy(getattr(module, name), tmp_path)))


def test_shipping_changes_only_what_was_found(package_tables):
    before = tiles.PATH.read_text(), routing.ROUTES_PATH.read_text()
    results.ship(tuning.Tuning(""), 90)
    assert (tiles.PATH.read_text(), routing.ROUTES_PATH.read_text()) == before

    tile, winners = Tile(1, 1024, 2, 1), {0: "torch", 64: "ours"}
    found = tuning.Tuning(
        "", {}, {"cross_entropy": {"fp32 rows": tile}}, {"linear": {"16bit qkv": winners}}
    )
    results.ship(found, 123)
    tables, routes = map(json.loads, before)
    for kernel in [kernel for kernel in tables if not kernel.startswith("tma")]:
        tables[kernel]["123"] = dict(tables[kernel]["86"])
    tables["cross_entropy"]["123"]["fp32 rows"] = {"rows": 1, "cols": 1024, "warps": 2, "stages": 1}
    assert json.loads(tiles.PATH.read_text()) == tables
    shipped = json.loads(routing.ROUTES_PATH.read_text())
    assert shipped == routes | {"123": {"linear": {"16bit qkv": 64}}}


ONE_OF_EACH_KERNEL = list({entry.kernel: entry for entry in reversed(CARD_ENTRIES)}.values())


@SLOW
@pytest.mark.parametrize("entry", CARD_ENTRIES, ids=lambda entry: entry.name)
def test_every_call_that_times_an_entry_takes_its_tile(monkeypatch, entry):
    taken, look_up = [], tile_choice.look_up

    def noting(kernel, input, case):
        taken.append(f"{kernel} {'fp32' if input.dtype == torch.float32 else '16bit'} {case}")
        return look_up(kernel, input, case)

    monkeypatch.setattr(tile_choice, "look_up", noting)
    monkeypatch.setattr(replay, "with_scratch", lambda *args, **keywords: None)  # no compiling
    with compiling_for(90):
        for launch in launches.launches_for(entry.kernel, entry.case, CPU):
            taken.clear()
            launch.run()
            assert entry.name in taken


@SLOW
@pytest.mark.card(kernels="launcher")
@pytest.mark.parametrize("case", route_cases.cases_of(90), ids=lambda case: case.name)
def test_each_of_a_cards_races_is_between_our_kernel_and_torchs(monkeypatch, case):
    launched = []
    monkeypatch.setattr(replay, "with_scratch", lambda *args, **keywords: launched.append(args))
    monkeypatch.setattr(route_work, "_GPU_WIDTHS", {"narrow": 64, "medium": 1040, "wide": 2064})
    monkeypatch.setitem(routing.ROUTES, "90", {})
    work = route_work.work_for(case, route_cases.sizes_of(case)[0], torch.device("cuda", 0))
    with kernels.launches_only():
        route_jobs._rival(case, "torch", tuning.Tuning(""), work)()
        assert not launched
        route_jobs._rival(case, "ours", tuning.Tuning(""), work)()
        assert launched


@SLOW
@pytest.mark.parametrize("entry", ONE_OF_EACH_KERNEL, ids=lambda entry: entry.name)
def test_compiling_launches_nothing_and_leaves_the_timer_nothing_to_compile(entry):
    CALLS.clear()
    with compiling_for(90) as compiled:
        tile_jobs.compile_tile(entry, entry.table[entry.case])
    assert not CALLS
    with compiling_for(90) as launched:
        for launch in launches.launches_for(entry.kernel, entry.case, CPU):
            launch.run()
    assert [x.kernel for x in compiled] == [x.kernel for x in launched]
    assert any(x.kernel.name.startswith(entry.kernel) for x in launched)


@SLOW
@pytest.mark.parametrize("entry", ONE_OF_EACH_KERNEL, ids=lambda entry: entry.name)
def test_a_sound_tile_passes_the_check_of_its_answers(monkeypatch, entry):
    """A result that depends on the tile, or is left unwritten, would fail every candidate."""
    sizes = {"_WIDTH": 128, "_HIDDEN": 256, "_LARGE_WIDTH": 64, "_LARGE_HIDDEN": 96, "_LONG": 300}
    sizes |= dict.fromkeys(("_ATTENTION_TOKENS", "_PADDED_LENGTH", "_CAUSAL_LENGTH"), 144)
    sizes |= {"_EXPERTS": 8, "_CHOICES": 2, "_EXPERT_WIDTH": 256, "_EXPERT_HIDDEN": 192}
    sizes |= {"_EXPERT_TOKENS": {"few": (8,), "short": (100,), "long": (600,)}}
    for name, size in (sizes | {"_LOSS_TOKENS": 2, "_CACHES": [(1, 600)]}).items():
        monkeypatch.setattr(launches, name, size)

    def normal(operands, *shape, scale=1.0):
        return torch.randn(shape, dtype=torch.bfloat16) * scale

    monkeypatch.setattr(launches._Operands, "_normal", normal)
    shipped = entry.table[entry.case]
    other = next(x for x in tiles_for(entry.kernel, entry.case) if x.cols != shipped.cols)
    monkeypatch.setattr(cuda, "architecture", lambda index: 90)
    monkeypatch.setattr(cuda, "multiprocessors", lambda index: 132)
    with interpreting():
        launch = launches.launches_for(entry.kernel, entry.case, CPU)[0]
        torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
        try:
            expected = tile_jobs._results(tile_jobs._with_own_logits(launch))
            with tile_jobs._trying(entry, other):
                found = tile_jobs._results(tile_jobs._with_own_logits(launch))
        finally:
            torch.use_deterministic_algorithms(False)
    assert answers.agree(found, expected, torch.bfloat16)


@SLOW
@pytest.mark.card(kernels="launcher")
def test_the_fastest_sound_tile_wins_whatever_befalls_the_others(
    monkeypatch, capsys, package_tables
):
    fates = {
        (2048, 4): "crashes",
        (4096, 4): "loses the context",
        (8192, 8): 0.5,
        (8192, 16): "is wrong",
        (16384, 32): 0.7,
    }
    on_a_card(monkeypatch, fates)
    for name, value in Card(kernels="launcher").environment().items():
        monkeypatch.setenv(name, value)
    assert tune("--only", "cross_entropy 16bit|route linear 16bit qkv", "--verbose", "--ship") == 0
    found, printed = stored("cuda"), capsys.readouterr().out
    assert found.tiles == {"cross_entropy": {"16bit rows": Tile(1, 8192, 8, 1)}}
    assert all(x in printed for x in ("process died", "illegal memory", "answers differ", "2.00x"))
    assert found.routes == {"linear": {"16bit qkv": {0: "torch", 2048: "ours"}}}
    assert json.loads(tiles.PATH.read_text())["cross_entropy"]["90"]["16bit rows"]["cols"] == 8192


class FakeTimer:
    def __init__(self, times):
        self._times = times

    def call(self, function, entry, tile, device):
        seconds, spilled = self._times[tile.cols].pop(0)
        if seconds is None:
            raise workers.Failed("its answers differ")
        return tile_jobs.Timed([seconds], spilled)


STEADY = [(1.0, 0)] * 4


@pytest.mark.parametrize(
    ("other", "wins"),
    [
        ([(0.9, 0)] * 4, True),
        ([(0.99, 0)] * 4, False),
        ([(0.5, 8)] * 4, False),
        ([(0.5, 0), *STEADY], False),
        ([(0.5, 0), (0.5, 0), (None, 0)], False),
    ],
    ids=["faster", "within the noise", "spills", "lucky once", "wrong once"],
)
def test_a_tile_has_to_beat_the_shipped_one_clearly_and_repeatedly(other, wins):
    entry, done = tile_jobs.TileEntry(90, "cross_entropy", "16bit rows"), workers.Future()
    shipped, rival = entry.table[entry.case], Tile(1, 64, 4, 1)
    done.set_result(None)
    timer = FakeTimer({shipped.cols: list(STEADY), rival.cols: list(other)})
    outcome = tile_sweep._choose(entry, {shipped: done, rival: done}, timer, rehearsal.target({}))
    assert outcome.tile == (entry, rival if wins else shipped)
