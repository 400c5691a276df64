"""`make gpu-first` and `make gpu-check` keep to their time, and lose little to a fault."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks import conftest as suite_plugin
from benchmarks import gpu_check, ledger, stages
from benchmarks.stages import CUT_OFF, FAILED, PASSED, ROOT, Run, Stage
from benchmarks.turns import Turns
from benchmarks.workload import Case
from transformer_kernels.backends.triton import tiles


def python(code, *arguments):
    return [sys.executable, "-Sc", code, *map(str, arguments)]


@pytest.fixture
def outcome_of(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE", 0.5)
    run = Run([], tmp_path, rehearse=True, name="card", card="none", environment={})
    return lambda *commands, seconds=60, **options: run.stage(
        "a stage", Stage(seconds, list(commands), **options)
    )["outcome"]


def test_a_command_that_fails_does_not_stop_the_next(outcome_of, tmp_path):
    assert outcome_of(python("raise SystemExit(2)"), python("print('next' * 2)")) == FAILED
    assert "nextnext" in (tmp_path / "card.log").read_text()
    assert outcome_of(["an-absent-program"]) == "an-absent-program is not installed"


def test_a_command_is_told_the_time_that_it_may_plan_with(outcome_of):
    code = "import sys; assert 30 < int(sys.argv[1]) < 60"
    assert outcome_of(python(code, stages.SECONDS), seconds=60) == PASSED


def test_commands_side_by_side_run_at_once(outcome_of, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # which opens only when both of its ends do
    ends = [python(f"open('{pipe}', '{mode}')") for mode in "rw"]
    assert outcome_of(*ends, side_by_side=True) == PASSED


def test_a_command_that_ignores_its_interruption_is_killed_with_its_workers(outcome_of, tmp_path):
    stubborn = ["sh", "-c", "trap '' INT; sleep 600 & echo worker $!; wait"]
    assert outcome_of(stubborn, python("print('late' * 2)"), seconds=0.5) == CUT_OFF
    log = (tmp_path / "card.log").read_text()
    status = Path("/proc", re.search(r"worker (\d+)", log)[1], "stat")
    time.sleep(0.2)
    assert "latelate" not in log and (not status.exists() or ") Z " in status.read_text())


@pytest.mark.parametrize(
    ("found", "outcome"), [([PASSED], PASSED), ([PASSED, FAILED], FAILED), ([], CUT_OFF)]
)
def test_a_sample_that_is_cut_off_is_judged_by_what_it_reached(outcome_of, found, outcome):
    rows = "".join(json.dumps({"test": "a test", "outcome": x}) + "\n" for x in found)
    command = ["sh", "-c", 'printf %s "$0" >> "$TK_LEDGER"; exec sleep 600', rows]
    assert outcome_of(command, seconds=0.5, is_sample=True) == outcome


@pytest.mark.parametrize("build_seconds", [5, 185])
def test_gpu_first_ends_in_nine_minutes_though_every_stage_overruns(tmp_path, build_seconds):
    clock, limits = [0.0], {}

    def overrun(self, name, stage):
        limits[name] = stage.seconds
        clock[0] += build_seconds if name == "build" else stage.seconds + stages.GRACE
        return {"outcome": CUT_OFF, "seconds": 0}

    run = Run([], tmp_path, rehearse=False, name="sm_90", card="a card", environment={}, first=True)
    with (
        mock.patch.multiple(Run, from_arguments=lambda _: run, stage=overrun),
        mock.patch.object(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock[0])),
    ):
        assert gpu_check.main() == 1
    assert list(limits) == ["build", "tests", "models", "tiles"] and min(limits.values()) > 60
    assert 500 < clock[0] <= 520 and not json.loads(run.file("json").read_text())["correct"]
    commands = [x for stage in gpu_check.first_stages_of(run).values() for x in stage.commands]
    named = {word for command in commands for word in command if word.startswith(str(tmp_path))}
    assert len(named) + len(["json", "log", "tests.jsonl"]) <= 8


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_common_tiles_exist(architecture):
    names = [f"{x} {case}" for x in tiles.TABLES for case in tiles.table_for(x, architecture)]
    pattern = gpu_check.common_tiles(f"sm_{architecture}")
    assert sum(bool(re.search(pattern, name)) for name in names) == 12


def test_a_sample_takes_each_test_once_before_any_twice():
    items = [
        mock.Mock(path=path, originalname=name, nodeid=f"{path}::{name}[{case}]")
        for path in ("one.py", "two.py")
        for name in ("first", "second")
        for case in range(5)
    ]
    order = [(item.path, item.originalname) for item in ledger._broadest_first(items)]
    assert len(order) == 20 and len(set(order[:4])) == 4 and order[0][0] != order[1][0]


DYING_CONTEXT = """
import pytest, torch

