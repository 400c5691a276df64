"""Reads a block's children on each call. A child that is not plain must be called, not read.

That is what keeps LoRA, hooks, and quantised or sharded layers from being bypassed.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.torch_private import child, constant_when_compiling, has_hooks, weight_and_bias
from ..reference.norm import default_rms_eps
from .drop_in import STOCK, stock_type


def is_dense(x: object) -> bool:
    """An ordinary tensor: not nested, not a subclass and not a tracer's proxy."""
    return type(x) in (Tensor, nn.Parameter) and not x.is_nested  # type: ignore[attr-defined]


def qualified_name(cls: type) -> str:
    """Lets tables name another library's classes without importing it."""
    return f"{cls.__module__}.{cls.__qualname__}"


def find(module: nn.Module, path: str) -> Any:
    """None if nothing is there any more."""
    if "." not in path:
        return child(module, path) if path else module
    first, _, rest = path.partition(".")
    return find(child(module, first), rest)


def _home(function: object) -> str:
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def is_intercepted(cls: Any) -> bool:
    """Whether a user has patched `__call__`, or the `forward` of a class that we derived."""
    call = cls.__call__
    if call is not nn.Module.__call__ and not _home(call).startswith(("torch.", "transformers.")):
        return True
    derived = cls in STOCK and "forward" in vars(cls)
    return derived and not _home(cls.forward).startswith(("transformer_kernels.", "transformers."))


@constant_when_compiling
def is_patched(cls: Any) -> bool:
    """Whether a call would run code that was not written with the stock class."""
    stock: Any = STOCK.get(cls, cls)
    return _home(stock.forward) != stock.__module__ or is_intercepted(cls)


def is_undisturbed(module: nn.Module) -> bool:
    """Whether calling the module would run its class's own `forward` and nothing else."""
    return not (has_hooks(module) or "forward" in module.__dict__ or is_patched(type(module)))


_ORDINARY = (nn.Parameter, Tensor, type(None))


def are_ordinary(weight: object, bias: object = None) -> bool:
    return type(weight) in _ORDINARY and type(bias) in _ORDINARY


class Linear(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None


def is_conv1d(module: object) -> bool:
    """GPT's projection, whose weight is [in, out]."""
    cls = type(module)
    return cls.__name__ == "Conv1D" and cls.__module__ == "transformers.pytorch_utils"


def is_linear(module: object) -> bool:
    return stock_type(module) is nn.Linear or is_conv1d(module)


def read_linear(module: Any) -> Linear | None:
    upright = stock_type(module) is nn.Linear
    if not ((upright or is_conv1d(module)) and is_undisturbed(module)):
        return None
    weight, bias = weight_and_bias(module)
    if not (are_ordinary(weight, bias) and weight.is_floating_point() and weight.dim() == 2):
        return None
    if bias is not None and bias.shape != (weight.shape[0 if upright else 1],):
        return None
    return Linear(weight if upright else weight.t(), bias)


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    rms: bool

    def eps_for(self, dtype: torch.dtype) -> float:
        return default_rms_eps(dtype) if self.eps is None else self.eps


def is_norm(module: object) -> bool:
    return stock_type(module) in (nn.LayerNorm, nn.RMSNorm)


def read_norm(module: Any) -> Norm | None:
    """Only a norm over the last dimension."""
    if not (is_norm(module) and is_undisturbed(module) and len(module.normalized_shape) == 1):
        return None
    rms = isinstance(module, nn.RMSNorm)
    weight, bias = weight_and_bias(module)
    return (
        Norm(weight, None if rms else bias, module.eps, rms) if are_ordinary(weight, bias) else None
    )


def is_dropout(module: object) -> bool:
    return stock_type(module) in (nn.Dropout, nn.Identity)


def read_dropout(module: Any) -> float | None:
    """The rate now in force."""
    if not (is_dropout(module) and is_undisturbed(module)):
        return None
    return module.p if module.training and isinstance(module, nn.Dropout) else 0.0


# By class, never by a config's string: GPT-1 says "gelu" and runs the tanh form.
_ACTIVATION_CLASSES = {
    qualified_name(nn.ReLU): "relu",
    qualified_name(nn.SiLU): "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}
GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}
ACTIVATION_FUNCTIONS: tuple[tuple[Callable, str], ...] = (
    (F.gelu, "gelu"),
    (F.relu, "relu"),
    (torch.relu, "relu"),
    (F.silu, "silu"),
)


def activation_name(activation: Any) -> str | None:
    if type(activation) is nn.GELU:
        return GELU_FORMS.get(activation.approximate)
    if isinstance(activation, nn.Module):
        return _ACTIVATION_CLASSES.get(qualified_name(type(activation)))
    for function, name in ACTIVATION_FUNCTIONS:
        if activation is function:
            return name
    return None


def read_activation(activation: Any) -> str | None:
    plain = not isinstance(activation, nn.Module) or is_undisturbed(activation)
    return activation_name(activation) if plain else None


def why_not_plain(module: Any) -> str:
    if isinstance(module, nn.Module) and has_hooks(module):
        return "has hooks"
    if isinstance(module, nn.Module) and "forward" in module.__dict__:
        return "has its forward replaced, as offloading does"
    if isinstance(module, nn.Module) and not all(
        map(are_ordinary, module.parameters(recurse=False))
    ):
        return "has a quantised or sharded weight"
    if is_linear(module) and is_patched(type(module)):
        return "has a patched class"
    return f"is a {qualified_name(type(module))}"
