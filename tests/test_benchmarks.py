"""The suite is fair, and stores what it measures."""

import json
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import cases, report, targets
from benchmarks.workload import OURS, ReadyRivals, Rival, Timing, Unsupported, Workload

from .support.servers import ROOT


def raising(error):
    def make():
        raise error

    return make


def test_a_rival_is_timed_only_if_it_runs_and_agrees():
    x = torch.randn(100)
    rivals = {
        "eager": lambda: Rival(x.exp),
        OURS: lambda: Rival(lambda: torch.e**x),
        "careless": lambda: Rival(lambda: x.exp() * 1.001),
        "absent": lambda: __import__("no_such_runtime"),
        "greedy": raising(torch.OutOfMemoryError()),
        "narrow": raising(Unsupported()),
    }
    timed = Timing(ReadyRivals(Workload(rivals, torch.float32, items=(100, "numbers"))))
    timed.run_others()
    timed.race.lap(OURS)
    ms = timed.row()["ms"]
    assert ms.pop("eager") > 0 and ms.pop(OURS) > 0
    assert ms == {
        "careless": "wrong answer",
        "absent": "not installed",
        "greedy": "out of memory",
        "narrow": "unsupported",
    }


def test_a_failure_of_ours_is_never_a_row():
    with pytest.raises(KeyError):
        ReadyRivals(Workload({OURS: raising(KeyError())}, torch.float32))


def test_a_lost_row_and_a_missed_target_are_shown_as_such():
    ms = {"eager": 9.0, OURS: 2.0, "OpenVINO": 1.0, "our own kernel": 0.1, "CTranslate2": "failed"}
    row = {"group": "inference", "work": "BERT-base, 1 x 32, fp32", "ms": ms}
    page = report.page({"hardware": "a CPU", "versions": {}, "rows": [row]})
    assert "| 4.50x | **0.50x** OpenVINO |" in page and "**0.50x, missed**" in page


def test_every_row_has_a_name_of_its_own_and_every_target_a_row():
    assert len({case[:2] for case in cases.CASES}) == len(cases.CASES)
    for target in targets.GPU if cases.ON_GPU else targets.CPU:
        if target.group == "quantised" and len(cases.quantised.INSTALLED) < 3:
            continue  # its rows need torchao and bitsandbytes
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
