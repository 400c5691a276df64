"""Every use of a private torch API. tests/test_private_apis.py fails when one moves."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable)


def cuda_autocast_handles(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA")


# Which norms CUDA's autocast runs in float32 differs between releases.
CUDA_AUTOCAST_WIDENS_RMS_NORM = cuda_autocast_handles("aten::rms_norm")

CONVERTS_TENSORS = nn.Module._apply.__name__  # the method behind `to`, `cuda` and `half`

CHILDREN = "_modules"  # the attribute that holds a module's table of children

MEMBER_TABLES = (CHILDREN, "_parameters", "_buffers")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")

TRACED = (FakeTensor, FunctionalTensor)  # what stands for an ordinary tensor while Inductor traces

COMPILED_CALL = "_compiled_call_impl"  # what a module's `compile` method sets

# The methods of torch's Transformer layers that subclasses often override.
LAYER_BLOCKS = ("_sa_block", "_mha_block", "_ff_block")

BelowAutograd = torch._C._AutoDispatchBelowAutograd  # a context in which ops skip autograd's layer
# The same, and a view gets a version counter of its own, as a new tensor does.
BelowViewTracking = torch._C._AutoDispatchBelowADInplaceOrView


def entry_of(op: Any) -> tuple[Callable[..., Any], int]:
    """An op's C function, and how many of its arguments are tensors."""
    return op._op, sum("Tensor" in str(argument.type) for argument in op._schema.arguments)


def call_past_modes(op: Any, *args: Any) -> Any:
    """No function mode sees this call, though they see those that the op's own Python makes."""
    return torch._C._dispatch_call_boxed(op._handle, *args)


def cuda_settings() -> tuple[int, str, bool]:
    """The current device, `fp32_precision` and `allow_fp16_accumulation`, with no Python run."""
    precision = torch._C._get_fp32_precision_getter("cuda", "matmul")
    return torch._C._cuda_getDevice(), precision, torch._C._get_cublas_allow_fp16_accumulation()


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel has made it, as it does anew for each call."""
    return "_is_replica" in module.__dict__


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less the Python that only torch.func needs."""
    return super(torch.autograd.Function, function).apply


def under_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(x: torch.Tensor) -> bool:
    """Under `torch.vmap`, or as a gradient is with `is_grads_batched=True`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(x) or functorch.is_legacy_batchedtensor(x)


def is_traced() -> bool:
    """Whether `torch.jit.trace`, torch.func or forward-mode differentiation is at work."""
    functorch = torch._C._are_functorch_transforms_active()
    return functorch or torch._C._is_tracing() or forward_ad._current_level >= 0


copy_each = torch._foreach_copy_  # from one list of tensors to another; on a GPU, in one launch
WithoutFunctionModes = torch._C.DisableTorchFunction
WithoutDispatchModes = torch._C._DisableTorchDispatch
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
is_profiled = torch._C._autograd._profiler_enabled
backward_pass = torch._C._current_graph_task_id  # negative outside one
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # `retain_graph`
backward_is_whole = torch.autograd._is_checkpoint_valid  # and not for the gradients of some inputs


def function_modes() -> list[Any]:
    """Less the one behind `set_default_device`, which changes no call of a layer's."""
    modes = map(torch._C._get_function_stack_at, range(function_mode_count()))
    return [mode for mode in modes if type(mode) is not DeviceContext]


def checkpoint_context() -> tuple[bool, Any]:
    """The first run of a checkpoint changes one of these: the reentrant kind, or the other."""
    return torch._C._is_fwd_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(
        False
    )


def constant_when_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class _Decisions:
    """Dynamo reads each as an attribute, since it cannot call an object that is only a constant."""

    pending: Any = None


_decisions = _Decisions()


