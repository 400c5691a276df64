"""Runs a dummy of a whole model, with stubs for its layers, to see what may cross its own code.

A light mask, packed tokens and logits that are not computed may do so only where that code just
hands them on, and no hook is looking.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...backends.torch_private import WithoutFunctionModes
from ...functional import routing
from ...nn.drop_in import STOCK
from ...nn.engine.masks import Mask
from ...nn.engine.packing import Padding
from ...nn.engine.plain import why_not_plain
from ..blocks import signature_of
from ..current import current
from ..record.dummy import Dummies, Sketch, Unfit, noise, own_class
from ..record.footprint import Follower
from ..record.recorder import leaves_of
from ..structure import is_pretrained, layers_of
from . import inputs
from .copies import copies_for
from .logits import Logits, WithheldLogits
from .reads import READS


class ModelSignature(NamedTuple):
    arguments: tuple[tuple[str, Any], ...]  # each name, and `inputs.kind_of` its value
    device: torch.device
    autocast: torch.dtype | None
    fuses_loss: bool
    grad: bool  # a model that checkpoints keeps no cache while gradients are on


@dataclass(frozen=True)
class Stack:
    """The layers that one body runs, one after another."""

    layers: tuple[tuple[str, Any], ...]  # each one's path, and the signature of its call
    obstacle: str | None = None  # why they can never run packed
    reads: str | None = None  # a key of READS, or None if padded positions are seen
    why_seen: str = "outputs at padded positions would change; skip_padding=True allows that"
    is_watched: bool = False  # a hook would see what the last layer returns
    first_tokens: bool = False  # whether the last layer may return those alone
    makes_row: bool = False  # the body turns its padding into a mask by itself
    windowed: bool = False


@dataclass(frozen=True, eq=False)
class Script:
    why_dense: str | None = None  # why the layers get the stock masks
    why_logits: str | None = None  # why the loss is not fused
    head: str | None = None  # the path of the projection whose logits are withheld
    returns_cache: bool = False
    stacks: dict[str, Stack] = field(default_factory=dict)  # by the body's path


class _Stub(nn.Module):
    def __init__(self, layer: nn.Module, call: Any) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with WithoutFunctionModes():
            return self._call(args, kwargs)


class _Seen(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


def _tensors(x: Any) -> list[Tensor]:
    return [y for y in leaves_of(x) if isinstance(y, Tensor)]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


class _Run(Sketch):
    """One call of the dummy. It also plays the part of the running call, for the masks' makers."""

    def __init__(self, stage: "_Stage", light: bool, head: str | None, probe: Any = None) -> None:
        super().__init__(stage.wide, stage.signature.device.type == "cuda")
        self.stage, self.has_light_masks, self._probe = stage, light, probe
        self.seen: dict[str, list[_Seen]] = {}  # by body
        self.masks: dict[str, list[Mask]] = {}
        self.bodies, self.watchers = [""], {}  # type: ignore[var-annotated]
        self.withheld = (
            None if head is None else WithheldLogits(stage.dummy.get_submodule(head).weight)
        )

    def padding_of(self, given: Any, real: Tensor) -> Padding:
        return Padding(real)

    def on_own_mask(self, mask: Mask, queries: int, keys: int) -> None:
        self.masks.setdefault(self.bodies[-1], []).append(mask)

    def compute(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "rand" and not kwargs and args == ([],):
            return torch.zeros(())  # LayerDrop then drops every layer that it ever might
        results = [x.result for calls in self.seen.values() for x in calls]
        unpacks = name in ("__iter__", "unbind") or (name == "__getitem__" and type(args[1]) is int)
        if unpacks and any(args[0] is x for x in results):
            raise Unfit("its layers return several values")
        if name in ("conv1d", "conv2d"):  # one channel gives the shape
            out = function(args[0][:, :1], args[1][:1, :1].to(args[0].dtype), None, *args[3:6])
            return out.expand(-1, len(args[1]), *out.shape[2:])
        return super().compute(function, name, args, kwargs)

    def on_layer(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        body = self.bodies[-1]
        calls = self.seen.setdefault(body, [])
        x = calls[0].result if calls else _tensors((args, kwargs))[0]
        result = noise(x.shape, x.dtype, torch.Generator().manual_seed(len(calls)))
        if self._probe is not None and self._probe.body == body:
            is_last = len(calls) + 1 == self._probe.count
            result = noise(self._probe.shape, x.dtype, torch.Generator().manual_seed(len(calls)))
            result = self._probe.change(result) if is_last else result[:1, :2] * torch.nan
        calls.append(_Seen(path, args, kwargs, result))
        self.on_exit(path, (args, kwargs), None)
        return (result, *[None] * (self.stage.results - 1)) if self.stage.results else result

    def on_exit(self, path: str, given: Any, result: Any) -> None:
        """Notes what a hook on this module would have seen."""
        values, reason = list(leaves_of((given, result))), self.stage.watched.get(path)
        # FSDP's hooks look for tensors among the results, and so would miss the logits.
        if path in self.stage.hooked and any(isinstance(x, Logits) for x in values):
            self.watchers.setdefault(Logits, f"{path} {reason or 'has hooks'}")
        if reason is None:
            return
        if any(isinstance(x, Mask) for x in values):
            self.watchers.setdefault(Mask, f"{path} {reason}")
        for seen in (*self.seen, *[Logits] * bool(self.seen and "forward" in reason)):
            self.watchers.setdefault(seen, f"{path} {reason}")

    def observed(self) -> list[Tensor]:
        """All that the caller and the layers get, less what each layer hands the next."""
        given = [
            (x.args[index > 0 :], x.kwargs)
            for calls in self.seen.values()
            for index, x in enumerate(calls)
        ]
        return _tensors((self.outputs, given))

    def through_model(self) -> "_Run":
        current.call, self.stage.run = self, self
        arguments = dict(self.stage.arguments)
        if self.withheld is None:
            self.outputs = self.stage.dummy.forward(**arguments)
        else:
            with self.withheld:
                self.outputs = self.stage.dummy.forward(**arguments)
        return self


class _Probe(NamedTuple):
    """Packed tokens show as NaN wherever they leak. `change` edits the last layer's result."""

    body: str
    count: int
    shape: torch.Size
    change: Any


class _Stage:
    """A dummy of the model, and its arguments."""

    def __init__(
        self, model: Any, signature: ModelSignature, wide: bool, follower: Follower | None
    ) -> None:
        self.signature, self.wide, self._follower = signature, wide, follower
        self.results = 0  # in the tuple that a layer returns, or 0 for a bare tensor
        self.run: Any = None
        layers = layers_of(model)
        stub = lambda path, m: (
            _Stub(m, lambda *call: self.run.on_layer(path, *call)) if path in layers else None
        )  # noqa: E731
        dummies, configs = Dummies(stub, wide), {}
        self.dummy: Any = dummies.of(model)
        self.watched: dict[str, str] = {}
        self.hooked: set[str] = set()  # FSDP's hooks count here
        for path, dummy in dummies.modules.items():
            real = model.get_submodule(path)
            reason = why_not_plain(real, weights=False, sharding=False)
            if path in layers and STOCK.keys().isdisjoint(type(real).__mro__):
                reason = reason or "was added after accelerate was called"
            if path and reason:
                self.watched[path] = reason
            if path in layers:
                continue
            if isinstance(config := vars(dummy).get("config"), PreTrainedConfig):
                vars(dummy)["config"] = configs.setdefault(id(config), copy.copy(config))
            if path and why_not_plain(real, weights=False):
                self.hooked.add(path)
                dummy.register_forward_hook(
                    lambda _, a, k, out, p=path: self.run.on_exit(p, (a, k), out), with_kwargs=True
                )
            if is_pretrained(real):
                self._prepare_body(path, dummy)
        kinds = dict(signature.arguments)
        self.arguments = {
            name: inputs.sample(name, kind, model.config, kinds, wide)
            for name, kind in kinds.items()
        }

    def _prepare_body(self, path: str, dummy: nn.Module) -> None:
        for name, method in copies_for(own_class(dummy)).items():
            method.refresh()
            vars(dummy)[name] = MethodType(method.function, dummy)
        dummy.register_forward_pre_hook(lambda *_: self.run.bodies.append(path))
        dummy.register_forward_hook(lambda *_: self.run.bodies.__delitem__(-1))

    def play(self, light: bool, head: str | None = None, probe: _Probe | None = None) -> _Run:
        run, narrow = _Run(self, light, head, probe), None if self.wide else self.signature.autocast
        autocast = torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False)
        try:
            with autocast, torch.set_grad_enabled(self.signature.grad), routing.on_torch(), run:
                return (
                    run.through_model()
                    if self._follower is None
                    else self._follower.follow(run.through_model)
                )
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"{type(error).__name__}: {error}".splitlines()[0]) from None


