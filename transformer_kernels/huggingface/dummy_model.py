"""Runs a dummy of a whole model, with stubs for its layers, and notes what its own code does."""

import contextlib
import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..backends.torch_private import WithoutFunctionModes, tree_leaves
from ..engine.capture import quantised
from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import CheapOps, Dummies, Unfit, noise, place_of
from ..engine.capture.recorder import reaches_past_the_end
from ..engine.ir.masks import Mask
from ..engine.ir.packing import Padding
from ..engine.libraries import why_untrusted
from ..engine.plain import own_class, why_not_plain
from ..engine.quantised import projection_of
from ..engine.runtime.current import current
from ..engine.runtime.signature import BY_VALUE
from ..engine.state import STOCK
from ..engine.structure import is_pretrained, layers_of
from ..functional import routing
from . import inputs
from .light_masks import handed_masks, mask_function_of
from .logits import Logits, WithheldLogits
from .method_copies import Copies

_LABELS = 64  # that a dummy's loss is taken over, since all of them would take long
_PICKS = ("gather", "index_select", "take_along_dim", "masked_select")


class _Stub(nn.Module):
    _layer: nn.Module
    _dummy: nn.Module
    _path: str

    def __init__(self, layer: nn.Module, path: str) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _path=path)

    def through_attribute(self, name: str) -> Any:
        """A method or a child is a dummy's, since the model's code might change the layer by it."""
        if type(found := vars(self._layer).get(name, self)) in (*BY_VALUE, int):
            return found
        if "_dummy" not in vars(self):
            with WithoutFunctionModes():
                vars(self)["_dummy"] = Dummies(lambda path, module: None).of(self._layer)
        return getattr(self._dummy, name)

    __getattr__ = through_attribute  # a name under which `CodeWatcher` sees a property's code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with WithoutFunctionModes():
            return current.call.on_layer(self._path, args, kwargs)


