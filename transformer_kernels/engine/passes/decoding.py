"""Rewrites a layer's plan for one new token in each sequence. A usual layer becomes five steps."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..ir import steps
from ..ir.plan import INPUT, Argument, Constant, Plan, Step, Value
from .flow import Facts, Flow
from .fuse import residual_norm

WEIGHTS, _RESIDUAL = slice(3, 9), 9  # their places among a `Project`'s inputs


Tail = tuple[Step, ...]  # its operands are the arguments -1, -2 and so on


class Decoding(NamedTuple):
    steps: tuple[Step, ...]
    tail: Tail
    tail_operands: tuple[Value, ...]


class Unsuited(Exception):
    """The decoding loop cannot take this step. The message is the reason that `explain` gives."""


@dataclass(frozen=True)
class Project(steps.Op):
    """The op `decode_linear`. These are its options, and its tensors are the step's inputs."""

    norm: str = ""
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    keep_stream: bool = False
    activation: str = ""

    @property
    def results(self) -> int:
        return 2


@dataclass(frozen=True)
class AttendCached(steps.Op):
    """The op `decode_attention`, in the same way."""

    has_effects = True

    scale: float
    softcap: float
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False


@dataclass(frozen=True)
class CacheOperands(steps.Op):
    """Asks the loop's cache for a layer's keys, values, position and key mask."""

    writes: bool

    @property
    def results(self) -> int:
        return 4

    def __call__(self, cache: Any, index: int, mask: Any) -> Any:
        return cache.layers[index].operands(mask, self.writes)


@dataclass(frozen=True)
class Thirds(steps.Op):
    @property
    def results(self) -> int:
        return 3

    def __call__(self, x: Tensor, *widths: int) -> Any:
        return x.split_with_sizes(widths, -1)


def _project(
    flow: Flow, x: Value, *layers: Value, residual: Value, out: int, **options: Any
) -> Step:
    inputs = (x, None, None, *layers, *[None] * (6 - len(layers)), residual, None, None)
    return Step(Project(**options), inputs, (out, *flow.builder.new_values(1)))


def _products(flow: Flow, step: Step) -> Step | None:
    op, add, out = step.op, flow.builder.add, step.outputs[0]
    if isinstance(op, steps.Linear):
        return _project(flow, *step.inputs, residual=None, out=out)
    if isinstance(op, steps.AddProduct):
        start, x, weight = step.inputs
        x = x if op.scale == 1 else add(steps.Multiply(), x, Constant(op.scale))
        return _project(flow, x, weight, residual=start, out=out)
    if not isinstance(op, (steps.Qkv, steps.FeedForward)):
        return None
    (first,), new = flow.builder.new_values(1), flow.builder.steps
    if isinstance(op, steps.Qkv):
        new.append(_project(flow, *step.inputs, residual=None, out=first))
        widths = [add(steps.Size(0), weight) for weight in step.inputs[1::2]]
        return Step(Thirds(), (first, *widths), step.outputs)
    *hidden, w_out, b_out, residual = step.inputs
    new.append(_project(flow, *hidden, residual=None, out=first, activation=op.activation))
    return _project(flow, first, w_out, b_out, residual=residual, out=out)


def _with_residual(flow: Flow, terms: tuple[Value, ...], total: int) -> Step | None:
    for branch, residual in (terms, terms[::-1]):
        product = flow.only(branch, Project)
        if product is not None and product.inputs[_RESIDUAL] is None:
            inputs = (*product.inputs[:_RESIDUAL], residual, None, None)
            return Step(product.op, inputs, (total, *flow.builder.new_values(1)))
    return None


def _sums(flow: Flow, step: Step) -> Step | None:
    """A residual is added by the product before it, which leaves a norm nothing to write back."""
    op = step.op
    if isinstance(op, steps.Add):
        return _with_residual(flow, step.inputs, step.outputs[0])
    if not isinstance(op, steps.Norm) or step.inputs[1] is None:
        return None
    is_scaled = op.input_factor != 1 or step.inputs[4] is not None
    product = None if is_scaled else _with_residual(flow, step.inputs[:2], step.outputs[1])
    if product is None:
        return None
    flow.builder.steps.append(product)
    outputs = (step.outputs[0], *flow.builder.new_values(1))
    return Step(op, (step.outputs[1], None, *step.inputs[2:]), outputs)


def _as_branch(flow: Flow, norm: Step) -> tuple[Value, Value, Value] | None:
    """Of a norm of `residual + norm(x)`, if the two are alike: x, its weight and the residual."""
    if not norm.op.rms or norm.op.input_factor != 1 or norm.inputs[4] is not None:
        return None
    for branch, residual in (norm.inputs[:2], norm.inputs[1::-1]):
        inner = flow.only(branch, steps.Norm)
        if inner is not None and inner.op == norm.op:
            x, *others = inner.inputs
            if [y is None for y in others] == [True, False, True, True]:
                return x, inner.inputs[2], residual
    return None


def _norms(flow: Flow, step: Step) -> Step | None:
    """A norm goes into the first product that reads it, which writes what else is read of it."""
    normed = step.inputs[0] if isinstance(step.op, Project) else None
    norm = flow.made_by(normed, steps.Norm)
    if norm is None or normed != norm.outputs[0] or step.inputs[_RESIDUAL] is not None:
        return None
    if step is not next(x for x in flow.readers(normed) if isinstance(x.op, Project)):
        return None
    x, (stream, total) = norm.inputs[0], norm.outputs
    weight: Value = None
    residual: Value = None
    keeps = flow.uses[normed] > 1
    if norm.inputs[1] is not None:
        if keeps or (branch := _as_branch(flow, norm)) is None:
            return None
        (x, weight, residual), stream, keeps = branch, total, flow.uses[total] > 0
    op = dataclasses.replace(
        step.op,
        norm="rms" if norm.op.rms else "layer",
        eps=norm.op.eps,
        weight_offset=norm.op.weight_offset,
        round_first=norm.op.round_first,
        keep_stream=keeps,
    )
    inputs = (x, *norm.inputs[2:4], *step.inputs[WEIGHTS], None, weight, residual)
    return Step(op, inputs, (step.outputs[0], stream))


