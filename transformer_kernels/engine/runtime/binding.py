"""A plan bound to the weights of one layer, and the programs made from it."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import capture
from ...backends.checks import KERNEL_DTYPES
from ...functional import routing
from ...functional.autocast import autocast_dtype
from ..ir.masks import Mask
from ..ir.plan import Argument, Member, Plan
from ..ir.steps import Attend, Masks
from ..kernels.site import Setting
from ..passes.packing import Variant, own_masks, rewritten
from .children import ChildWatch, guards_after_children, watched_program
from .grouping import kernel_program
from .guard import Guard
from .lowering import general_calls, general_program
from .probes import Probes
from .program import Program

_WHOLE = Variant()
_REQUIRES_GRAD, _FALSE = repeat("requires_grad"), repeat(False)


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
    return program(*values)


class Binding:
    """It knows the way to each weight, and holds neither a weight nor a module."""

    def __init__(self, module: nn.Module, plan: Plan, guard: Guard) -> None:
        self.plan = plan
        self._members = Probes.of_members(module, [member.path for member in plan.members])
        tensors = [x for x in self._members.read(module) if isinstance(x, Tensor)]
        weights = [x for x in tensors if x.is_floating_point()]
        self._is_general = any(x.dtype not in KERNEL_DTYPES for x in weights)
        masks = own_masks(plan)
        self.mask_index: int | None = masks and getattr(masks.inputs.mask, "index", None)
        self._mask_indices = [getattr(x.inputs.mask, "index", None) for x in plan.steps_of(Masks)]
        self._is_sequence_first = not all(step.op.batch_first for step in plan.steps_of(Attend))
        self._programs: dict[Any, Program] = {}
        self.later_guards = guards_after_children(module, plan, guard) if plan.called else {}

    def members(self, module: nn.Module) -> dict[Member, Any]:
        return dict(zip(self.plan.members, self._members.read(module), strict=True))

    def run(self, arguments: list[Any], module: nn.Module, variant: Variant = _WHOLE) -> Any:
        """The caller has one binding for each device, dtype, autocast and mode."""
        values = arguments + self._members.read(module)
        learned = torch.is_grad_enabled() and tuple(map(getattr, values, _REQUIRES_GRAD, _FALSE))
        routes = routing.CPU_ROUTES
        key: Any = (learned, variant, routes)
        if routes.depend_on_size or not arguments[0].is_cpu:
            key += self._sizes(arguments, variant)
        program = self._programs.get(key) or self._prepare(key, values, len(arguments), variant)
        if self.later_guards:
            return program(ChildWatch(module, self.later_guards, self._members), *values)
        return program(*values)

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
        x, (learned, _, routes, *sizes) = values[0], key
        training = bool(learned)
        mask = "packed" if variant.packed else "dense"
        deterministic, batch, queries, mask = sizes or (False, 1, 1, mask)
        # DPO and GRPO compare a pass that has gradients with one that has none, so with adapters
        # both take the same kernels. Only a step of generation is never compared.
        as_training = training or (self.plan.has_adapters and queries > 1)
        known = (x.device, autocast_dtype(x), routing.current_mode(), training, deterministic)
        setting = Setting(*known, batch, queries, mask, as_training)
        operands = tuple(y.dtype if isinstance(y, Tensor) else None for y in values)
        shared = (setting, variant, learned, operands, routes)
        program = self.plan.programs.get(shared)
        if program is None:
            absent = {None, *(Argument(i) for i in range(count) if values[i] is None)}
            plan, members = rewritten(self.plan, variant, absent), self.plan.members
            # A child may return anything, so only `tk.functional` can take its result.
            if self.later_guards:
                program = watched_program(general_calls(plan), plan.result, count, members)
            elif self._is_general or x.dtype not in KERNEL_DTYPES or not (x.is_cpu or x.is_cuda):
                program = general_program(plan, count, members)
            else:
                names = [*map(Argument, range(count)), *members]
                program = kernel_program(plan, setting, dict(zip(names, values, strict=True)))
        # During a capture, a kernel that awaits its self-check would be left out for good.
        if not capture.is_under_way():
            self._programs[key] = self.plan.programs[shared] = program
        return program
