"""The steps of one call of `generate`: traced where they can be, and otherwise the model's own."""

import copy
from typing import Any

import torch
from torch import Tensor

from ...engine.passes.decoding import Unsuited
from ...engine.redirect import is_observed, without_redirect
from ...engine.runtime.graphs.state import settings_of
from ...engine.runtime.signature import BY_VALUE
from .. import private
from .cache import parts_of, shapes_of, why_not_growable
from .readiness import Readiness, cache_name, has_own_inputs
from .stepper import Names, Sizes, Stepper, renewed_among

_LEAST_ROOM = 256  # slots for new tokens, so that a short answer never moves its cache


def _power_of_two(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


class Steps:
    """`kwargs` are the model's arguments, as transformers keeps them from step to step."""

    def __init__(
        self,
        model: Any,
        readiness: Readiness,
        kwargs: dict[str, Any],
        max_length: int | None,
        keeps_cache: bool,
        kind: Any,
    ) -> None:
        self._model, self._readiness, self._kwargs = model, readiness, kwargs
        self._max_length, self._keeps_cache, self._kind = max_length, keeps_cache, kind
        self._names = Names.of(model, cache_name(kwargs))
        self._has_own_inputs = has_own_inputs(model)
        config = model.config.get_text_config(decoder=True)
        self._positions = getattr(config, "max_position_embeddings", None)
        self._stepper: Stepper | None = None
        self._key: Any = None  # of the stepper, among those that the model keeps
        self._settings = settings_of(readiness.device)
        self._argument_names: Any = None
        self._behind = 0  # steps that `kwargs` does not know of yet
        self._ahead: Tensor | None = None
        self._has_entered = False
        self.refusal: str | None = None

    @property
    def cache(self) -> Any:
        return self._kwargs[self._names.cache]

    def next_logits(self, input_ids: Tensor) -> Tensor:
        logits, self._ahead = self._ahead, None
        if logits is None and self._stepper is not None:
            logits = self._traced_step(self._stepper, input_ids)
        if logits is None:
            self.leave(is_final=False)
            inputs = self._inputs(input_ids)
            logits = None if self.refusal else self._enter(inputs, input_ids.shape[1])
            if logits is None:
                outputs = self._model(**inputs, return_dict=True)
                self._kwargs = private.next_kwargs(self._model, outputs, self._kwargs)
                return outputs.logits
        assert self._stepper is not None
        self._stepper.advance()
        self._behind += 1
        return logits

    def run_ahead(self, input_ids: Tensor) -> None:
        """Queues the next step on the GPU, before it is known whether one is wanted."""
        stepper = self._stepper
        if stepper is None or not self._readiness.has_graphs:
            return
        # A step that turns out to be unwanted must not look up a position that the model lacks.
        if self._positions is None or stepper.length + stepper.position_offset < self._positions:
            self._ahead = self._traced_step(stepper, input_ids)

    def skip_finished(self, going: Tensor) -> None:
        if self._stepper is not None and self._stepper.drops_rows:
            self._stepper.keep(going.tolist())

    def check_model(self) -> None:
        """For after a user's code has run, which may have changed anything."""
        if self.refusal:
            return
        readiness = self._readiness
        is_same = settings_of(readiness.device) == self._settings and not is_observed()
        if not (is_same and readiness.snapshot.holds(self._model)):
            self.leave(is_final=False)
            self.refusal = "the model or a setting was changed while it generated"

    def leave(self, is_final: bool) -> None:
        """Hands the keys and values back to transformers' cache."""
        stepper, self._stepper = self._stepper, None
        if stepper is None:
            return
        if self._keeps_cache or not is_final:
            stepper.store(self.cache, copies=is_final)
        if is_final:  # one that is left earlier has been outgrown
            self._readiness.shelve(self._key, stepper)

    def _inputs(self, input_ids: Tensor, **replaced: Any) -> dict[str, Any]:
        for _ in range(self._behind):
            self._kwargs = private.next_kwargs(self._model, {}, self._kwargs)
        self._behind, kwargs = 0, self._kwargs | replaced
        return self._model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **kwargs
        )

    def _traced_step(self, stepper: Stepper, input_ids: Tensor) -> Tensor | None:
        """None once the cache is full, or if the model wants another kind of step."""
        if stepper.length == stepper.sizes.capacity:
            return None
        given = {self._names.tokens: input_ids[:, -1:]}
        if self._has_own_inputs:  # Phi-3's drops its cache at a certain length
            cache = copy.copy(self.cache)
            cache.get_seq_length = lambda *_, **__: stepper.length
            inputs = self._inputs(input_ids, **{self._names.cache: cache})
            if inputs.get(self._names.cache) is not cache or inputs.keys() != self._argument_names:
                return None
            given = renewed_among(inputs)
        return stepper.run(given)

    def _enter(self, inputs: dict[str, Any], known_tokens: int) -> Tensor | None:
        cache = inputs.get(self._names.cache)
        if cache is not self.cache or any(x.shape[-1] != 1 for x in renewed_among(inputs).values()):
            # A model may start its cache again once, and then go on as before.
            self.refusal = None if self._has_entered else "a step is more than a token and a cache"
            return None
        try:
            return without_redirect(self._first_step, inputs, known_tokens)
        except Exception as error:  # the model's own step raises any that is not the trace's doing
            self.leave(is_final=False)
            cause = f"tracing it raised {error!r}".splitlines()[0]
            self.refusal = str(error) if isinstance(error, Unsuited) else cause
            return None

    def _first_step(self, inputs: dict[str, Any], known_tokens: int) -> Tensor:
        if reason := why_not_growable(self.cache):
            raise Unsuited(reason)
        readiness, sizes = self._readiness, self._sizes(inputs, known_tokens)
        device = readiness.device
        self._key = (
            sizes._replace(capacity=0),
            tuple(map(shapes_of, parts_of(self.cache))),
            tuple((k, x if type(x) in (*BY_VALUE, int) else type(x)) for k, x in inputs.items()),
            tuple((x.shape, x.dtype) for x in renewed_among(inputs).values()),
            self._settings,
            device.type == "cuda" and torch.cuda.current_stream(device),
        )
        stepper = readiness.steppers.pop(self._key, None)  # so that no other thread takes it
        if stepper is None or stepper.sizes.capacity < sizes.capacity:
            stepper = Stepper(self._names, sizes, device, captures=readiness.has_graphs)
        try:
            stepper.load(inputs)
            self._stepper, self._argument_names, self._has_entered = stepper, inputs.keys(), True
            if stepper.has_graph:
                return stepper.run({})
            try:
                return stepper.trace(self._model, readiness.layers, inputs)
            finally:
                readiness.snapshot.watch_plans(self._model)
        except Unsuited as reason:  # later calls of this kind go straight to transformers' loop
            readiness.refusals[self._kind] = str(reason)
            raise

    def _sizes(self, inputs: dict[str, Any], known_tokens: int) -> Sizes:
        """With graphs they are rounded up, so that other prompts can use the same one."""
        (own, *memory), names = parts_of(self.cache), self._names
        length, batch = own.get_seq_length(), len(inputs[names.tokens])
        mask, memory_mask = inputs.get(names.mask), inputs.get(names.memory_mask)
        if mask is not None and mask.shape != (batch, length + 1):
            raise Unsuited(f"its {names.mask} is not as long as its cache")
        room = max(length, _LEAST_ROOM)
        if self._max_length is not None:
            room = min(room, self._max_length - known_tokens)
        slots = memory[0].get_seq_length() if memory else 0
        is_masked = memory_mask is not None and memory_mask.shape == (batch, slots)
        if is_masked and not memory_mask.any(dim=1).all():  # type: ignore[union-attr]
            raise Unsuited("one of its sources is all padding")
        is_padded = mask is not None and not mask.all()
        if not self._readiness.has_graphs:
            return Sizes(length + room, is_padded, slots, is_masked)
        slots = _power_of_two(slots, least=64) if is_masked else slots
        return Sizes(_power_of_two(length + room, _LEAST_ROOM), is_padded, slots, is_masked)
