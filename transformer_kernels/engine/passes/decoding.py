"""Rewrites a layer's plan for one new token in each sequence. A usual layer becomes five steps."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...backends.arguments import DecodeAttention, DecodeLinear
from ..ir import cache_steps, steps
from ..ir.plan import INPUT, Constant, Member, Plan, Step, Value, in_order
from .decoding_latent import Absorb, ExpandValues, JoinKey, latent_of
from .flow import Facts, Flow
from .fuse import residual_norm

Tail = tuple[Step, ...]  # the end of a layer, which reads the members `tail_operand(0)` and so on
_USES = {
    cache_steps.UpdateCache: "write",
    cache_steps.ReadCache: "read memory",
    cache_steps.ReadShared: "read shared",
}
KEY_COUNT = Member("the count of keys")
LENGTH_AFTER_WRITE = "it reads the length of a cache that the step has already written to"


class Decoding(NamedTuple):
    plan: Plan  # it returns the layer's result, its hidden states and the operands of its tail
    tail: Tail
    biases: Plan | None  # returns the position biases that are computed from `KEY_COUNT`


class Unsuited(Exception):
    """The decoding loop cannot take this step. The message is the reason that `explain` gives."""


class NeedsRealMasks(Unsuited):
    """It might, if the step made transformers' own masks from the cache's true lengths."""


@dataclass(frozen=True)
class Project(steps.Op):
    """The op `decode_linear`. These are its options, and its tensors are the step's inputs."""

    input_names = DecodeLinear._fields[: DecodeLinear._fields.index("norm")]
    result_names = ("out", "stream")

    norm: str = ""
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    keep_stream: bool = False
    activation: str = ""


@dataclass(frozen=True)
class AttendCached(steps.Op):
    """The op `decode_attention`, in the same way."""

    input_names = DecodeAttention._fields[: DecodeAttention._fields.index("scale")]
    has_effects = True

    scale: float
    softcap: float
    eps: float = 0.0
    weight_offset: float = 0.0
    round_first: bool = False
    interleaved: bool = False
    rotary_start: int = 0


@dataclass(frozen=True)
class MixExperts(steps.Op):
    """It keeps `experts` from being lowered, so that the trace can put their kernel on a tape."""

    input_names = steps.Experts.input_names

    experts: steps.Experts


@dataclass(frozen=True)
class LookUp(steps.Op):
    """A step that is made only while tracing. Its results stay the same."""


@dataclass(frozen=True)
class CacheLayer(LookUp):
    def __call__(self, cache: Any, index: int) -> Any:
        return cache.layers[index]


@dataclass(frozen=True)
class ShareLayer(LookUp):
    """Later layers get the cache's layer in place of its keys, which only a plan can then use."""

    has_effects = True

    def __call__(self, shared: Any, name: Any, layer: Any) -> None:
        shared[name] = layer


@dataclass(frozen=True)
class SharedLayer(LookUp):
    def __call__(self, shared: Any, name: Any) -> Any:
        if not hasattr(shared[name], "operands"):
            raise Unsuited("it reads the keys of a layer that has no plan")
        return shared[name]


@dataclass(frozen=True)
class CacheOperands(LookUp):
    """Asks a layer of the loop's cache for its buffers."""

    result_names = ("keys", "values", "position")

    use: Literal["write", "write latent", "read shared", "read memory"]

    def __call__(self, layer: Any) -> Any:
        return layer.operands(self.use)


@dataclass(frozen=True)
class MasksBySlot(LookUp):
    """Asks it for the masks in the order of those buffers. It takes `keys` only to come later."""

    result_names = ("bias", "key_mask")

    finite: bool

    def __call__(self, layer: Any, keys: Tensor, mask: Any, bias: Any) -> Any:
        return layer.masks(mask, bias, self.finite)


@dataclass(frozen=True)
class Thirds(steps.Op):
    result_names = ("query", "key", "value")

    def __call__(self, x: Tensor, *widths: int) -> Any:
        return x.split_with_sizes(widths, -1)


def _project(
    flow: Flow, out: int, x: Value, *layers: Value, residual: Value = None, activation: str = ""
) -> Step:
    """`layers` are up to three weights, each with its bias."""
    step = Step(Project(activation=activation), (x, None, None, *layers), (out, flow.new_value()))
    return step._replace(inputs=step.inputs.replace(residual=residual))


