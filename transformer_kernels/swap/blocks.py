"""The `forward` of a block: its plan where it has one, and its own code where it has none."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import torch_private
from ..functional import routing
from ..nn.drop_in import STATE
from ..nn.engine.binding import State, run_traceable, state_of, traceable_program
from ..nn.engine.decoding.plans import Unsuited
from ..nn.engine.masks import Mask
from ..nn.engine.redirect import is_observed, leave_own_modes, redirecting
from ..nn.engine.skipping import Variant
from .current import current
from .entries import Conditions, Entry, entry_for
from .signature import BY_VALUE, flattened, layer_index_of, signature_of
from .structure import is_block

_WHOLE = Variant()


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
    if not torch.compiler.is_compiling() and current.trace is not None:
        raise Unsuited(f"a {type(module).__name__} has no plan for a step of generation")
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
    if id(module) in current.head_owners:  # it has to run under the mode that withholds them
        return stock(module, *args, **kwargs)
    if current.trace is not None and id(module) not in current.trace.layers:
        return stock(module, *args, **kwargs)  # a head is traced as the model's own code is
    modes = leave_own_modes()
    try:
        state = module.__dict__.get(STATE)
        if state is None or state.owner != id(module):
            state = state_of(module)
        block = state.block or _block_of(module, state)
        if (row := current.row_mask) is not None:
            args = row.among(args)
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
            entry = None if others and is_observed() else entry_for(module, state, signature)
            if entry and entry.layer_index != block.layer_index:  # pruning renumbers the layers
                block.layer_index = entry.layer_index
                return run_block(module, stock, args, kwargs)
            if entry and entry.binding and entry.is_conditional:
                entry = entry if entry.conditions.are_met(leaves) else None
            if may_repeat:
                block.recent.append((weakref.ref(storage), signature, entry))
            state.latest = signature
        if entry is None or entry.binding is None:
            return run_own_code(module, stock, args, kwargs)
        if not entry.conditions.takes_masks:
            return run_block(module, stock, *_with_stock_masks(args, kwargs))
        if current.trace is not None:
            return current.trace.run_layer(entry.plan, leaves, entry.binding.members())

        variant, index = _WHOLE, entry.binding.mask_index
        mask = None if index is None else leaves[index]
        if type(mask) is Mask and (mask.packing is not None or mask.first_tokens):
            is_last, packed = mask.last_layer == id(module), mask.packing is not None
            if packed and entry.why_padding_matters:
                return run_own_code(module, stock, args, kwargs)
            first_tokens = is_last and mask.first_tokens and entry.ends_on_first_tokens
            keeps_positions = mask.packing is not None and mask.packing.keeps_positions
            variant = tuple.__new__(
                Variant, (packed, packed and is_last, first_tokens, keeps_positions)
            )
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
    block = state.block or _block_of(module, state)
    entry = entry_for(module, state, signature) if block.is_block else None
    if entry is None or entry.plan is None:
        return None
    state.latest, key = signature, ("dynamo", entry.conditions)
    if key not in entry.plan.programs:
        program = traceable_program(entry.plan, len(flattened(signature[2])))
        entry.plan.programs[key] = _Traced(program, entry.conditions)
    return entry.plan.programs[key]


def trace_block(module: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves: list[Any] = []
    # The index only says whether a cache holds the layer's cross-attention keys. Reading it
    # otherwise would make Dynamo compile each layer apart.
    values = (*args, *kwargs.values())
    crosses = any(type(x) not in BY_VALUE and hasattr(x, "is_updated") for x in values)
    signature = signature_of(args, kwargs, leaves, layer_index_of(module) if crosses else None)
    traced = None
    if signature is not None and not routing.is_exporting():
        traced = torch_private.decide_when_compiling(_for_dynamo, module, signature)
    if traced is None or not traced.conditions.are_met(leaves):
        return run_own_code(module, stock, args, kwargs)
    if not traced.conditions.takes_masks:
        return trace_block(module, stock, *_with_stock_masks(args, kwargs))
    return run_traceable(traced.program, module, leaves)
