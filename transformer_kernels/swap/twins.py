"""Copies of a model and of its inputs, on which it is checked and timed without being changed."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from .accelerate import accelerate, restore
from .generated import is_accelerated


def twin(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy that shares the parameters, or holds them in another dtype.

    It has buffers of its own, since a call may write to them, as batch norm's does in training.
    """
    memo: dict[int, Any] = {}
    for x in itertools.chain(model.parameters(), model.buffers()):
        own = dtype if x.is_floating_point() else None
        if not isinstance(x, nn.Parameter):
            memo[id(x)] = x.detach().to(dtype=own, copy=True)
        else:
            memo[id(x)] = nn.Parameter(x.detach().to(own), x.requires_grad) if own else x
    for module in model.modules():
        # Pruning and weight_norm keep computed tensors here, which deepcopy refuses.
        for x in vars(module).values():
            if isinstance(x, Tensor) and not x.is_leaf:
                memo[id(x)] = x.detach()
    return copy.deepcopy(model, memo)


def stock_twin(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    return restore(twin(model, dtype))


def accelerated_twin(model: nn.Module) -> nn.Module:
    """With the options that `model` was accelerated with, or else the default ones."""
    fast = twin(model)
    return fast if any(map(is_accelerated, fast.modules())) else accelerate(fast)


def fresh(value: Any, convert: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
    """Inputs for one more call, since a model may change them, as it does a cache or a dict."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(fresh(item, convert) for item in value)
    if type(value) in (tuple, list):
        return type(value)([fresh(item, convert) for item in value])
    if isinstance(value, MutableMapping):
        own = copy.copy(value)
        for key, item in value.items():
            own[key] = fresh(item, convert)
        return own
    return copy.deepcopy(value)


def copied(value: Any, dtype: torch.dtype | None = None) -> Any:
    """`fresh`, with copies of the tensors too."""

    def convert(x: Tensor) -> Tensor:
        own = x.detach().to(dtype=dtype if x.is_floating_point() else None, copy=True)
        return own.requires_grad_(x.requires_grad)

    return fresh(value, convert)


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """With names such as `hidden_states[2]`. A NumPy array of numbers counts as a tensor."""
    if isinstance(value, Tensor):
        yield name or "output", value
    elif getattr(getattr(value, "dtype", None), "kind", None) in tuple("fiub"):
        yield name or "output", torch.tensor(value)
    elif isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            is_first_word = not name and isinstance(key, str)
            yield from tensors_in(item, str(key) if is_first_word else f"{name}[{key}]")
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from tensors_in(fields, name)
