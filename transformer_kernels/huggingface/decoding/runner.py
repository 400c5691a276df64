"""The steps of one call of `generate`: traced where they can be, and otherwise the model's own."""

import copy
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ...backends import torch_private
from ...backends.out_of_memory import is_out_of_memory
from ...engine.ir.children import UnexpectedResult
from ...engine.passes.decoding import Unsuited
from ...engine.redirect import is_observed, without_redirect
from ...engine.runtime.child_log import ChildLog, Diverged, Interrupted
from ...engine.runtime.graphs.state import settings_of
from ...engine.runtime.rewind import Rewind, SavedModel
from ...functional.agreement import agree, tolerance_for
from .. import private
from .cache import length_of, parts_of, shapes_of, stand_in_that_forgets, why_not_growable
from .called import StepWatcher
from .readiness import Readiness, cache_name, described, has_own_inputs, note_refusal, readiness_of
from .states import states_of
from .stepper import REPLAY, BufferSizes, Names, Stepper, renewed_among
from .tracing import CHANGED, Choices, Retry, reason_for

_LEAST_ROOM = 256  # slots for new tokens, so that a short answer never moves its cache
_MOST_SURPRISES = 2  # of steps that are not as their trace was, in one call
_LEAST_STEPS = 8  # that repay the trace of layers with no plan
_WRONG = "its traced step gave another result"
_NOT_ALL_PLANNED = "autocast was on, and its own code works on its cache or its masks"


