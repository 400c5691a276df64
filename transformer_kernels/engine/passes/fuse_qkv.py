"""Makes one step of the three projections that give attention its query, key and value."""

from collections import defaultdict
from collections.abc import Sequence

from ..ir import cache_steps, graph_steps, steps
from ..ir.plan import Step, Value
from .flow import Flow

_ON_THE_WAY = (
    *(steps.SplitHeads, steps.MergeHeads, steps.Cast, steps.Norm, steps.Multiply, steps.AddProduct),
    *(steps.Rotary, steps.Add),  # an adapter of another dtype is a sum
)


def _steps_before(flow: Flow, x: Value) -> list[Step]:
    """From an operand back to where it comes from, which is the last."""
    step = flow.producers.get(x)
    if step is None:
        return []
    if isinstance(step.op, cache_steps.UpdateCache):
        return _steps_before(flow, step.inputs.key if x == step.outputs.keys else step.inputs.value)
    if not isinstance(step.op, _ON_THE_WAY):
        return [step]
    is_key = isinstance(step.op, steps.Rotary) and x == step.outputs.key
    return [step, *_steps_before(flow, step.inputs.key if is_key else step.inputs[0])]


def _join(flow: Flow, three: Sequence[Step | None]) -> None:
    found = [step for step in three if step is not None and isinstance(step.op, steps.Linear)]
    if len({step.outputs for step in found}) < 3 or len({step.inputs.x for step in found}) > 1:
        return
    layers = (x for step in found for x in step.inputs.pick("weight", "bias"))
    joined = Step(steps.Qkv(), (found[0].inputs.x, *layers), [x.outputs.out for x in found])
    flow.settle([joined if step in found else step for step in flow.steps])


def _join_before_each_attention(flow: Flow) -> None:
    """In a graph any op may lie on the way, so the three are told by the input that they share."""
    threes, by_input = [], defaultdict(list)
    for step in flow.steps:
        if isinstance(step.op, steps.Linear):
            by_input[step.inputs.x].append(step)
        elif isinstance(step.op, (graph_steps.AttendSpelled, graph_steps.Sdpa)):
            threes += [found[-3:] for found in by_input.values() if len(found) >= 3]
            by_input.clear()
    for three in threes:
        _join(flow, three)


def fuse_qkv(flow: Flow) -> None:
    _join_before_each_attention(flow)
    for attend in [step for step in flow.steps if isinstance(step.op, steps.Attend)]:
        ways = [_steps_before(flow, x) for x in attend.inputs.pick("query", "key", "value")]
        _join(flow, [way[-1] if way else None for way in ways])
        # Their adapters' first projections read one input too.
        adapters = [step for way in ways for step in way if isinstance(step.op, steps.AddProduct)]
        if len(adapters) == 3:
            _join(flow, [flow.producers.get(step.inputs.x) for step in adapters])
