"""Finds out, from runs of a model's dummy, what may cross its own code, if that is a library's.

A light mask, packed tokens and logits that are not computed may do so only where that code just
hands them on, and no hook is looking.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..backends.torch_private import tree_leaves
from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import Unfit
from ..engine.ir.masks import Mask
from ..engine.runtime.signature import BY_VALUE, signature_of
from .dummy_model import DummyCall, DummyModel, LayerCall, Probe, tensors_of
from .inputs import ModelSignature
from .logits import NO_LOSS, way_to_head, why_not_withheld
from .method_copies import Copies, copies_of
from .reads import NEVER_PICKED, READS, REAL

_NEEDS_MORE = "its code needs more than a small made-up input"


@dataclass(frozen=True)
class Stack:
    """The layers that one body runs, one after another."""

    layers: tuple[tuple[str, Any], ...]  # each one's path, and the signature of its call
    obstacle: str | None = None  # why they can never run packed
    reads: str | None = None  # a key of READS, or None if padded positions are seen
    watcher: str | None = None  # a hook that would see what the last layer returns
    first_tokens: bool = False  # whether the last layer may return those alone
    makes_row: bool = False  # the body turns its padding into a mask by itself
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class ModelPlan:
    why_dense: str | None = None  # why the layers get the stock masks
    why_logits: str | None = None  # why its code cannot be given `Logits`
    copies: Copies = field(default_factory=dict)
    head: str = ""  # the path of the projection whose logits were withheld
    returns_cache: bool = False
    is_unwatched: bool = False  # no hook or patch can run between two of its layers
    stacks: dict[str, Stack] = field(default_factory=dict)  # by the path of each body that ran


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _is_cache(x: Any) -> bool:
    return hasattr(x, "get_seq_length")


def _containers_in(outputs: Any) -> list[Any]:
    """Objects of unknown content, such as a table of keys that layers share."""
    plain = (Tensor, int, *BY_VALUE)
    return [x for x in tree_leaves(outputs) if not (isinstance(x, plain) or _is_cache(x))]


def _stock_call(dummy: DummyModel) -> DummyCall:
    """A stub does not know what its layer returns, so it tries each length of tuple."""
    faults = []
    for dummy.results in range(5):
        try:
            return dummy.run(_NEEDS_MORE, light=False)
        except Unfit as unfit:
            faults.append(unfit)
    raise next((x for x in faults if "several values" not in str(x)), faults[0])


def _check_masks(light: DummyCall, stock: DummyCall) -> None:
    ours, theirs = (
        [(*x.args, *x.kwargs.values()) for calls in call.layers.values() for x in calls]
        for call in (light, stock)
    )
    # A layer finds a mask only among its own arguments, and not inside another.
    others = [x for given in ours for x in given if type(x) is not Mask]
    if Mask in map(type, tree_leaves((light.outputs, others))):
        raise Unfit("it returns its mask, or puts it inside another argument", place="")
    made = [x.stock() if type(x) is Mask else x for x in tree_leaves(ours)]
    if not _are_equal(tensors_of(made), tensors_of(theirs)):
        raise Unfit("its code changes its mask", place="")


def _gets_row(call: LayerCall, real: Any) -> bool:
    """Whether a layer is given the padding as one row of zeros and lowest floats."""
    if not isinstance(real, Tensor) or real.dim() != 2:
        return False
    rows = [x for x in tensors_of((call.args, call.kwargs)) if x.shape == real[:, None, None].shape]
    if len(rows) != 1 or not any(x is rows[0] and x.is_floating_point() for x in call.args):
        return False
    row = rows[0][:, 0, 0]
    return torch.equal(row, (real == 0).to(row.dtype) * torch.finfo(row.dtype).min)


def _spoil_all_but(marks: Tensor, x: Tensor) -> Tensor:
    """No norm undoes this change, as one would a scale or a shift."""
    return torch.where(marks[..., None], x, 1 - 2 * x.flip(-1))


def _signature_of(call: LayerCall, makes_row: bool, model: ModelSignature) -> Any:
    def light(x: Any) -> Any:
        is_row = makes_row and isinstance(x, Tensor) and x.dim() == 4 and x.shape[1:3] == (1, 1)
        return Mask(None, x.dtype) if is_row else x

    signature = signature_of(tuple(map(light, call.args)), call.kwargs, [], None)
    return signature and (*signature[:5], model.device, model.autocast)


class _Stacks:
    """Changes what a stack's last layer returns, and sees whether anything else changes with it."""

    def __init__(self, model: Any, call: DummyCall, wide: DummyModel, head: str) -> None:
        # The probes run in float64, so that no effect of a change is lost to rounding.
        self._model, self._call, self._wide = model, call, wide
        self._run = functools.partial(wide.run, _NEEDS_MORE, True, head)
        self._expected = functools.cache(lambda: self._run().observed())

    def _is_unseen(self, body: str, change: Callable[[Tensor], Tensor]) -> bool:
        probe = Probe(body, len(self._call.layers[body]), change)
        try:
            return _are_equal(self._run(probe).observed(), self._expected())
        except Unfit:
            return False

    def stack(self, body: str) -> Stack:
        calls, masks = self._call.layers[body], self._call.masks.get(body, [])
        given, signature = self._wide.arguments.get("attention_mask"), self._wide.signature
        makes_row = bool(calls) and not masks and all(_gets_row(x, given) for x in calls)
        paddings = [x.padding.real for x in masks if x.padding]
        real: Any = given != 0 if makes_row else next(iter(paddings), None)
        stack = Stack(
            layers=tuple((x.path, _signature_of(x, makes_row, signature)) for x in calls),
            obstacle=self._obstacle(body, makes_row),
            watcher=self._call.watchers.get(body),
            makes_row=makes_row,
            windowed=any(x.band.left >= 0 for x in masks),
        )
        if stack.obstacle:
            return stack
        if real is None:  # all that can be skipped is the last layer's work on the later tokens
            stack = replace(stack, obstacle="its layers take no mask of padding")
            return replace(stack, first_tokens=self._reads_first_tokens(body))
        if not self._is_unseen(body, lambda x: x):
            return replace(stack, obstacle="the hidden states between its layers are read")
        reads = next((name for name in READS if self._reads_only(body, name, real)), None)
        first_tokens = reads == "first token" and self._reads_first_tokens(body)
        return replace(stack, reads=reads, first_tokens=first_tokens)

    def _obstacle(self, body: str, makes_row: bool) -> str | None:
        calls, masks = self._call.layers[body], self._call.masks.get(body, [])
        if not ((masks or makes_row) and calls) or calls[0].result.dim() != 3:
            return "its layers take no mask of padding"
        if len({self._model.get_submodule(x.path) for x in calls}) < len(calls):
            return "it runs a layer more than once"
        if not all(b.args and b.args[0] is a.result for a, b in itertools.pairwise(calls)):
            return "the hidden states between its layers are read"
        # A layer learns from its mask that the tokens are packed.
        if other := next((x for x in calls if not (makes_row or x.gets(masks))), None):
            return f"{other.path} takes another kind of mask"
        others = (x for path, own in self._call.layers.items() if path != body for x in own)
        if any(x.gets(masks) for x in others):
            return "another stack shares its mask"
        if any(x.gets(_containers_in(self._call.outputs)) for x in calls):
            return "it returns an object that its layers may write to"
        return next(filter(None, (self._call.dummy.watched.get(x.path) for x in calls)), None)

    def _can_tell(self, body: str, name: str) -> bool:
        """Whether the sample stands for every call. One that a stack has subsampled does not."""
        call = self._call
        if body in call.watchers or (body in call.picked and name in NEVER_PICKED):
            return False
        is_visible = not _containers_in(call.outputs)
        return is_visible and call.layers[body][0].result.shape[1] >= REAL.shape[1]

    def _is_read(self, body: str) -> bool:
        """A head that finds nothing to read in the sample would pass for any kind."""
        return not self._is_unseen(body, functools.partial(_spoil_all_but, torch.tensor(False)))

    def _reads_only(self, body: str, name: str, real: Tensor) -> bool:
        marks = READS[name](self._wide.arguments, self._model.config, real)
        fits = real.shape == self._call.layers[body][0].result.shape[:2]
        if marks is None or not (fits and self._can_tell(body, name)):
            return False
        change = functools.partial(_spoil_all_but, real if name == "real tokens" else marks)
        return self._is_unseen(body, change) and self._is_read(body)

    def _reads_first_tokens(self, body: str) -> bool:
        can_tell = self._can_tell(body, "first token")
        return can_tell and self._is_unseen(body, lambda x: x[:, :1]) and self._is_read(body)