def _stock_run(stage: _Stage) -> _Run:
    """A stub does not know what its layer returns, so it tries each length of tuple."""
    faults = []
    for stage.results in range(5):
        try:
            return stage.play(light=False)
        except Unfit as unfit:
            faults.append(unfit)
    raise next((x for x in faults if "several values" not in str(x)), faults[0])


def _why_dense(stage: _Stage, stock: _Run) -> str | None:
    try:
        light = stage.play(light=True)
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
        if not _are_equal(_tensors(ours), _tensors(theirs)):
            return "the model's own code changes its mask"
    # The layer finds a mask only among its own arguments, and not inside another.
    inside = [
        y
        for args, kwargs in given[0]
        for x in (*args, *kwargs.values())
        if not isinstance(x, Mask)
        for y in leaves_of(x)
    ]
    return (
        "its layers get their masks inside another argument"
        if any(isinstance(x, Mask) for x in inside)
        else None
    )


def head_of(model: Any) -> str | None:
    """The path of a language model's output projection, unless an inner model owns it."""
    head = model.get_output_embeddings()
    path = next((path for path, module in model.named_modules() if module is head), None)
    if not path or not isinstance(head, nn.Linear):
        return None
    # An encoder-decoder calls its decoder with no labels, and works out the loss itself.
    return None if is_pretrained(model.get_submodule(path.partition(".")[0])) else path


