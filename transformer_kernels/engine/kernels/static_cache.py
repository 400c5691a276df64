"""Lets the rotary kernel write keys and values into a static cache, in place of its `update`."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...functional.rotary import route_of
from ..ir import steps
from ..ir.plan import Plan, Step, Value
from ..libraries import written_in
from ..passes.flow import Facts, Flow
from .site import Kernel, Site, bare

_STOCK_UPDATES = ["Cache.update", "StaticLayer.update"]
_verdicts: dict[tuple[Any, Any], bool] = {}


@dataclasses.dataclass(frozen=True)
class RotaryIntoCache(steps.Op):
    """Takes the cache, the value, `rotary`'s inputs, and what else `update` is given."""

    has_effects = True

    rotary: steps.Rotary
    update: steps.UpdateCache

    @property
    def results(self) -> int:
        return 3

    def __call__(
        self, cache: Any, value: Tensor, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor,
        query_weight: Tensor | None, key_weight: Tensor | None, *others: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        query, turned = self.rotary(query, key, cos, sin, query_weight, key_weight)
        assert turned is not None
        return query, *self.update(cache, turned, value, *others)


def with_cache_writes(plan: Plan, given: Mapping[Value, Any]) -> Plan:
    """For inference. A plan that reads the cache's length needs its steps in their own order."""
    if plan.steps_of(steps.CacheLength):
        return plan

    def rule(flow: Flow, step: Step) -> Step | None:
        if not isinstance(step.op, steps.UpdateCache):
            return None
        cache, key, value, *others = step.inputs
        merge = flow.only(key, steps.MergeHeads)
        rotary = merge and flow.made_by(merge.inputs[0], steps.Rotary)
        if not (merge and rotary and getattr(given.get(cache), "is_compileable", False)):
            return None
        is_key = merge.inputs[0] == rotary.outputs[1] and flow.uses[rotary.outputs[1]] == 1
        if not is_key or rotary.op.dtype or len(others) == len(step.op.keywords):
            return None
        inputs = (cache, value, *rotary.inputs, *others)
        return Step(RotaryIntoCache(rotary.op, step.op), inputs, (rotary.outputs[0], *step.outputs))

    flow = Flow(plan.steps, [plan.result], Facts())
    flow.apply(rule)
    return dataclasses.replace(plan, steps=flow.steps, programs={})


def _appends_in_place(cache: Any, layer: Any) -> bool:
    """Whether `update` is transformers' own, and on a small copy does just what the kernel does."""
    updates = (type(cache).update, type(layer).update)
    names = [getattr(x, "__qualname__", "") for x in updates]
    if names != _STOCK_UPDATES or {*map(written_in, updates)} != {"transformers.cache_utils"}:
        return False
    small, own = copy.copy(cache), copy.copy(layer)
    own.keys, own.values = torch.zeros(2, 1, 1, 4, 1, device="cpu")
    own.cumulative_length, own.device, small.layers = (
        torch.tensor(1, device="cpu"),
        own.keys.device,
        [own],
    )
    before, new = dict(vars(own)), torch.ones(1, 1, 2, 1, device="cpu")
    keys, values = small.update(new, 2 * new, 0)
    is_same = keys is own.keys and values is own.values and vars(own).keys() == before.keys()
    written = [x.flatten().tolist() for x in (keys, values, own.cumulative_length)]
    kept = all(x is before[name] for name, x in vars(own).items())
    return is_same and kept and written == [[0, 1, 1, 0], [0, 2, 2, 0], [3]]


def _writable_layer(cache: Any, index: int, key: Tensor) -> Any:
    layer = cache.layers[index] if index < len(getattr(cache, "layers", ())) else None
    if layer is None or not getattr(layer, "is_initialized", False) or cache.offloading:
        return None
    updates = (type(cache).update, type(layer).update)
    if updates not in _verdicts:
        _verdicts[updates] = _appends_in_place(cache, layer)
    if not _verdicts[updates] or "update" in vars(cache) or "update" in vars(layer):
        return None
    keys, values, (batch, _, heads, dim) = layer.keys, layer.values, key.shape
    fits = keys.shape == values.shape == (batch, heads, keys.shape[2], dim)
    is_dense = keys.is_contiguous() and values.is_contiguous() and not keys.requires_grad
    return layer if fits and is_dense and keys.dtype is values.dtype is key.dtype else None


def kernel(op: RotaryIntoCache, site: Site) -> Kernel:
    rotary, entry = op.rotary, bare("rotary_into_cache")
    call = rotary.named(
        *site._replace(dtypes=site.dtypes[2:]).rotary_stand_ins(rotary.dim, rotary.width)
    )
    if site.dtypes[1] != site.dtypes[2] or route_of(call, into_cache=True) != "native":
        return Kernel(op)
    options = (rotary.eps, rotary.weight_offset, rotary.round_first, False)
    return Kernel(functools.partial(_run, op, entry, options))


def _run(
    op: RotaryIntoCache, entry: Any, options: tuple[Any, ...], cache: Any, value: Tensor,
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, query_weight: Tensor | None,
    key_weight: Tensor | None, index: int, *others: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    tables = (cos, sin, query_weight, key_weight)
    layer = _writable_layer(cache, index, key)
    if layer is None:
        return op(cache, value, query, key, *tables, index, *others)
    slots = (layer.keys, layer.values, layer.cumulative_length)
    query = entry(query, key, value.view(key.shape), *tables, *slots, *options)
    layer.cumulative_length.add_(key.shape[1])
    return query, layer.keys, layer.values
