"""The suite, as pytest-benchmark runs it. `python -m benchmarks.suite` also stores the results."""

import functools

import pytest

from .cases import CASES
from .contest import ON_GPU, OURS, Heat


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.group}: {case.work}")
def test_case(benchmark, case, field):
    assert OURS in field.entries and field.absent.get(OURS) is None, field.absent
    heat = Heat(field)
    benchmark.group = case.group
    # pytest-benchmark's own figures are for one lap of ours. The others run between those.
    benchmark.pedantic(
        functools.partial(heat.race.lap, OURS),
        setup=heat.run_others,
        rounds=heat.race.rounds_in(0.2 if ON_GPU else 1.5),
    )
    benchmark.extra_info.update(work=case.work, **heat.row())
