"""The `forward` of a block: its plan where it has one, and its own code where it has none."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..backends import torch_private
from ..functional import routing
from ..functional.autocast import autocast_dtype
from ..nn.drop_in import STATE
from ..nn.engine import skipping
from ..nn.engine.binding import Binding, State, run_traceable, state_of, traceable_program
from ..nn.engine.masks import Mask, first_keys_are_real
from ..nn.engine.plain import COLLECTOR_HOOKS, is_token_wise
from ..nn.engine.plan import Argument, Plan
from ..nn.engine.redirect import is_observed, leave_own_modes, redirecting
from ..nn.engine.skipping import Variant
from ..nn.engine.steps import Masks
from .current import current
from .record import planner
from .record.recorder import LAYER_INDEX
from .signature import Signature, describe, flattened
from .structure import is_block

MAX_SIGNATURES = 64  # for each module. Further kinds of call run its own code.
_WHOLE = Variant()


@dataclass(frozen=True)
class Conditions:
    """What a call must meet, besides its signature and the guard, to run the plan."""

    takes_masks: bool  # or else a `Mask` has to become the stock tensor first
    first_keys: int | None  # the argument whose first keys must be real
    collectors: tuple[tuple[Any, str], ...]  # transformers' hooks inside, and what each collects

    def are_met(self, leaves: list[Any]) -> bool:
        for collector, key in self.collectors:
            if key in (collector.get() or ()):
                return False
        return self.first_keys is None or first_keys_are_real(leaves[self.first_keys])


def _collectors(module: nn.Module) -> tuple[tuple[Any, str], ...]:
    hooks = [
        hook
        for part in list(module.modules())[1:]
        for table in torch_private.own_hook_tables(part)
        for hook in table.values()
        if getattr(hook, "__module__", None) == COLLECTOR_HOOKS
    ]
    if not hooks:
        return ()
    from .huggingface import private

    return tuple(dict.fromkeys(map(private.collector_of, hooks)))


def _takes_masks(module: nn.Module, signature: Signature, plan: Plan, sharding: bool) -> bool:
    """Whether each `Mask` goes straight to attention, and means there what the stock one would."""
    kinds = flattened(signature.arguments)
    masks = {Argument(index): kind for index, kind in enumerate(kinds) if kind[0] == "mask"}
    for step in plan.steps:
        if masks.keys() & step.inputs[isinstance(step.op, Masks) :]:
            return False
    if all(kind[2] is None for kind in masks.values()):
        return True
    # With no padding the stock mask is None, and then the layer's own causality decides.
    absent = tuple(
        ("value", None) if x[0] == "mask" and x[2] is not None else x for x in signature.arguments
    )
    unmasked = planner.read(module, signature._replace(arguments=absent), sharding)[0].plan
    if unmasked is None or len(unmasked.steps_of(Masks)) != len(plan.steps_of(Masks)):
        return False
    return all(
        masks[step.inputs[0]][2] in (None, other.op.looks_causal)  # type: ignore[index]
        for step, other in zip(plan.steps_of(Masks), unmasked.steps_of(Masks), strict=True)
        if step.inputs[0] in masks
    )


class Entry:
    """A block's answer to one kind of call, for as long as the guard holds."""

    def __init__(self, module: nn.Module, signature: Signature, sharding: bool = True) -> None:
        reading, self.guard = planner.read(module, signature, sharding)
        self.plan, self.refusal = reading.plan, reading.refusal
        self.binding: Binding | None = None
        self.why_padding_matters: str | None = "it has no plan"
        self.ends_on_first_tokens = False
        if (plan := self.plan) is None:
            return
        self.binding, self.has_slots = Binding(module, plan, self.guard), bool(plan.slots)
        finite = [step.inputs[0] for step in plan.steps_of(Masks) if step.op.finite_causal]
        self.conditions = Conditions(
            takes_masks=_takes_masks(module, signature, plan, sharding),
            first_keys=next((x.index for x in finite if isinstance(x, Argument)), None),
            collectors=_collectors(module),
        )
        watched = (
            f"{x} {why}" for x, why in plan.slots if not is_token_wise(module.get_submodule(x))
        )
        self.why_padding_matters = next(watched, None) or skipping.why_padding_matters(plan)
        if not self.conditions.takes_masks:
            self.why_padding_matters = self.why_padding_matters or "it needs the stock mask"
        self.ends_on_first_tokens = not self.why_padding_matters and skipping.ends_on_first_tokens(
            plan
        )


def entry_for(module: nn.Module, signature: Any, sharding: bool = True) -> Entry | None:
    """None once the module has seen too many kinds of call."""
    bindings = state_of(module).bindings
    key = signature if sharding else ("gathered", signature)
    entry = bindings.get(key)
    if entry is None and len(bindings) >= MAX_SIGNATURES:
        return None
    if entry is None or not entry.guard.holds(module, current.unchanged):
        entry = bindings[key] = Entry(module, Signature(*signature), sharding)
    return entry


def layer_index_of(module: nn.Module) -> int | None:
    for part in module.modules():
        if isinstance(index := getattr(part, LAYER_INDEX, None), int):
            return index
    return None


