"""A model's traced step and the buffers that it runs on, for one size of batch and of cache."""

import contextlib
import functools
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import capture, torch_private
from ...engine.capture.dummy import current_place
from ...engine.passes.decoding import Unsuited
from ...engine.runtime import tapes
from ...engine.runtime.child_log import ChildLog
from ...engine.runtime.program import Program
from ...engine.runtime.trace import Trace
from .cache import Buffers, parts_of, with_parts
from .called import StepWatcher
from .readiness import Readiness
from .states import SavedStates, replace_states, states_of, tables_of
from .traced_cache import TracedCache
from .tracing import Choices, TracedCall

# A stepper's first step is traced. Its second is recorded, on a tape or in a graph.
TRACE, RECORD, REPLAY = range(3)


class Names(NamedTuple):
    """Of a step's arguments."""

    cache: str
    tokens: str
    mask: str
    memory_mask: str

    @classmethod
    def of(cls, model: Any, cache: str) -> "Names":
        if model.config.is_encoder_decoder:
            return cls(cache, "decoder_input_ids", "decoder_attention_mask", "attention_mask")
        return cls(cache, "input_ids", "attention_mask", "encoder_attention_mask")


class BufferSizes(NamedTuple):
    capacity: int
    is_padded: bool
    memory: int  # the slots for cross-attention
    memory_is_masked: bool


