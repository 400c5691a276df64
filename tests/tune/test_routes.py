"""How the tuner chooses between our kernel and torch's."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from transformer_kernels.backends import tuning
from transformer_kernels.functional import routing
from transformer_kernels.functional.cpu_routes import guesses, left_to_torch_on
from transformer_kernels.tune import (
    answers,
    contention,
    route_cases,
    route_jobs,
    route_sweep,
    route_work,
)
from transformer_kernels.tune.route_cases import Case
from transformer_kernels.tune.route_jobs import Lap

CPU = torch.device("cpu")
SLOW = pytest.mark.slow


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