is_dead = False

def synchronize(device=None):
    if is_dead:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

@pytest.mark.parametrize("kernel", ["sound", "wrong", "overrun", "later", "last"])
def test_kernel(kernel):
    global is_dead
    is_dead |= kernel == "overrun"
    synchronize()
    assert kernel != "wrong"
"""


@pytest.mark.slow
@pytest.mark.parametrize("spread", [["--dist=worksteal"], ["--dist=load", "--maxschedchunk=1"]])
def test_a_worker_whose_context_has_died_is_replaced(tmp_path, spread):
    (tmp_path / "test_kernels.py").write_text(DYING_CONTEXT)
    done = subprocess.run(
        [*stages.PYTEST, *stages.in_workers(1), *spread],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "TK_LEDGER": "ledger"},
        capture_output=True,
        text=True,
    )
    rows = [json.loads(line) for line in (tmp_path / "ledger").read_text().splitlines()]
    assert sorted((re.search(r"\[(\w+)", x["test"])[1], x["outcome"]) for x in rows) == [
        ("last", PASSED),
        ("later", PASSED),
        ("overrun", FAILED),
        ("sound", PASSED),
        ("wrong", FAILED),
    ]
    assert done.stdout.count("node down") == 1
    assert any("illegal memory access" in row.get("reason", "") for row in rows)


def test_shards_time_alone_and_before_all_their_rows_are_prepared(tmp_path, monkeypatch):
    events = []

    def work(kind, case):
        events.append((kind, case, "begins"))
        time.sleep(0.02)
        events.append((kind, case, "ends"))

    monkeypatch.setattr(suite_plugin, "_prepare", lambda case, _: work("prepare", case))
    monkeypatch.setattr(suite_plugin, "ROUND_SECONDS", 0.03)

    def shard(cases):
        rounds = suite_plugin.Rounds(cases, turns := Turns(tmp_path))
        for case in cases:
            rounds.take(case)
            work("time", case)
        turns.close()

    shards = [threading.Thread(target=shard, args=([*range(x, 18, 3)],)) for x in range(3)]
    for thread in shards:
        thread.start()
    for thread in shards:
        thread.join()
    under_way, most_at_once = set(), 0
    for kind, case, edge in events:
        (under_way.add if edge == "begins" else under_way.remove)((kind, case))
        assert len(under_way) <= 1 or all(x == "prepare" for x, _ in under_way)
        most_at_once = max(most_at_once, len(under_way))
    kinds = [kind for kind, _, edge in events if edge == "ends"]
    assert most_at_once > 1 and kinds.index("time") <= 6 and len(kinds) == 36


def test_a_first_look_gives_up_on_a_row_that_is_not_ready_in_time():
    case = Case("a group", "a hang", lambda: time.sleep(60))
    assert suite_plugin._prepare(case, first=0.1) is suite_plugin._TooSlow


@pytest.mark.slow
def test_a_first_look_stores_the_profiles_of_stock_and_ours(tmp_path):
    options = ["--results", tmp_path, "--first", "300", "-k", "BERT and inference"]
    subprocess.run([*gpu_check.SUITE, *options], cwd=ROOT, check=True, capture_output=True)
    (path,) = tmp_path.iterdir()
    (row,) = json.loads(path.read_text())["rows"]
    stock, ours = row["profiles"].values()
    assert 0 < ours["launches"] < stock["launches"] and ours["busy_ms"] > 0 and ours["kernels"]
