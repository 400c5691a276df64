"""Argument checks for the routes that do not pass through csrc/bindings, which has the same."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference.feed_forward import ACTIVATIONS

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_HEAD_SIZE = 256
LARGEST_FACTOR = 1e38  # the kernels hold it as float32
SHORT_BATCH = 256  # tokens, for which large tiles would leave most of a GPU idle
DECODE_QUERIES = 16  # the most that the decode kernels take


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def are_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(x).__name__}")


def are_tensors_or_none(**arguments: object) -> None:
    for name, x in arguments.items():
        if x is not None and not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor or None, not {type(x).__name__}")


def operand(
    name: str,
    tensor: Tensor | None,
    lead: Tensor,
    dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
    rank: int | None = None,
) -> None:
    """`tensor` may be absent. With no `dtype`, any that goes with `lead`'s will do."""
    if tensor is None:
        return
    if tensor is not lead and tensor.device != lead.device:
        raise ValueError(f"{name} must be on the device {lead.device}, not {tensor.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {_name(dtype)}, not {_name(tensor.dtype)}")
    if dtype is None and not (
        tensor.dtype in KERNEL_DTYPES or lead.dtype == tensor.dtype == torch.float64
    ):
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {_name(tensor.dtype)}")
    if rank is not None and tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, not shape {list(tensor.shape)}")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def broadcasts(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is None:
        return
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(have != want and have != 1 for have, want in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, which does not broadcast to {list(shape)}"
        )


def fraction(name: str, value: float) -> None:
    if value is None or not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")


def dropout_rate(dropout_p: float) -> None:
    fraction("dropout_p", dropout_p)


def writable(name: str, matrix: Tensor) -> None:
    """No two elements share memory."""
    apart = matrix.stride(1) == 1 and (matrix.shape[0] <= 1 or matrix.stride(0) >= matrix.shape[1])
    if not (apart or matrix.is_contiguous()):
        raise ValueError(f"{name} is written to, and must have dense rows")


def features(input: Tensor, name: str = "input") -> int:
    operand(name, input, input)
    if input.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return input.shape[-1]


def heads(query: Tensor, key: Tensor, value: Tensor, rank: int) -> None:
    """`[batch, heads, length, dim]`, or with rank 3 `[tokens, heads, dim]`."""
    operand("query", query, query, rank=rank)
    dtype, device = query.dtype, query.device
    for name, x in (("key", key), ("value", value)):
        if x.dtype != dtype or x.device != device or x.dim() != rank:
            operand(name, x, query, dtype, rank=rank)
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    first, dim = (query_shape if rank == 4 else key_shape)[0], query_shape[-1]
    if key_shape[0] != first or key_shape[-1] != dim:
        operand("key", key, query, shape=(first, *key_shape[1:-1], dim))
    query_heads, key_heads = query_shape[1], key_shape[1]
    if (query_heads % key_heads if key_heads else query_heads) != 0:
        raise ValueError(
            f"key has {key_heads} heads and query has {query_heads}: "
            "query heads must be a multiple of key heads"
        )
    if value_shape != key_shape:
        operand("value", value, query, shape=(*key_shape[:-1], value_shape[-1]))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    attn_mask: Tensor | None,
    key_mask: Tensor | None,
) -> None:
    heads(query, key, value, 4)
    batch, count, queries, _ = query.shape
    for name, tensor, dtype, rows in (
        ("bias", bias, None, queries),
        ("attn_mask", attn_mask, torch.bool, queries),
        ("key_mask", key_mask, torch.bool, 1),
    ):
        operand(name, tensor, query, dtype, rank=4)
        broadcasts(name, tensor, (batch, count, rows, key.shape[2]))


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> None:
    heads(query, key, value, 3)
    operand("cu_seqlens_q", cu_seqlens_q, query, torch.int32, rank=1)
    if cu_seqlens_q.numel() == 0:
        raise ValueError("cu_seqlens_q must hold at least its leading 0")
    operand("cu_seqlens_k", cu_seqlens_k, query, torch.int32, cu_seqlens_q.shape)


