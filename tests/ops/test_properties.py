"""Each op on drawn shapes, strides, dtypes, masks and options, held to the accuracy rule.

The examples are the same on every run. To search further, set TK_EXAMPLES to a larger count for the
slow tests.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ..support import strategies
from ..support.accuracy import check_op
from ..support.strategies import LAYOUTS, Operand
from .test_gradients import CALLS, FAMILY


def search(backend, op, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would take minutes
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(
        call=getattr(strategies, op)(),
        upstream=strategies.any_layout,
        frozen_bits=st.just(0) | st.sampled_from(range(128)),
        seed=st.integers(0, 99),
    )
    def holds(call, upstream, frozen_bits, seed):
        torch.manual_seed(seed)
        tensors = {name: x.make() for name, x in call.items() if isinstance(x, Operand)}
        frozen = [name for index, name in enumerate(tensors) if frozen_bits >> index & 1]
        layout = LAYOUTS[upstream]
        check_op(backend, op, frozen, lambda g: layout(g) if g.dim() else g, **call | tensors)

    holds()


def on_every_backend(op):
    @pytest.mark.family(FAMILY.get(op, op))
    class Tests:
        @pytest.mark.real_speed
        def test_a_few_calls_are_accurate(self, backend):
            search(backend, op, 20)

        @pytest.mark.slow
        def test_many_calls_are_accurate(self, backend):
            search(backend, op, int(os.environ.get("TK_EXAMPLES", 4 if backend.emulated else 60)))

    return Tests


for _op in CALLS:
    globals()[f"Test_{_op}"] = on_every_backend(_op)
