"""What the backend has decided for each graph, kept for `explain`. This starts no Dynamo."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

NAME = "transformer_kernels"  # of the backend, as `torch.compile` takes it


class Decision(NamedTuple):
    kind: str  # the class of the module whose code it is
    place: str  # the file and line
    part: str
    refusal: str | None  # None if it is fused


_graphs: "weakref.WeakSet[Graph]" = weakref.WeakSet()
_clock = itertools.count(1)


class Graph:
    """A compiled graph. Dynamo's cache alone holds it, so it goes when that is reset.

    Dynamo runs one graph for every module of a class. So a model's graphs are known by the weights
    that they have been given, or by the modules that they were compiled for if they take none.
    """

    def __init__(
        self, code: Any, decisions: Sequence[Decision], modules: Sequence[nn.Module]
    ) -> None:
        self.code, self.decisions, self.latest_run = code, decisions, 0
        self.modules = weakref.WeakSet(modules)
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        _graphs.add(self)

    def noting_runs(self, run: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        at = next((at for at, x in enumerate(inputs) if isinstance(x, nn.Parameter)), None)
        weights = self.weights

        def noted(*args: Any) -> Any:
            self.latest_run = next(_clock)
            if at is not None and id(args[at]) not in weights:
                weights[id(args[at])] = args[at]
            return run(*args)

        return noted


def decisions_of(model: nn.Module) -> list[Decision] | None:
    """Of the graphs that its functions ran last, once for each layer that ran them. None if none did."""
    weights, modules = {id(x) for x in model.parameters()}, set(model.modules())
    latest: dict[Any, list[Decision]] = {}
    for graph in sorted(_graphs, key=lambda x: x.latest_run):
        owners = weights.intersection(graph.weights) or modules.intersection(graph.modules)
        if graph.latest_run and owners:
            latest[graph.code] = [*graph.decisions] * len(weights.intersection(graph.weights) or [0])
    return [x for decisions in latest.values() for x in decisions] if latest else None
