"""Turns a plan into calls: of `tk.functional`, or straight of the kernels."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.checks import DECODE_QUERIES
from ...functional.norm import autocast_widens
from ...reference.dropout import draw_seeds
from ..ir import cache_steps, layouts, steps
from ..ir.masks import Mask
from ..ir.plan import (
    INPUT,
    Argument,
    Builder,
    Call,
    Constant,
    Member,
    Named,
    Plan,
    Step,
    Value,
    in_order,
)
from ..kernels.choice import cast_kernel, kernel_for
from ..kernels.site import BARE, Kernel, Row, Setting, Site, general_kernel, row_of
from ..passes.fuse import unfused
from ..passes.packing import Move, PackedMasks
from .autocast import cast_all, copies_in
from .program import Program, generate

PROJECTIONS = (steps.Linear, steps.Qkv)
MASKS = (steps.Masks, steps.Sequences, PackedMasks)
_UNCAST = (None, steps.Unpack.dtype)
_WEIGHTS, _BIASES = ("w_query", "w_key", "w_value"), ("b_query", "b_key", "b_value")


def general_calls(plan: Plan) -> list[Call]:
    return [row_of(step, general_kernel(step.op)).call for step in plan.steps]


def general_program(plan: Plan, arguments: int, members: Sequence[Any]) -> Program:
    """It takes any operands, and is what `torch.compile` traces."""
    return generate(general_calls(plan), [*map(Argument, range(arguments)), *members], plan.result)


def _may_learn(x: Any) -> bool:
    """Nothing is known of the tensors in a cache."""
    is_plain = x is None or isinstance(x, (Mask, int, float, str, torch.dtype))
    return x.requires_grad if isinstance(x, Tensor) else not is_plain


def _is_differentiable(dtype: torch.dtype | None) -> bool:
    return dtype is None or dtype.is_floating_point or dtype.is_complex


class Lowering:
    def __init__(self, plan: Plan, setting: Setting, given: dict[Value, Any]) -> None:
        # Routes go by the count and the width of the tokens that the products meet.
        joined = math.prod(step.op.count for step in plan.steps_of(layouts.JoinTokens))
        self.setting = setting._replace(queries=-(-setting.queries // joined))
        self.plan, self._input, self._width = plan, given[INPUT], given[INPUT].shape[-1] * joined
        self.dtypes: dict[Value, torch.dtype | None] = {
            key: x.dtype for key, x in given.items() if isinstance(x, Tensor)
        }
        self._reads = Counter([plan.result, *(x for step in plan.steps for x in step.inputs)])
        self.sources: dict[Value, Value] = {}  # what each of autocast's casts is of
        # Packed, the layer's input is the result of a step.
        packs = [step for step in plan.steps_of(Move) if step.inputs.x == INPUT]
        self.inputs: list[Value] = [INPUT, *(step.outputs.out for step in packs)]
        narrowing = plan.steps if setting.autocast else ()
        self._narrowed = [x for op, inputs, _ in narrowing for x in inputs.pick(*op.narrowed)]
        fresh = [x for step in plan.steps_of(PROJECTIONS) for x in step.outputs]
        norms = plan.steps_of(steps.Norm)
        fresh += [step.outputs.total for step in norms if step.inputs.residual is not None]
        self._spent = {x for x in fresh if self._reads[x] == 1 and not setting.training}
        # The values that may need a gradient.
        self.learned = {key for key, x in given.items() if setting.training and _may_learn(x)}
        for step in plan.steps:
            op, inputs, outputs = step
            self.dtypes |= zip(outputs, self._result_dtypes(step), strict=False)
            if self.learned.intersection(inputs):
                results = outputs.pick("bias") if isinstance(op, MASKS) else outputs
                self.learned.update(x for x in results if _is_differentiable(self.dtypes.get(x)))

    def _operand_dtypes(self, step: Step) -> Named:
        dtypes, autocast = step.inputs.map(self.dtypes.get), self.setting.autocast
        narrowed = [x for x in step.op.narrowed if autocast and getattr(dtypes, x) not in _UNCAST]
        return dtypes.replace(**dict.fromkeys(narrowed, autocast))

    def _result_dtypes(self, step: Step) -> Sequence[torch.dtype | None]:
        op, dtypes, out = step.op, self._operand_dtypes(step), step.outputs[0]
        if isinstance(op, (steps.Add, steps.Norm, steps.FeedForward, steps.Experts)):
            terms = dtypes if isinstance(op, steps.Add) else (dtypes.x, dtypes.residual)
            total = functools.reduce(torch.promote_types, filter(None, terms))
            if not isinstance(op, steps.Norm):
                return [total]
            if 0 < self._narrowed.count(out) == self._reads[out]:  # so it needs no cast
                return self.setting.autocast, total
            widens = autocast_widens(self._input, op.rms) and not op.spelled_out
            return torch.float32 if widens else total, total
        if isinstance(op, steps.Torch) and op.parts:
            return op.parts
        if isinstance(op, (steps.Sequences, steps.Size)):
            return ()
        if isinstance(op, MASKS):
            return [dtypes.bias or (None if dtypes.mask == torch.bool else dtypes.mask)]
        if isinstance(op, cache_steps.UpdateCache):
            return dtypes.key, dtypes.value
        if isinstance(op, steps.Attend):
            return [dtypes.value or dtypes.query]  # that of a cache's contents is not known
        return [getattr(op, "dtype", None) or next(iter(dtypes), None)] * op.results

    def _site(self, step: Step, entries: Any, triples: Sequence[Sequence[Value]]) -> Site:
        op, inputs, outputs = step
        # One product for all three may sum in another order than the three of a training pass.
        may_join = isinstance(op, steps.Qkv) and not self.plan.has_adapters
        return Site(
            setting=self.setting,
            entries=entries,
            dtypes=self._operand_dtypes(step),
            result_dtype=self.dtypes.get(outputs[0]),
            width=self._width,
            unread=[name for name in outputs.names if getattr(outputs, name) not in self._reads],
            spent=[name for name in inputs.names if getattr(inputs, name) in self._spent],
            constants=[name for name in inputs.names if type(getattr(inputs, name)) is Constant],
            needs=inputs.map(self.learned.__contains__),
            has_adjacent_weights=may_join and inputs.pick(*_WEIGHTS) in triples,
        )

    def feed_forwards_on_torch(self) -> list[Step]:
        blocks = [x for x in self.plan.steps_of(steps.FeedForward) if not x.op.dropout_p]
        return [x for x in blocks if kernel_for(x.op, self._site(x, BARE, ())).on_torch]

    def _early_casts(self) -> tuple[list[Value], list[tuple[Value, ...]]]:
        """The float32 weights that autocast narrows, and the input if it narrows that.

        The list starts with the triples that are to lie end to end, which it also returns.
        """
        known: set[Value] = {x for x in self.dtypes if isinstance(x, Member)}
        for step in self.plan.steps:
            if step.inputs and all(x in known for x in step.inputs):
                known.update(step.outputs)  # a transposed weight, or a part of one
        known.update(self.inputs)
        early = [x for x in self._narrowed if x in known and self.dtypes[x] == torch.float32]
        triples: list[tuple[Value, ...]] = []
        for step in self.plan.steps_of(steps.Qkv):
            both = (step.inputs.pick(*_WEIGHTS), step.inputs.pick(*_BIASES))
            own = [triple for triple in both if triple != (None,) * 3]
            triples += own if all(early.count(x) == 1 for triple in own for x in triple) else []
        return list(dict.fromkeys([*(x for triple in triples for x in triple), *early])), triples

    def _inputs_to_cast(self, step: Step, autocast_casts_weights: bool) -> list[str]:
        names, autocast = step.op.narrowed if self.setting.autocast else (), self.setting.autocast
        dtypes = step.inputs.map(self.dtypes.get)
        if getattr(step.op, "cached", False):  # a cache may hold any dtype
            dtypes = dtypes.replace(key=torch.float32, value=torch.float32)
        names = names[:1] if autocast_casts_weights else names
        return [name for name in names if getattr(dtypes, name) not in (*_UNCAST, autocast)]

    def expand(self, entries: Any, casts_all: bool) -> list[Row]:
        """The plan's steps, with autocast's casts before them and one draw of all their seeds."""
        builder, rows = Builder(self.plan.steps), []
        early, triples = self._early_casts() if casts_all else ([], [])
        sites = [(step, self._site(step, entries, triples)) for step in self.plan.steps]
        chosen = [(step, kernel_for(step.op, site), site) for step, site in sites]
        seeded = [step for step, kernel, _ in chosen if kernel.takes_seed and step.op.dropout_p]
        seeds = builder.new_values(len(seeded))
        if seeds:
            draw = functools.partial(draw_seeds, len(seeds), self.setting.device)
            run = draw if len(seeds) > 1 else lambda: draw()[0]
            rows.append(row_of(Step(steps.Op(), (), seeds), Kernel(run)))
        casts: dict[Value, int] = {}
        dtype: Any = self.setting.autocast
        if len(early) > 1:
            narrow = builder.new_values(len(early))
            casts |= zip(early, narrow, strict=True)
            self.dtypes |= dict.fromkeys(narrow, dtype)
            # The steps that make those values have to come first.
            first = in_order(self.plan.steps, early, with_effects=False)
            rows += [row_of(step, kernel) for step, kernel, _ in chosen if step in first]
            chosen = [x for x in chosen if x[0] not in first]
            copy: Any = cast_all if self.setting.training else copies_in
            run = functools.partial(copy, dtype, len(triples))
            rows.append(row_of(Step(steps.Op(), early, narrow), Kernel(run)))
        for step, kernel, site in chosen:
            narrow_inputs = {}
            for name in self._inputs_to_cast(step, kernel.on_torch and not casts_all):
                if (x := getattr(step.inputs, name)) not in casts:
                    casts[x] = builder.add(steps.Cast(dtype), x)
                    self.dtypes[casts[x]] = dtype
                    rows.append(row_of(builder.steps[-1], cast_kernel(dtype)))
                narrow_inputs[name] = casts[x]
            seed = seeds[seeded.index(step)] if step in seeded else None
            cast = step._replace(inputs=step.inputs.replace(**narrow_inputs))
            row = row_of(cast, kernel, seed, builder.new_values(len(kernel.extras)))
            rows.append(row._replace(site=site))
        self.sources = {narrow: x for x, narrow in casts.items()}
        self.learned.update(narrow for x, narrow in casts.items() if x in self.learned)
        return rows

    def for_inference(self) -> list[Row]:
        # Steps of generation gain more from autocast's own cache of weights than from one launch.
        return self.expand(BARE, self.setting.batch * self.setting.queries > DECODE_QUERIES)


def lowering_for(plan: Plan, setting: Setting, given: dict[Value, Any]) -> Lowering:
    """torch's ops keep the values inside a feed-forward, so a node takes it step by step.

    So it does with quantised weights, whose kernel also gains nothing from three at a time.
    """
    if unpacked := {x.outputs.out for x in plan.steps_of(steps.Unpack)}:
        kinds = (steps.Qkv, steps.FeedForward) if setting.routes_as_training else steps.Qkv
        joined = [x for x in plan.steps_of(kinds) if not any(x.op.constants)]
        plan = unfused(plan, [x for x in joined if unpacked.intersection(x.inputs)])
    lowering = Lowering(plan, setting, given)
    if setting.routes_as_training and (blocks := lowering.feed_forwards_on_torch()):
        return Lowering(unfused(plan, blocks), setting, given)
    return lowering


@torch.enable_grad()  # so that the stand-ins alone tell the routes whether to expect gradients
def kernel_calls(plan: Plan, setting: Setting, given: dict[Any, Any]) -> list[Call]:
    """For inference, below autograd, on operands like those `given`."""
    return [row.call for row in lowering_for(plan, setting, given).for_inference()]
