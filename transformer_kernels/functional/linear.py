"""Projections. On AMD processors torch's own are far from the peak."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import checks
from ..backends.arguments import Linear, Qkv
from . import autocast, gradients, routing
from .linear_gradients import linear_forward, qkv_forward


def route_of(kind: str, tensors: Sequence[Any]) -> routing.Route:
    """`kind` is "plain", "residual" or "qkv". On a GPU a plain product is cuBLAS's."""
    input = tensors[0]
    if input.is_cuda and kind == "plain":
        return "torch"
    route = routing.choose("linear", tensors)
    if route != "either":
        return route
    tokens = math.prod(input.shape[:-1])
    if input.is_cpu:
        # As in `layer_norm`, frozen weights take one route with gradients and without.
        use = "training" if gradients.are_needed(*(tensors[1:] or tensors)) else "inference"
        return "native" if routing.pays_on_cpu("linear", input, use, tokens) else "torch"
    return "native" if routing.pays_on_gpu("linear", input, kind, tokens) else "torch"


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> Tensor:
    """`F.linear` for a two-dimensional weight of any strides, which is read where it lies.

    `residual` has the result's shape, and is added to it before it is rounded.
    """
    checks.are_tensors(input=input, weight=weight)
    checks.are_tensors_or_none(bias=bias, residual=residual)
    if residual is None and (input.is_cuda or input.is_nested):
        return F.linear(input, weight, bias)
    input, weight, bias = autocast.narrow(input, weight, bias)
    call = Linear(input, weight, bias, residual)
    if route_of("plain" if residual is None else "residual", call) == "native":
        return linear_forward(*call)
    checks.shapes(call)
    out = F.linear(input, weight, bias)
    return out if residual is None else out + residual


def project_qkv(
    input: Tensor,
    w_query: Tensor,
    b_query: Tensor | None,
    w_key: Tensor,
    b_key: Tensor | None,
    w_value: Tensor,
    b_value: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`linear` of one input with three weights, in one launch. Their widths may differ."""
    checks.are_tensors(input=input, w_query=w_query, w_key=w_key, w_value=w_value)
    checks.are_tensors_or_none(b_query=b_query, b_key=b_key, b_value=b_value)
    call = Qkv(*autocast.narrow(input, w_query, b_query, w_key, b_key, w_value, b_value))
    if route_of("qkv", call) == "native":
        return qkv_forward(*call)
    checks.shapes(call)
    return three_products(*call)


def three_products(x: Tensor, w_q: Any, b_q: Any, w_k: Any, b_k: Any, w_v: Any, b_v: Any) -> Any:
    return F.linear(x, w_q, b_q), F.linear(x, w_k, b_k), F.linear(x, w_v, b_v)
