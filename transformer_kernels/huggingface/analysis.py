"""Finds out, from runs of a model's dummy, what may cross its own code.

A light mask, packed tokens and logits that are not computed may do so only where that code just
hands them on, and no hook is looking.
"""

import dataclasses
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import Unfit
from ..engine.capture.recorder import leaves_of
from ..engine.ir.masks import Mask
from ..engine.plain import why_not_plain
from ..engine.runtime.signature import signature_of
from ..engine.structure import is_pretrained
from .dummy_model import DummyModel, Probe, Run, Seen, tensors_of
from .inputs import ModelSignature
from .logits import Logits, without_logits
from .reads import HEADS


@dataclass(frozen=True)
class Stack:
    """The layers that one body runs, one after another."""

    layers: tuple[tuple[str, Any], ...]  # each one's path, and the signature of its call
    obstacle: str | None = None  # why they can never run packed
    reads: str | None = None  # a key of HEADS, or None if padded positions are seen
    why_seen: str = "outputs at padded positions would change; skip_padding=True allows that"
    is_watched: bool = False  # a hook would see what the last layer returns
    first_tokens: bool = False  # whether the last layer may return those alone
    makes_row: bool = False  # the body turns its padding into a mask by itself
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class ModelPlan:
    why_dense: str | None = None  # why the layers get the stock masks
    why_logits: str | None = None  # why the loss is not fused
    head: str | None = None  # the path of the projection whose logits are withheld
    returns_cache: bool = False
    is_unwatched: bool = False  # no hook or patch can run between two of its layers
    stacks: dict[str, Stack] = field(default_factory=dict)  # by the body's path

    @classmethod
    def unread(cls, reason: str) -> "ModelPlan":
        return cls(why_dense=reason, why_logits=reason)


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _stock_run(stage: DummyModel) -> Run:
    """A stub does not know what its layer returns, so it tries each length of tuple."""
    faults = []
    for stage.results in range(5):
        try:
            return stage.run(light=False)
        except Unfit as unfit:
            faults.append(unfit)
    raise next((x for x in faults if "several values" not in str(x)), faults[0])


def _why_dense(stage: DummyModel, stock: Run) -> str | None:
    try:
        light = stage.run(light=True)
    except Unfit as unfit:
        return f"the model's own code computes with its mask: {unfit}"
    if Mask in light.watchers:
        return light.watchers[Mask]
    if any(isinstance(x, Mask) for x in leaves_of(light.outputs)):
        return "the model returns its mask"
    given = [
        [(x.args, x.kwargs) for calls in run.seen.values() for x in calls] for run in (light, stock)
    ]
    for ours, theirs in zip(*map(leaves_of, given), strict=False):
        ours = ours.stock() if isinstance(ours, Mask) else ours
        if not _are_equal(tensors_of(ours), tensors_of(theirs)):
            return "the model's own code changes its mask"
    # A layer finds a mask only among its own arguments, and not inside another.
    others = [
        x for args, kwargs in given[0] for x in (*args, *kwargs.values()) if type(x) is not Mask
    ]
    if any(isinstance(x, Mask) for x in leaves_of(others)):
        return "its layers get their masks inside another argument"
    return None


def head_of(model: Any) -> str | None:
    """The path of a language model's output projection, unless an inner model owns it."""
    head = model.get_output_embeddings()
    path = next((path for path, module in model.named_modules() if module is head), None)
    if not path or not isinstance(head, nn.Linear):
        return None
    # An encoder-decoder calls its decoder with no labels, and works out the loss itself.
    return None if is_pretrained(model.get_submodule(path.partition(".")[0])) else path


def _why_logits(model: Any, stage: DummyModel, light: bool) -> str | None:
    head = head_of(model)
    if head is None:
        return "its head is not a plain nn.Linear"
    if reason := why_not_plain(model.get_submodule(head), sharding=False):
        return f"{head} {reason}"
    try:
        run = stage.run(light, head)
    except Unfit as unfit:
        return f"its code does not pass the logits straight to a cross-entropy: {unfit}"
    assert run.withheld is not None
    if not run.withheld.losses:
        return "its code does not pass the logits straight to a cross-entropy"
    if run.hides_outputs() or any(
        type(x) is Logits for x in leaves_of(without_logits(run.outputs))
    ):
        return "it returns its logits inside another object"
    return run.watchers.get(Logits)


def _gets_row(call: Seen, real: Any) -> bool:
    """Whether a layer is given the padding as one row of zeros and lowest floats."""
    if not isinstance(real, Tensor) or real.dim() != 2:
        return False
    rows = [x for x in tensors_of((call.args, call.kwargs)) if x.shape == real[:, None, None].shape]
    if (
        len(rows) != 1
        or not rows[0].is_floating_point()
        or all(rows[0] is not x for x in call.args)
    ):
        return False
    row = rows[0][:, 0, 0]
    return torch.equal(
        row, torch.zeros_like(row).masked_fill(real == 0, torch.finfo(row.dtype).min)
    )


