"""Layers that no library has yet give the stock result, or else are left to their own code."""

import pytest

from .explained import ATTENTION, LOOP, PLAN
from .random_layers import try_compiled_layer, try_decoder, try_layer

SEEDS_IN_A_CASE = 25


def groups_of_seeds(count, size=SEEDS_IN_A_CASE):
    """Only the first group is in the quick run."""
    return [
        pytest.param(
            range(start, start + size),
            id=f"from_{start}",
            marks=[pytest.mark.slow] if start else [],
        )
        for start in range(0, count, size)
    ]


def check_seeds(run, seeds, feature, least_share):
    trials = {seed: run(seed) for seed in seeds}
    reports = [
        "\n".join([f"{run.__name__}({seed}):", *trial.faults, trial.source])
        for seed, trial in trials.items()
        if trial.faults
    ]
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    # Were every layer refused, stock would only have been compared with itself.
    share = sum(feature in trial.features for trial in trials.values()) / len(trials)
    assert share >= least_share, f"explain says {feature!r} of too few"


@pytest.mark.parametrize("seeds", groups_of_seeds(300))
def test_outputs_and_gradients_equal_stock(seeds):
    check_seeds(try_layer, seeds, PLAN, least_share=0.4)


@pytest.mark.parametrize("seeds", groups_of_seeds(200))
def test_generation_equals_stock(seeds):
    check_seeds(try_decoder, seeds, LOOP, least_share=0.2)


@pytest.mark.parametrize("seeds", groups_of_seeds(120, size=8))
def test_the_compile_backend_equals_stock(seeds):
    check_seeds(try_compiled_layer, seeds, ATTENTION, least_share=0.2)
