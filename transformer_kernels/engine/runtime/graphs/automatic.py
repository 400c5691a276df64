"""`cuda_graphs="auto"` for whole calls: a replay only where nobody could tell it from a run."""

import functools
import inspect
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ....backends import capture
from ....backends.torch_private import is_profiled
from ...state import options_of, state_of
from ..current import current
from . import calls
from .cache import TOO_LARGE, GraphCache
from .calls import CALLS_BEFORE_RETRY, MAX_GRAPHS, Forward
from .process import is_checked_card, why_not_now
from .purity import PurityWatcher, why_not_a_librarys
from .state import GraphCall, Snapshot

MAX_TOKENS = 2048
# In tokens times weights, and both estimates. Under the first even a small card waits for the host,
# so padding costs nothing. Over the second even a large one does not, so a replay gains nothing.
SMALL_WORK, LARGE_WORK = 1 << 35, 1 << 40
# Each call earns 1, so shapes or settings that keep changing cause one capture in `_PRICE` calls.
_PRICE, _EARNED_BY_A_REPLAY = 256, 32
_MOST_CREDIT = (MAX_GRAPHS + 4) * _PRICE
_UNCHECKED = "this card has no stored pass; `transformer-kernels check` turns them on"


def _have_same_bits(ours: list[Tensor], expected: list[Tensor]) -> bool:
    return len(ours) == len(expected) and all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and x.allclose(y, rtol=0, atol=0, equal_nan=True)
        for x, y in zip(ours, expected, strict=True)
    )


