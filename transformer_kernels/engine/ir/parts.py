"""What `explain` calls the work of each step that has a kernel."""

from . import graph_steps, steps
from .plan import Step

_NAMES: dict[type, str] = {
    graph_steps.AttendSpelled: "attention",
    graph_steps.Sdpa: "attention",
    graph_steps.Loss: "loss",
    steps.FeedForward: "feed-forward",
    steps.Experts: "experts",
    steps.Rotary: "rotary",
    graph_steps.RotaryOfAnyLayout: "rotary",
    steps.AddProduct: "adapters",
    steps.Linear: "projections",
    steps.Qkv: "projections",
}


def part_of(step: Step) -> str | None:
    if isinstance(step.op, steps.Attend):
        return "cross-attention" if step.op.cross else "attention"
    if isinstance(step.op, steps.Norm):
        return "norm" if step.inputs.residual is None else "residual + norm"
    return _NAMES.get(type(step.op))
