"""The suite, as pytest-benchmark runs it. `python -m benchmarks.suite` also stores the results."""

import functools
import json

import pytest

from .cases import CASES
from .workload import ON_GPU, OURS, Timing


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.group}: {case.work}")
def test_case(benchmark, case, field, pytestconfig):
    assert {OURS, next(iter(field.workload.rivals))} <= field.entries.keys(), field.absent
    timed = Timing(field)
    benchmark.group = case.group
    # pytest-benchmark's own figures are for one lap of ours. The others run between those.
    benchmark.pedantic(
        functools.partial(timed.race.lap, OURS),
        setup=timed.run_others,
        rounds=max(timed.race.rounds_in(0.2 if ON_GPU else 1.5), field.workload.rounds),
    )
    benchmark.extra_info.update(work=case.work, **timed.row())
    if pytestconfig.getoption("first"):
        benchmark.extra_info["profiles"] = timed.profiles()
    if path := pytestconfig.getoption("rows"):
        with path.open("a") as rows:
            print(json.dumps({"group": case.group, **benchmark.extra_info}), file=rows)