def _products(flow: Flow, step: Step) -> Step | None:
    (op, inputs, (out, *_)), add = step, flow.builder.add
    if isinstance(op, steps.Linear):
        return _project(flow, out, *inputs)
    if isinstance(op, steps.AddProduct):
        x = inputs.x if op.scale == 1 else add(steps.Multiply(), inputs.x, Constant(op.scale))
        return _project(flow, out, x, inputs.weight, residual=inputs.start)
    if isinstance(op, steps.Qkv):
        flow.builder.steps.append(_project(flow, joined := flow.new_value(), *inputs))
        widths = [add(steps.Size(0), x) for x in inputs.pick("w_query", "w_key", "w_value")]
        return Step(Thirds(), (joined, *widths), step.outputs)
    if isinstance(op, steps.FeedForward):
        first, hidden = inputs.pick("x", "w_in", "b_in", "w_gate", "b_gate"), flow.new_value()
        flow.builder.steps.append(_project(flow, hidden, *first, activation=op.activation))
        return _project(flow, out, hidden, inputs.w_out, inputs.b_out, residual=inputs.residual)
    return None


def _with_residual(flow: Flow, terms: tuple[Value, ...], total: int) -> Step | None:
    for branch, residual in (terms, terms[::-1]):
        product = flow.only(branch, Project)
        if product is not None and product.inputs.residual is None:
            inputs = product.inputs.replace(residual=residual)
            return Step(product.op, inputs, (total, flow.new_value()))
    return None


def _is_scaled(norm: Step) -> bool:
    return norm.op.input_factor != 1 or norm.inputs.scale is not None


def _sums(flow: Flow, step: Step) -> Step | None:
    """A residual is added by the product before it, which leaves a norm nothing to write back."""
    op, inputs, outputs = step
    if isinstance(op, steps.Add):
        return _with_residual(flow, inputs, outputs.out)
    if not isinstance(op, steps.Norm) or inputs.residual is None or _is_scaled(step):
        return None
    if (product := _with_residual(flow, (inputs.x, inputs.residual), outputs.total)) is None:
        return None
    flow.builder.steps.append(product)
    return Step(op, inputs.replace(x=outputs.total, residual=None), (outputs.out, flow.new_value()))


def _as_branch(flow: Flow, norm: Step) -> dict[str, Value] | None:
    """A product's inputs for a norm of `residual + norm(x)`, if the two norms are alike."""
    terms = norm.inputs.pick("x", "residual")
    for branch, residual in (terms, terms[::-1]) if norm.op.rms and not _is_scaled(norm) else ():
        inner = flow.only(branch, steps.Norm)
        if inner is not None and inner.op == norm.op:
            x, weight, *others = inner.inputs.pick("x", "weight", "residual", "bias", "scale")
            if weight is not None and set(others) == {None}:
                return {"input": x, "branch_weight": weight, "branch_residual": residual}
    return None


def _norms(flow: Flow, step: Step) -> Step | None:
    """A norm goes into the first product that reads it, which writes what else is read of it."""
    normed = step.inputs.input if isinstance(step.op, Project) else None
    norm = flow.made_by(normed, steps.Norm)
    if norm is None or normed != norm.outputs.out or step.inputs.residual is not None:
        return None
    if step is not next(x for x in flow.readers(normed) if isinstance(x.op, Project)):
        return None
    source, stream, keeps = {"input": norm.inputs.x}, norm.outputs.out, flow.uses[normed] > 1
    if norm.inputs.residual is not None:
        if keeps or (branch := _as_branch(flow, norm)) is None:
            return None
        source, stream, keeps = branch, norm.outputs.total, flow.uses[norm.outputs.total] > 0
    kind, options = "rms" if norm.op.rms else "layer", _norm_options(norm.op)
    op = dataclasses.replace(step.op, norm=kind, keep_stream=keeps, **options)
    source |= {"norm_weight": norm.inputs.weight, "norm_bias": norm.inputs.bias}
    return Step(op, step.inputs.replace(**source), (step.outputs.out, stream))


def _norm_options(op: Any) -> dict[str, Any]:
    return {name: getattr(op, name) for name in ("eps", "weight_offset", "round_first")}


def _plain_products(flow: Flow, step: Step) -> Step | None:
    """On a GPU, a product that has nothing fused into it takes its usual route."""
    op, inputs, outputs = step
    if op != Project() or not inputs.w_second is inputs.residual is None:
        return None
    return Step(steps.Linear(), inputs.pick("input", "w_first", "b_first"), [outputs.out])


def _heads(flow: Flow, x: Value, heads: int, dim: int) -> Value:
    merge = flow.made_by(x, steps.MergeHeads)
    if merge is not None and merge.op.heads == heads:
        return merge.inputs.x
    return flow.builder.add(steps.SplitHeads(heads, dim), x)


