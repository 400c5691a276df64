"""Every private API that the compile backend uses. tests/test_private_apis.py fails when one moves.

Importing this starts Dynamo, so only the backend does.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import utils
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch._higher_order_ops import wrap
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.nn import attention
from torch.utils.checkpoint import checkpoint, noop_context_fn

from .torch_private import tree_leaves

enter_autocast, exit_autocast = autocast_mode._enter_autocast, autocast_mode._exit_autocast
choose_sdpa_kernels = attention._sdpa_kernel
native_attention = torch._native_multi_head_attention
native_encoder_layer = torch._transformer_encoder_layer_fwd

# The nodes whose first argument is a graph that runs as it would if it were inlined.
CALLS_OF_A_SUBGRAPH = (wrap.tag_activation_checkpoint, torch.ops.higher_order.invoke_subgraph)

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def is_plain_fake(x: Any) -> bool:
    """A tensor of a subclass, such as DTensor, has a fake of that class."""
    return type(x) is FakeTensor


def numpy_function_of(target: Any) -> str:
    """The name of the function or the operator, if Dynamo has traced a call of NumPy's."""
    if isinstance(target, utils.numpy_to_tensor_wrapper):
        return target.f.__name__
    return target.op.__name__ if isinstance(target, utils.numpy_operator_wrapper) else ""


def storage_id(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def expression_of(x: Any) -> Any:
    """Of a number that may be symbolic. One that the guards have fixed comes as a plain number."""
    if not isinstance(x, _SYMBOLIC):
        return x
    expression = x.node.expr
    kind = int if isinstance(x, torch.SymInt) else float
    return kind(expression) if expression.is_number else expression


def hint_of(x: Any) -> Any:
    """None for a number that depends on a tensor's values."""
    return x.node.hint if isinstance(x, _SYMBOLIC) else x


@contextlib.contextmanager
def on_fakes(operands: Any) -> Iterator[None]:
    """Enters the mode of these values, which Dynamo has noted on nodes. The backend has another."""
    fake = next(filter(is_plain_fake, tree_leaves(operands)))
    with fake.fake_mode, enable_python_dispatcher():
        yield


def current_frame() -> tuple[Any, Any, list[torch.nn.Module]]:
    """The code that is being compiled, this compilation's id, and the modules among its locals."""
    tracer = InstructionTranslator.current_tx()
    modules = [x for x in tracer.f_locals.values() if isinstance(x, torch.nn.Module)]
    return tracer.f_code, CompileContext.current_compile_id(), modules


def guard_compiled_code(holds: Callable[[], bool], description: str) -> None:
    """The code that is being compiled is then used only while `holds()`."""

    def add_guard(builder: Any, guard: Any) -> None:
        closure = {**_get_closure_vars(), "___holds": holds}
        builder.add_python_lambda_leaf_guard_to_root(["___holds()"], [description], closure)

    install_guard(GlobalStateSource().make_guard(add_guard))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which torch 2.11 does not in a backend."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _checkpoint(body: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    options["context_fn"] = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    options["use_reentrant"] = False
    return checkpoint(body, *args, **options)


def with_real_checkpoints(module: torch.fx.GraphModule) -> None:
    """Dynamo's leave the random state to Inductor, and without it draw another dropout mask."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if node.target is wrap.tag_activation_checkpoint:
                node.target = _checkpoint
                part.recompile()  # type: ignore[operator]


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """torch's default backend. It raises on a mode or an option that it does not know."""
    return torch._TorchCompileInductorWrapper(mode, options, None)