def renewed_among(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments that have one number for each new token."""
    kinds = ("input_ids", "position_ids", "token_type_ids")
    return {k: x for k, x in inputs.items() if k.endswith(kinds) and isinstance(x, Tensor)}


def _rows_of(x: Tensor) -> int:
    """Of a renewed argument. Positions in several dimensions have those first."""
    return x.shape[-2] if x.dim() > 1 else 0


def _stretched(tokens: tuple[int, int], slots: int, x: Tensor) -> Tensor:
    """Layers read only the length of an encoder's results, which has to be that of their cache."""
    return x[:, :1].expand(-1, slots, -1) if x.dim() == 3 and x.shape[:2] == tokens else x


class Stepper:
    """It never holds the model. With a graph, it serves call after call."""

    def __init__(
        self,
        names: Names,
        sizes: BufferSizes,
        readiness: Readiness,
        key: Any,
        choices: Choices,
        dtype: torch.dtype | None,
    ) -> None:
        """`dtype` is that of the model's weights, if the model's own step runs under autocast."""
        self._leaves_autocast = dtype is not None
        self.names, self.sizes, self.key, self._choices = names, sizes, key, choices
        self.has_real_masks = choices.why_real_masks is not None
        self._device = readiness.device
        self._graphs = None if self.has_real_masks else readiness.graphs
        self.stage = TRACE  # of its next step
        self.length = 0  # of the tokens in the cache
        self._position = torch.zeros((), dtype=torch.long, device=self._device)
        self._own = Buffers(sizes.capacity, self._position, dtype)
        self._memory = Buffers(sizes.memory, None, dtype, borrows=self._graphs is None)
        self._states: list[Tensor] = []  # the cache's recurrent ones, which a step writes to
        self._unringed: list[Any] = []  # the layers of the cache that hold more than a ring does
        self._before: SavedStates | None = None  # those, from before a step that may not count
        self._sources: dict[str, Tensor] = {}  # with real masks: the step's other tensors
        self.called: str | None = None  # the first child of a user's that its layers call, and why
        self.makes_choices = self.runs_own_layers = False
        self._may_stop = False  # whether a step may be given up half way
        self.drops_rows = False  # whether finished sequences can be left out
        self.graph: Any = None
        self.recorder: Any = None  # of its graph, which has a pool of memory to itself
        self.why_no_graph = choices.why_real_masks
        self._constants: list[Tensor] = []  # that the graph reads, and the model does not hold
        self.position_offset = 0  # by which the highest of `position_ids` is ahead of the length
        self._inputs: dict[str, Tensor] = {}
        self._traced: Any = None
        self._program: Program | None = None
        # Once sequences have finished: the one in each row that is still going, and each one's row.
        self._going: list[int] = []
        self._picks: Tensor | None = None
        self._rows: Tensor | None = None

    @property
    def rings(self) -> Container[int]:
        return self._own.layers.keys()

    @property
    def nbytes(self) -> int:
        """Of what it holds outside its graph's pool."""
        buffers = [*self._own.by_sequence(), *self._memory.by_sequence(), *self._states]
        storages = [x.untyped_storage() for x in (*buffers, *self._constants)]
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())

    def _in_own_dtype(self) -> Any:
        """A step's time goes to reading the weights, and narrowing them first would add to that."""
        if not self._leaves_autocast:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, enabled=False)

    def _real_tokens(self, inputs: dict[str, Any]) -> list[Tensor | None]:
        """For each part of the cache, 0 at the padding."""
        own = inputs[self.names.mask] if self.sizes.is_padded else None
        return [own, inputs[self.names.memory_mask] if self.sizes.memory_is_masked else None]

    def load(self, inputs: dict[str, Any], length: int) -> None:
        """Takes over the cache, the masks and the positions from the arguments of a step."""
        own, *memory = parts_of(inputs[self.names.cache])
        real, real_in_memory = self._real_tokens(inputs)
        self.length = length
        self._position.fill_(length)
        self._own.load(own, length, real)
        for part in memory:
            self._memory.load(part, part.get_seq_length(), real_in_memory)
        if self._states:  # its graph holds their addresses
            torch_private.copy_each(self._states, states_of(own.layers))
            replace_states(own.layers, self._states)
        self._states = states_of(own.layers)
        self._find_unringed(own)
        for name, x in renewed_among(inputs).items():
            self._inputs.setdefault(name, torch.empty_like(x, device=self._device)).copy_(x)
        self._going = list(range(len(self._inputs[self.names.tokens])))
        positions = [int(x.max()) for k, x in self._inputs.items() if k.endswith("position_ids")]
        self.position_offset = max([length, *positions]) - length

    def _find_unringed(self, part: Any) -> None:
        is_called = lambda at: self.has_real_masks and at not in self.rings  # noqa: E731
        self._unringed = [x for at, x in enumerate(part.layers) if is_called(at) or states_of([x])]

    def saved(self) -> SavedStates:
        """All of the cache that a step changes for good."""
        return SavedStates(tables_of(self._unringed))

    def mark(self) -> None:
        """Lets `undo` take the next step back."""
        if self._unringed and self._before is None:
            self._before = self.saved()

    def undo(self) -> None:
        if self._before is not None:
            self._before.restore()

    def store(self, cache: Any, copies: bool) -> None:
        """A sequence that has finished gets the keys of another, since nothing will read them."""
        own, *memory = parts_of(cache)
        self.undo()
        self._before = None
        self._own.store(own, self._rows, copies)
        for part in memory if self._rows is not None or self._graphs is not None else ():
            self._memory.store(part, self._rows, copies)
        if copies and self.graph is not None:
            replace_states(own.layers, [x.clone() for x in self._states])

    def _given_to_trace(
        self, trace: Trace, inputs: dict[str, Any], caches: list[TracedCache]
    ) -> dict[str, Any]:
        names, batch = self.names, len(self._going)
        stand_in = with_parts(inputs[names.cache], [x.stand_in for x in caches])
        given = inputs | self._inputs | {names.cache: stand_in}
        if self.has_real_masks:
            mask = inputs.get(names.mask)
            trace.lengths |= {self.length + 1, *(() if mask is None else mask.shape[-1:])}
            for name, x in inputs.items():
                if isinstance(x, Tensor) and name not in self._inputs:
                    given[name] = self._sources[name] = x.detach()  # one object for each name
                    trace.add(functools.partial(self._sources.get, name), (), given[name], "other")
                    trace.may_vary(given[name])
            return given
        # With no mask at all, some models look for padding among the tokens.
        if inputs.get(names.mask) is not None or names.mask == "attention_mask":
            given[names.mask] = caches[0].probe(batch, self.length + 1, self._device)
        if self.sizes.memory_is_masked:
            length, slots = inputs[names.memory_mask].shape[1], self.sizes.memory
            stretched = functools.partial(_stretched, (batch, length), slots)
            given = torch_private.tree_map_only(Tensor, stretched, given)
            given[names.memory_mask] = caches[1].probe(batch, slots, self._device)
        for name in given.keys() - self._inputs.keys():
            for x in torch_private.tree_leaves(given[name]):
                if isinstance(x, Tensor):
                    trace.mark_stale(x, name)
        return given

    def trace(
        self, model: Any, readiness: Readiness, inputs: dict[str, Any], watch: StepWatcher | None
    ) -> None:
        """It runs the step. `watch` is given for a kind of call that has never been checked."""
        parts, batch = parts_of(inputs[self.names.cache]), len(self._going)
        ids = readiness.layers, readiness.library
        trace = Trace(*ids, self._states, self.has_real_masks, current_place)
        buffers = zip((self._own, self._memory), parts, self._real_tokens(inputs), strict=False)
        caches = [TracedCache(trace, *x) for x in buffers]
        self.mark()
        call = TracedCall(model, trace, caches, self._choices, watch)
        with self._in_own_dtype():
            logits = call.logits_for(self._given_to_trace(trace, inputs, caches))
        if logits.shape[:-1] != (batch, 1):
            raise Unsuited("it returns more than one row of logits for each sequence")
        self._find_unringed(parts[0])
        self._traced, self.called = (*trace.calls_for(logits), logits), trace.called
        self.makes_choices, self.runs_own_layers = trace.makes_choices, trace.runs_own_layers
        self._may_stop = self.has_real_masks or bool(trace.called or trace.guarded)
        self.why_no_graph = self.called or self.why_no_graph or trace.guarded
        # On a GPU a few more rows cost next to nothing, and leaving them out would take a sync.
        # A tape cuts a kernel's rows along the first axis, which must then be the batch.
        is_by_row = trace.kernel_rows == {(batch, 1)} and not (
            trace.runs_own_layers or self._unringed
        )
        self.drops_rows = self._has_tapes and is_by_row and not (self.has_real_masks or self.called)
        # A trace that has left a child out means nothing, and the check needs the earlier states.
        if self.called or (watch is not None and self._unringed):
            self.undo()
            self.stage = RECORD

    @property
    def _has_tapes(self) -> bool:
        return self._position.is_cpu and (self._graphs is None or self.why_no_graph is not None)

    def forget_weights(self, storages: set[int]) -> None:
        """A graph needs only their addresses, and must not keep weights that have been replaced."""
        if self._program is not None:
            read = [x for traced in self._traced[0] for x in traced.call.inputs]
            tensors = [x.value for x in read if isinstance(getattr(x, "value", None), Tensor)]
            self._constants = [x for x in tensors if x.untyped_storage().data_ptr() not in storages]
            self._traced = self._program = None
        self._unringed, self._before = [], None

    def run(self, given: dict[str, Tensor], log: ChildLog | None) -> Tensor:
        """The logits, which the next step overwrites. The step counts once `advance` is called."""
        for name, x in given.items():
            if name not in self._inputs:
                self._sources[name] = x
                continue
            if self._picks is not None and _rows_of(x) == len(self._picks):
                x = x.index_select(-2, self._picks)
            self._inputs[name].copy_(x)
        self._own.open_slot()
        if self._may_stop and self.stage != TRACE:
            self.mark()
        if self.graph is not None:
            graph, logits = self.graph
            graph.replay()
            return logits
        step = self._execute if self.stage == REPLAY else self._early_step
        if log is not None and self.called:  # a child must meet the dispatcher as it was
            return log.around(step)
        if self._leaves_autocast:
            step = self._in_own_dtype()(step)
        with torch_private.BelowAutograd():
            logits = step()
        return logits if self._rows is None else logits.index_select(0, self._rows)

    def written_to(self, layers: Iterable[int]) -> list[Tensor]:
        """The keys and values that the step has made."""
        rings = [x for index in layers for x in self._own.layers[index]]
        return [x.narrow(2, self.length % x.shape[2], 1) for x in rings]

    def advance(self) -> None:
        self.length = self._own.length = self.length + 1
        self._before = None
        self._position.add_(1)
        for name, x in self._inputs.items():
            if name.endswith("position_ids"):
                x.add_(1)

    def _execute(self) -> Tensor:
        assert self._program is not None
        return self._program(len(self._going))

    def _early_step(self) -> Tensor:
        calls, result, logits = self._traced
        self.stage += 1
        if self.stage == RECORD:
            return logits
        if self._has_tapes:
            self._program, logits = tapes.record(calls, result, len(logits))
            return logits
        self._program = tapes.in_replays(calls, result, self._device)
        if self._graphs is None or self.why_no_graph:
            return self._execute()
        self.mark()
        logits, graph = self._graphs.attempt(self.key, self._capture, self._again, lambda x: [x])
        self.graph, self.why_no_graph = (None, graph) if isinstance(graph, str) else (graph, None)
        return logits

    def _again(self) -> Tensor:
        self.undo()
        return self._execute()

    def _capture(self) -> tuple[Any, list[Tensor]]:
        """Each graph has its own pool of memory, so that threads can generate side by side."""
        self.recorder = capture.GraphRecorder(self._device)
        graph, logits = self.recorder.capture(self._execute)
        graph.replay()  # the normal run writes its keys to the same slots again
        return (graph, logits), [logits]

    def keep(self, going: list[bool]) -> None:
        """Moves the sequences that are still going to the first rows, which are all that runs."""
        if all(going[x] for x in self._going):
            return
        order, count = self._going, sum(going[x] for x in self._going)
        holes = [row for row in range(count) if not going[order[row]]]
        moved = [row for row in range(count, len(order)) if going[order[row]]]
        tensors = [
            *self._own.by_sequence(),
            *self._memory.by_sequence(),
            *(x.movedim(-2, 0) for x in self._inputs.values() if _rows_of(x) == len(going)),
        ]
        for hole, row in zip(holes, moved, strict=True):
            order[hole] = order[row]
            for x in tensors:
                x[hole] = x[row]
        del order[count:]
        self._picks = torch.tensor(order + order[:1] * (len(going) - count), device="cpu")
        self._rows = torch.zeros_like(self._picks)
        self._rows[self._picks[:count]] = torch.arange(count, device="cpu")