def signature_of(
    args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any], layer_index: int | None
) -> tuple[Any, ...] | None:
    """A `Signature`, as a plain tuple for speed. None if the first argument is not tokens."""
    kinds = describe((*args, *kwargs.values()), leaves, layer_index)
    if not kinds or kinds[0][0] != "tensor":
        return None
    x, (_, dtype, rank, _) = leaves[0], kinds[0]
    if not (dtype.is_floating_point and 0 < rank < 5 and x.numel()):
        return None
    one_query = False
    if rank > 1 and x.shape[-2] == 1:
        one_query = "cache" in [kind[0] for kind in kinds]
    width, mode = x.shape[-1].__index__(), routing.current_mode()
    return len(args), tuple(kwargs), kinds, width, one_query, x.device, autocast_dtype(x), mode


def _with_stock_masks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    masks = [x for x in (*args, *kwargs.values()) if type(x) is Mask]
    if not masks:
        return args, kwargs
    args = tuple(x.stock() if type(x) is Mask else x for x in args)
    kwargs = {name: x.stock() if type(x) is Mask else x for name, x in kwargs.items()}
    for mask in masks:
        if mask.packing is not None and args:
            args = (mask.packing.unpack(args[0]), *args[1:])
    return args, kwargs


def run_own_code(module: nn.Module, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _with_stock_masks(args, kwargs)
    if torch.compiler.is_compiling():
        return stock(module, *args, **kwargs)
    current.unchanged = None
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    lead = next(tensors, None)
    with redirecting(next(module.parameters(), None) if lead is None else lead):
        return stock(module, *args, **kwargs)


class _Block:
    """What a block keeps besides its entries."""

    def __init__(self, module: nn.Module) -> None:
        self.is_block, self.layer_index = is_block(module), layer_index_of(module)
        self.recent: deque[tuple[Any, Any, Entry | None]] = deque(maxlen=16)

    def repeat(self, storage: Any, signature: Any) -> tuple[Entry | None] | None:
        """What the first run of a checkpoint did, though hooks or collectors have come or gone."""
        alike = [run for run in reversed(self.recent) if run[1] == signature]
        same = [run for run in alike if run[0]() is storage]
        return next((run[2:] for run in same or alike), None)


def _block_of(module: nn.Module, state: State) -> _Block:
    state.block = _Block(module)
    return state.block


def run_block(module: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _run_traced(module, stock, args, kwargs)
    modes = leave_own_modes()
    try:
        state = module.__dict__.get(STATE)
        if state is None or state.owner != id(module):
            state = state_of(module)
        block = state.block or _block_of(module, state)
        if (row := current.row_mask) is not None:
            args = tuple(row.instead_of(x) for x in args)
        leaves: list[Any] = []
        signature = block.is_block and signature_of(args, kwargs, leaves, block.layer_index)
        if not signature or torch_private.is_traced():
            return run_own_code(module, stock, args, kwargs)

        repeated = None
        if may_repeat := module.training or torch.is_grad_enabled():
            storage = leaves[0].untyped_storage()
            if torch_private.backward_pass() >= 0:
                repeated = block.repeat(storage, signature)
        if repeated is not None:
            (entry,) = repeated
        else:
            others = torch_private.function_mode_count() or torch_private.dispatch_mode_count()
            entry = None if others and is_observed() else entry_for(module, signature)
            if entry is not None and (
                entry.binding is None or not entry.conditions.are_met(leaves)
            ):
                entry = None
            if may_repeat:
                block.recent.append((weakref.ref(storage), signature, entry))
            state.latest = signature
        if entry is None or entry.binding is None:
            return run_own_code(module, stock, args, kwargs)
        if not entry.conditions.takes_masks:
            return run_block(module, stock, *_with_stock_masks(args, kwargs))

        variant, index = _WHOLE, entry.binding.mask_index
        mask = None if index is None else leaves[index]
        if type(mask) is Mask and (mask.packing is not None or mask.first_tokens):
            is_last, packed = mask.last_layer == id(module), mask.packing is not None
            if packed and entry.why_padding_matters:
                return run_own_code(module, stock, args, kwargs)
            first_tokens = is_last and mask.first_tokens and entry.ends_on_first_tokens
            variant = tuple.__new__(Variant, (packed, packed and is_last, first_tokens))
        if entry.has_slots:
            current.unchanged = None
        return entry.binding.run(leaves, variant)
    finally:
        for mode in modes:
            torch_private.push_function_mode(mode)


@dataclass(frozen=True, eq=False)
class _Traced:
    program: Any
    conditions: Conditions


def _for_dynamo(module: nn.Module, signature: Any) -> _Traced | None:
    """One object for layers that are alike, so that they can share compiled code."""
    state = state_of(module)
    entry = (
        entry_for(module, signature) if (state.block or _block_of(module, state)).is_block else None
    )
    if entry is None or entry.plan is None:
        return None
    state.latest, key = signature, ("dynamo", entry.conditions)
    if key not in entry.plan.programs:
        program = traceable_program(entry.plan, len(flattened(signature[2])))
        entry.plan.programs[key] = _Traced(program, entry.conditions)
    return entry.plan.programs[key]


def _run_traced(module: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves: list[Any] = []
    marks = [
        x
        for x in (*args, *kwargs.values())
        if hasattr(type(x), "get_seq_length") and hasattr(x, "is_updated")
    ]
    signature = signature_of(args, kwargs, leaves, layer_index_of(module) if marks else None)
    traced = None
    if signature is not None and not routing.is_exporting():
        traced = torch_private.decide_when_compiling(_for_dynamo, module, signature)
    if traced is None or not traced.conditions.are_met(leaves):
        return run_own_code(module, stock, args, kwargs)
    if not traced.conditions.takes_masks:
        return _run_traced(module, stock, *_with_stock_masks(args, kwargs))
    return run_traceable(traced.program, module, leaves)
