"""One model's graphs: which calls to capture, and how to replay them."""

import copy
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ...backends import capture
from ...backends.torch_private import is_traced, version_of
from ...nn.engine.binding import state_of
from ...nn.engine.plain import why_not_plain
from ...nn.engine.redirect import is_observed
from .state import Call, Snapshot, Uncapturable, has_address, tensors_in

MAX_GRAPHS = 16

Forward = Callable[..., Any]


def _remember(table: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MAX_GRAPHS:
        table.popitem(last=False)


def _substituted(x: Any, old: list[Any], new: list[Any]) -> Any:
    """A copy of `x` that holds the new objects in place of the old."""
    return copy.deepcopy(x, dict(zip(map(id, old), new, strict=True)))


class _Graph:
    def __init__(self, forward: Forward, call: Call, recorder: capture.Recorder) -> None:
        with torch.inference_mode(False):  # or they would not count the writes to them
            self._inputs = [x.clone() for x in call.inputs]
        args, kwargs = _substituted(
            call.arguments, call.inputs + call.caches, self._inputs + call.caches
        )
        self._graph, outputs = recorder.capture(lambda: forward(*args, **kwargs))
        if any(map(version_of, self._inputs)):
            raise Uncapturable("its forward writes to an argument")
        self._results = list(tensors_in(outputs, set(map(id, call.caches))))
        self._slots = [object() for _ in call.caches]
        self._outputs = _substituted(
            outputs, self._results + call.caches, self._results + self._slots
        )

    def replay(self, call: Call) -> Any:
        for target, source in zip(self._inputs, call.inputs, strict=True):
            target.copy_(source)
        self._graph.replay()
        # The next replay of any graph overwrites the results, so the user gets copies.
        copies = [x.clone() for x in self._results]
        return _substituted(self._outputs, self._results + self._slots, copies + call.caches)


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
    """A call runs normally once, which warms its kernels up. When it comes again it is captured."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot(model)
        self.obstacle = why_not(model)
        self.last_refusal: str | None = None
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        # Apart from the graphs, so that shapes which come once push none of them out.
        self._seen: OrderedDict[Hashable, str | None] = OrderedDict()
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
            call = Call((args, kwargs), self._recorder.device)
            with self._lock:
                if (graph := self._graph_for(forward, call)) is not None:
                    self.last_refusal = None
                    with self._recorder.turn():
                        return graph.replay(call)
        except Uncapturable as reason:
            self.last_refusal = str(reason)
        else:
            return self._first_run(model, forward, call)
        return forward(*args, **kwargs)

    def _first_run(self, model: nn.Module, forward: Forward, call: Call) -> Any:
        args, kwargs = call.arguments
        outputs = forward(*args, **kwargs)
        try:
            repeats = Call(call.arguments, self._recorder.device).key == call.key
        except Uncapturable:
            repeats = False
        if not self.snapshot.holds(model):
            self.last_refusal = "its forward changes the model"
        elif not repeats:
            self.last_refusal = "its forward changes an argument, or more than a cache's values"
        else:
            self.last_refusal = None
            with self._lock:
                _remember(self._seen, call.key, None)
        return outputs

    def _graph_for(self, forward: Forward, call: Call) -> _Graph | None:
        if call.key in self.graphs:
            self.graphs.move_to_end(call.key)
            return self.graphs[call.key]
        if call.key not in self._seen:
            return None
        if self._seen[call.key] is None:
            try:
                graph = _Graph(forward, call, self._recorder)
            except Exception as error:  # the normal run raises any that is not the capture's doing
                cause = next(iter(str(error).splitlines()), type(error).__name__)
                known = isinstance(error, Uncapturable)
                self._seen[call.key] = cause if known else f"its capture failed: {cause}"
            else:
                del self._seen[call.key]
                _remember(self.graphs, call.key, graph)
                return graph
        self._seen.move_to_end(call.key)
        raise Uncapturable(self._seen[call.key])


def obstacle(model: nn.Module) -> str | None:
    graphs = state_of(model).graphs
    refusal = graphs and graphs.last_refusal
    return why_not(model) or (refusal and f"the last call ran normally, because {refusal}")


def run(model: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traced = torch.compiler.is_compiling() or is_traced() or is_observed()
    if traced or model.training or capture.is_under_way():
        return forward(*args, **kwargs)
    state = state_of(model)
    graphs = state.graphs
    if graphs is None or not graphs.snapshot.holds(model):
        graphs = state.graphs = Graphs(model)
    return forward(*args, **kwargs) if graphs.obstacle else graphs.run(model, forward, args, kwargs)