def _decide_now(context: Any) -> None:
    from torch._dynamo.guards import _get_closure_vars, install_guard

    module, decide = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("module", "decide")
    )
    key, decide = context.get_local("key").as_python_constant(), decide.get_function()
    # The real module does not yet show what the traced code has assigned to it.
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    edited = {id(getattr(x, "value", x)) for x in tracer.output.side_effects.store_attr_mutations}
    parts = (x for part in module.value.modules() for x in (part, *vars(part).values()))
    if not module.source or (edited and not edited.isdisjoint(map(id, parts))):
        _decisions.pending = None
        return
    decision = _decisions.pending = decide(module.value, key)

    def holds(x: Any) -> bool:
        return isinstance(x, nn.Module) and decide(x, key) is decision

    def add_guard(builder: Any, guard: Any) -> None:
        # At the root, since torch 2.11 skips a module's own guards while its dicts are unchanged.
        builder.get_guard_manager(guard)
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___same_plan({builder.arg_ref(guard)})"],
            ["transformer_kernels: the module still has the same plan"],
            closure_vars={**_get_closure_vars(), "___same_plan": holds},
        )

    install_guard(module.source.make_guard(add_guard))


@constant_when_compiling
def _decision_name() -> str:
    name = f"decision_{id(_decisions.pending)}"
    setattr(_decisions, name, _decisions.pending)
    return name


def decide_when_compiling(decide: Callable[[Any, Any], Any], module: nn.Module, key: Any) -> Any:
    """`decide(module, key)`, run for real while Dynamo traces. `key` is made of constants.

    The compiled code is used only for as long as `decide` returns that same object. It gives
    None for a module that the traced code has made or changed.
    """
    from torch._dynamo.comptime import comptime

    comptime(_decide_now)
    return getattr(_decisions, _decision_name())


# For arguments and results that are nested in tuples, lists, dicts and transformers' outputs.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Its children, parameters and buffers by name. Any of them may be None."""
    return module._modules, module._parameters, module._buffers


def weight_of(module: Any) -> Any:
    """As `weight_and_bias`, for a module that has no bias, whose look-up would be slow."""
    weight = module._parameters.get("weight")
    return module.weight if weight is None else weight


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """In a tenth of the time of `getattr`, if they are parameters. None for one that is missing."""
    own = module._parameters
    return (
        own["weight"] if "weight" in own else getattr(module, "weight", None),
        own["bias"] if "bias" in own else getattr(module, "bias", None),
    )


GLOBAL_HOOK_TABLES: tuple[dict[int, Callable], ...] = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)


def own_hook_tables(module: nn.Module) -> tuple[dict[int, Callable], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {COMPILED_CALL}


def is_bookkeeping(name: str) -> bool:
    """Whether a module's attribute is one of torch's tables of members and hooks."""
    return name in _BOOKKEEPING


def has_hooks_besides(module: nn.Module, owners: tuple[str, ...]) -> bool:
    """Its own or global ones. `owners` are prefixes of Python modules whose hooks do not count."""
    return any(
        not (getattr(hook, "__module__", None) or "").startswith(owners)
        for table in (*own_hook_tables(module), *GLOBAL_HOOK_TABLES)
        for hook in table.values()
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def version_of(x: torch.Tensor) -> int:
    """How often the tensor has been written to in place."""
    return 0 if x.is_inference() else x._version


def is_gradient_hooked(x: torch.Tensor) -> bool:
    """Hooks on its node count if that belongs to a function with `noting_hooks`."""
    return x.retains_grad or bool(x._backward_hooks) or hasattr(x.grad_fn, "is_hooked")


def noting_hooks(function: Any) -> Any:
    """Decorates an `autograd.Function` of ours, since torch shows nobody the hooks on a node."""

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        def noted(node: Any, hook: Any) -> Any:
            node.is_hooked = True
            return register(node, hook)

        return noted

    node = function._backward_cls
    for name in ("register_hook", "register_prehook"):
        setattr(node, name, noting(getattr(node, name)))
    return function


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What an op that a dispatch mode was given will write to."""
    if not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(x.name) for x in declared if x.is_write])


NO_ADDRESS = "Cannot access data pointer of Tensor"  # how the error of `withhold_address` begins


def withhold_address(x: torch.Tensor) -> None:
    """Any code that asks for the address of its memory then raises, in C++ too.

    Only a CUDA build of torch can refuse `const_data_ptr` as well.
    """
    if refuse_all := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        refuse_all(x.untyped_storage()._cdata, NO_ADDRESS)
    else:
        torch._C._set_throw_on_mutable_data_ptr(x)


def leave_graph_pool(device_index: int, pool: Any) -> None:
    """Does the allocator's part of ending a capture, if torch did not get that far."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raises with no sync: on a GPU, at some later call."""
    torch._assert_async(condition, message)