def _experts(flow: Flow, step: Step) -> Step | None:
    return step._replace(op=MixExperts(step.op)) if isinstance(step.op, steps.Experts) else None


def _layer_of(flow: Flow, source: Step) -> Value:
    """The layer of the cache that a step writes to or reads."""
    op, inputs, _ = source
    if isinstance(op, cache_steps.ReadShared):
        return flow.builder.add(SharedLayer(), *inputs)
    if isinstance(op, cache_steps.ReadCache):
        return flow.builder.add(CacheLayer(), *inputs)
    named = dict(zip(op.keywords[::-1], inputs[::-1], strict=False))
    return flow.builder.add(CacheLayer(), inputs.cache, named.get("layer_idx", inputs.others[0]))


def _sharing(flow: Flow, step: Step) -> Step | None:
    if not isinstance(step.op, cache_steps.Share):
        return None
    source = flow.made_by(step.inputs.key, cache_steps.UpdateCache)
    if source is None or source.outputs != step.inputs.pick("key", "value"):
        raise Unsuited("it shares keys that are not those of its cache")
    inputs = (*step.inputs.pick("shared", "name"), _layer_of(flow, source))
    return Step(ShareLayer(), inputs, step.outputs)


def _on_cache(flow: Flow, attend: Step, source: Step, use: Any, out: int, **given: Value) -> Step:
    """It takes over the results of `source`, whose sizes the code of a position bias reads."""
    op, inputs, _ = attend
    masks = flow.made_by(inputs.band, steps.Masks)
    if masks is None or masks.op.causal or masks.op.finite_causal or op.cuts_keys:
        raise Unsuited("its layers make a mask of their own")
    layer, position, (keys, values) = _layer_of(flow, source), flow.new_value(), source.outputs
    flow.builder.steps.append(Step(CacheOperands(use), [layer], (keys, values, position)))
    bias, key_mask = flow.builder.add(MasksBySlot(masks.op.finite), layer, keys, *masks.inputs)
    given |= {"cached_keys": keys, "cached_values": values, "position": position}
    given |= {"bias": bias, "key_mask": key_mask, "sinks": inputs.sinks}
    fused = AttendCached(op.scale, op.softcap or 0.0)
    return Step(fused, [*map(given.get, fused.input_names)], [out])


def _attention(flow: Flow, step: Step) -> Step | None:
    (op, inputs, outputs), add = step, flow.builder.add
    if not isinstance(op, steps.Attend):
        return None
    query, key, value = _heads(flow, inputs.query, op.heads, op.dim), None, None
    if latent := latent_of(flow, step):
        source, weight, features = latent
        query, out = add(Absorb(features), query, weight), flow.new_value()
        key = add(JoinKey(), *source.inputs.pick("key", "value"))
        fused = _on_cache(flow, step, source, "write latent", out, query=query, key=key)
        flow.builder.steps.append(fused)
        return Step(ExpandValues(op.heads, features), (out, weight), outputs)
    found = flow.made_by(inputs.key, tuple(_USES))
    if found is None or found.outputs != (inputs.key, inputs.value):
        raise Unsuited("its attention does not take its keys straight from the cache")
    if isinstance(found.op, cache_steps.UpdateCache):
        key = _heads(flow, found.inputs.key, op.key_heads, op.dim)
        value = _heads(flow, found.inputs.value, op.key_heads, op.value_dim or op.dim)
    use = _USES[type(found.op)]
    fused = _on_cache(flow, step, found, use, outputs.out, query=query, key=key, value=value)
    rotary = flow.made_by(query, steps.Rotary)
    if rotary is None or rotary.op.dtype is not None or rotary.outputs.query != query:
        return fused
    if key != (None if rotary.inputs.key is None else rotary.outputs.key):
        return fused
    options = _norm_options(rotary.op) | {"interleaved": rotary.op.interleaved}
    turned = fused.inputs.replace(**dict(zip(rotary.inputs.names, rotary.inputs, strict=True)))
    return Step(dataclasses.replace(fused.op, **options), turned, outputs)


def _biases(flow: Flow, hidden: Value) -> Plan | None:
    """The count of keys becomes that of the cache's slots, which only a bias may then read."""
    sizes = [x for x in flow.steps if x.op == steps.Size(2)]
    counts = {x.outputs.out for x in sizes if flow.made_by(x.inputs.x, CacheOperands)}
    if not counts:
        return None
    counted = [
        x._replace(inputs=[KEY_COUNT if y in counts else y for y in x.inputs]) for x in flow.steps
    ]
    masks = [x for x in counted if isinstance(x.op, MasksBySlot)]
    unbiased = [
        x._replace(inputs=x.inputs.replace(bias=None)) if x in masks else x for x in counted
    ]
    if any(KEY_COUNT in x.inputs for x in in_order(unbiased, [hidden])):
        raise Unsuited("its layers compute with the count of their keys")
    biases = [x.inputs.bias for x in masks if x.inputs.bias is not None]
    return _returning(flow, counted, biases, with_effects=False)