def offsets(side: str, cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> None:
    """Reads the values, so on a GPU it is only for routes that wait for them anyway."""
    name, values = f"cu_seqlens_{side}", cu_seqlens.tolist()
    lengths = [end - start for start, end in itertools.pairwise(values)] or [0]
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, not {values[0]}")
    if min(lengths) < 0:
        raise ValueError(f"{name} must not decrease")
    if values[-1] != tokens:
        raise ValueError(f"{name} must end at the token count {tokens}, not {values[-1]}")
    if max(lengths) > max_seqlen:
        raise ValueError(
            f"max_seqlen_{side} is {max_seqlen}, but a sequence has length {max(lengths)}"
        )


def add_norm(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> None:
    width = features(input)
    operand("residual", residual, input, shape=input.shape)
    operand("weight", weight, input, shape=(width,))
    operand("bias", bias, input, shape=(width,))


def layer(
    names: tuple[str, str], weight: Tensor | None, bias: Tensor | None, lead: Tensor, width: int
) -> None:
    """A weight in nn.Linear's layout with its bias, against the width that it takes."""
    if weight is None:
        if bias is not None:
            raise ValueError(f"{names[1]} was given without {names[0]}")
        return
    rows = weight.shape[0] if weight.dim() else 0
    for name, x, shape in ((names[0], weight, (rows, width)), (names[1], bias, (rows,))):
        if x is not None and (x.shape != shape or x.dtype != lead.dtype or x.device != lead.device):
            operand(name, x, lead, lead.dtype, shape, rank=2 if x is weight else None)


def feed_forward(
    input: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    activation_name: str,
) -> None:
    activation(activation_name)
    width = features(input)
    layer(("w_in", "b_in"), w_in, b_in, input, width)
    operand("w_gate", w_gate, input, input.dtype, w_in.shape)
    layer(("w_gate", "b_gate"), w_gate, b_gate, input, width)
    layer(("w_out", "b_out"), w_out, b_out, input, w_in.shape[0])


def activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name}")


def rotary(query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor) -> None:
    """On `[batch, length, heads, dim]`."""
    operand("query", query, query, rank=4)
    batch, length, _, dim = query.shape
    if key is not None:
        operand("key", key, query, query.dtype, rank=4)
        operand("key", key, query, shape=(batch, length, key.shape[2], dim))
    operand("cos", cos, query, rank=3)
    width = cos.shape[2]
    if width % 2 or width > dim:
        raise ValueError(f"cos must have an even width of at most {dim}, not {width}")
    operand("sin", sin, query, cos.dtype, cos.shape)
    broadcasts("cos", cos, (batch, length, width))


def softcap(value: float) -> None:
    """As the ops take it, where 0 stands for none."""
    if not (isinstance(value, (int, float)) and 0 <= value <= LARGEST_FACTOR):
        raise ValueError(f"softcap must be above 0 and finite, not {value}")


def softcap_for_op(value: float | None) -> float:
    if value is None:
        return 0.0
    if value == 0:
        raise ValueError("softcap must be above 0, or None")
    softcap(value)
    return float(value)


def logit_options(logit_scale: float, cap: float) -> None:
    if not (isinstance(logit_scale, (int, float)) and 0 < logit_scale <= LARGEST_FACTOR):
        raise ValueError(f"logit_scale must be above 0 and finite, not {logit_scale}")
    softcap(cap)


def linear_cross_entropy(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, label_smoothing: float
) -> None:
    layer(("weight", "bias"), weight, bias, input, features(input))
    if weight.shape[0] == 0:
        raise ValueError("weight must have a row for at least one label")
    operand("target", target, input, torch.int64, input.shape[:-1])
    fraction("label_smoothing", label_smoothing)
