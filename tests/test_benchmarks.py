"""The suite is fair, and the tuner prunes and reads back what it writes."""

import json
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import cases, report, targets
from benchmarks.contest import OURS, Contest, Entry, Field, Heat, Unsupported
from benchmarks.tuning import routes
from benchmarks.tuning import tiles as tuner
from transformer_kernels.backends import cuda
from transformer_kernels.backends.triton import tiles
from transformer_kernels.functional import routing

from .support.servers import ROOT


def raising(error):
    def make():
        raise error

    return make


def test_a_rival_is_timed_only_if_it_runs_and_agrees():
    x = torch.randn(100)
    rivals = {
        "eager": lambda: Entry(x.exp),
        OURS: lambda: Entry(lambda: torch.e**x),
        "careless": lambda: Entry(lambda: x.exp() * 1.001),
        "absent": lambda: __import__("no_such_runtime"),
        "greedy": raising(torch.OutOfMemoryError()),
        "narrow": raising(Unsupported()),
    }
    heat = Heat(Field(Contest(rivals, torch.float32, items=(100, "numbers"))))
    heat.run_others()
    heat.race.lap(OURS)
    ms = heat.row()["ms"]
    assert ms.pop("eager") > 0 and ms.pop(OURS) > 0
    assert ms == {
        "careless": "wrong answer",
        "absent": "not installed",
        "greedy": "out of memory",
        "narrow": "unsupported",
    }


def test_a_failure_of_ours_is_never_a_row():
    with pytest.raises(KeyError):
        Field(Contest({OURS: raising(KeyError())}, torch.float32))


def test_a_lost_row_and_a_missed_target_are_shown_as_such():
    ms = {"eager": 9.0, OURS: 2.0, "OpenVINO": 1.0, "our own kernel": 0.1, "CTranslate2": "failed"}
    row = {"group": "inference", "work": "BERT-base, 1 x 32, fp32", "ms": ms}
    page = report.page({"hardware": "a CPU", "versions": {}, "rows": [row]})
    assert "| 4.50x | **0.50x** OpenVINO |" in page and "**0.50x, missed**" in page


def test_every_row_has_a_name_of_its_own_and_every_target_a_row():
    assert len({case[:2] for case in cases.CASES}) == len(cases.CASES)
    for target in targets.GPU if cases.ON_GPU else targets.CPU:
        assert any(
            c.group == target.group and re.match(target.rows or "", c.work) for c in cases.CASES
        )


@pytest.mark.slow
def test_the_suite_stores_its_rows_and_keeps_earlier_ones(tmp_path):
    for chosen in (
        "families and ViT and fp32 and training",
        "scaling and add and 4096 and not 40960",
    ):
        command = [sys.executable, "-m", "benchmarks.suite", "--results", tmp_path, "-k", chosen]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (path,) = tmp_path.iterdir()
    assert [row["group"] for row in json.loads(path.read_text())["rows"]] == ["scaling", "families"]


@pytest.mark.slow
def test_the_tuner_prunes_with_no_gpu(capsys):
    entry, kept = (
        ("attention_forward", "16bit d64 dropout"),
        dict(tiles.TABLES["attention_forward"][86]),
    )
    tried = [(64, 64, 4, 2), (256, 128, 4, 1), (64, 64, 4, 12), (16, 32, 8, 2)]
    tuner.choose(86, [tuner.compile_one(86, (*entry, tiles.Tile(*x))) for x in tried], 0, False)
    verdicts = [line.split(".")[1][3:] for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert verdicts == ["", "spills", "OutOfResources", "too many instructions"]
    assert tiles.TABLES["attention_forward"][86] == kept


def test_the_tile_tables_are_saved_as_they_are_read(monkeypatch, tmp_path):
    stored = tiles.PATH.read_text()
    monkeypatch.setattr(tiles, "PATH", tmp_path / "tiles.json")
    tiles.save()
    assert tiles.PATH.read_text() == stored


def test_a_measured_route_overrides_the_default(monkeypatch):
    x = torch.empty(0, dtype=torch.bfloat16)
    pays = lambda kind, size: routing.pays_on_gpu("attention", x, kind, size)  # noqa: E731
    monkeypatch.setattr(cuda, "architecture", lambda index: 123)
    assert pays("d64 padded", 1) and not pays("d64 dense", 1 << 40)
    table = {"16bit d64 padded": None, "16bit d64 dense": 100}
    monkeypatch.setitem(routing.ROUTES, "123", {"attention": table})
    assert not pays("d64 padded", 1 << 40) and pays("d128 padded", 1)
    assert pays("d64 dense", 100) and not pays("d64 dense", 99)


def test_the_tuner_knows_every_stored_route():
    stored = {(op, case) for ops in routing.ROUTES.values() for op in ops for case in ops[op]}
    assert stored and stored <= set(routes.CASES)
