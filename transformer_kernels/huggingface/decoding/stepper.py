"""A model's traced step and the buffers that it runs on, for one size of batch and of cache."""

import functools
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import capture, torch_private
from ...engine.passes.decoding import Unsuited
from ...engine.runtime import tapes
from ...engine.runtime.child_log import ChildLog
from ...engine.runtime.program import Program
from .cache import Buffers, parts_of, with_parts
from .readiness import Readiness
from .tracing import trace_step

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


def _stretched(tokens: tuple[int, int], slots: int, x: Tensor) -> Tensor:
    """Layers read only the length of an encoder's results, which has to be that of their cache."""
    return x[:, :1].expand(-1, slots, -1) if x.dim() == 3 and x.shape[:2] == tokens else x


class Stepper:
    """It never holds the model. With a graph, it serves call after call."""

    def __init__(self, names: Names, sizes: BufferSizes, readiness: Readiness, key: Any) -> None:
        self.names, self.sizes, self.key = names, sizes, key
        self._device, self._graphs = readiness.device, readiness.graphs
        self.stage = TRACE  # of its next step
        self.length = 0  # of the tokens in the cache
        self._position = torch.zeros((), dtype=torch.long, device=self._device)
        self._own = Buffers(sizes.capacity, self._position, sizes.is_padded)
        self._memory = Buffers(sizes.memory, None, sizes.memory_is_masked)
        self.called: str | None = None  # the first child that its layers call, and why
        self.drops_rows = False  # whether finished sequences can be left out
        self.graph: Any = None
        self.recorder: Any = None  # of its graph, which has a pool of memory to itself
        self.why_no_graph: str | None = None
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
    def nbytes(self) -> int:
        """Of what it holds outside its graph's pool."""
        buffers = [x for part in (self._own, self._memory) for x in part.by_sequence(0)]
        storages = [x.untyped_storage() for x in (*buffers, *self._constants)]
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())

    def load(self, inputs: dict[str, Any]) -> None:
        """Takes over the cache, the masks and the positions from the arguments of a step."""
        names, (own, *memory) = self.names, parts_of(inputs[self.names.cache])
        self.length = own.get_seq_length()
        self._position.fill_(self.length)
        self._own.load(own, self.length, inputs.get(names.mask))
        for part in memory:
            real = inputs.get(names.memory_mask) if self.sizes.memory_is_masked else None
            self._memory.load(part, part.get_seq_length(), real, borrows=self._graphs is None)
        for name, x in renewed_among(inputs).items():
            self._inputs.setdefault(name, torch.empty_like(x, device=self._device)).copy_(x)
        self._going = list(range(len(self._inputs[names.tokens])))
        positions = [int(x.max()) for k, x in self._inputs.items() if k.endswith("position_ids")]
        self.position_offset = max([self.length, *positions]) - self.length

    def store(self, cache: Any, copies: bool) -> None:
        """A sequence that has finished gets the keys of another, since nothing will read them."""
        own, *memory = parts_of(cache)
        self._own.store(own, self.length, self._rows, copies)
        for part in memory if self._rows is not None or self._graphs is not None else ():
            self._memory.store(part, part.get_seq_length(), self._rows, copies)

    def trace(self, model: Any, layers: Container[int], inputs: dict[str, Any]) -> None:
        names, cache = self.names, inputs[self.names.cache]
        parts = [*map(Buffers.stand_in, (self._own, self._memory), parts_of(cache))]
        given = inputs | self._inputs | {names.cache: with_parts(cache, parts)}
        batch = len(self._going)
        # With no mask at all, some models look for padding among the tokens.
        if inputs.get(names.mask) is not None or names.mask == "attention_mask":
            given[names.mask] = self._own.probe(batch, self.length + 1, self._device)
        if self.sizes.memory_is_masked:
            length, slots = inputs[names.memory_mask].shape[1], self.sizes.memory
            stretched = functools.partial(_stretched, (batch, length), slots)
            given = torch_private.tree_map_only(Tensor, stretched, given)
            given[names.memory_mask] = self._memory.probe(batch, slots, self._device)
        self._own.open_slot(self.length)
        trace, logits = trace_step(model, layers, given, [*self._inputs.values()])
        if logits.shape[:-1] != (batch, 1):
            raise Unsuited("it returns more than one row of logits for each sequence")
        self._traced, self.called = (*trace.calls_for(logits), logits), trace.called
        # On a GPU a few more rows cost next to nothing, and leaving them out would take a sync.
        # A tape cuts a kernel's rows along the first axis, which must then be the batch.
        self.drops_rows = self._has_tapes and not self.called and trace.kernel_rows == {(batch, 1)}
        if self.called:  # the trace has left the child out, so its logits mean nothing
            self.stage, self.why_no_graph = RECORD, self.called

    @property
    def _has_tapes(self) -> bool:
        return self._position.is_cpu and (self._graphs is None or self.called is not None)

    def forget_weights(self, storages: set[int]) -> None:
        """A graph needs only their addresses, and must not keep weights that have been replaced."""
        if self._program is not None:
            read = [x for traced in self._traced[0] for x in traced.call.inputs]
            tensors = [x.value for x in read if isinstance(getattr(x, "value", None), Tensor)]
            self._constants = [x for x in tensors if x.untyped_storage().data_ptr() not in storages]
            self._traced = self._program = None

    def run(self, given: dict[str, Tensor], log: ChildLog | None) -> Tensor:
        """The logits, which the next step overwrites. Until `advance`, the step leaves no mark."""
        for name, x in given.items():
            moved = self._picks is not None and len(x) == len(self._picks)
            self._inputs[name].copy_(x[self._picks] if moved else x)
        self._own.open_slot(self.length)
        if self.graph is not None:
            graph, logits = self.graph
            graph.replay()
            return logits
        step = self._execute if self.stage == REPLAY else self._early_step
        if log is not None and self.called:  # a child must meet the dispatcher as it was
            return log.around(step)
        with torch_private.BelowAutograd():
            logits = step()
        return logits if self._rows is None else logits.index_select(0, self._rows)

    def written_to(self, layers: Iterable[int]) -> list[Tensor]:
        """The keys and values that the step has made."""
        rings = [x for index in layers for x in self._own.layers[index]]
        return [x.narrow(2, self.length % x.shape[2], 1) for x in rings]

    def advance(self) -> None:
        self.length += 1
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
        if self._graphs is None or self.called:
            return self._execute()
        logits, graph = self._graphs.attempt(self.key, self._capture, self._execute, lambda x: [x])
        self.graph, self.why_no_graph = (None, graph) if isinstance(graph, str) else (graph, None)
        return logits

    def _capture(self) -> tuple[Any, list[Tensor]]:
        """Each graph has its own pool of memory, so that threads can generate side by side."""
        self.recorder = capture.GraphRecorder(self._device)
        graph, logits = self.recorder.capture(self._execute)
        graph.replay()  # the normal run writes its keys to the same slots again
        return (graph, logits), [logits]

    def keep(self, going: list[bool]) -> None:
        """Moves the sequences that are still going to the first rows, which are all that runs."""
        if all(going[x] for x in self._going) or any(x.dim() != 2 for x in self._inputs.values()):
            return
        order, count = self._going, sum(going[x] for x in self._going)
        holes = [row for row in range(count) if not going[order[row]]]
        moved = [row for row in range(count, len(order)) if going[order[row]]]
        tensors = [
            *self._own.by_sequence(self.length),
            *self._memory.by_sequence(self.sizes.memory),
            *(x for x in self._inputs.values() if len(x) == len(going)),
        ]
        for hole, row in zip(holes, moved, strict=True):
            order[hole] = order[row]
            for x in tensors:
                x[hole] = x[row]
        del order[count:]
        self._picks = torch.tensor(order + order[:1] * (len(going) - count), device="cpu")
        self._rows = torch.zeros_like(self._picks)
        self._rows[self._picks[:count]] = torch.arange(count, device="cpu")
