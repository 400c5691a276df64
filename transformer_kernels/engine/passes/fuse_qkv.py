"""Makes one step of the three projections that give attention its query, key and value."""

from collections.abc import Sequence

from ..ir import steps
from ..ir.plan import Step, Value
from .flow import Flow

_ON_THE_WAY = (
    *(steps.SplitHeads, steps.MergeHeads, steps.Cast, steps.Norm, steps.Multiply, steps.AddProduct),
    steps.Rotary,
)


def _steps_before(flow: Flow, x: Value) -> list[Step]:
    """From an operand back to where it comes from, which is the last."""
    step = flow.producers.get(x)
    if step is None:
        return []
    if isinstance(step.op, steps.UpdateCache):
        return _steps_before(flow, step.inputs[1 + step.outputs.index(x)])
    if not isinstance(step.op, _ON_THE_WAY):
        return [step]
    at = step.outputs.index(x) if isinstance(step.op, steps.Rotary) else 0
    return [step, *_steps_before(flow, step.inputs[at])]


def _join(flow: Flow, three: Sequence[Step | None]) -> None:
    found = [step for step in three if step is not None and isinstance(step.op, steps.Linear)]
    if len({step.outputs for step in found}) < 3 or len({step.inputs[0] for step in found}) > 1:
        return
    layers = (x for step in found for x in step.inputs[1:])
    joined = Step(steps.Qkv(), (found[0].inputs[0], *layers), tuple(x.outputs[0] for x in found))
    flow.settle([joined if step in found else step for step in flow.steps])


def fuse_qkv(flow: Flow) -> None:
    for attend in [step for step in flow.steps if isinstance(step.op, steps.Attend)]:
        ways = [_steps_before(flow, x) for x in attend.inputs[:3]]
        _join(flow, [way[-1] if way else None for way in ways])
        # Their adapters' first projections read one input too.
        adapters = [step for way in ways for step in way if isinstance(step.op, steps.AddProduct)]
        if len(adapters) == 3:
            _join(flow, [flow.producers.get(step.inputs[1]) for step in adapters])