def _why_logits(model: Any, stage: _Stage, light: bool) -> str | None:
    head = head_of(model)
    if head is None or why_not_plain(model.get_submodule(head), sharding=False):
        return (
            f"{head or 'its head'} is not a plain nn.Linear"
            if head not in stage.watched
            else f"{head} {stage.watched[head]}"
        )
    try:
        run = stage.play(light, head)
    except Unfit as unfit:
        return f"its code does not pass the logits straight to a cross-entropy: {unfit}"
    assert run.withheld is not None
    if not run.withheld.losses:
        return "its code does not pass the logits straight to a cross-entropy"
    return run.watchers.get(Logits)


def _row_of(calls: list[_Seen], real: Any) -> bool:
    """Whether each layer is given the padding as a row of zeros and lowest floats, and no other."""
    if not isinstance(real, Tensor) or real.dim() != 2:
        return False
    rows = [
        [x for x in _tensors((call.args, call.kwargs)) if x.shape == real[:, None, None].shape]
        for call in calls
    ]
    return all(
        len(row) == 1
        and any(row[0] is x for x in call.args)
        and row[0].is_floating_point()
        and torch.equal(
            row[0][:, 0, 0],
            ~real.bool() * torch.tensor(torch.finfo(row[0].dtype).min, dtype=row[0].dtype),
        )
        for row, call in zip(rows, calls, strict=True)
    )


