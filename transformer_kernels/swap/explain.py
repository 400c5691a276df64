"""`explain`: what is swapped in a model as it stands, what is left, and why."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from ..nn import children
from .accelerate import require_module
from .classes import rules_of
from .plan import make_plan
from .recognise import is_ours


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


def explain(model: nn.Module) -> Report:
    """A printable report. It reads the model as it is now, hooks and adapters included."""
    require_module(model)
    plan = make_plan(model)
    entries = []
    covered = set()  # modules whose work a parent's rule does
    for path, module in model.named_modules():
        swapped, left = [], []
        if is_ours(module):
            swapped.append("a tk.nn layer")
            covered |= set(filter(children.is_linear, module.children()))
            covered.add(children.find(module, "out_proj"))
        for rule in rules_of(module):
            if obstacle := rule.obstacle(module):
                left.append(f"{rule.label} is off: {obstacle}")
            elif rule.label:
                swapped.append(rule.label)
                covered |= {children.find(module, child) for child in rule.covers()}
        if module not in covered:
            if set(rules_of(module)) <= set(plan.rules.get(module, ())):  # or other options apply
                left += plan.reasons.get(module, [])
            if not rules_of(module) and plan.rules.get(module):
                left.append("accelerate has not been called on it")
            elif not (swapped or left) and next(module.parameters(recurse=False), None) is not None:
                left.append(_why_a_leaf_is_left(module))
        if swapped or left:
            entries.append(Entry(path, type(module).__name__, tuple(swapped), tuple(left)))
    return Report(tuple(entries))


def _why_a_leaf_is_left(module: nn.Module) -> str:
    if children.is_linear(module):
        return "a projection is swapped through its parent, and this one's is not"
    return "there is no kernel for it"
