"""Joins a plan's neighbouring steps into the steps that have kernels."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch

from ..ir.graph_steps import AttendSpelled
from ..ir.plan import Builder, Constant, Plan, Step, Value
from ..ir.steps import (
    Activate,
    Add,
    AddProduct,
    Attend,
    Cast,
    Columns,
    Dropout,
    Experts,
    FeedForward,
    Linear,
    Multiply,
    Norm,
    Qkv,
    Sections,
    Torch,
    Unpack,
)
from .flow import Facts, Flow
from .fuse_qkv import fuse_qkv
from .fuse_rotary import fuse_rotary

_ADDS = ("add", "__add__", "__radd__")


def _past_dropout(flow: Flow, x: Value) -> tuple[Value, float]:
    dropout = flow.only(x, Dropout)
    return (x, 0.0) if dropout is None else (dropout.inputs.x, dropout.op.dropout_p)


def _weight_and_offset(flow: Flow, x: Value) -> tuple[Value, float]:
    """`offset + weight.float()`, which the kernel works out as it loads the weight."""
    total = flow.only(x, Torch)
    if total is None or total.op.function not in _ADDS or total.op.keywords:
        return x, 0.0
    weight, offset = total.inputs
    if not isinstance(offset, Constant) or total.op.dtype != torch.float32:
        return x, 0.0
    cast = flow.only(weight, Torch)
    return cast.inputs[0] if cast and cast.op.function == "float" else weight, float(offset.value)


def _norm_weight(flow: Flow, step: Step) -> Step | None:
    """A norm's product with a vector. In 16 bits the norm was rounded first, and still is."""
    norm = flow.only(step.inputs.x, Norm) if isinstance(step.op, Multiply) else None
    if norm is None or norm.inputs.pick("weight", "bias") != (None, None):
        return None
    factor, is_narrow = step.inputs.factor, step.op.dtype.itemsize < 4
    is_narrow &= norm.op.rms or flow.facts.keeps_roundings
    if factor not in flow.facts.vectors or (is_narrow and not norm.op.rms):
        return None
    if flow.facts.dtypes.get(norm.outputs.out) != step.op.dtype:
        return None
    weight, offset = _weight_and_offset(flow, factor) if norm.op.rms else (factor, 0)
    op = dataclasses.replace(norm.op, weight_offset=offset, round_first=is_narrow)
    outputs = (*step.outputs, *flow.builder.new_values(1))
    return Step(op, norm.inputs.replace(weight=weight), outputs)


def _bias(flow: Flow, step: Step) -> Step | None:
    """A vector that is added to a LayerNorm or a product which has no bias yet."""
    is_sum = isinstance(step.op, Torch) and step.op.function in _ADDS and not step.op.keywords
    before = flow.only(step.inputs[0], (Norm, Linear)) if is_sum else None
    if before is None or before.inputs.bias is not None or getattr(before.op, "rms", False):
        return None
    vector, dtypes = step.inputs[1], flow.facts.dtypes
    if vector not in flow.facts.vectors or {dtypes.get(x) for x in step.inputs} != {step.op.dtype}:
        return None
    outputs = (*step.outputs, *before.outputs[1:])
    return Step(before.op, before.inputs.replace(bias=vector), outputs)


def _norm_casts(flow: Flow, step: Step) -> Step | None:
    """The kernel computes in float32 and rounds once, as casts on both sides of a norm do."""
    norm = flow.only(step.inputs.x, Norm) if isinstance(step.op, Cast) else None
    widen = norm and flow.made_by(norm.inputs.x, Cast)
    if not (norm and widen and widen.op.dtype == torch.float32):
        return None
    if flow.facts.dtypes.get(widen.inputs.x) != step.op.dtype:
        return None
    op = dataclasses.replace(norm.op, spelled_out=True)
    outputs = (*step.outputs, *flow.builder.new_values(1))
    return Step(op, norm.inputs.replace(x=widen.inputs.x), outputs)


