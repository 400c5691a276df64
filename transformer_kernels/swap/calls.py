"""A call of a model or of one of its methods, as `verify` and `benchmark` are given it."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .accelerate import require_module
from .structure import is_pretrained
from .twins import tensors_in

Target = nn.Module | Callable[..., Any]  # a model, or a bound method of one


class Call(NamedTuple):
    model: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        if inspect.ismethod(target) and isinstance(target.__self__, nn.Module):
            return cls(target.__self__, target.__name__, args, kwargs)
        require_module(target)
        assert isinstance(target, nn.Module)
        return cls(target, "__call__", args, kwargs)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        method = getattr(self.model, "forward" if self.method == "__call__" else self.method)
        return dict(inspect.signature(method).parameters)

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
            if x.dim() == 2 and name in ("attention_mask", "decoder_attention_mask"):
                found.setdefault(side, x != 0)
            elif x.dim() == 2 and name.endswith("key_padding_mask") and "memory" not in name:
                found.setdefault(side, x == 0)
        return found

    def keeping_random_state(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng({x.device.index for x in self.model.parameters() if x.is_cuda})
