"""One model's graphs: which calls to capture, and how to replay them."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ....backends import capture
from ....backends.out_of_memory import is_out_of_memory
from ....backends.torch_private import is_traced, version_of
from ...plain import why_not_plain
from ...redirect import is_observed
from ...state import state_of
from ..current import current
from .padding import Padder
from .state import GraphCall, Snapshot, Uncapturable, has_address, substituted
from .trust import agree

MAX_GRAPHS = 16
# Memory that was short may be free later. But a capture that fails costs as much as a call, so
# this many calls that could be captured run normally first.
CALLS_BEFORE_RETRY = 32
_NO_MEMORY = "a capture ran out of memory, and will be tried again"

Forward = Callable[..., Any]


def _remember(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MAX_GRAPHS:
        table.popitem(last=False)


class _Graph:
    def __init__(self, forward: Forward, call: GraphCall, recorder: capture.Recorder) -> None:
        with torch.inference_mode(False):  # or they would not count the writes to them
            self._inputs = [x.clone() for x in call.inputs]
        args, kwargs = substituted(
            call.arguments, call.inputs + call.caches, self._inputs + call.caches
        )
        versions = list(map(version_of, self._inputs))
        self._graph, outputs = recorder.capture(lambda: forward(*args, **kwargs))
        if list(map(version_of, self._inputs)) != versions:
            raise Uncapturable("its forward writes to an argument")
        self._results = call.results_in(outputs)
        self._slots = [object() for _ in call.caches]
        self._outputs = substituted(
            outputs, self._results + call.caches, self._results + self._slots
        )

    def replay(self, call: GraphCall) -> Any:
        for target, source in zip(self._inputs, call.inputs, strict=True):
            target.copy_(source)
        self._graph.replay()
        # The next replay of any graph overwrites the results, so the user gets copies.
        copies = [x.clone() for x in self._results]
        return substituted(self._outputs, self._results + self._slots, copies + call.caches)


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


class Graphs:
    """A call runs normally once, which warms its kernels up. When it comes again it is captured.

    That second call runs normally too, and the graph is kept only if its replay agrees.
    """

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot(model)
        self.obstacle = why_not(model)
        self.padder = Padder(model)
        self.last_refusal: str | None = None
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        # Apart from the graphs, so that shapes which come once push none of them out.
        self._seen: OrderedDict[Hashable, str | None] = OrderedDict()
        self._calls_until_retry = 0
        self._lock = threading.Lock()
        if self.obstacle is None:
            self._recorder = capture.Recorder(
                next(itertools.chain(model.parameters(), model.buffers())).device
            )

    def run(
        self, model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            if torch.is_grad_enabled():
                raise Uncapturable("gradients are on: call it under torch.inference_mode()")
            call = GraphCall((args, kwargs), self._recorder.device)
            with self._lock:
                if (graph := self.graphs.get(call.key)) is not None:
                    self.graphs.move_to_end(call.key)
                    self.last_refusal = None
                    with self._recorder.turn():
                        return graph.replay(call)
                trial = self._captured(forward, call) if call.key in self._seen else None
        except Uncapturable as reason:
            self.last_refusal = str(reason)
        else:
            if trial is None:
                return self._first_run(model, forward, call)
            return self._second_run(forward, call, *trial)
        return forward(*args, **kwargs)

    def _first_run(self, model: nn.Module, forward: Forward, call: GraphCall) -> Any:
        args, kwargs = call.arguments
        outputs = forward(*args, **kwargs)
        try:
            repeats = GraphCall(call.arguments, self._recorder.device).key == call.key
        except Uncapturable:
            repeats = False
        if not self.snapshot.holds(model):
            self.last_refusal = "its forward changes the model"
        elif not repeats:
            self.last_refusal = "its forward changes an argument, or more than a cache's values"
        else:
            self.last_refusal = None
            self.snapshot.watch_plans(model)
            with self._lock:
                _remember(self._seen, call.key, None)
        return outputs

    def _captured(self, forward: Forward, call: GraphCall) -> tuple[_Graph, list[torch.Tensor]]:
        """The graph, and the results of its first replay, which leaves any cache as it was."""
        self._seen.move_to_end(call.key)
        if self._seen[call.key] is None:
            if self._calls_until_retry:
                self._calls_until_retry -= 1
                raise Uncapturable(_NO_MEMORY)
            try:
                graph = _Graph(forward, call, self._recorder)
                before = [x.clone() for x in call.cached]
                try:
                    with self._recorder.turn():
                        return graph, call.results_in(graph.replay(call))
                finally:  # the copies of its results may not fit, after it has written to a cache
                    for x, values in zip(call.cached, before, strict=True):
                        x.copy_(values)
            except Exception as error:  # the normal run raises any that is not the capture's doing
                if is_out_of_memory(error):
                    self._calls_until_retry = CALLS_BEFORE_RETRY
                    raise Uncapturable(_NO_MEMORY) from None
                cause = next(iter(str(error).splitlines()), type(error).__name__)
                known = isinstance(error, Uncapturable)
                self._seen[call.key] = cause if known else f"its capture failed: {cause}"
        raise Uncapturable(self._seen[call.key])

    def _second_run(
        self, forward: Forward, call: GraphCall, graph: _Graph, replayed: list[torch.Tensor]
    ) -> Any:
        args, kwargs = call.arguments
        outputs = forward(*args, **kwargs)
        is_trusted = agree(replayed, call.results_in(outputs))
        self.last_refusal = None if is_trusted else "its replay gave another result"
        with self._lock:
            if is_trusted:
                self._seen.pop(call.key, None)
                _remember(self.graphs, call.key, graph)
            else:
                _remember(self._seen, call.key, self.last_refusal)
        return outputs


def obstacle(model: nn.Module) -> str | None:
    graphs = state_of(model).graphs
    refusal = graphs and graphs.last_refusal
    return why_not(model) or (refusal and f"the last call ran normally, because {refusal}")


def run(model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traced = torch.compiler.is_compiling() or is_traced() or is_observed()
    if traced or model.training or getattr(current.call, "trace", None) or capture.is_under_way():
        return forward(*args, **kwargs)
    state = state_of(model)
    graphs = state.graphs
    if graphs is None or not graphs.snapshot.holds(model):
        graphs = state.graphs = Graphs(model)
        if state.decoding is not None and not state.decoding.snapshot.holds(model):
            state.decoding = None
    if graphs.obstacle:
        return forward(*args, **kwargs)
    return graphs.padder.run(forward, functools.partial(graphs.run, model, forward), args, kwargs)
