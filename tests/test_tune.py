"""`transformer-kernels tune`: its choices, its budget, its files, and the GPU's path rehearsed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from transformer_kernels import cli
from transformer_kernels.backends import cuda, hardware, tuning
from transformer_kernels.backends.triton import replay, tile_choice, tiles
from transformer_kernels.backends.triton.tiles import Tile
from transformer_kernels.check import workers
from transformer_kernels.functional import routing
from transformer_kernels.functional.cpu_routes import guesses, left_to_torch_on
from transformer_kernels.tune import (
    answers,
    contention,
    launches,
    results,
    route_cases,
    route_jobs,
    route_sweep,
    route_work,
    target,
    tile_jobs,
    tile_sweep,
)
from transformer_kernels.tune.candidates import tiles_for
from transformer_kernels.tune.outcome import Outcome
from transformer_kernels.tune.route_cases import Case
from transformer_kernels.tune.route_jobs import Lap

from .support import host_work, rehearsal
from .support.interpreter import interpreting
from .support.offline import CALLS, compiling_for
from .support.servers import ROOT

CPU = torch.device("cpu")
SLOW = pytest.mark.slow
CARD_ENTRIES = tile_sweep.entries_of(rehearsal.target({}))


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(routing, "CPU_ROUTES", routing.CPU_ROUTES)  # which a race replaces
    return tmp_path / "cache"


def tune(*options):
    return cli.main(["tune", *map(str, options)])


def on_a_card(monkeypatch, fates):
    monkeypatch.setattr(target, "find", lambda device_type: rehearsal.target(fates))


def stored(device_type="cpu"):
    name = hardware.cpu_name() if device_type == "cpu" else rehearsal.NAME
    return tuning.read(tuning.path_for(device_type, name), name)


# The choice between two rivals


OURS, TORCH, TIE = ({"ours": x, "torch": 1.0} for x in (0.5, 2.0, 0.95))


@pytest.mark.parametrize(
    ("races", "winner"),
    [
        ([(TORCH, True)], "torch"),
        ([(TIE, True)], None),
        ([(OURS, True), (OURS, True)], "ours"),
        ([(OURS, True), (TIE, True)], None),
        ([(OURS, True), (TORCH, True)], None),
        ([(OURS, False), (OURS, False), (OURS, True), (TIE, True)], None),
        ([(TIE, False), (OURS, True), (OURS, False), (OURS, True)], "ours"),
    ],
)
def test_a_default_gives_way_only_to_two_clear_and_undisturbed_wins(monkeypatch, races, winner):
    races = list(races)
    monkeypatch.setattr(contention, "watched", lambda race: races.pop(0))
    assert route_jobs.decide(dict, 1, default="torch", margin=1.1).winner == winner
    assert not races


def test_a_machine_that_stays_busy_decides_nothing(monkeypatch):
    monkeypatch.setattr(contention, "watched", lambda race: (OURS, False))
    with pytest.raises(TimeoutError, match="too busy"):
        route_jobs.decide(dict, 1, default="torch", margin=1.1)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not count")
def test_another_program_on_our_core_is_noticed():
    def spin():
        end = time.monotonic() + 0.2
        while time.monotonic() < end:
            pass

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        assert not contention.watched(spin)[1]
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("case", "verdicts", "expected"),
    [
        ("linear fp32 inference", {1: "ours", 4: "ours", 16: None}, {0: "ours", 8: "torch"}),
        ("linear fp32 inference", {4: "torch", 16: "ours"}, {0: "torch", 8: "ours"}),
        ("linear fp32 training", {1: None, 4: "torch", 16: None}, {0: "torch"}),
        ("feed_forward bf16 inference", {1: None, 4: None, 16: None}, {0: "ours", 5: "torch"}),
        ("feed_forward bf16 inference", {1: None, 4: "ours", 16: "ours"}, {0: "ours"}),
        ("attention bf16 packed training", {32: "ours", 128: None}, {0: "torch"}),
        ("attention bf16 packed training", {32: "ours", 128: "ours"}, {0: "ours"}),
        ("small fp32 projection_input", {256: "ours", 512: None}, {0: "torch", 256: "ours"}),
        ("small fp32 projection_input", {512: None, 1024: "torch"}, {0: "torch", 2048: "ours"}),
    ],
)  # fmt: skip
def test_a_processors_winners_by_size(monkeypatch, case, verdicts, expected):
    monkeypatch.setattr(routing, "GUESSED_CPU_ROUTES", guesses(left_to_torch_on("intel", True)))
    laps = [Lap(size, {}, winner) for size, winner in verdicts.items()]
    assert route_sweep.winners_of(Case(None, *case.split(" ", 1)), laps) == expected


def test_a_cards_route_is_the_size_from_which_ours_always_wins():
    verdicts = {128: "ours", 1024: "torch", 4096: "ours", 12288: "ours"}
    laps = [Lap(size, {}, winner) for size, winner in verdicts.items()]
    case = Case(123, "linear", "16bit qkv")
    assert route_sweep.winners_of(case, laps) == {0: "torch", 2048: "ours"}


@pytest.mark.parametrize("fault", [float("nan"), float("inf"), 9.0])
def test_one_bad_value_among_a_million_is_a_wrong_answer(fault):
    expected = [torch.randn(1000), torch.empty(0), torch.randn(1 << 20)]
    found = [x.bfloat16() for x in expected]
    assert answers.agree(found, expected, torch.bfloat16)
    found[2][5] = fault
    assert not answers.agree(found, expected, torch.bfloat16)


def test_a_route_with_wrong_answers_is_not_raced(monkeypatch):
    monkeypatch.setattr(torch, "layer_norm", lambda x, *rest: x)
    case = Case(None, "small", "fp32 layer_norm")
    with pytest.raises(ArithmeticError, match="answers differ"):
        route_jobs.measure(case, case.default, tuning.Tuning(""), CPU)


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=[] if "fp32" in x.case else SLOW) for x in route_cases.cases_of(None)],
    ids=lambda case: case.name,
)
def test_each_of_a_processors_races_is_between_our_kernel_and_another_way(monkeypatch, case):
    monkeypatch.setattr(route_work, "_MODEL_BYTES", 0)
    monkeypatch.setattr(routing, "GUESSED_CPU_ROUTES", guesses({}))
    # An earlier run's limit for small calls must not decide the race.
    found = tuning.Tuning("", routes={"small": {"fp32 attention": {0: "torch", 1 << 20: "ours"}}})
    work = route_work.work_for(case, route_cases.sizes_of(case)[0], CPU)
    ran = {}
    for name, rival in route_jobs._checked_rivals(case, found, work).items():
        # The redirecting mode steps aside for a dispatch mode, so the profiler has to count.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            rival()
        ran[name] = {x.name for x in profile.events() if x.name.startswith("transformer_kernels")}
    assert ran["ours"] - ran["torch"]
    assert not ran["torch"] or case.op == "decode_linear"


# Workers


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


# The command


def test_a_budget_too_short_for_any_case_is_kept_and_stores_nothing(cache, capsys):
    start = time.monotonic()
    assert tune("--device", "cpu", "--seconds", 0.3) == 0
    assert time.monotonic() - start < 2
    assert "Nothing was stored" in capsys.readouterr().out and not list(cache.iterdir())


def fake_sweep(monkeypatch, *outcomes, then=None):
    def sweep(cases, *rest):
        yield from outcomes
        if then:
            raise then

    monkeypatch.setattr(route_sweep, "sweep", sweep)


def route(op, case, winner="torch"):
    return Outcome(
        f"route {op} {case}", winner, route=(Case(None, op, case), {0: winner}), gain=1.5
    )


def test_runs_add_up_and_each_starts_with_what_the_file_lacks(monkeypatch, capsys):
    fake_sweep(monkeypatch, route("linear", "fp32 inference"), then=KeyboardInterrupt)
    assert tune("--device", "cpu") == 130
    failure = Outcome("route linear fp16 training", "its answers differ", failed=True)
    fake_sweep(monkeypatch, failure, route("linear", "bf16 training"), then=workers.OutOfTime)
    assert tune("--device", "cpu") == 1
    assert stored().routes == {
        "linear": {x: {0: "torch"} for x in ("fp32 inference", "bf16 training")}
    }
    printed = capsys.readouterr().out
    assert "FAILED  route linear fp16 training" in printed and "\x1b" not in printed
    assert tune("--device", "cpu", "--list", "--only", "^route linear") == 0
    order = ["fp32 training", "bf16 inference", "fp16 inference", "fp16 training"]
    order += ["fp32 inference", "bf16 training"]
    assert capsys.readouterr().out.splitlines() == [f"route linear {case}" for case in order]


def test_two_runs_at_once_keep_each_others_cases():
    first, second = (results.Results(target.find("cpu"), None) for _ in range(2))
    first.make_folder()
    first.add(route("linear", "fp32 inference"))
    second.add(route("feed_forward", "fp32 inference"))
    assert stored().routes.keys() == {"linear", "feed_forward"}


def test_a_damaged_file_in_the_cache_is_replaced(monkeypatch, cache):
    cache.mkdir()
    tuning.path_for("cpu", hardware.cpu_name()).write_text("{")
    fake_sweep(monkeypatch, route("linear", "fp32 inference"))
    assert tune("--device", "cpu") == 0 and stored().routes


@pytest.mark.parametrize(
    ("content", "in_cache", "cause"),
    [
        ("my notes", False, "it is not JSON"),
        ('{"format_version": 1, "hardware": "Other"}', False, "it is for 'Other'"),
        ('{"format_version": 2}', True, "format version 2"),
    ],
)
def test_a_file_that_may_be_worth_keeping_is_not_overwritten(
    cache, capsys, content, in_cache, cause
):
    cache.mkdir()
    path = tuning.path_for("cpu", hardware.cpu_name()) if in_cache else cache / "named.json"
    path.write_text(content)
    assert tune("--device", "cpu", *(() if in_cache else ("--output", path))) == 2
    assert cause in capsys.readouterr().err and path.read_text() == content


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "no such case"], "matches no case"),
        (["--only", "("], "not a regular expression"),
        (["--seconds", "nan"], "seconds above 0"),
        (["--seconds", "0"], "seconds above 0"),
        (["--output", ROOT], "not a regular file"),
        (["--ship"], "needs a GPU"),
        (["--output", f"{__file__}/tuning.json"], "Not a directory"),
    ],
)
def test_bad_options_are_named_before_any_work(capsys, options, cause):
    try:
        status = tune("--device", "cpu", *options)
    except SystemExit as refusal:
        status = refusal.code
    printed = capsys.readouterr()
    assert status == 2 and cause in printed.err and not printed.out


@SLOW
def test_a_killed_run_keeps_its_finished_cases_and_leaves_no_worker(tmp_path):
    path = tmp_path / "new/tuning.json"
    options = ["--device", "cpu", "--only", "attention .* (dense|padded)", "--output", path]
    command = [sys.executable, "-m", "transformer_kernels", "tune", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        line = next(x for x in run.stdout if x.startswith(("kept", "changed")))
        (worker,) = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        run.send_signal(signal.SIGKILL)
    assert any(f"{x}:" in line for x in tuning.read(path, hardware.cpu_name()).routes["attention"])
    deadline = time.monotonic() + 10
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


# The GPU's path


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
@pytest.mark.parametrize("case", route_cases.cases_of(90), ids=lambda case: case.name)
def test_each_of_a_cards_races_is_between_our_kernel_and_torchs(monkeypatch, case):
    launched = []
    monkeypatch.setattr(replay, "with_scratch", lambda *args, **keywords: launched.append(args))
    monkeypatch.setattr(route_work, "_GPU_WIDTHS", {"narrow": 64, "medium": 1040, "wide": 2064})
    monkeypatch.setitem(routing.ROUTES, "90", {})
    work = route_work.work_for(case, route_cases.sizes_of(case)[0], CPU)
    with host_work.gpu_routes():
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
    entry, done = tile_jobs.Entry(90, "cross_entropy", "16bit rows"), workers.Future()
    shipped, rival = entry.table[entry.case], Tile(1, 64, 4, 1)
    done.set_result(None)
    timer = FakeTimer({shipped.cols: list(STEADY), rival.cols: list(other)})
    outcome = tile_sweep._choose(entry, {shipped: done, rival: done}, timer, rehearsal.target({}))
    assert outcome.tile == (entry, rival if wins else shipped)
