"""Runs a dummy of a whole model, with stubs for its layers, and notes what its own code does."""

import copy
import functools
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..backends.torch_private import WithoutFunctionModes
from ..engine.capture.code_watcher import CodeWatcher
from ..engine.capture.dummy import CheapOps, Dummies, Unfit, noise
from ..engine.capture.recorder import leaves_of
from ..engine.ir.masks import Mask
from ..engine.ir.packing import Padding
from ..engine.plain import own_class, why_not_plain
from ..engine.runtime.current import current
from ..engine.runtime.signature import BY_VALUE
from ..engine.state import STOCK
from ..engine.structure import is_pretrained, layers_of
from ..functional import routing
from . import inputs
from .choices import Choices
from .inputs import ModelSignature
from .logits import Logits, WithheldLogits
from .method_copies import copies_for


class _Stub(nn.Module):
    def __init__(self, layer: nn.Module, call: Any) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _call=call)

    def __getattr__(self, name: str) -> Any:
        """A method or a child is a dummy's, since the model's code might change the layer by it."""
        if type(found := getattr(self._layer, name)) in (*BY_VALUE, int):
            return found
        if "_dummy" not in vars(self):
            with WithoutFunctionModes():
                vars(self)["_dummy"] = Dummies(lambda path, module: None).of(self._layer)
        return getattr(self._dummy, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with WithoutFunctionModes():
            return self._call(args, kwargs)


class Seen(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor


def tensors_of(x: Any) -> list[Tensor]:
    return [y for y in leaves_of(x) if isinstance(y, Tensor)]


class Run(CheapOps):
    """One call of the dummy. It also plays the part of the running call, for the masks' makers."""

    def __init__(
        self, stage: "DummyModel", light: bool, head: str | None, probe: Any = None
    ) -> None:
        super().__init__(stage.wide, stage.signature.device.type == "cuda")
        self.trace = None
        self.stage, self.has_light_masks, self._probe = stage, light, probe
        self.seen: dict[str, list[Seen]] = {}  # by body
        self.choices = Choices(stage.arguments)
        self.masks: dict[str, list[Mask]] = {}
        self.bodies = [""]  # the paths of the models that are running
        self.watchers: dict[Any, str] = {}  # who would see a `Mask`, `Logits`, or a body's tokens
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
            result = out.expand(-1, len(args[1]), *out.shape[2:])
        else:
            result = super().compute(function, name, args, kwargs)
        self.choices.on_call(name, args, kwargs, result)
        return result

    def on_layer(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        body = self.bodies[-1]
        calls = self.seen.setdefault(body, [])
        x = calls[0].result if calls else tensors_of((args, kwargs))[0]
        result = noise(x.shape, x.dtype, torch.Generator().manual_seed(len(calls)))
        if self._probe is not None and self._probe.body == body:
            is_last = len(calls) + 1 == self._probe.layers
            result = noise(self._probe.shape, x.dtype, torch.Generator().manual_seed(len(calls)))
            result = self._probe.change(result) if is_last else result[:1, :2] * torch.nan
        self.choices.on_layer(body, result)
        calls.append(Seen(path, args, kwargs, result))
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

    def hides_outputs(self) -> bool:
        """Whether it returns an object that may hold tensors which `observed` cannot find."""
        plain = (Tensor, Logits, int, *BY_VALUE)
        leaves = leaves_of(self.outputs)
        return not all(isinstance(x, plain) or hasattr(x, "get_seq_length") for x in leaves)

    def observed(self) -> list[Tensor]:
        """All that the caller and the layers get, less what each layer hands the next."""
        given = [
            (x.args[index > 0 :], x.kwargs)
            for calls in self.seen.values()
            for index, x in enumerate(calls)
        ]
        return tensors_of((self.outputs, given))

    def through_model(self) -> "Run":
        current.call, self.stage.running = self, self
        arguments = dict(self.stage.arguments)
        if self.withheld is None:
            self.outputs = self.stage.dummy.forward(**arguments)
        else:
            with self.withheld:
                self.outputs = self.stage.dummy.forward(**arguments)
        return self


class Probe(NamedTuple):
    """Packed tokens show as NaN wherever they leak. `change` edits the last layer's result."""

    body: str
    layers: int
    shape: torch.Size
    change: Any


class DummyModel:
    """A dummy of the model, and its arguments."""

    def __init__(
        self, model: Any, signature: ModelSignature, wide: bool, watcher: CodeWatcher | None
    ) -> None:
        self.signature, self.wide, self._watcher = signature, wide, watcher
        self.results = 0  # in the tuple that a layer returns, or 0 for a bare tensor
        self.running: Any = None
        layers = layers_of(model)

        def stub(path: str, module: nn.Module) -> nn.Module | None:
            return (
                _Stub(module, functools.partial(self._on_layer, path)) if path in layers else None
            )

        dummies = Dummies(stub, wide)
        configs: dict[int, Any] = {}  # copies, since a model's code may write to its config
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
                    functools.partial(self._on_exit, path), with_kwargs=True
                )
            if is_pretrained(real):
                self._prepare_body(path, dummy)
        kinds = dict(signature.arguments)
        self.arguments = {
            name: inputs.sample(name, kind, model.config, kinds, wide)
            for name, kind in kinds.items()
        }

    def _on_layer(self, path: str, args: Any, kwargs: Any) -> Any:
        return self.running.on_layer(path, args, kwargs)

    def _on_exit(self, path: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.running.on_exit(path, (args, kwargs), result)

    def _prepare_body(self, path: str, dummy: nn.Module) -> None:
        for name, method in copies_for(own_class(dummy)).items():
            method.refresh()
            vars(dummy)[name] = MethodType(method.function, dummy)
        dummy.register_forward_pre_hook(lambda *_: self.running.bodies.append(path))
        dummy.register_forward_hook(lambda *_: self.running.bodies.__delitem__(-1))

    def run(self, light: bool, head: str | None = None, probe: Probe | None = None) -> Run:
        run, narrow = Run(self, light, head, probe), None if self.wide else self.signature.autocast
        autocast = torch.autocast("cpu", narrow, enabled=narrow is not None, cache_enabled=False)
        try:
            with autocast, torch.set_grad_enabled(self.signature.grad), routing.on_torch(), run:
                if self._watcher is None:
                    return run.through_model()
                return self._watcher.follow(run.through_model)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"{type(error).__name__}: {error}".splitlines()[0]) from None