class LayerCall(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor

    def gets(self, objects: list[Any]) -> bool:
        """Whether one of these very objects is among its arguments."""
        return any(x is y for x in (*self.args, *self.kwargs.values()) for y in objects)


class Probe(NamedTuple):
    """Packed tokens show as NaN wherever they leak. `change` edits the last layer's result."""

    body: str
    layers: int
    change: Callable[[Tensor], Tensor]


def tensors_of(x: Any) -> list[Tensor]:
    return [y for y in tree_leaves(x) if isinstance(y, Tensor)]


def _tokens_like(x: Tensor) -> Tensor:
    """The same in each run. They differ even after a norm, yet take few random numbers."""
    generator = torch.Generator().manual_seed(0)
    shift, direction = noise((2, x.shape[-1]), x.dtype, generator)
    return torch.addcmul(shift, direction, noise((*x.shape[:-1], 1), x.dtype, generator))


def _picks_tokens(name: str, args: Any) -> bool:
    """Whether this op might take other positions from a real input than from the sample."""
    if name not in ("__getitem__", *_PICKS) or args[0].dim() < 2 or not args[0].is_floating_point():
        return False
    parts = tree_leaves(args[1:])
    by_index = any(isinstance(x, Tensor) or getattr(x, "step", None) for x in parts)
    return by_index or name in _PICKS or reaches_past_the_end(*args)


def _takes_all(name: str, args: Any) -> bool:
    """Whether it is an index such as `x[:, 0:]`, which gives all of any tensor."""
    if name != "__getitem__" or type(args[1]) is not tuple:
        return False
    return all(type(x) is slice and x in (slice(None), slice(0, None)) for x in args[1])


class DummyCall(CheapOps):
    """One call of the dummy. To the masks' makers, it stands for a `ModelCall`."""

    def __init__(self, dummy: "DummyModel", light: bool, probe: Probe | None) -> None:
        super().__init__(dummy.wide, dummy.signature.device.type == "cuda")
        self.dummy, self.has_light_masks, self._probe, self.trace = dummy, light, probe, None
        self.running = [""]  # the paths of the bodies
        self.layers: dict[str, list[LayerCall]] = {"": []}  # by each body that has run
        self.masks: dict[str, list[Mask]] = {}
        self.watchers: dict[str, str] = {}  # who would see a body's tokens
        self.picked: set[str] = set()  # the bodies after whose layers tokens were picked
        self.outputs: Any = None

    def padding_of(self, given: Any, real: Tensor) -> Padding:
        return Padding(real)

    def on_own_mask(self, mask: Mask) -> None:
        self.masks.setdefault(self.running[-1], []).append(mask)

    def _results(self) -> list[Tensor]:
        return [x.result for calls in self.layers.values() for x in calls]

    def compute(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "rand" and not kwargs and args == ([],):
            return torch.zeros(())  # LayerDrop then drops every layer that it ever might
        if _takes_all(name, args) and any(args[0] is x for x in self._results()):
            return args[0]
        unpacks = name in ("__iter__", "unbind") or (name == "__getitem__" and type(args[1]) is int)
        if unpacks and any(args[0] is x for x in self._results()):
            raise Unfit("its layers return several values")
        if _picks_tokens(name, args):
            self.picked.update(body for body, calls in self.layers.items() if calls)
        if name in ("conv1d", "conv2d"):  # one channel gives the shape
            out = function(args[0][:, :1], args[1][:1, :1].to(args[0].dtype), None, *args[3:6])
            return out.expand(-1, len(args[1]), *out.shape[2:])
        if function is F.cross_entropy and isinstance(args[0], Logits):
            args = (few := copy.copy(args[0]), *args[1:])
            few.weight, few.bias = few.weight[:_LABELS], None
        return super().compute(function, name, args, kwargs)

    def on_body(self, path: str, kwargs: dict[str, Any]) -> None:
        self.running.append(path)
        self.layers.setdefault(path, [])
        for mask in handed_masks(kwargs):
            self.on_own_mask(mask)

    def on_layer(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls, probe = self.layers[self.running[-1]], self._probe
        x = tensors_of((calls[0].args, calls[0].kwargs) if calls else (args, kwargs))[0]
        # A stack's results share their memory, and only the last is compared by its values.
        result = calls[0].result.detach() if calls else _tokens_like(x)
        if probe is not None and probe.body == self.running[-1]:
            is_last = len(calls) + 1 == probe.layers
            result = probe.change(_tokens_like(x)) if is_last else x[:1, :2] * torch.nan
        calls.append(LayerCall(path, args, kwargs, result))
        self.on_exit(path, args, kwargs, None)
        return (result, *[None] * (self.dummy.results - 1)) if self.dummy.results else result

    def on_exit(self, path: str, *seen: Any) -> None:
        """Notes what a hook on this module would have seen."""
        if reason := self.dummy.watched.get(path):
            if any(isinstance(x, (Mask, Logits)) for x in tree_leaves(seen)):
                raise Unfit(reason, place="")
            self.watchers = {x: reason for x, calls in self.layers.items() if calls} | self.watchers

    def observed(self) -> list[Tensor]:
        """All that the caller and the layers get, less what each layer hands the next."""
        stacks = map(enumerate, self.layers.values())
        given = [(x.args[index > 0 :], x.kwargs) for calls in stacks for index, x in calls]
        return tensors_of((self.outputs, given))


class DummyModel:
    """A dummy of the model, and its arguments. A `wide` one is in float64."""

    def __init__(
        self, model: Any, signature: Any, copies: Copies, watcher: CodeWatcher, wide: bool = False
    ) -> None:
        self.signature, self.wide, self._watcher = signature, wide, watcher
        self.results = 0  # in the tuple that a layer returns, or 0 for a bare tensor
        self.arguments = inputs.samples(dict(signature.arguments), model.config, wide)
        self.watched: dict[str, str] = {}  # by path: how other code would see into that module
        self._configs: dict[int, Any] = {}  # copies, since a model's code may write to its config
        layers = layers_of(model)

        def stub(path: str, module: nn.Module) -> nn.Module | None:
            return _Stub(module, path) if path in layers else None

        dummies = Dummies(stub, wide)
        self.module: Any = dummies.of(model)
        for x in dummies.tensors.values() if wide else ():
            # No conclusion may rest on a buffer's present values, such as a gate that is shut.
            if x.is_floating_point() and x.is_contiguous():
                x.uniform_(0.25, 0.75, generator=dummies.generator)
        for path, dummy in dummies.modules.items():
            real = model.get_submodule(path)
            reason = why_not_plain(real, weights=False, sharding=False)
            if path in layers and STOCK.keys().isdisjoint(type(real).__mro__):
                reason = reason or "was added after accelerate was called"
            if path and reason:
                self.watched[path] = f"{path} {reason}"
            if projection := projection_of(real):
                given = projection, None, path, dummy
                vars(dummy)["forward"] = functools.partial(quantised.forward, *given)
            if path not in layers:
                self._prepare(path, dummy, copies)

    def _prepare(self, path: str, dummy: nn.Module, copies: Copies) -> None:
        if isinstance(config := vars(dummy).get("config"), PreTrainedConfig):
            vars(dummy)["config"] = self._configs.setdefault(id(config), copy.copy(config))
        if path in self.watched:
            dummy.register_forward_hook(
                lambda _, *seen: current.call.on_exit(path, *seen), with_kwargs=True
            )
        if is_pretrained(dummy):
            # The masks' makers run unwatched, so what they would call is checked here.
            if reason := why_untrusted(mask_function_of(config)):
                raise Unfit(f"it {reason}", place="")
            for name, method in copies[id(own_class(dummy))].items():
                vars(dummy)[name] = MethodType(method, dummy)
            dummy.register_forward_pre_hook(
                lambda _, args, kwargs: current.call.on_body(path, kwargs), with_kwargs=True
            )
            dummy.register_forward_hook(lambda *_: current.call.running.__delitem__(-1))

    def run(self, failure: str, light: bool, head: str = "", probe: Probe | None = None) -> Any:
        """`failure` is the reason if the code raises, whose error would be about the sample."""
        call = current.call = DummyCall(self, light, probe)
        narrow = None if self.wide else self.signature.autocast
        autocast = torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False)
        grad = torch.set_grad_enabled(self.signature.grad)
        withheld = WithheldLogits(self.module.get_submodule(head).weight) if head else None
        forward = functools.partial(self.module.forward, **self.arguments)
        try:
            with autocast, grad, routing.on_torch(), call, withheld or contextlib.nullcontext():
                outputs = self._watcher.follow(forward)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(failure, place=place_of(error)) from None
        call.outputs = withheld.without_logits(outputs) if withheld else outputs
        if withheld and (Logits in map(type, tree_leaves(call.outputs)) or not withheld.losses):
            raise Unfit(failure, place="")
        return call
