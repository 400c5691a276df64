"""The graphs of a model's whole calls: which calls to capture, and how to replay them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ....backends import capture
from ....backends.torch_private import is_traced, version_of
from ...plain import why_not_plain
from ...redirect import is_observed
from ...state import state_of
from ..current import current
from .cache import GraphCache
from .state import GraphCall, Snapshot, Uncapturable, has_address, substituted

MAX_GRAPHS = 16
CALLS_BEFORE_RETRY = 32  # since a capture that fails costs as much as a call

Forward = Callable[..., Any]


class _Graph:
    def __init__(self, forward: Forward, call: GraphCall, recorder: capture.GraphRecorder) -> None:
        with torch.inference_mode(False):  # or they would not count the writes to them
            self._inputs = [x.clone() for x in call.inputs]
        args, kwargs = substituted(
            call.arguments, call.inputs + call.caches, self._inputs + call.caches
        )
        versions, self._recorder = list(map(version_of, self._inputs)), recorder
        self._graph, outputs = recorder.capture(lambda: forward(*args, **kwargs))
        if list(map(version_of, self._inputs)) != versions:
            raise Uncapturable("its forward writes to an argument")
        self._results = call.results_in(outputs)
        self._placeholders = [object() for _ in call.caches]
        self._outputs = substituted(
            outputs, self._results + call.caches, self._results + self._placeholders
        )

    def replay(self, call: GraphCall) -> Any:
        with self._recorder.turn():
            for target, source in zip(self._inputs, call.inputs, strict=True):
                target.copy_(source)
            self._graph.replay()
            # The next replay of any graph overwrites the results, so the user gets copies.
            copies = [x.clone() for x in self._results]
        return substituted(self._outputs, self._results + self._placeholders, copies + call.caches)


def why_not(model: nn.Module) -> str | None:
    """Why no call of the model can be captured as it stands."""
    for path, module in model.named_modules():
        if module.training:
            return f"{path or 'it'} is in training mode"
        if path and (reason := why_not_plain(module, weights=False)):
            return f"{path} {reason}"
    tensors = [*model.parameters(), *model.buffers()]
    if not all(map(has_address, tensors)):
        return "it has a quantised, sharded or sparse weight"
    devices = {x.device for x in tensors}
    if len(devices) != 1 or not capture.supports(*devices):
        return "its weights are not all on one NVIDIA GPU"
    return None


class Graphs(GraphCache):
    """A call runs normally once, which warms its kernels up. When it comes again it is captured."""

    def __init__(self, model: nn.Module, padder: Any) -> None:
        super().__init__(MAX_GRAPHS, CALLS_BEFORE_RETRY)
        self.snapshot, self.refusal, self.padder = Snapshot(model), why_not(model), padder
        if self.refusal is None:
            self._recorder = capture.GraphRecorder(
                [*model.parameters(), *model.buffers()][0].device
            )

    def run(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        outputs, graph = self._run(model, forward, GraphCall((args, kwargs), self._recorder.device))
        ran_normally = isinstance(graph, str)
        _note(model, f"the last call ran normally, because {graph}" if ran_normally else None)
        return outputs

    def _run(self, model: nn.Module, forward: Forward, call: GraphCall) -> tuple[Any, Any]:
        """The outputs, and the call's graph if it has one yet, or else why it can have none."""
        normally = functools.partial(forward, *call.arguments[0], **call.arguments[1])
        if call.refusal:
            return normally(), call.refusal
        with self.lock:
            if (graph := self.kept.get(call.key)) is not None:
                self.kept.move_to_end(call.key)
                return graph.replay(call), graph
        if call.key in self.seen:
            capture = functools.partial(self._capture, forward, call)
            outputs, graph = self.attempt(call.key, capture, normally, call.results_in)
            if isinstance(graph, _Graph):
                self.seen.pop(call.key, None)
                self.put(self.kept, call.key, graph)
            return outputs, graph
        outputs = normally()
        if not self.snapshot.holds(model):
            return outputs, "its forward changes the model"
        if GraphCall(call.arguments, self._recorder.device).key != call.key:
            return outputs, "its forward changes an argument, or more than a cache's values"
        self.snapshot.watch_plans(model)
        return outputs, self.put(self.seen, call.key, None)

    def _capture(self, forward: Forward, call: GraphCall) -> tuple[_Graph, list[Tensor]]:
        """The first replay leaves any cache as it was."""
        graph = _Graph(forward, call, self._recorder)
        before = [x.clone() for x in call.cached]
        try:
            return graph, call.results_in(graph.replay(call))
        finally:  # the copies of its results may not fit, after it has written to a cache
            for x, values in zip(call.cached, before, strict=True):
                x.copy_(values)


def _note(model: nn.Module, reason: str | None) -> None:
    state_of(model).note("CUDA graphs", reason and f"CUDA graphs is off: {reason}")


def run(model: nn.Module, forward: Forward, args: Any, kwargs: Any, padder_for: Any) -> Any:
    """`padder_for(model)` may give an object that pads calls, so that more of them share graphs."""
    traced = torch.compiler.is_compiling() or is_traced() or is_observed()
    if traced or getattr(current.call, "trace", None) or capture.is_under_way():
        return forward(*args, **kwargs)
    state = state_of(model)
    if not model.training and (state.graphs is None or not state.graphs.snapshot.holds(model)):
        state.graphs = Graphs(model, padder_for(model))
        if state.decoding is not None and not state.decoding.snapshot.holds(model):
            state.decoding = None
    graphs = state.graphs
    if refusal := "it is in training mode" if model.training else graphs.refusal:
        _note(model, refusal)
        return forward(*args, **kwargs)
    replaying = functools.partial(graphs.run, model, forward)
    if graphs.padder is None:
        return replaying(args, kwargs)
    return graphs.padder.run(forward, replaying, args, kwargs)
