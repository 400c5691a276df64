"""What the backend has decided for each graph, kept for `explain`. This starts no Dynamo."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

NAME = "transformer_kernels"  # of the backend, as `torch.compile` takes it


class Frame(NamedTuple):
    """The function that is being compiled."""

    code: Any
    compilation: Any  # which under DistributedDataParallel gives several graphs
    modules: Sequence[nn.Module]  # among its arguments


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

    def __init__(self, frame: Frame, decisions: Sequence[Decision]) -> None:
        self.code, self.compilation = frame.code, frame.compilation
        self.decisions, self.latest_run = decisions, 0
        self.modules = weakref.WeakSet(frame.modules)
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
    """Of each function's latest run, once for each layer that shares it. None if none has run."""
    weights, modules = {id(x) for x in model.parameters()}, set(model.modules())
    own = [x for x in _graphs if weights.intersection(x.weights) or modules.intersection(x.modules)]
    ran = sorted((x for x in own if x.latest_run), key=lambda x: x.latest_run)
    latest = {x.code: x.compilation for x in ran}
    found: list[Decision] = []
    for graph in (x for x in ran if x.compilation == latest[x.code]):
        found += [*graph.decisions] * max(len(weights.intersection(graph.weights)), 1)
    return found if ran else None
