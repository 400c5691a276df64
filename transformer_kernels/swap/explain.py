"""`explain`: what is swapped in a model as it stands, what is left, and why."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..functional import routing
from ..nn import written
from ..nn.drop_in import stock_type
from ..nn.engine import steps
from ..nn.engine.binding import state_of
from ..nn.engine.plain import has_fsdp, why_not_plain
from ..nn.engine.plan import Plan
from ..nn.engine.redirect import patched_function, without_redirect
from ..nn.feed_forward import FeedForward
from . import graphs
from .accelerate import is_ours, modules_to_swap, require_module
from .entries import entry_for
from .generated import is_accelerated, torch_layer_of, why_not_subclassable
from .options import options_of
from .record.planner import RAISED
from .signature import NONE
from .structure import is_block, is_pretrained, is_projection

_WRITTEN = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, FeedForward)
_REDIRECTED = (nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Entry:
    path: str
    kind: str  # the module's class
    swapped: tuple[str, ...]  # what our code runs in it
    left: tuple[str, ...]  # what it does not, and why


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        sections = []
        for title, column in (("Swapped", "swapped"), ("Left alone", "left")):
            groups = defaultdict(list)
            for entry in self.entries:
                for text in getattr(entry, column):
                    groups[entry.kind, text].append(entry.path or "the model")
            lines = [
                f"  {len(paths):3} x {kind} ({paths[0]}{', ...' * (len(paths) > 1)}): {text}"
                for (kind, text), paths in groups.items()
            ]
            sections.append("\n".join([f"{title}:", *(lines or ["  nothing"])]))
        return "\n".join(sections)

    __repr__ = __str__


def _parts_of(plan: Plan) -> Iterator[str]:
    for step in plan.steps:
        if isinstance(step.op, steps.Attend):
            yield "cross-attention" if step.op.cross else "attention"
        elif isinstance(step.op, steps.FeedForward):
            yield "feed-forward"
        elif isinstance(step.op, steps.Norm):
            yield "norm" if step.inputs[1] is None else "residual + norm"
        elif isinstance(step.op, steps.Rotary):
            yield "rotary"
        elif isinstance(step.op, steps.AddProduct):
            yield "adapters"
        elif isinstance(step.op, (steps.Linear, steps.Qkv)):
            yield "projections"


def _guessed_signature(module: nn.Module) -> Any:
    """For a block that has not been called, and whose model could not be rehearsed."""
    first: Any = next(filter(is_projection, module.modules()), None)
    weight = next(module.parameters(), None)
    if first is None or weight is None:
        return None
    width = getattr(first, "in_features", None) or first.weight.shape[0]
    parameters = inspect.signature(module.forward).parameters.values()
    required = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
    kinds = (("tensor", weight.dtype, 3, width), *[NONE] * (required - 1))
    return len(kinds), (), kinds, width, False, weight.device, None


class _Explainer:
    def __init__(self, model: nn.Module) -> None:
        self.swapped: dict[nn.Module, list[str]] = defaultdict(list)
        self.left: dict[nn.Module, list[str]] = defaultdict(list)
        self._planned: set[nn.Module] = set()  # whose work a plan does
        self._redirected: set[nn.Module] = set()
        self._signatures: dict[nn.Module, Any] = {}  # from rehearsals
        self._described: set[nn.Module] = set()
        self._has_fsdp = has_fsdp(model)
        self._wanted = set(modules_to_swap(model))

    def visit(self, module: nn.Module) -> None:
        if module in self._planned:
            return
        if is_ours(module) or (is_accelerated(module) and torch_layer_of(stock_type(module))):
            self._torch_layer(module)
        elif is_accelerated(module):
            self._accelerated(module)
        elif module in self._wanted:
            self.left[module].append(
                why_not_subclassable(module) or "accelerate has not been called on it"
            )
        elif next(module.parameters(recurse=False), None) is not None:
            self._leaf(module)
        if options_of(module).cuda_graphs:
            reason = graphs.obstacle(module)
            self._either(module, "CUDA graphs", reason and f"CUDA graphs is off: {reason}")

    def _either(self, module: nn.Module, swapped: str, left: str | None) -> None:
        (self.left if left else self.swapped)[module].append(left or swapped)

    def _with_plan(self, module: nn.Module, plan: Plan) -> None:
        self.swapped[module].append(f"has a plan: {', '.join(dict.fromkeys(_parts_of(plan)))}")
        self.left[module] += [f"its plan calls {path}, which {why}" for path, why in plan.slots]
        slots = [operator.attrgetter(path)(module) for path, _ in plan.slots]
        called = {x for slot in slots if isinstance(slot, nn.Module) for x in slot.modules()}
        self._planned |= set(module.modules()) - called
        self._redirected |= called

    def _torch_layer(self, module: Any) -> None:
        if is_ours(module):
            self.swapped[module].append("a tk.nn layer")
        if isinstance(module, _WRITTEN):
            plan = written.write(module, next(module.parameters()).dtype)
            if plan is None:
                self.left[module].append(f"has no plan: {written.why_no_plan(module)}")
            else:
                self._with_plan(module, plan)
        elif isinstance(module, nn.MultiheadAttention):
            self._either(module, "attention and projections", patched_function())
            self._planned.add(module.out_proj)
        elif isinstance(module, nn.TransformerEncoder):
            self.swapped[module].append("skips padding where torch's does")

    def _accelerated(self, module: Any) -> None:
        wrapped = getattr(vars(module).get("_old_forward"), "__func__", type(module).forward)
        if "forward" in vars(module) and wrapped is not type(module).forward:
            self.left[module].append("was offloaded before accelerate, and keeps its own code")
            return
        self._redirected |= set(module.modules())
        if is_pretrained(module) and module not in self._described:
            self._model(module)
        elif is_block(module):
            self._block(module)

    def _block(self, module: nn.Module) -> None:
        state = state_of(module)
        known = state.latest[:-1] if state.latest else self._signatures.get(module)
        signature, entry = known or _guessed_signature(module), None
        if signature is not None:
            signature = (*signature, routing.current_mode())
            entry = entry_for(module, state, signature, sharding=not self._has_fsdp)
        if entry and entry.plan is not None:
            self._with_plan(module, entry.plan)
        elif entry and (known or RAISED not in str(entry.refusal)):
            self.left[module].append(f"has no plan: {entry.refusal}")
        else:
            self.left[module].append("is read at its first call, since its arguments are not known")

    def _model(self, model: Any) -> None:
        from .huggingface import reports

        for module, swapped, left in reports.describe(model, self._signatures, self._described):
            self._either(module, swapped, left)

    def _leaf(self, module: nn.Module) -> None:
        has_kernel = isinstance(module, _REDIRECTED) or is_projection(module)
        weight, products = next(module.parameters()), routing.CPU_ROUTES.by_dtype["linear"]
        if not has_kernel:
            self.left[module].append("there is no kernel for it")
        elif module not in self._redirected:
            self.left[module].append("no accelerated module calls it")
        elif (reason := why_not_plain(module)) and ("weight" in reason or "offloading" in reason):
            self.left[module].append(reason)
        elif not weight.is_cpu:
            self.left[module].append("outside a plan, torch's own call costs a GPU's host less")
        elif is_projection(module) and products.get(weight.dtype) == "torch":
            self.left[module].append("torch's product is expected to be faster on this processor")
        else:
            self._either(module, "its call is redirected", patched_function())


def explain(model: nn.Module) -> Report:
    """A printable report. It reads the model as it is now, hooks and adapters included.

    It describes calls like the latest one. Before the first, it takes a padded batch of text.
    """
    require_module(model)
    explainer = _Explainer(model)
    entries = []
    for module in model.modules():
        with torch.no_grad():
            without_redirect(explainer.visit, module)
    for path, module in model.named_modules():
        swapped, left = tuple(explainer.swapped[module]), tuple(explainer.left[module])
        if swapped or left:
            entries.append(Entry(path, type(module).__name__, swapped, left))
    return Report(tuple(entries))
