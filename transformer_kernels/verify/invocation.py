"""A call of a model or of one of its methods, as `verify` and `benchmark` are given it."""

import contextlib
import inspect
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..engine.structure import is_pretrained
from ..swap.accelerate import require_module
from .copies import tensors_in

Target = nn.Module | Callable[..., Any]  # a model, or a bound method of one


def own_loss(outputs: dict[str, Tensor]) -> Tensor | None:
    """An output of that name, or a scalar that comes first."""
    if "loss" in outputs:
        return outputs["loss"].sum()
    first = next(iter(outputs.values()), None)
    return first if first is not None and first.dim() == 0 and first.requires_grad else None


def gradients_of(loss: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
    """As `autograd.grad`, which reentrant checkpointing refuses. `.grad` is left as it was."""
    before = [x.grad for x in leaves]
    try:
        for x in leaves:
            x.grad = None
        loss.backward()
        return [x.grad for x in leaves]
    finally:
        for x, grad in zip(leaves, before, strict=True):
            x.grad = grad


class Invocation(NamedTuple):
    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Invocation":
        if inspect.ismethod(target) and isinstance(target.__self__, nn.Module):
            if target.__name__ == "generate":  # the user's streamer has no use for our runs
                kwargs = {name: x for name, x in kwargs.items() if name != "streamer"}
            return cls(target.__self__, target.__name__, args, kwargs)
        require_module(target)
        assert isinstance(target, nn.Module)
        return cls(target, "__call__", args, kwargs)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Of a wrapper that only hands its arguments on, as DDP does, those of its one child."""
        method = getattr(self.model, "forward" if self.method == "__call__" else self.method)
        found, children = dict(inspect.signature(method).parameters), list(self.model.children())
        hands_on = all(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in found.values())
        if hands_on and len(children) == 1 and hasattr(children[0], self.method):
            return self._replace(model=children[0]).parameters
        return found

    @property
    def arguments(self) -> dict[str, Any]:
        """By name. Those that `*args` would take go by their places."""
        names = (x.name for x in self.parameters.values() if x.kind < x.VAR_POSITIONAL)
        places = itertools.chain(names, (f"argument {i}" for i in itertools.count()))
        return dict(zip(places, self.args, strict=False)) | self.kwargs

    @property
    def device(self) -> torch.device:
        inputs = (x for _, x in tensors_in(self.arguments))
        found = next(itertools.chain(self.model.parameters(), self.model.buffers(), inputs), None)
        return torch.device("cpu") if found is None else found.device

    @property
    def generates(self) -> bool:
        return self.method == "generate" and any(map(is_pretrained, self.model.modules()))

    def check_options(self, caller: Callable[..., Any], **options: Any) -> None:
        """Refuses an option of `caller` that the user may have meant for the model."""
        for name, value in options.items():
            theirs = self.parameters.get(name)
            if theirs is not None and name not in self.arguments:
                default = inspect.signature(caller).parameters[name].default
                if not value == default == theirs.default:
                    raise ValueError(
                        f"{name} is both an option of {caller.__name__} and a parameter of the "
                        f"model: give the model's by position"
                    )

    def masks(self) -> dict[str, Tensor]:
        """True at real tokens, for the "encoder" and the "decoder", at any depth of the inputs."""
        found: dict[str, Tensor] = {}
        for path, x in tensors_in(self.arguments):
            name = path.rpartition("[")[2].rstrip("]")
            side = "decoder" if name.startswith(("decoder_", "tgt_")) else "encoder"
            # A bool or float one of that bare name may as well mark the padding.
            is_bare = name == "mask" and x.dtype == torch.int64
            if x.dim() == 2 and (is_bare or name in ("attention_mask", "decoder_attention_mask")):
                found.setdefault(side, x != 0)
            elif x.dim() == 2 and name.endswith("key_padding_mask") and "memory" not in name:
                found.setdefault(side, x == 0)
        return found

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """NumPy's too, from which speech models draw their masks."""
        libraries = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy"):
            libraries.append((numpy.random.get_state, numpy.random.set_state))
        gpus = {x.device.index for x in self.model.parameters() if x.is_cuda}
        with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
            for read, write in libraries:
                stack.callback(write, read())
            yield