class _Stacks:
    """Changes what a stack's last layer returns, and sees whether anything else changes with it."""

    def __init__(self, model: Any, stage: DummyModel, head: str | None) -> None:
        self._model, self._stage, self._head = model, stage, head
        self._run = stage.run(light=True, head=head)
        # In float64, so that no effect of a change is lost to rounding.
        self._wide = DummyModel(model, stage.signature, wide=True, watcher=None)
        self._wide.results = stage.results
        self._expected = self._wide.run(light=True, head=head).observed()

    def all(self) -> dict[str, Stack]:
        return {body: self._stack(body, calls) for body, calls in self._run.seen.items()}

    def _is_unseen(self, body: str, change: Any) -> bool:
        calls = self._run.seen[body]
        probe = Probe(body, len(calls), calls[0].result.shape, change)
        try:
            return _are_equal(self._wide.run(True, self._head, probe).observed(), self._expected)
        except Unfit:
            return False

    def _stack(self, body: str, calls: list[Seen]) -> Stack:
        masks, given = self._run.masks.get(body, []), self._stage.arguments.get("attention_mask")
        makes_row = not masks and all(_gets_row(call, given) for call in calls)
        stack = Stack(
            layers=tuple(
                (x.path, _signature_of(x, makes_row, self._stage.signature)) for x in calls
            ),
            obstacle=self._obstacle(body, calls, bool(masks or makes_row)),
            makes_row=makes_row,
            windowed=any(x.band.left >= 0 for x in masks),
        )
        if stack.obstacle:
            return stack
        if body in self._run.watchers:
            return dataclasses.replace(stack, why_seen=self._run.watchers[body], is_watched=True)
        rows = [self._stage.arguments["attention_mask"].bool()] if makes_row else []
        real = next(iter(rows + [x.padding.real for x in masks if x.padding]), None)
        reads = self._reads(body, calls[0].result.shape[:2], real)
        first_tokens = reads == "first token" and self._is_unseen(body, lambda x: x[:, :1])
        return dataclasses.replace(stack, reads=reads, first_tokens=first_tokens)

    def _obstacle(self, body: str, calls: list[Seen], has_mask: bool) -> str | None:
        if not has_mask or calls[0].result.dim() != 3:
            return "its layers take no mask of padding"
        for call in calls:
            if call.path in self._stage.watched:
                return f"{call.path} {self._stage.watched[call.path]}"
        if len({call.path for call in calls}) < len(calls):
            return "it runs a layer more than once"
        chained = all(b.args and b.args[0] is a.result for a, b in itertools.pairwise(calls))
        if not (chained and self._is_unseen(body, lambda x: x)):
            return "the hidden states between its layers are read"
        return None

    def _reads(self, body: str, shape: torch.Size, real: Tensor | None) -> str | None:
        """The first kind of head whose positions are the only ones that matter."""
        given = torch.ones(shape, dtype=torch.bool) if real is None else real
        for name, head in HEADS.items():
            if self._run.hides_outputs() or not self._run.choices.of(body) <= head.chosen_by:
                continue
            marks = head.reads(self._wide.arguments, self._model.config, given)
            marks = real if name == "real tokens" else marks
            if marks is not None and self._is_unseen(
                body, functools.partial(_spoil_all_but, marks)
            ):
                return name
        return None


def _spoil_all_but(marks: Tensor, x: Tensor) -> Tensor:
    """No norm undoes this change, as one would a scale or a shift."""
    return torch.where(marks[..., None], x, 1 - 2 * x.flip(-1))


def _signature_of(call: Seen, makes_row: bool, model: ModelSignature) -> Any:
    def light(x: Any) -> Any:
        is_row = makes_row and isinstance(x, Tensor) and x.dim() == 4 and x.shape[1:3] == (1, 1)
        return Mask(None, x.dtype) if is_row else x

    signature = signature_of(tuple(map(light, call.args)), call.kwargs, [], None)
    return signature and (*signature[:5], model.device, model.autocast)


def analyse(model: Any, signature: ModelSignature, watcher: CodeWatcher) -> ModelPlan:
    stage = DummyModel(model, signature, wide=False, watcher=watcher)
    try:
        stock = _stock_run(stage)
    except Unfit as unfit:
        return ModelPlan.unread(f"its own code cannot be read: {unfit}")
    why_dense = _why_dense(stage, stock)
    why_logits = _why_logits(model, stage, not why_dense) if signature.fuses_loss else None
    head = head_of(model) if signature.fuses_loss and not why_logits else None
    returns_cache = any(hasattr(x, "get_seq_length") for x in leaves_of(stock.outputs))
    stacks = {} if why_dense else _Stacks(model, stage, head).all()
    return ModelPlan(why_dense, why_logits, head, returns_cache, not stage.watched, stacks)
