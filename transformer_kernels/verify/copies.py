"""Copies of a model and of its inputs, on which it is checked and timed without being changed."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..engine.quantised import projection_of, unpack
from ..reference.quantised import widened
from ..swap.accelerate import accelerate, restore
from ..swap.generated import is_accelerated


class _CopyingBy(TorchFunctionMode):
    """Gives `deepcopy` another way to copy a tensor. Its own refuses one with a history."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and type(args[0]) is Tensor and not args[0].is_quantized:
            return self._convert(args[0])
        return func(*args, **(kwargs or {}))


def _copy(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.detach().to(dtype=dtype if x.is_floating_point() else None, copy=True)


def _parameters(model: nn.Module, dtype: torch.dtype | None) -> dict[int, Tensor]:
    """New objects on the same memory, so that no gradient or hook of the user's is reached."""
    written = {id(x.weight) for x in model.modules() if getattr(x, "max_norm", None) is not None}
    found: dict[int, Tensor] = {}
    for name, x in model.named_parameters():
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{name} is lazy and has no values yet: call the model once first")
        if type(x) is nn.Parameter:
            own = _copy(x, dtype) if dtype or id(x) in written else x.detach()
            found[id(x)] = nn.Parameter(own, x.requires_grad)
        elif hasattr(x, "quant_state"):  # bitsandbytes may repack it, and round its scales
            found[id(x)] = packed = copy.copy(x)
            vars(packed)["quant_state"] = copy.copy(x.quant_state)
        else:
            found[id(x)] = x
    return found


def _rebound(x: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` leaves a function as it is, and its closure would run the original's modules."""
    if id(x) in copies:
        return copies[id(x)]
    if inspect.ismethod(x):
        return MethodType(x.__func__, _rebound(x.__self__, copies))
    if not inspect.isfunction(x):
        return x
    held = inspect.getclosurevars(x)
    owners = (getattr(y, "__self__", y) for y in held.globals.values() if callable(y))
    if any(isinstance(y, nn.Module) and id(y) in copies for y in owners):
        raise ValueError(
            f"the model keeps {x.__qualname__}, which holds on to the model through a global, so "
            "no copy can be run: bind it with types.MethodType, and use its self"
        )
    copies[id(x)] = x  # it may hold itself
    cells = tuple(
        cell if (new := _rebound(old, copies)) is old else CellType(new)
        for cell, old in zip(x.__closure__ or (), held.nonlocals.values(), strict=True)
    )
    defaults = x.__defaults__ and tuple(_rebound(y, copies) for y in x.__defaults__)
    before = (*(x.__closure__ or ()), *(x.__defaults__ or ()))
    if all(map(operator.is_, (*cells, *(defaults or ())), before)):
        return x  # which matters, since `F.relu` is known by its identity
    own = FunctionType(x.__code__, x.__globals__, x.__name__, defaults, cells)
    own.__kwdefaults__ = x.__kwdefaults__
    vars(own).update(vars(x))
    return own


def _rebind_functions(model: nn.Module, own: nn.Module, memo: dict[int, Any]) -> None:
    parts = (*model.modules(), *model.parameters(), *model.buffers())
    copies = {id(x): memo[id(x)] for x in parts if id(x) in memo}
    for module, other in zip(model.modules(), own.modules(), strict=True):
        for name, x in vars(module).items():
            if x is not vars(other).get(name) or not inspect.isfunction(x):
                continue
            if name == "forward" and getattr(inspect.unwrap(x), "__self__", None) is module:
                del other.forward  # it only wraps the class's own, as torch.compile's does
            else:
                vars(other)[name] = _rebound(x, dict(copies))


def model_copy(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy that shares the parameters' memory, or holds them in another dtype.

    It has buffers of its own, since a call may write to them, as batch norm's does in training.
    """
    memo: dict[int, Any] = _parameters(model, dtype)
    try:
        with _CopyingBy(lambda x: _copy(x, dtype)):
            own = copy.deepcopy(model, memo)
    except TypeError as error:
        raise ValueError(f"model must be one that copy.deepcopy can copy: {error}") from error
    _rebind_functions(model, own, memo)
    return own


def quantised_projections(model: nn.Module) -> list[nn.Module]:
    """Those whose weights can be read in any dtype."""
    return [x for x in model.modules() if projection_of(x) and "forward" not in vars(x)]


def _dequantised_forward(layer: Any, input: Tensor) -> Tensor:
    """Each pass widens the weight anew, since all of them together may not fit in memory."""

    def project(x: Tensor) -> Tensor:
        return F.linear(x, widened(unpack(layer.weight), x.dtype), layer.bias)

    return checkpoint(project, input, use_reentrant=False)


def stock_copy(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    own = restore(model_copy(model, dtype))
    for layer in quantised_projections(own) if dtype else ():
        vars(layer)["forward"] = MethodType(_dequantised_forward, layer)
    return own


def accelerated_copy(model: nn.Module) -> nn.Module:
    """With the options that `model` was accelerated with, or else the default ones."""
    fast = model_copy(model)
    return fast if any(map(is_accelerated, fast.modules())) else accelerate(fast)


def fresh(value: Any, convert: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Inputs for one more call, since a model may change them, as it does a cache or a dict.

    With no `convert`, only the tensors inside other objects than containers are copied.
    """
    if isinstance(value, Tensor):
        return convert(value) if convert else value
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(fresh(item, convert) for item in value)
    if type(value) in (tuple, list):
        return type(value)([fresh(item, convert) for item in value])
    if isinstance(value, Mapping):
        own = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            own[key] = fresh(item, convert)
        return own
    with _CopyingBy(convert or _copy):
        return copy.deepcopy(value)


def copied(value: Any, dtype: torch.dtype | None = None) -> Any:
    """`fresh`, with copies of all the tensors."""
    return fresh(value, lambda x: _copy(x, dtype).requires_grad_(x.requires_grad))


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