def residual_norm(flow: Flow, step: Step) -> Step | None:
    """A norm has room for one residual, so one that has taken a sum already takes no other."""
    add = flow.made_by(step.inputs.x, Add) if isinstance(step.op, Norm) else None
    if add is None or step.inputs.residual is not None:
        return None
    norms = [other for other in flow.steps if isinstance(other.op, Norm)]
    if step is not next(norm for norm in norms if norm.inputs.x == step.inputs.x):
        return None
    branch, residual = add.inputs
    if flow.only(residual, (Dropout, Multiply)) or not flow.only(branch, object):
        branch, residual = residual, branch
    branch, rate = _past_dropout(flow, branch)
    op = dataclasses.replace(step.op, dropout_p=rate)
    inputs = step.inputs.replace(x=branch, residual=residual)
    return Step(op, inputs, step.outputs.replace(total=add.outputs.out))


def _query_scale(flow: Flow, step: Step) -> Step | None:
    attends = isinstance(step.op, (Attend, AttendSpelled))
    scaled = flow.only(step.inputs.query, Multiply) if attends else None
    if scaled is None or not isinstance(factor := scaled.inputs.factor, Constant):
        return None
    op = dataclasses.replace(step.op, scale=step.op.scale * factor.value)
    return Step(op, step.inputs.replace(query=scaled.inputs.x), step.outputs)


def _has_adapter(flow: Flow, linear: Step) -> bool:
    """A new adapter adds exact zeros. A disabled one must round alike, and so stays apart."""
    view = flow.made_by(linear.inputs.weight, (Torch, Unpack))
    return (view.inputs[0] if view else linear.inputs.weight) in flow.facts.adapted


def _feed_forward(flow: Flow, step: Step) -> Step | None:
    if not isinstance(step.op, Linear) or _has_adapter(flow, step):
        return None
    hidden, rate = _past_dropout(flow, step.inputs.x)
    gated = flow.only(hidden, Multiply)
    factors = (gated.inputs, gated.inputs[::-1]) if gated else [(hidden, None)]
    for active, other in factors:
        activate = flow.only(active, Activate)
        layers = activate and _first_layers(flow, activate.inputs.x, other)
        if activate and layers:
            op = FeedForward(activate.op.name, rate)
            return Step(op, (*layers, step.inputs.weight, step.inputs.bias), step.outputs)
    return None


def _first_layers(flow: Flow, active: Value, other: Value) -> tuple[Value, ...] | None:
    """The input, then the weight and bias of the plain projection and of the gate."""
    first, second = flow.only(active, Linear), flow.only(other, Linear)
    if any(_has_adapter(flow, linear) for linear in (first, second) if linear):
        return None
    if other is None:
        return first and (*first.inputs, None, None)
    if first and second and first.inputs.x == second.inputs.x:
        return *second.inputs, first.inputs.weight, first.inputs.bias
    # One projection may give both, as two halves.
    gate, value = flow.only(active, Columns), flow.only(other, Columns)
    both = gate and flow.made_by(gate.inputs.x, Linear)
    if not (gate and value and both) or _has_adapter(flow, both):
        return None
    if flow.made_by(both.inputs.weight, Unpack):
        return None
    half = gate.op.count
    halves = {gate.op.start, value.op.start} == {0, half} and gate.op.width == 2 * half
    if not halves or value.inputs != gate.inputs or flow.uses[both.outputs.out] != 2:
        return None
    x, *whole = both.inputs
    split = Sections((half, half), axis=0)
    weights, biases = ((None, None) if w is None else flow.builder.add(split, w) for w in whole)
    at = int(value.op.start > 0)
    return x, weights[at], biases[at], weights[1 - at], biases[1 - at]


def _sections(flow: Flow) -> None:
    """Columns that tile a tensor are cut in one step, whose gradient is one copy."""
    groups = defaultdict(list)
    for step in flow.steps:
        if isinstance(step.op, Columns):
            groups[step.inputs].append(step)
    steps = list(flow.steps)
    for inputs, group in groups.items():
        group.sort(key=lambda step: step.op.start)
        ends = [step.op.start + step.op.count for step in group]
        if [step.op.start for step in group] + [group[0].op.width] == [0, *ends]:
            op = Sections(tuple(step.op.count for step in group))
            whole = Step(op, inputs, [step.outputs.out for step in group])
            steps = [whole if step in group else step for step in steps]
    flow.settle(steps)