def analyse(model: Any, signature: ModelSignature, watcher: CodeWatcher) -> ModelPlan:
    """Raises `Unfit` if the dummy cannot run even with stock masks and real logits."""
    copies, way = copies_of(model), way_to_head(model) if signature.fuses_loss else {}
    dummy = DummyModel(model, signature, copies, watcher)
    call = stock = _stock_call(dummy)
    why_dense, why_logits, head = None, why_not_withheld(way), ""
    try:
        _check_masks(call := dummy.run("its code computes with its mask", light=True), stock)
    except Unfit as unfit:
        why_dense = unfit.with_place()
    try:
        if not why_logits:
            call, head = dummy.run(NO_LOSS, not why_dense, [*way][-1]), [*way][-1]
    except Unfit as unfit:
        why_logits = unfit.with_place()
    returns_cache = any(map(_is_cache, tree_leaves(stock.outputs, is_leaf=_is_cache)))
    plan = ModelPlan(why_dense, why_logits, copies, head, returns_cache, not dummy.watched)
    if why_dense:
        return plan
    del stock  # whose tensors are large for a model of sound
    wide = DummyModel(model, signature, copies, watcher, wide=True)
    wide.results = dummy.results
    stacks = _Stacks(model, call, wide, head)
    return replace(plan, stacks={body: stacks.stack(body) for body in call.layers})
