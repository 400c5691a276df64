"""Other people's kernels for our ops. Each maker raises if its library is not installed."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .workload import Unsupported

Op = Callable[..., Tensor]

SDPA_BACKENDS = {
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def compiled(function: Any, dynamic: bool = False, **options: Any) -> Any:
    # The cases share their code, and each has shapes of its own.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=dynamic, **options)


def with_backend(backend: SDPBackend, function: Op, *operands: Tensor) -> Op:
    with sdpa_kernel(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            function(*operands)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unsupported from error

    def run(*operands: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return function(*operands)

    return run


def flex(lengths: Tensor | None, shape: torch.Size, causal: bool, dropout_p: float) -> Op:
    from torch.nn.attention import flex_attention

    if dropout_p:
        raise Unsupported
    batch, _, length, _ = shape
    blocks = None
    if causal:
        blocks = flex_attention.create_block_mask(lambda b, h, q, k: k <= q, 1, 1, length, length)
    elif lengths is not None:
        real = lambda b, h, q, k: k < lengths[b]  # noqa: E731
        blocks = flex_attention.create_block_mask(real, batch, 1, length, length)

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Any:
        add = None if bias is None else lambda score, b, h, q, k: score + bias[0, h, q, k]
        return flex_attention.flex_attention(query, key, value, add, blocks)

    return compiled(attend)


def varlen(offsets: Tensor, longest: int, dropout_p: float) -> Op:
    """On `[tokens, heads, dim]`."""
    from torch.nn.attention.varlen import varlen_attn

    if dropout_p:
        raise Unsupported
    return lambda *heads: varlen_attn(*heads, offsets, offsets, longest, longest)


def flash_attn(causal: bool, dropout_p: float) -> Op:
    from flash_attn import flash_attn_func

    def attend(*heads: Tensor) -> Tensor:
        token_major = (x.transpose(1, 2) for x in heads)
        return flash_attn_func(*token_major, dropout_p, causal=causal).transpose(1, 2)

    return attend


def liger_norm(rms: bool, dropout_p: float | None) -> Op:
    from liger_kernel.transformers import functional

    if rms:
        return lambda x, weight: functional.liger_rms_norm(x, weight, 1e-5, in_place=False)
    if dropout_p is None:
        return lambda x, weight, bias: functional.liger_layer_norm(x, weight, bias, 1e-5)
    return lambda x, residual, weight, bias: functional.liger_layer_norm(
        F.dropout(x, dropout_p) + residual, weight, bias, 1e-5
    )


def liger_gated() -> Op:
    from liger_kernel.transformers.functional import liger_swiglu

    return lambda x, w_in, w_gate, w_out: F.linear(
        liger_swiglu(F.linear(x, w_gate), F.linear(x, w_in)), w_out
    )


def liger_loss(target: Tensor) -> Op:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return lambda x, weight: liger_fused_linear_cross_entropy(x, weight, target).float()