def _heads(flow: Flow, x: Value, heads: int, dim: int) -> Value:
    merge = flow.made_by(x, steps.MergeHeads)
    if merge is not None and merge.op.heads == heads:
        return merge.inputs[0]
    return flow.builder.add(steps.SplitHeads(heads, dim), x)


def _attention(flow: Flow, step: Step) -> Step | None:
    op = step.op
    if not isinstance(op, steps.Attend):
        return None
    masks, source = flow.made_by(step.inputs[-1], steps.Masks), flow.producers.get(step.inputs[1])
    is_cached = source is not None and isinstance(source.op, (steps.UpdateCache, steps.ReadCache))
    if not (source and is_cached and source.outputs == step.inputs[1:3]):
        raise Unsuited("its attention does not take its keys straight from the cache")
    if masks is None or masks.op.causal or masks.op.finite_causal or op.cuts_keys:
        raise Unsuited("its layers make a mask of their own")
    query, key, value = _heads(flow, step.inputs[0], op.heads, op.dim), None, None
    cache, index = source.inputs[:2]
    if writes := isinstance(source.op, steps.UpdateCache):
        key, value = (_heads(flow, x, op.key_heads, op.dim) for x in source.inputs[1:3])
        named = dict(zip(source.op.keywords[::-1], source.inputs[::-1], strict=False))
        index = named.get("layer_idx", source.inputs[3])
    # It takes over the keys and the values, whose length the code of a position bias reads.
    operands = (*source.outputs, *flow.builder.new_values(2))
    flow.builder.steps.append(
        Step(CacheOperands(writes), (cache, index, masks.inputs[0]), operands)
    )
    fused = AttendCached(op.scale, op.softcap or 0.0)
    tables: tuple[Value, ...] = (None,) * 4
    rotary = flow.made_by(query, steps.Rotary)
    if rotary is not None and rotary.outputs == (query, key) and rotary.op.dtype is None:
        query, key, tables = rotary.inputs[0], rotary.inputs[1], rotary.inputs[2:]
        norm = {x: getattr(rotary.op, x) for x in ("eps", "weight_offset", "round_first")}
        fused = dataclasses.replace(fused, **norm)
    inputs = (query, key, value, *tables, *operands[:3], masks.inputs[1], operands[3])
    return Step(fused, inputs, step.outputs)


def _after(tail: Tail, plan: Plan) -> list[Step]:
    """The plan's steps, on the result of the tail. Its input serves only for sizes."""
    result, joined = tail[-1].outputs[0], list(tail)
    for step in plan.steps:
        reads_values = not isinstance(step.op, (steps.Size, steps.Get))
        inputs = tuple(result if x == INPUT and reads_values else x for x in step.inputs)
        joined.append(step._replace(inputs=inputs))
    return joined


def _tail_of(flow: Flow, hidden: Value) -> tuple[Tail, tuple[Value, ...]]:
    """The norm or the sum that a layer ends on, and the values that it reads."""
    last = flow.producers.get(hidden)
    if (
        last is None
        or not isinstance(last.op, (steps.Norm, steps.Add))
        or hidden != last.outputs[0]
    ):
        return (), ()
    norms = [flow.only(x, steps.Norm) for x in last.inputs if isinstance(last.op, steps.Add)]
    own = [*filter(None, norms), last]
    # Negative numbers keep its values apart from those of the plan that it will join.
    made = [x for step in own for x in step.outputs]
    read = tuple(x for step in own for x in step.inputs if x is not None and x not in made)
    names: dict[Value, Any] = {None: None}
    names |= {x: -1 - at for at, x in enumerate(made)}
    names |= {x: Argument(-1 - at) for at, x in enumerate(read)}
    renamed = lambda values: tuple(names[x] for x in values)  # noqa: E731
    return tuple(Step(op, renamed(inputs), renamed(outputs)) for op, inputs, outputs in own), read


def _rewritten(plan: Plan, fuses_products: bool, tail: Tail) -> Decoding:
    if plan.called:
        raise Unsuited("its plan calls {}, which {}".format(*plan.called[0]))
    if plan.mixes_tokens:
        raise Unsuited(plan.mixes_tokens)
    # The fused products take one dtype for all, which a layer with casts may not have.
    fuses_products = fuses_products and not plan.steps_of(steps.Cast)
    flow = Flow(
        _after(tail, plan) if tail and fuses_products else plan.steps, [plan.result], Facts()
    )
    rewritten = [_attention(flow, step) or step for step in flow.steps]
    replaced = {x for step in flow.builder.steps for x in step.outputs}
    flow.settle([step for step in rewritten if replaced.isdisjoint(step.outputs)])
    if not fuses_products:
        return Decoding(flow.steps, (), ())
    for rule in (residual_norm, _products, _sums, _norms):
        flow.apply(rule)
    return Decoding(flow.steps, *_tail_of(flow, plan.hidden))


def for_decoding(plan: Plan, fuses_products: bool, tail: Tail) -> Decoding:
    """`tail` is that of the layer before, which this one's first product may then take in."""
    if (key := ("decoding", fuses_products, tail)) not in plan.programs:
        plan.programs[key] = _rewritten(plan, fuses_products, tail)
    return plan.programs[key]
