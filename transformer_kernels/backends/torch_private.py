"""Every use of a private torch API. tests/test_private_apis.py fails when one moves."""

import contextlib
from collections.abc import Callable, ItemsView
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

Function = TypeVar("Function", bound=Callable)


def cuda_autocast_handles(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA")


# Which norms CUDA's autocast runs in float32 differs between releases.
CUDA_AUTOCAST_WIDENS_RMS_NORM = cuda_autocast_handles("aten::rms_norm")

CONVERTS_TENSORS = nn.Module._apply.__name__  # the method behind `to`, `cuda` and `half`

# The methods of torch's Transformer layers that subclasses often override.
LAYER_BLOCKS = ("_sa_block", "_mha_block", "_ff_block")

BelowAutograd = torch._C._AutoDispatchBelowAutograd  # a context in which ops skip autograd's layer


def entry_of(op: Any) -> tuple[Callable[..., Any], int]:
    """An op's C function, and how many of its arguments are tensors."""
    return op._op, sum("Tensor" in str(argument.type) for argument in op._schema.arguments)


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


def named_children(module: nn.Module) -> ItemsView[str, Any]:
    """In a tenth of the time of the method. A child may be None."""
    return module._modules.items()


def child(module: Any, name: str) -> Any:
    """`getattr(module, name, None)`, in a tenth of the time for a child module."""
    found = module._modules.get(name) if isinstance(module, nn.Module) else None
    return getattr(module, name, None) if found is None else found


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """As quickly, if they are parameters. None for one that the module lacks."""
    own = module._parameters
    return (
        own["weight"] if "weight" in own else getattr(module, "weight", None),
        own["bias"] if "bias" in own else getattr(module, "bias", None),
    )


def hook_tables(module: nn.Module) -> tuple[dict[int, Callable], ...]:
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


def is_bookkeeping(name: str) -> bool:
    """Whether a module's attribute is one of torch's tables of hooks."""
    return name.startswith("_") and "_hooks" in name


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def has_hooks_besides(module: nn.Module, owners: tuple[str, ...]) -> bool:
    """`owners` are prefixes of the Python modules whose hooks do not count."""
    return any(
        not (getattr(hook, "__module__", None) or "").startswith(owners)
        for table in hook_tables(module)
        for hook in table.values()
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def version_of(x: torch.Tensor) -> int:
    """How often the tensor has been written to in place."""
    return x._version


def leave_graph_pool(device_index: int, pool: Any) -> None:
    """Does the allocator's part of ending a capture, if torch did not get that far."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raises with no sync: on a GPU, at some later call."""
    torch._assert_async(condition, message)
