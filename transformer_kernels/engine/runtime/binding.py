"""A plan bound to the weights of one layer, and the programs made from it."""

import functools
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import capture, torch_private
from ...backends.checks import KERNEL_DTYPES
from ...functional import routing
from ...functional.autocast import autocast_dtype
from ..ir.masks import Mask
from ..ir.plan import Argument, Member, Plan
from ..ir.steps import Attend, Masks, Rotary
from ..kernels.site import Setting
from ..passes.packing import Variant, own_masks, rewritten
from .children import execute_with_children, guards_after_children
from .guard import Guard
from .lowering import general_program, kernel_program
from .program import Program, execute

_WHOLE = Variant()
_needs_grad = operator.attrgetter("requires_grad")


def _table_of(root: nn.Module, path: str) -> tuple[dict[str, Any], str]:
    parent, _, name = path.rpartition(".")
    owner = root.get_submodule(parent)
    tables = (*torch_private.member_tables(owner), vars(owner))
    return next(table for table in tables if name in table), name


def traceable_program(plan: Plan, arguments: int) -> tuple[Program, tuple[tuple[str, ...], ...]]:
    """The general program, and the way to each of its members."""
    if (key := ("traceable", arguments)) not in plan.programs:
        paths = tuple(tuple(member.path.split(".")) for member in plan.members)
        plan.programs[key] = general_program(plan, arguments, plan.members), paths
    return plan.programs[key]


def run_traceable(traceable: Any, module: nn.Module, arguments: Sequence[Any]) -> Any:
    """Reads the weights as the layer's own code would, which a tracer can follow."""
    program, paths = traceable
    values = list(arguments)
    for path in paths:
        found = module
        for name in path:
            found = getattr(found, name)
        values.append(found)
    values.extend(program.blank)
    execute(program.code, values)
    return values[program.result]


class Binding:
    """It holds the tables in which the weights lie, and never a weight."""

    def __init__(self, module: nn.Module, plan: Plan, guard: Guard) -> None:
        self.plan, self.guard = plan, guard
        places = [_table_of(module, member.path) for member in plan.members]
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]
        members = list(map(operator.getitem, self._tables, self._names))
        weights = [x for x in members if isinstance(x, Tensor) and x.is_floating_point()]
        buffers = {Member(path) for path, _ in module.named_buffers(remove_duplicate=False)}
        self._is_learned = [
            isinstance(x, Tensor) and x.is_floating_point() and path not in buffers
            for x, path in zip(members, plan.members, strict=True)
        ]
        # A child may return anything, so only `tk.functional` can take its result.
        self._is_general = bool(plan.called) or any(x.dtype not in KERNEL_DTYPES for x in weights)
        self._tables_given = [x.index for x in plan.token_arguments if plan.steps_of(Rotary)]
        masks = own_masks(plan)
        self.mask_index: int | None = masks and getattr(masks.inputs.mask, "index", None)
        self._mask_indices = [getattr(x.inputs.mask, "index", None) for x in plan.steps_of(Masks)]
        self._is_sequence_first = not all(step.op.batch_first for step in plan.steps_of(Attend))
        self._programs: dict[Any, Program] = {}
        self.later_guards = guards_after_children(module, plan, guard) if plan.called else {}

    def members(self) -> dict[Member, Any]:
        found = map(operator.getitem, self._tables, self._names)
        return dict(zip(self.plan.members, found, strict=True))

    def run(self, arguments: list[Any], module: Any = None, variant: Variant = _WHOLE) -> Any:
        """The caller has one binding for each device, dtype, autocast and mode.

        Only a plan that calls children needs its `module`.
        """
        x = arguments[0]
        members = [*map(operator.getitem, self._tables, self._names)]
        training = torch.is_grad_enabled()
        trains_all = training and all(map(_needs_grad, compress(members, self._is_learned)))
        if trains_all and self._tables_given:  # a node gives rotary's tables no gradient
            trains_all = not any(map(_needs_grad, map(arguments.__getitem__, self._tables_given)))
        routes = routing.CPU_ROUTES
        key: Any = (training, trains_all, variant, routes)
        if not x.is_cpu or routes.depend_on_size:
            key += self._sizes(arguments, variant)
        values = arguments + members
        program = self._programs.get(key) or self._prepare(key, values, len(arguments), variant)
        values += program.blank
        if program.below_autograd:
            with torch_private.BelowAutograd():
                execute(program.code, values)
        elif self.plan.called:
            holds = functools.partial(self._holds_after, module, values, len(arguments))
            execute_with_children(program.code, values, holds)
        else:
            execute(program.code, values)
        return values[program.result]

    def _holds_after(self, module: nn.Module, values: list[Any], start: int, child: str) -> bool:
        """It also reads the members again, since no guard tells one weight from its like."""
        values[start : start + len(self._names)] = map(dict.get, self._tables, self._names)
        return self.later_guards[child].holds(module)

    def _sizes(self, arguments: list[Any], variant: Variant) -> tuple[Any, ...]:
        """What routes depend on, where they depend on more than the dtype."""
        shape = arguments[0].shape
        queries = shape[-2] if len(shape) > 1 else 1
        batch, kind = shape.numel() // (queries * shape[-1]), "dense"
        if self._is_sequence_first:
            batch, queries = queries, batch
        for index in self._mask_indices:
            mask = None if index is None else arguments[index]
            if type(mask) is not Mask:
                kind = kind if mask is None else "scored"
            elif mask.packing is not None and variant.packed:
                batch, queries, kind = 1, mask.packing.count, "packed"
                break
            elif mask.documents is not None:
                kind = "packed"
                break
            elif kind != "scored" and (found := mask.kind()) != "dense":
                kind = found
        # Up to a power of 2 for the decode kernels' limit, and down to one for the count of tokens.
        queries_class = queries if queries <= 16 else 1 << (queries.bit_length() - 1) | 1
        tokens_class = 1 << ((batch * queries).bit_length() - 1)
        deterministic = torch.are_deterministic_algorithms_enabled()
        return deterministic, -(-tokens_class // queries_class), queries_class, kind

    def _prepare(self, key: Any, values: list[Any], count: int, variant: Variant) -> Program:
        x, (training, trains_all, _, routes, *sizes) = values[0], key
        mask = "packed" if variant.packed else "dense"
        deterministic, batch, queries, mask = sizes or (False, 1, 1, mask)
        # DPO and GRPO compare a pass that has gradients with one that has none, so with adapters
        # both take the same kernels. Only a step of generation is never compared.
        as_training = training or (self.plan.has_adapters and queries > 1)
        known = (x.device, autocast_dtype(x), routing.current_mode(), training, deterministic)
        setting = Setting(*known, batch, queries, mask, as_training)
        operands = tuple(y.dtype if isinstance(y, Tensor) else None for y in values)
        shared = (setting, variant, trains_all, operands, routes)
        program = self.plan.programs.get(shared)
        if program is None:
            absent = {None, *(Argument(i) for i in range(count) if values[i] is None)}
            plan, members = rewritten(self.plan, variant, absent), self.plan.members
            if self._is_general or x.dtype not in KERNEL_DTYPES or not (x.is_cpu or x.is_cuda):
                program = general_program(plan, count, members)
            else:
                given = dict(zip(members, values[count:], strict=True))
                program = kernel_program(plan, setting, values[:count], given, trains_all)
        # During a capture, a kernel that awaits its self-check would be left out for good.
        if not capture.is_under_way():
            self._programs[key] = self.plan.programs[shared] = program
        return program