def _stacks(model: Any, stage: _Stage, head: str | None) -> Iterator[tuple[str, Stack]]:
    run = stage.play(light=True, head=head)
    # In float64, so that no effect of a change is lost to rounding.
    wide = _Stage(model, stage.signature, wide=True, follower=None)
    wide.results = stage.results
    expected = wide.play(True, head).observed()
    for body, calls in run.seen.items():
        masks = run.masks.get(body, [])
        makes_row = not masks and _row_of(calls, stage.arguments.get("attention_mask"))
        real = (
            stage.arguments["attention_mask"].bool()
            if makes_row
            else next((x.padding.real for x in masks if x.padding), None)
        )
        layers = tuple((x.path, _signature_of(x, makes_row, stage.signature)) for x in calls)
        stack = functools.partial(
            Stack, layers, makes_row=makes_row, windowed=any(x.band.left >= 0 for x in masks)
        )
        shape = calls[0].result.shape

        def is_unseen(
            change: Any, body: str = body, count: int = len(calls), shape: Any = shape
        ) -> bool:
            try:
                return _are_equal(
                    wide.play(True, head, _Probe(body, count, shape, change)).observed(), expected
                )
            except Unfit:
                return False

        chained = all(
            b.args and b.args[0] is a.result for a, b in zip(calls, calls[1:], strict=False)
        )
        watched = next(
            (f"{x.path} {stage.watched[x.path]}" for x in calls if x.path in stage.watched), None
        )
        if not (masks or makes_row) or len(shape) != 3:
            yield body, stack("its layers take no mask of padding")
        elif watched or len({x.path for x in calls}) < len(calls):
            yield body, stack(watched or "it runs a layer more than once")
        elif not (chained and is_unseen(lambda x: x)) or _collects(model, body, stage.arguments):
            yield body, stack("the hidden states between its layers are read")
        elif body in run.watchers:
            yield body, stack(why_seen=run.watchers[body], is_watched=True)
        else:
            given = torch.ones(shape[:2], dtype=torch.bool) if real is None else real
            marks = {
                name: reads(wide.arguments, model.config, given) for name, reads in READS.items()
            }
            marks["real tokens"] = real
            fits = (
                name
                for name, x in marks.items()
                if x is not None
                and is_unseen(lambda y, x=x: torch.where(x[..., None], y, 1 - 2 * y.flip(-1)))
            )
            reads = next(fits, None)
            yield (
                body,
                stack(
                    reads=reads,
                    first_tokens=reads == "first token" and is_unseen(lambda x: x[:, :1]),
                ),
            )


def _collects(model: Any, body: str, arguments: dict[str, Any]) -> bool:
    """transformers collects with hooks, which a stub does not run."""
    configs = (model.config, model.get_submodule(body).config)
    names = ("output_hidden_states", "output_attentions")
    return any(
        arguments.get(name) or getattr(config, name, None) for name in names for config in configs
    )


def _signature_of(call: _Seen, makes_row: bool, model: ModelSignature) -> Any:
    def light(x: Any) -> Any:
        is_row = makes_row and isinstance(x, Tensor) and x.dim() == 4 and x.shape[1:3] == (1, 1)
        return Mask(None, x.dtype) if is_row else x

    signature = signature_of(tuple(map(light, call.args)), call.kwargs, [], None)
    return signature and (*signature[:5], model.device, model.autocast)


def rehearse(model: Any, signature: ModelSignature, follower: Follower) -> Script:
    stage = _Stage(model, signature, wide=False, follower=follower)
    try:
        stock = _stock_run(stage)
    except Unfit as unfit:
        return Script(*[f"its own code cannot be read: {unfit}"] * 2)
    why_dense = _why_dense(stage, stock)
    why_logits = _why_logits(model, stage, not why_dense) if signature.fuses_loss else None
    head = head_of(model) if signature.fuses_loss and not why_logits else None
    returns_cache = any(hasattr(x, "get_seq_length") for x in leaves_of(stock.outputs))
    stacks = {} if why_dense else dict(_stacks(model, stage, head))
    return Script(why_dense, why_logits, head, returns_cache, stacks)
