"""`explain`: what ran in a model's latest calls, what was left, and why.

It prints the decisions that those calls stored, and makes none of its own.
"""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..engine.dynamo.reports import NAME, Decision, decisions_of
from ..engine.ir.parts import part_of
from ..engine.libraries import why_untrusted
from ..engine.plain import why_not_plain
from ..engine.quantised import is_int8
from ..engine.redirect import patched_function
from ..engine.state import STATE, stock_type
from ..engine.structure import is_block, is_pretrained, is_projection
from ..functional import routing
from .accelerate import is_ours, modules_to_swap, require_module
from .generated import has_users_forward, is_accelerated, torch_layer_of, why_not_subclassable

_NORMS = (nn.LayerNorm, nn.RMSNorm)
_LITTLE = 0.3  # of the weights, which then bounds the gain at about 1.4 times


@dataclass(frozen=True)
class Entry:
    path: str  # of the module, or in compiled code the file and line
    kind: str  # the module's class
    swapped: tuple[str, ...]  # what our code runs in it
    left: tuple[str, ...]  # what it does not, and why


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    verdict: str

    def __str__(self) -> str:
        sections = [self.verdict]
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


class _Explainer:
    def __init__(self, model: nn.Module) -> None:
        self.swapped: dict[nn.Module, list[str]] = defaultdict(list)
        self.left: dict[nn.Module, list[str]] = defaultdict(list)
        self.fused: set[nn.Module] = set()  # whose work a plan does
        self._waiting: set[nn.Module] = set()  # in a layer that has not been called
        self._redirected: set[nn.Module] = set()
        self._has_run = self.has_own_layers = False
        self._wanted = set(modules_to_swap(model))

    def visit(self, module: nn.Module) -> None:
        if module in self.fused or module in self._waiting:
            return
        state = vars(module).get(STATE)
        if is_ours(module) or is_accelerated(module):
            self._accelerated(module, state and state.latest)
        elif module in self._wanted:
            reason = why_not_subclassable(module) or "accelerate has not been called on it"
            self.left[module].append(reason)
        elif next(module.parameters(recurse=False), None) is not None:
            self._leaf(module)
        for text, is_swapped in state.notes.values() if state else ():
            (self.swapped if is_swapped else self.left)[module].append(text)

    def _accelerated(self, module: Any, latest: Any) -> None:
        wrapped = getattr(vars(module).get("forward"), "__wrapped__", None)
        if getattr(wrapped, "__func__", type(module).forward) is not type(module).forward:
            self.left[module].append("was offloaded before accelerate, and keeps its own code")
            return
        if is_ours(module):
            self.swapped[module].append("a tk.nn layer")
        else:
            self._redirected |= set(module.modules())
        if torch_layer_of(stock_type(module)) is nn.MultiheadAttention:
            self.swapped[module].append("attention and projections")
            self.fused |= set(module.modules())
        elif torch_layer_of(stock_type(module)) is nn.TransformerEncoder:
            self.swapped[module].append("skips padding where torch's does")
        elif is_block(module) and not is_pretrained(module):
            self._block(module, latest)

    def _block(self, module: nn.Module, latest: Any) -> None:
        self._has_run |= latest is not None
        if has_users_forward(type(module)):
            self.has_own_layers = True
            self.left[module].append(f"has no plan: it {why_untrusted(type(module).forward)}")
        elif latest is None:
            self.left[module].append("has not been called yet")
            self._waiting |= set(module.modules())
        elif isinstance(latest, str):
            self.left[module].append(f"has no plan: {latest}")
        else:
            parts = ", ".join(dict.fromkeys(filter(None, map(part_of, latest.plan.steps))))
            self.swapped[module].append(f"has a plan: {parts}")
            self.left[module] += [
                f"its plan calls {x}, which {why}" for x, why in latest.plan.called
            ]
            children = [operator.attrgetter(path)(module) for path in latest.called]
            called = {x for y in children if isinstance(y, nn.Module) for x in y.modules()}
            self.fused |= set(module.modules()) - called
            self._redirected |= called

    def _leaf(self, module: nn.Module) -> None:
        weight, products = next(module.parameters()), routing.CPU_ROUTES.by_dtype["linear"]
        if not (isinstance(module, _NORMS) or is_projection(module)):
            reason: str | None = "there is no kernel for it"
        elif module not in self._redirected:
            reason = "no accelerated module calls it"
        elif (reason := why_not_plain(module, weights=not is_int8(weight))) and (
            "weight" in reason or "offloading" in reason
        ):
            pass
        elif not weight.is_cpu:
            reason = "outside a plan, torch's own call costs a GPU's host less"
        elif is_projection(module) and products.get(weight.dtype) == "torch":
            reason = "torch's product is expected to be faster on this processor"
        else:
            reason = patched_function()
        (self.left if reason else self.swapped)[module].append(reason or "its call is redirected")

    def verdict(self, model: nn.Module) -> str:
        """A layer's share of the weights stands for its share of the time. Look-ups take none."""
        if not any(is_ours(x) or is_accelerated(x) for x in model.modules()):
            return "Nothing is swapped: accelerate has not been called on it, or found nothing."
        if self._waiting and not self._has_run:
            return "No layer has run yet: call the model once, and explain it then."
        sizes: Counter[str] = Counter()
        for module in set(model.modules()) - self._waiting:
            how = "fused" if module in self.fused else "redirected" if self.swapped[module] else ""
            weights = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
            sizes[how] += sum(x.numel() for x in weights if not nn.parameter.is_lazy(x))
        fused, redirected = (sizes[x] / max(sizes.total(), 1) for x in ("fused", "redirected"))
        shares = f"{fused:.0%} of the weights ran in fused layers"
        shares += f", and {redirected:.0%} in redirected calls."
        if self.has_own_layers and fused < 1 - _LITTLE:
            shares += f' torch.compile(model, backend="{NAME}") fuses code of your own.'
        if fused + redirected < _LITTLE:
            return f"Little to gain: {shares}"
        return f"{'Fused' if fused >= _LITTLE else 'Mostly not fused'}: {shares}"


def _of_compiled(decisions: list[Decision]) -> Report:
    entries = [
        Entry(place, kind or "function", (), (f"{part}: {refusal}",))
        if refusal
        else Entry(place, kind or "function", (part,), ())
        for kind, place, part, refusal in decisions
    ]
    fused = Counter(x.part for x in decisions if x.refusal is None)
    counts = ", ".join(f"{count} x {part}" for part, count in fused.most_common())
    return Report(tuple(entries), f"Compiled, with {counts or 'nothing'} fused by the backend.")


def explain(model: nn.Module) -> Report:
    """A printable report of what the model's latest calls ran. It opens with a verdict."""
    require_module(model)
    explainer, entries = _Explainer(model), []
    for path, module in model.named_modules():
        explainer.visit(module)
        swapped, left = tuple(explainer.swapped[module]), tuple(explainer.left[module])
        if swapped or left:
            entries.append(Entry(path, type(module).__name__, swapped, left))
    report = Report(tuple(entries), explainer.verdict(model))
    if (decisions := decisions_of(model)) is None:
        return report
    compiled = _of_compiled(decisions)
    if not explainer.fused:
        return compiled
    # The plans of an accelerated model are in the graph already, and the backend leaves them so.
    planned = [x for x in entries if model.get_submodule(x.path) in explainer.fused]
    return Report(
        (*planned, *compiled.entries), f"{compiled.verdict} Other layers ran their plans."
    )
