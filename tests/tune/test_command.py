"""`transformer-kernels tune`: its options, its budget and its files."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from transformer_kernels.backends import hardware, tuning
from transformer_kernels.check import workers
from transformer_kernels.tune import (
    results,
    route_sweep,
    target,
)
from transformer_kernels.tune.outcome import Outcome
from transformer_kernels.tune.route_cases import Case

from ..support.servers import ROOT
from .command import stored, tune

SLOW = pytest.mark.slow


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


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