def _low_rank(flow: Flow, step: Step) -> Step | None:
    """`result + linear(linear(x)) * scale`, which would make two more passes over the result."""
    scaled = flow.only(step.inputs.second, Multiply) if isinstance(step.op, Add) else None
    product = scaled and flow.only(scaled.inputs.x, Linear)
    if not (scaled and product and flow.made_by(product.inputs.x, Linear)):
        return None
    if product.inputs.bias is not None:
        return None
    start, factor = step.inputs.first, scaled.inputs.factor
    if not isinstance(factor, Constant) or flow.facts.dtypes.get(start) != scaled.op.dtype:
        return None
    inputs = (start, product.inputs.x, product.inputs.weight)
    return Step(AddProduct(factor.value), inputs, step.outputs)


def _branch_scale(flow: Flow, step: Step) -> Step | None:
    """A residual norm takes the number or the vector that its branch is multiplied by."""
    residual = step.inputs.residual if isinstance(step.op, Norm) else None
    scaled = None if residual is None else flow.only(step.inputs.x, Multiply)
    # The kernel's sum has the dtype of the input and the residual, whatever the scale's is.
    if scaled is None or flow.facts.dtypes.get(residual) not in (torch.float32, scaled.op.dtype):
        return None
    branch, factor = scaled.inputs
    op, vector = step.op, factor if factor in flow.facts.vectors else None
    if isinstance(factor, Constant) and isinstance(factor.value, (int, float)):
        op = dataclasses.replace(op, input_factor=float(factor.value))
    elif vector is None:
        return None
    if not op.dropout_p:
        branch, rate = _past_dropout(flow, branch)
        op = dataclasses.replace(op, dropout_p=rate)
    return Step(op, step.inputs.replace(x=branch, scale=vector), step.outputs)


def _last_residual(flow: Flow, step: Step) -> Step | None:
    """A sum that no norm has taken goes into the second product of a feed-forward or experts."""
    for branch, residual in (step.inputs, step.inputs[::-1]) if isinstance(step.op, Add) else ():
        block = flow.only(branch, (FeedForward, Experts))
        if block is not None and block.inputs.residual is None:
            return Step(block.op, block.inputs.replace(residual=residual), step.outputs)
    return None


def fuse(
    steps: Sequence[Step], kept: Sequence[Value], facts: Facts | None = None
) -> tuple[Step, ...]:
    """`kept` are the values that the layer returns."""
    flow = Flow(steps, kept, facts or Facts())
    # Gemma's weight comes before the cast back, and Llama's after it.
    flow.apply(_norm_weight, _bias, _norm_casts, _norm_weight)
    flow.apply(_low_rank, residual_norm, _query_scale, _feed_forward, _branch_scale, _last_residual)
    fuse_rotary(flow)
    fuse_qkv(flow)
    _sections(flow)
    return flow.steps


def unfused(plan: Plan, blocks: Sequence[Step]) -> Plan:
    """With these steps spelled out again: `Qkv`s, and feed-forwards that have no dropout."""
    builder = Builder(plan.steps)
    for step in plan.steps:
        if step in blocks and isinstance(step.op, Qkv):
            x, *layers = step.inputs
            for weight, bias, out in zip(layers[::2], layers[1::2], step.outputs, strict=True):
                builder.steps.append(Step(Linear(), (x, weight, bias), [out]))
            continue
        if step in blocks:
            x, w_in, b_in, w_gate, b_gate, w_out, b_out, residual = step.inputs
            active = (w_in, b_in) if w_gate is None else (w_gate, b_gate)
            hidden = builder.add(Activate(step.op.activation), builder.add(Linear(), x, *active))
            if w_gate is not None:
                hidden = builder.add(Multiply(), hidden, builder.add(Linear(), x, w_in, b_in))
            step = Step(Linear(), (hidden, w_out, b_out), step.outputs)
            if residual is not None:
                step = Step(Add(), (builder.add(Linear(), *step.inputs), residual), step.outputs)
        builder.steps.append(step)
    return dataclasses.replace(plan, steps=tuple(builder.steps), programs={})
