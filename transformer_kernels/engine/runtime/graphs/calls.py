"""The graphs of a model's whole calls: which calls to capture, and how to replay them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....backends import capture
from ....backends.torch_private import is_traced, version_of
from ...plain import why_not_plain
from ...quantised import is_read
from ...redirect import is_observed
from ...state import state_of
from ..current import current
from .cache import GraphCache
from .state import GraphCall, Snapshot, Uncapturable, has_address, substituted

MAX_GRAPHS = 16
CALLS_BEFORE_RETRY = 32  # since a capture that fails costs as much as a call

Forward = Callable[..., Any]


@contextlib.contextmanager
def _leaving_as_they_are(tensors: list[Tensor]) -> Iterator[None]:
    before = [x.clone() for x in tensors]
    try:
        yield
    finally:  # the work may run out of memory after it has written to them
        for x, values in zip(tensors, before, strict=True):
            x.copy_(values)


class CapturedCall:
    def __init__(self, forward: Forward, call: GraphCall, recorder: capture.GraphRecorder) -> None:
        with torch.inference_mode(False):  # or they would not count the writes to them
            self._inputs = [x.detach().clone() for x in call.inputs]
        args, kwargs = substituted(
            call.arguments, call.inputs + call.caches, self._inputs + call.caches
        )
        # transformers drops a mask that hides nothing, but not in a capture.
        for x in self._inputs:
            if x.dim() > 1 and x.numel() and (x == 1).all():
                x[(-1,) * x.dim()] = 0
        versions, self.recorder = list(map(version_of, self._inputs)), recorder
        self.nbytes = sum(x.nbytes for x in self._inputs)  # outside the recorder's pool
        with _leaving_as_they_are(call.cached), capture.rehearsing():
            forward(*args, **kwargs)
        self._graph, outputs = recorder.capture(lambda: forward(*args, **kwargs))
        if list(map(version_of, self._inputs)) != versions:
            raise Uncapturable("its forward writes to an argument")
        self._results = call.results_in(outputs)
        self._placeholders = [object() for _ in call.caches]
        self._outputs = substituted(
            outputs, self._results + call.caches, self._results + self._placeholders
        )

    def replay(self, call: GraphCall) -> Any:
        with self.recorder.turn():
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
    if not all(has_address(x) or is_read(x) for x in tensors):
        return "it has a sharded or sparse weight, or a quantised one that our kernels do not read"
    devices = {x.device for x in tensors}
    if len(devices) != 1 or not capture.supports(*devices):
        return "its weights are not all on one NVIDIA GPU"
    return None


class Graphs(GraphCache):
    """For `cuda_graphs=True`. A call runs normally once, and is captured when it comes again."""

    def __init__(self, model: nn.Module, padder: Any) -> None:
        device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
        super().__init__(MAX_GRAPHS, device, calls_before_retry=CALLS_BEFORE_RETRY)
        self.snapshot, self.refusal, self.padder = Snapshot(model), why_not(model), padder

    def run(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        outputs, graph = self._run(model, forward, GraphCall((args, kwargs), self.device))
        note_call(model, graph if isinstance(graph, str) else None)
        return outputs

    def _run(self, model: nn.Module, forward: Forward, call: GraphCall) -> tuple[Any, Any]:
        """The outputs, and the call's graph if it has one yet, or else why it can have none."""
        normally = functools.partial(forward, *call.arguments[0], **call.arguments[1])
        if call.refusal:
            return normally(), call.refusal
        with self.lock:
            if (graph := self.recent(call.key)) is not None:
                return graph.replay(call), graph
        if call.key in self.seen:
            capture = functools.partial(captured, forward, call, self)
            outputs, graph = self.attempt(call.key, capture, normally, call.results_in)
            if isinstance(graph, CapturedCall):
                self.keep(call.key, graph)
            return outputs, graph
        outputs = normally()
        if not self.snapshot.holds(model):
            return outputs, "its forward changes the model"
        if GraphCall(call.arguments, self.device).key != call.key:
            return outputs, "its forward changes an argument, or more than a cache's values"
        self.snapshot.watch_plans(model)
        return outputs, self.put(self.seen, call.key, None)


def captured(
    forward: Forward, call: GraphCall, graphs: GraphCache
) -> tuple[CapturedCall, list[Tensor]]:
    """A graph in the same pool as the others, and the results of its first replay."""
    sibling = next(iter(graphs.kept.values()), None)
    recorder = sibling.recorder if sibling else capture.GraphRecorder(graphs.device)
    graph = CapturedCall(forward, call, recorder)
    with _leaving_as_they_are(call.cached):
        return graph, call.results_in(graph.replay(call))


def note(model: nn.Module, reason: str | None) -> None:
    state_of(model).note("CUDA graphs", reason and f"CUDA graphs is off: {reason}")


def note_call(model: nn.Module, reason: str | None) -> None:
    note(model, reason and f"the last call ran normally, because {reason}")


def is_watched() -> bool:
    """Whether something that expects to see the call's own ops is at work."""
    traced = torch.compiler.is_compiling() or is_traced() or is_observed()
    return traced or bool(getattr(current.call, "trace", None)) or capture.hides_values()


def run(model: nn.Module, forward: Forward, args: Any, kwargs: Any, padder_for: Any) -> Any:
    """`padder_for(model)` may give an object that pads calls, so that more of them share graphs."""
    if is_watched():
        return forward(*args, **kwargs)
    state = state_of(model)
    if not model.training and (state.graphs is None or not state.graphs.snapshot.holds(model)):
        state.graphs = Graphs(model, padder_for(model))
        if state.decoding is not None and not state.decoding.snapshot.holds(model):
            state.decoding = None
    graphs = state.graphs
    if refusal := "it is in training mode" if model.training else graphs.refusal:
        note(model, refusal)
        return forward(*args, **kwargs)
    replaying = functools.partial(graphs.run, model, forward)
    if graphs.padder is None:
        return replaying(args, kwargs)
    return graphs.padder.run(forward, replaying, args, kwargs)