def _returning(flow: Flow, among: Any, results: list[Value], with_effects: bool = True) -> Plan:
    last = Step(steps.Collect(tuple), results, [flow.new_value()])
    return Plan(in_order([*among, last], last.outputs, with_effects), last.outputs.out, None)


def tail_operand(index: int) -> Member:
    return Member(f"operand {index} of the tail")


def _after(tail: Tail, plan: Plan) -> list[Step]:
    """The plan's steps, on the result of the tail. Its input serves only for sizes."""
    result, joined = tail[-1].outputs.out, list(tail)
    for step in plan.steps:
        reads_values = not isinstance(step.op, (steps.Size, steps.Get))
        inputs = tuple(result if x == INPUT and reads_values else x for x in step.inputs)
        joined.append(step._replace(inputs=inputs))
    return joined


def _tail_of(flow: Flow, hidden: Value) -> tuple[Tail, tuple[Value, ...]]:
    """The norm or the sum that a layer ends on, and the values that it reads."""
    last = flow.made_by(hidden, (steps.Norm, steps.Add))
    if last is None or hidden != last.outputs.out:
        return (), ()
    norms = [flow.only(x, steps.Norm) for x in last.inputs if isinstance(last.op, steps.Add)]
    own = [*filter(None, norms), last]
    # Negative numbers keep its values apart from those of the plan that it will join.
    made = [x for step in own for x in step.outputs]
    read = tuple(x for step in own for x in step.inputs if x is not None and x not in made)
    names: dict[Value, Any] = {None: None}
    names |= {x: -1 - at for at, x in enumerate(made)}
    names |= {x: tail_operand(at) for at, x in enumerate(read)}
    renamed = lambda values: tuple(names[x] for x in values)  # noqa: E731
    return tuple(Step(op, renamed(inputs), renamed(outputs)) for op, inputs, outputs in own), read


def _rewritten(plan: Plan, fuses_products: bool, on_cpu: bool, tail: Tail) -> Decoding:
    if plan.mixes_tokens:
        raise Unsuited(plan.mixes_tokens)
    for first, second in itertools.pairwise(
        plan.steps_of((cache_steps.UpdateCache, cache_steps.CacheLength))
    ):
        if (type(first.op), type(second.op)) == (cache_steps.UpdateCache, cache_steps.CacheLength):
            raise Unsuited(LENGTH_AFTER_WRITE)
    # The fused products take one dtype for all, which a layer with casts may not have.
    fuses_products = fuses_products and not plan.steps_of(steps.Cast)
    joined = _after(tail, plan) if tail and fuses_products else plan.steps
    flow = Flow(joined, [plan.result], Facts())
    rewritten = [_attention(flow, x) or _sharing(flow, x) or x for x in flow.steps]
    replaced = {x for step in flow.builder.steps for x in step.outputs}
    flow.settle([step for step in rewritten if replaced.isdisjoint(step.outputs)])
    # Any other reader of the cache's keys would meet all of a ring's slots.
    rings = {x for step in flow.steps if type(step.op) is CacheOperands for x in step.outputs}
    for op, inputs, _ in flow.steps:
        reads_keys = isinstance(op, (*_USES, cache_steps.FromCache)) or not rings.isdisjoint(inputs)
        if reads_keys and not isinstance(op, (AttendCached, MasksBySlot, steps.Size)):
            raise Unsuited("it reads its cache's keys outside attention")
    flow.apply(_experts)
    if fuses_products:
        flow.apply(residual_norm, _products, _sums, _norms, *[] if on_cpu else [_plain_products])
    tail, operands = _tail_of(flow, plan.hidden) if fuses_products else ((), ())
    whole = _returning(flow, flow.steps, [plan.result, plan.hidden, *operands])
    return Decoding(whole, tail, _biases(flow, plan.hidden))


def for_decoding(plan: Plan, fuses_products: bool, on_cpu: bool, tail: Tail) -> Decoding:
    """`tail` is that of the layer before, which this one's first product may then take in."""
    if (key := ("decoding", fuses_products, on_cpu, tail)) not in plan.programs:
        plan.programs[key] = _rewritten(plan, fuses_products, on_cpu, tail)
    return plan.programs[key]
