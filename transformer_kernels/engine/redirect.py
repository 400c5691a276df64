"""Sends torch's calls to our ops while code with no plan runs. Nothing is replaced."""

import contextlib
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import functional
from ..backends import torch_private
from ..backends.checks import KERNEL_DTYPES
from ..functional import gradients, quantised, routing
from .plain import is_dense
from .quantised import is_int8, unpack

# Under so many elements a GPU waits for the host, and the mode's Python would only add to that.
_LARGE_ON_A_GPU = 1 << 22


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if is_int8(weight):
        return quantised.linear(input, unpack(weight), bias).to(input.dtype)
    small = routing.is_small("projection_weight", weight)
    if small and routing.is_small("projection_input", input):
        return NotImplemented
    # torch saves a copy of strided tokens, so the caller may go on to edit them in place.
    is_copied = input.dim() > 2 and weight.requires_grad and torch.is_grad_enabled()
    return functional.linear(input.contiguous() if is_copied else input, weight, bias)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """On a CPU torch saves the input itself only for its gradient, and only in float32."""
    is_ours_alone = input.is_cpu and (input.itemsize < 4 or not input.requires_grad)
    if is_ours_alone and gradients.are_needed(input, weight):
        input = input.clone()
    return functional.rms_norm(input, normalized_shape, weight, eps)


def _addmm(bias: Tensor, input: Tensor, weight: Tensor) -> Any:
    """GPT-2's projections."""
    fits = bias.dim() == 1 and input.dim() == weight.dim() == 2
    return _linear(input, weight.T, bias) if fits else NotImplemented


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if is_causal and attn_mask is not None:  # torch's backends differ on what that means
        return NotImplemented
    out = functional.attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # Here torch may compute with plain ops, whose result is contiguous and may be edited in place.
    learned = attn_mask is not None and attn_mask.requires_grad
    unfused = dropout_p or learned or query.dim() != 4 or query.shape[-1] != value.shape[-1]
    if not unfused:
        return out
    return (
        out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    )


_OURS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.layer_norm: functional.layer_norm,
    F.rms_norm: _rms_norm,
    F.dropout: functional.dropout,
    F.scaled_dot_product_attention: _attention,
}
CALLED_BY_OUR_OPS = ("linear", "layer_norm", "rms_norm", "dropout", "scaled_dot_product_attention")


def patched_function() -> str | None:
    """Our ops fall back on these, so they would bypass a patch, or apply it twice."""
    for name in CALLED_BY_OUR_OPS:
        function = getattr(F, name)
        own = type(function) is BuiltinFunctionType or getattr(function, "__globals__", 0) is vars(
            F
        )
        if not own:
            return f"F.{name} has been replaced"
    return None


class OwnMode(TorchFunctionMode):
    """A mode of ours. Planned layers leave these, and step aside for any other."""

    keeps_calls = False  # it has to see torch's own calls, so none is redirected under it


class OwnDispatchMode(torch_private.TorchDispatchMode):
    """One that does not mind which kernels run."""


def _has_foreign_dispatch_mode() -> bool:
    if not (count := torch_private.dispatch_mode_count()):
        return False
    return count > sum(isinstance(x, OwnDispatchMode) for x in torch_private.dispatch_modes())


class Redirect(OwnMode):
    def __init__(self) -> None:
        super().__init__()
        self.context = torch_private.checkpoint_context()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            not torch.compiler.is_dynamo_compiling()
            and function in _OURS
            and self._takes(function, args)
        ):
            # What torch allows and we do not, or what neither allows, is torch's to answer.
            with contextlib.suppress(ValueError, TypeError):
                if (result := _OURS[function](*args, **kwargs)) is not NotImplemented:
                    return result
        return function(*args, **kwargs)

    def _takes(self, function: Any, args: Any) -> bool:
        if not (args and is_dense(args[0]) and args[0].dtype in KERNEL_DTYPES):
            return False
        unusual = [x for x in args if isinstance(x, Tensor) and not is_dense(x)]
        if unusual and not (
            function is F.linear and all(x is args[1] and is_int8(x) for x in unusual)
        ):
            return False
        # A checkpoint that began under this mode runs again outside it, and must do the same then.
        same_context = torch_private.checkpoint_context() == self.context
        return same_context and not _has_foreign_dispatch_mode()


def is_observed() -> bool:
    """Whether another function or dispatch mode expects to see torch's own calls."""
    if _has_foreign_dispatch_mode():
        return True
    return any(not isinstance(x, OwnMode) for x in torch_private.function_modes())


def is_watched() -> bool:
    """Whether a tracer, a mode or a patch expects to see them."""
    return torch_private.is_traced() or is_observed() or bool(patched_function())


def redirecting(x: Tensor | None, outermost: bool = False) -> Any:
    """A context for code with no plan that works on `x`. It does nothing where it would not pay."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not is_dense(x):
        return contextlib.nullcontext()
    assert x is not None
    large = not outermost and x.numel() >= _LARGE_ON_A_GPU
    pays = x.is_cpu or (x.is_cuda and (large or routing.current_mode() != "auto"))
    if not pays or torch_private.under_transform():
        return contextlib.nullcontext()
    context = torch_private.checkpoint_context()
    for mode in torch_private.function_modes():
        if mode.context == context if type(mode) is Redirect else getattr(mode, "keeps_calls", 0):
            return contextlib.nullcontext()
    return contextlib.nullcontext() if is_observed() or patched_function() else Redirect()


def leave_own_modes() -> list[Any]:
    """Returns them in the order in which to enter them again."""
    left: list[Any] = []
    while torch_private.function_mode_count():
        mode = torch_private.pop_function_mode()
        if not isinstance(mode, OwnMode):
            torch_private.push_function_mode(mode)
            break
        left.insert(0, mode)
    return left


def without_redirect(run: Callable[..., Any], *args: Any) -> Any:
    """Leaves our modes around code that calls our ops itself."""
    if torch.compiler.is_dynamo_compiling():
        return run(*args)
    modes = leave_own_modes()
    try:
        return run(*args)
    finally:
        for mode in modes:
            torch_private.push_function_mode(mode)
