"""Every use of a private torch API. tests/test_private_apis.py fails when one moves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

Function = TypeVar("Function", bound=Callable)

# Which norms CUDA's autocast runs in float32 differs between releases.
CUDA_AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)


def under_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def constant_when_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def child_names(module: nn.Module) -> tuple[str, ...]:
    """Unlike `named_children`, it keeps a child that appears twice."""
    return tuple(module._modules)


def member(module: Any, name: str) -> Any:
    """`getattr(module, name, None)`, in a third of the time for a child or a parameter."""
    if isinstance(module, nn.Module):
        if name in module._modules:
            return module._modules[name]
        if name in module._parameters:
            return module._parameters[name]
    return getattr(module, name, None)


def _hook_tables(module: nn.Module) -> tuple[dict[int, Callable], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        _module._global_forward_hooks,
        _module._global_forward_pre_hooks,
        _module._global_backward_hooks,
        _module._global_backward_pre_hooks,
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook, its own or a global one."""
    return any(_hook_tables(module))


def hooks(module: nn.Module) -> list[Callable]:
    return [hook for table in _hook_tables(module) for hook in table.values()]


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raises with no sync: on a GPU, at some later call."""
    torch._assert_async(condition, message)
