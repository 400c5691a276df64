"""Fuses one of Dynamo's graphs, a stretch at a time. A node with effects ends a stretch."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import fx

from ...backends import compiler_private
from ...backends.checks import KERNEL_DTYPES
from ..capture.dummy import undisturbed
from ..capture.names import CASTS
from ..passes.fuse import fuse
from . import check
from .dataflow import Dataflow
from .editing import Editor
from .graph import (
    class_of,
    has_effects,
    hints_of,
    memory_of,
    name_of,
    place_of,
    tensor_of,
    value_of,
    with_autocasts,
)
from .normalise import normalise
from .reports import Decision
from .rewrite import Rewrite, rewrites_among
from .translation import Translation

_HOLD_EVERY_SCORE = ("softmax", "matmul", "baddbmm", "linear", "addmm")
UNREAD = "reading it raised"
_ATTENDS = ("softmax", "scaled_dot_product_attention")


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    calls = (x for x in graph.nodes if x.op not in ("placeholder", "get_attr"))
    for is_between, nodes in itertools.groupby(calls, has_effects):
        if not is_between:
            yield list(nodes)


def _under_chosen_kernels(graph: fx.Graph) -> set[fx.Node]:
    """The nodes from the start of the first block of `sdpa_kernel` to the end of the last."""
    ends = [x for x in graph.nodes if x.target is compiler_private.choose_sdpa_kernels]
    return {x for x in graph.nodes if ends and ends[0] < x < ends[-1]}


def _rounds_coarsely(cast: fx.Node) -> bool:
    """To whole numbers or to 8 bits, which the check in float64 would not see."""
    before, after = value_of((cast.all_input_nodes[0], cast))
    return before.is_floating_point() and (after.itemsize < 2 or not after.is_floating_point())


def _why_not(rewrite: Rewrite) -> str | None:
    """What can be said before any value is compared."""
    ends = map(tensor_of, (*rewrite.inputs.values(), *rewrite.outputs.values()))
    tensors = [x for x in ends if x is not None]
    devices = {x.device for x in tensors if x.dim() or x is tensors[-1]}
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        return "the kernels run on one CPU or one NVIDIA GPU"
    for x in tensors:
        if x.dim() and x.is_floating_point() and x.dtype not in KERNEL_DTYPES:
            return f"the kernels take float32, bfloat16 and float16, not {x.dtype}"
        if 0 in hints_of(x.shape):
            return "an operand is empty"
    results = set().union(*map(memory_of, rewrite.outputs.values()))
    for node in rewrite.replaced:
        if node not in rewrite.leaves_no_use and memory_of(node) & results:
            return "its result is a view of a tensor that is used elsewhere"
        if name_of(node) in CASTS and _rounds_coarsely(node):
            return f"it rounds to {value_of(node).dtype}"
        is_large = rewrite.part in ("attention", "loss") and name_of(node) in _HOLD_EVERY_SCORE
        if is_large and node not in rewrite.leaves_no_use:
            what = "logits" if rewrite.part == "loss" else "scores or its weights"
            return f"its {what} are also kept, returned or used elsewhere"
        if node.op == "placeholder" and tensor_of(node) is not None:
            return check.DOES_NOT_FIT
    return None


def _has_a_gain(rewrite: Rewrite) -> bool:
    """On a GPU, a lone product or dropout is torch's own call, which Inductor may tune or fuse."""
    is_lone = rewrite.part in ("projections", "dropout") and len(rewrite.outputs) == 1
    return not (is_lone and value_of(next(iter(rewrite.outputs.values()))).is_cuda)


class _Fusion:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._chosen = graph, _under_chosen_kernels(graph)
        self._rewrites: list[Rewrite] = []
        # Each softmax keeps this reason, unless it is fused or a rule gives another.
        unknown = "its operands are of a tensor subclass, or have sizes that depend on values"
        self._refusals = {x: unknown for x in graph.nodes if name_of(x) in _ATTENDS}

    def read(self, stretch: list[fx.Node]) -> None:
        flow, members = Dataflow(stretch), set(stretch)
        translation = Translation(flow, self._chosen)
        leaving = (x for x in stretch if not x.users or not members.issuperset(x.users))
        kept = [*map(translation.value, (*map(flow.node_of, leaving), *flow.seen_elsewhere))]
        fused = fuse(translation.builder.steps, kept, translation.facts)
        origins = {value: flow.origins[node] for value, node in translation.nodes.items()}
        self._rewrites += filter(_has_a_gain, rewrites_among(fused, origins))
        self._refusals |= {flow.origins[x]: why for x, why in translation.refusals.items()}

    def apply(self) -> list[Decision]:
        reasons = {x: _why_not(x) for x in self._rewrites}
        fitting = [x for x, reason in reasons.items() if reason is None]
        reasons |= undisturbed(lambda: {x: check.why_unlike(x) for x in fitting})
        editor, decisions = Editor(self._graph), []
        for rewrite, reason in reasons.items():
            softmaxes = [x for x in rewrite.replaced if x in self._refusals]
            shown = softmaxes[0] if softmaxes else max(rewrite.outputs.values())
            if reason is None and not editor.apply(rewrite):
                reason = "one of its operands is computed from its result"
            if reason is None or softmaxes or rewrite.part == "loss" or reason is check.DIFFERS:
                decisions.append(Decision(class_of(shown), place_of(shown), rewrite.part, reason))
            for node in softmaxes:
                del self._refusals[node]
        for node, reason in self._refusals.items():
            part = "softmax" if name_of(node) == "softmax" else "attention"
            decisions.append(Decision(class_of(node), place_of(node), part, reason))
        editor.finish()
        return decisions


def fuse_graph(module: fx.GraphModule, autocasts: tuple[Any, ...] = ()) -> list[Decision]:
    """In place. `autocasts` are the blocks that the graph around this one has entered."""
    decisions, graph, done = [], module.graph, set()
    for node, entered in with_autocasts(graph, autocasts):
        if node.target in compiler_private.CALLS_OF_A_SUBGRAPH:
            body = getattr(module, str(node.all_input_nodes[0].target))
            decisions += [] if body in done else fuse_graph(body, entered)
            done.add(body)
    normalise(graph, autocasts)
    fusion = _Fusion(graph)
    for stretch in _stretches(graph):
        try:
            fusion.read(stretch)
        except Exception as error:  # code that cannot be read must still run
            place = place_of(stretch[0])
            decisions.append(Decision("", place, "the code from here on", f"{UNREAD} {error!r}"))
    decisions += fusion.apply()
    graph.lint()
    module.recompile()
    return decisions