class AutomaticGraphs(GraphCache):
    """A call that may get a graph takes a capture's routes from the first, so its bits stay."""

    def __init__(self, model: nn.Module, device: torch.device, padder_for: Any) -> None:
        super().__init__(MAX_GRAPHS, device, True, CALLS_BEFORE_RETRY)
        self._padder_for, self._credit, self._most_tokens = padder_for, _MOST_CREDIT, MAX_TOKENS
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        weights = [
            x
            for module in model.modules()
            for x in module.parameters(recurse=False)
            if not (isinstance(module, nn.Embedding) or nn.parameter.is_lazy(x))
        ]
        self._weights = sum(x.numel() for x in weights)
        self._width = statistics.mode([x.numel() for x in weights if x.dim() == 1] or [1])
        self._snapshot: Snapshot | None = None

    def _pays_for_work(self) -> bool:
        if can_pay := self._credit >= _PRICE:
            self._credit -= _PRICE
        return can_pay

    def _tokens_in(self, tensors: list[Tensor]) -> int:
        """An image or a sound counts as many as would hold its numbers."""
        counts = (x.numel() // (self._width if x.is_floating_point() else 1) for x in tensors)
        return max(counts, default=0)

    def _why_not_call(self, model: nn.Module, call: GraphCall, tokens: int) -> str | None:
        if call.refusal or call.caches:
            return call.refusal or "it was given a cache; cuda_graphs=True allows a static one"
        if tokens > self._most_tokens:
            return f"it had over {MAX_TOKENS:,} tokens" if tokens > MAX_TOKENS else TOO_LARGE
        if tokens * self._weights > LARGE_WORK:
            return "it was large enough to keep the GPU busy"
        if not self.kept and (reason := why_not_now()):
            return reason
        if tokens * self._weights > SMALL_WORK and options_of(model).skip_padding is not False:
            given = dict(zip(self._names, call.arguments[0], strict=False)) | call.arguments[1]
            for name, real in (("attention_mask", True), ("src_key_padding_mask", False)):
                mask = given.get(name)
                if isinstance(mask, Tensor) and (mask.bool() == real).float().mean() < 0.9:
                    return "it had much padding, which a graph cannot skip"
        return None

    def _why_not_model(self, model: nn.Module) -> str | None:
        if self._snapshot is None or not (self._snapshot.holds(model) and self._watcher.holds()):
            self._snapshot = None
            self.clear()
            if not self._pays_for_work():
                return "the model keeps changing"
            self._refusal = calls.why_not(model) or why_not_a_librarys(model)
            adapters = getattr(model, "peft_config", {}).values()
            if not all(x.inference_mode for x in adapters):
                self._refusal = "its adapters must give the same bits with and without gradients"
            self._watcher: PurityWatcher = PurityWatcher(self.device)
            self._padder, self._watched_kinds = self._padder_for(model), set[Any]()
            self._snapshot = Snapshot(model)
            if any(x.device != self.device for x in self._snapshot.tensors()):
                self._refusal = self._refusal or "its tensors are not all on the call's GPU"
        return self._refusal

    def _refuse(self, reason: str) -> None:
        """Until the model changes, since other shapes would only repeat the attempt."""
        self._refusal = reason
        self.clear()

    def run(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self._credit = min(self._credit + 1, _MOST_CREDIT)
        call = GraphCall((args, kwargs), self.device)
        tokens = self._tokens_in(call.inputs)
        reason = self._why_not_call(model, call, tokens)
        with self.lock:
            reason = reason or self._why_not_model(model)
        if reason:
            calls.note_call(model, reason)
            return forward(*args, **kwargs)
        with capture.rehearsing():
            size = self._padder and self._padder.size_for(args, kwargs)
            if not size or len(call.inputs[0]) * size * self._weights > SMALL_WORK:
                return self._replay_or_run(model, forward, call)
            # The trial of padding runs the model on made-up inputs, which must leave no mark.
            if (kind := (len(args), *kwargs)) not in self._watched_kinds:
                outputs, reason = self._watch(model, forward, call)
                if reason:
                    calls.note_call(model, reason)
                    return outputs
                self._watched_kinds.add(kind)

            def replaying(*padded: Any) -> Any:
                return self._replay_or_run(model, forward, GraphCall(padded, self.device))

            return self._padder.run(forward, replaying, args, kwargs)

    def _watch(self, model: nn.Module, forward: Forward, call: GraphCall) -> tuple[Any, str | None]:
        """Runs the call. Gives its outputs, and any reason why that must not happen twice."""
        normally = functools.partial(forward, *call.arguments[0], **call.arguments[1])
        snapshot = self._snapshot
        if reason := why_not_now():  # whose random draws would be taken for the call's
            return normally(), reason
        assert snapshot is not None
        held = [*call.inputs, *snapshot.tensors()]
        outputs = self._watcher.follow(normally, held)
        snapshot.watch_plans(model)
        results = [x for x in call.results_in(outputs) if x.numel()]
        storages = {x.untyped_storage().data_ptr() for x in results}
        others = {x.untyped_storage().data_ptr() for x in held}
        if len(storages - others) < len(results):  # a replay returns a copy of each
            self._refuse("its results share memory with each other, an argument or a weight")
        if GraphCall(call.arguments, self.device).key != call.key:
            self._refuse("its forward changes an argument")
        if self._watcher.fault:
            self._refuse(self._watcher.fault)
        changed = None if snapshot.holds(model) else "its forward changes the model"
        return outputs, self._refusal or changed

    def _replay_or_run(self, model: nn.Module, forward: Forward, call: GraphCall) -> Any:
        with self.lock:
            if (graph := self.recent(call.key)) is not None:
                self._credit += _EARNED_BY_A_REPLAY
                calls.note_call(model, None)
                return graph.replay(call)
            is_new = call.key not in self.seen
            self.put(self.seen, call.key, None)
        reason = "its shape was new" if is_new else why_not_now()
        if reason or not self._pays_for_work():
            calls.note_call(model, reason or "few of the model's calls repeat their shapes")
            return forward(*call.arguments[0], **call.arguments[1])
        outputs, reason = self._watch(model, forward, call)
        calls.note_call(model, reason or self._capture(forward, call, outputs))
        return outputs

    def _capture(self, forward: Forward, call: GraphCall, outputs: Any) -> str | None:
        """Keeps a graph that gives these outputs, or returns why not."""
        if sum(x.nbytes for x in call.results_in(outputs)) <= self.allowance():
            make = functools.partial(calls.captured, forward, call, self)
            _, graph = self.attempt(
                call.key, make, lambda: outputs, call.results_in, is_same=_have_same_bits
            )
            if refusal := self.seen.get(call.key):
                self._refuse(refusal)
            if isinstance(graph, str):
                return graph
            if self.keep(call.key, graph):
                return None
            del graph
            capture.free_abandoned()
        self._most_tokens = self._tokens_in(call.inputs) - 1
        return TOO_LARGE


def release(model: nn.Module) -> None:
    """Gives back the memory of the model's graphs, which training will need."""
    state = state_of(model)
    caches = [x for x in (state.graphs, state.decoding and state.decoding.steppers) if x and x.kept]
    for cache in caches:
        cache.clear()
    if caches or state.decoding:
        capture.free_abandoned()


def run(
    model: nn.Module, forward: Forward, args: Any, kwargs: Any, padder_for: Callable[..., Any]
) -> Any:
    first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    if calls.is_watched() or first is None or not capture.supports(device := first.device):
        return forward(*args, **kwargs)
    if not is_checked_card(device):
        calls.note(model, _UNCHECKED)
    elif model.training or torch.is_grad_enabled():
        release(model)
        calls.note(model, "it is in training mode" if model.training else "gradients are on")
    elif is_profiled() or sys.getprofile() is not None:
        calls.note_call(model, "a profiler was watching")
    elif current.call is not None:
        calls.note_call(model, "it was part of another model's call")
    elif next(model.parameters(), None) is None:
        calls.note(model, "it has no parameters, as DataParallel's replicas have none")
    else:
        state = state_of(model)
        if state.graphs is None or state.graphs.device != device:
            state.graphs = AutomaticGraphs(model, device, padder_for)
        return state.graphs.run(model, forward, args, kwargs)
    return forward(*args, **kwargs)