def _power_of_two(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


def _others_among(inputs: dict[str, Any], cache: str) -> list[Any]:
    """What a trace takes for constants."""
    others = [x for name, x in inputs.items() if name != cache and not isinstance(x, Tensor)]
    leaves = torch_private.tree_leaves(others) if any(map(_may_hold, others)) else others
    return [id(x) if isinstance(x, Tensor) else x for x in leaves]


def _may_hold(x: Any) -> bool:
    return isinstance(x, (dict, list, tuple))


def _tolerance_for(x: Tensor, layers: int) -> float:
    """Roundings add up over the layers. Torch's settings may round float32's products too."""
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    narrow = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(backend.matmul.fp32_precision)
    dtype = narrow if narrow and x.dtype == torch.float32 else x.dtype
    return tolerance_for(dtype) * max(layers / 8, 1) ** 0.5


class StepRunner:
    """`kwargs` are the model's arguments, as transformers keeps them from step to step."""

    def __init__(
        self,
        model: Any,
        readiness: Readiness,
        kwargs: dict[str, Any],
        rows: int,
        max_length: int | None,
        kind: Any,
        refusal: str | None,
    ) -> None:
        # It is looked up again, since a layer's child may have changed the model during the prompt.
        self._model, self._kwargs, self._readiness = model, kwargs, readiness_of(model)
        self._max_length, self._kind = max_length, kind
        self._names = Names.of(model, cache_name(kwargs))
        self._has_own_inputs = has_own_inputs(model)
        config = model.config.get_text_config(decoder=True)
        self._positions = getattr(config, "max_position_embeddings", None)
        self._stepper: Stepper | None = None
        self._settings = settings_of(self._readiness.device)
        self._traced_inputs: dict[str, Any] | None = None
        self._behind = 0  # steps that `kwargs` does not know of yet
        self._ahead: Tensor | None = None
        self._calls_children, self._surprises = False, 0
        self._saved: SavedModel | None = None  # if a child may change the model
        self._is_users_cache = private.is_users(self.cache)
        self._autocast = self._readiness.autocast
        if self._readiness.is_training and self._readiness is not readiness:
            refusal = CHANGED  # so the prompt has not shown that it draws no random numbers
        self._refusal = refusal or self._readiness.why_not(kind, self.cache, rows)

    @property
    def cache(self) -> Any:
        return self._kwargs[self._names.cache]

    def next_logits(self, input_ids: Tensor, ran_users_code: bool) -> Tensor:
        if ran_users_code or self._calls_children:
            self._check_model()
        logits, self._ahead = self._ahead, None
        given = self._renewed(input_ids) if logits is None else {}
        if given is None:
            self._leave()
            if self._refusal or not self._enter(self._inputs(input_ids), input_ids.shape[1]):
                return self._own_step(input_ids, self._log())
        stepper, log = self._stepper, self._log() if self._calls_children else None
        assert stepper is not None
        if stepper.stage >= self._readiness.checked[self._kind]:
            return self._checked_step(stepper, given or {}, input_ids)
        if self._is_users_cache:  # an interrupt must leave it as after a whole step
            stepper.mark()
        if logits is None and (logits := self._try(stepper, given or {}, log)) is None:
            again = self._log(repeats=log)
            with Rewind(self._readiness.snapshot.guard, self._model, self._saved) as rewind:
                again.when_repeated = rewind.close
                return self._own_step(input_ids, again)
        stepper.advance()
        self._behind += 1
        return logits

    def _log(self, **options: Any) -> ChildLog:
        return ChildLog(self._readiness.library, **options)

    def run_ahead(self, input_ids: Tensor, keeps_cache: bool) -> None:
        """Queues the next step on the GPU, before it is known whether one is wanted."""
        stepper, end = self._stepper, self._positions
        if not (stepper and stepper.graph and self._readiness.checked[self._kind] > REPLAY):
            return
        # A step that turns out to be unwanted must not look up a position that the model lacks.
        fits = end is None or stepper.length + stepper.position_offset < end
        if fits and (given := self._renewed(input_ids)) is not None:
            if keeps_cache:
                stepper.mark()
            self._ahead = stepper.run(given, None)

    def skip_finished(self, going: Tensor) -> None:
        stepper = self._stepper
        if stepper and stepper.drops_rows and self._readiness.checked[self._kind] > REPLAY:
            stepper.keep(going.tolist())

    def _leave(self) -> None:
        """Hands the keys and values back to transformers' cache, for the next step to read."""
        stepper, self._stepper = self._stepper, None
        if stepper is not None:
            stepper.store(self.cache, copies=False)

    def end(self, keeps_cache: bool) -> None:
        if self._stepper is not None:
            if keeps_cache:
                self._stepper.store(self.cache, copies=True)
            self._readiness.shelve(self._stepper)
        note_refusal(self._model, self._refusal, self._readiness)

    def _refuse(self, reason: str | None) -> None:
        self._leave()
        self._refusal = reason

    def _try(self, stepper: Stepper, given: Any, log: ChildLog | None) -> Tensor | None:
        try:
            return stepper.run(given, log)
        except (UnexpectedResult, Diverged) as surprise:
            self._trace_again(str(surprise))
        except Interrupted as reason:
            self._refuse(str(reason))
        except Exception as error:  # a size may have changed. The model's step raises any other.
            if stepper.called or not stepper.has_real_masks:
                raise
            self._refuse(reason_for(error))
        return None

    def _trace_again(self, reason: str) -> None:
        """The next trace expects what has come, unless too many have been in vain."""
        self._surprises += 1
        self._refuse(reason if self._surprises > _MOST_SURPRISES else None)

    def _check_model(self) -> None:
        """For after a user's code has run, which may have changed anything."""
        readiness = self._readiness
        is_same = settings_of(readiness.device) == self._settings and not is_observed()
        if not (self._refusal or (is_same and readiness.holds(self._model))):
            self._refuse(CHANGED)

    def _inputs(self, input_ids: Tensor, cache: Any = None) -> dict[str, Any]:
        for _ in range(self._behind):
            self._kwargs = private.next_kwargs(self._model, {}, self._kwargs)
        self._behind = 0
        kwargs = self._kwargs if cache is None else self._kwargs | {self._names.cache: cache}
        return self._model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **kwargs
        )

    def _own_step(self, input_ids: Tensor, log: ChildLog) -> Tensor:
        outputs = log.around(self._model, **self._inputs(input_ids), return_dict=True)
        self._kwargs = private.next_kwargs(self._model, outputs, self._kwargs)
        return outputs.logits

    def _checked_step(self, stepper: Stepper, given: Any, input_ids: Tensor) -> Tensor:
        """Runs the model's own step too, and keeps that one if the two differ.

        It is the model's step that calls any children, so they never meet a wrong input.
        """
        stepper.store(self.cache, copies=False)
        cache, written = stand_in_that_forgets(self.cache, stepper.rings)
        inputs, stage = self._inputs(input_ids, cache), stepper.stage
        log = self._log(keeps_inputs=True)
        stepper.mark()
        expected = log.around(self._model, **inputs, return_dict=True).logits
        self._behind += 1
        after, again = stepper.saved(), self._log(repeats=log, keeps_inputs=True)
        stepper.undo()
        if (logits := self._try(stepper, given, again)) is not None:
            keys = [x for pair in written.values() for x in pair]
            ours = [logits, *again.inputs, *stepper.written_to(written), *stepper.saved().values]
            sample = keys[0] if keys else next(self._model.parameters())
            theirs = [expected, *log.inputs, *keys, *after.values]
            if self._autocast:
                ours, theirs = ([x.float() for x in both] for both in (ours, theirs))
                sample = sample.new_empty(0, dtype=self._autocast)
            if agree(ours, theirs, _tolerance_for(sample, len(parts_of(cache)[0].layers))):
                self._readiness.checked |= Counter({self._kind: stage + 1})  # the larger count
                stepper.advance()
                return logits
            if stepper.makes_choices and sample.itemsize < 4:  # a near tie may have gone either way
                self._trace_again(_WRONG)
            else:
                self._refuse(_WRONG)
            if self._refusal:
                self._readiness.refusals[self._kind] = _WRONG
        after.restore()
        for index, pair in written.items():
            parts_of(self.cache)[0].update(*pair, index)
        return expected

    def _renewed(self, input_ids: Tensor) -> dict[str, Tensor] | None:
        """The stepper's next inputs. None once it is full, or if the model wants another step."""
        stepper, traced, name = self._stepper, self._traced_inputs, self._names.cache
        if stepper is None or traced is None or stepper.length == stepper.sizes.capacity:
            return None
        if not (self._has_own_inputs or stepper.has_real_masks):
            return {self._names.tokens: input_ids[:, -1:]}
        cache = copy.copy(self.cache)  # Phi-3 drops its own at a certain length
        cache.get_seq_length = lambda *_, **__: stepper.length
        inputs = self._inputs(input_ids, cache)
        if inputs.get(name) is not cache or inputs.keys() != traced.keys():
            return None
        if not stepper.has_real_masks:
            return renewed_among(inputs)
        if _others_among(inputs, name) != _others_among(traced, name):
            self._trace_again("its arguments keep changing")
            return None
        return {name: x for name, x in inputs.items() if isinstance(x, Tensor)}

    def _enter(self, inputs: dict[str, Any], known_tokens: int) -> bool:
        """Readies a stepper for this step. No code of a user's runs in that."""
        cache = inputs.get(self._names.cache)
        if cache is not self.cache or any(x.shape[-1] != 1 for x in renewed_among(inputs).values()):
            # A model may start its cache again once, and then go on as before.
            if self._traced_inputs is None:
                self._refusal = "a step is more than a token and a cache"
            return False
        readiness, kind = self._readiness, self._kind
        is_short = self._max_length is not None and self._max_length - known_tokens < _LEAST_STEPS
        if is_short and kind in readiness.slow_to_trace and readiness.graphs is None:
            if self._traced_inputs is None:
                self._refusal = "so few tokens do not repay the trace of its layers' own code"
            return False
        choices = first = readiness.choices.get(kind, Choices())
        while self._stepper is None and self._refusal is None:
            try:
                without_redirect(self._load, inputs, known_tokens, choices, choices is first)
            except Retry as retry:
                self._leave()
                choices = retry.choices
            except Exception as error:  # the model's step raises any that the trace did not cause
                is_lasting = not (self._stepper is None or isinstance(error, IndexError))
                is_lasting = is_lasting and sys.getprofile() is None
                self._refuse(reason_for(error))
                # Later calls of this kind go straight to transformers' loop.
                if is_lasting and not is_out_of_memory(error):
                    readiness.refusals[kind] = reason_for(error)
        if self._refusal is None and choices is not first:
            readiness.choices[kind], readiness.checked[kind] = choices, 0
        return self._refusal is None

    def _load(
        self, inputs: dict[str, Any], known_tokens: int, choices: Choices, is_known: bool
    ) -> None:
        if reason := why_not_growable(self.cache):
            raise Unsuited(reason)
        if self._autocast and (choices.why_real_masks or states_of(parts_of(self.cache)[0].layers)):
            self._readiness.refusals[self._kind] = _NOT_ALL_PLANNED
            raise Unsuited(_NOT_ALL_PLANNED)
        readiness, length = self._readiness, length_of(parts_of(self.cache)[0], known_tokens - 1)
        sizes = self._sizes(inputs, length, known_tokens, choices.why_real_masks is not None)
        key = (
            self._kind,
            choices,
            sizes._replace(capacity=0),
            tuple(map(shapes_of, parts_of(self.cache))),
            described(inputs),
            tuple((x.shape, x.dtype) for x in renewed_among(inputs).values()),
            readiness.device.type == "cuda" and torch.cuda.current_stream(readiness.device),
        )
        # It is taken out, so that no other thread uses it.
        stepper = readiness.graphs.kept.pop(key, None) if readiness.graphs else None
        if stepper is None or stepper.sizes.capacity < sizes.capacity:
            dtype = self._model.dtype if self._autocast else None
            stepper = Stepper(self._names, sizes, readiness, key, choices, dtype)
        stepper.load(inputs, length)
        self._stepper, self._traced_inputs = stepper, inputs
        if stepper.graph is not None:
            return
        watch = None if is_known and readiness.checked[self._kind] else StepWatcher()
        try:
            stepper.trace(self._model, readiness, inputs, watch)
        finally:
            readiness.snapshot.watch_plans(self._model)
            readiness.guards |= {watch.guard()} if watch else set()
        if stepper.runs_own_layers:
            readiness.slow_to_trace.add(self._kind)
        self._calls_children |= stepper.called is not None
        if self._calls_children:
            self._saved = SavedModel(self._model, readiness.snapshot.tensors())

    def _sizes(
        self, inputs: dict[str, Any], length: int, known_tokens: int, has_real_masks: bool
    ) -> BufferSizes:
        """With graphs they are rounded up, so that other prompts can use the same one."""
        (_, *memory), names = parts_of(self.cache), self._names
        mask, memory_mask = inputs.get(names.mask), inputs.get(names.memory_mask)
        batch = len(inputs[names.tokens])
        room = max(length, _LEAST_ROOM)
        if self._max_length is not None:
            room = min(room, self._max_length - known_tokens)
        slots = memory[0].get_seq_length() if memory else 0
        is_masked = memory_mask is not None and memory_mask.shape == (batch, slots)
        if is_masked and not memory_mask.any(dim=1).all():  # type: ignore[union-attr]
            raise Unsuited("one of its sources is all padding")
        if has_real_masks:
            return BufferSizes(length + room, False, slots, False)
        if mask is not None and getattr(mask, "shape", None) != (batch, length + 1):
            raise Retry(Choices(f"its {names.mask} is not as long as its cache"))
        is_padded = mask is not None and not mask.all()
        readiness, capacity = self._readiness, _power_of_two(length + room, _LEAST_ROOM)
        if readiness.graphs is None or not readiness.may_keep(self.cache, capacity):
            return BufferSizes(length + room, is_padded, slots, is_masked)
        slots = _power_of_two(slots, least=64) if is_masked else slots
        return BufferSizes(capacity, is_padded, slots, is_masked)
