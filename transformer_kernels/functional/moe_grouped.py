"""The experts' two ops on torch's products, with no wait for the GPU and no sum in a random order.

They serve large batches where torch's grouped product is native, and replace a kernel that failed.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import checks, cuda
from ..backends.arguments import Moe, MoeBackward
from ..backends.torch_private import constant_when_compiling
from ..reference.moe import activated
from . import gradients, moe_gradients, routing
from .feed_forward_gradients import through_activation
from .products import as_rows

LARGE_BATCH = 512  # tokens. For fewer, the launches that our kernels save count for more
_NARROW_EXPERT = 2048  # hidden units
_ALIGNMENT, _MOST_GROUPS = 8, 1023  # of torch's grouped product


def has_grouped_product(architecture: int) -> bool:
    """On other GPUs, and in other dtypes than bfloat16, torch loops over groups on the host."""
    return architecture // 10 in (9, 10)


@constant_when_compiling
def _architecture(device_index: int) -> int:
    return cuda.architecture(device_index)


def _fits(weight: Tensor, may_stand_in: bool = False) -> bool:
    """A plan asks for its route with stand-ins, which have no strides, and each call asks again."""
    if not (weight.is_cuda and has_grouped_product(_architecture(weight.get_device()))):
        return False
    if weight.dtype != torch.bfloat16 or weight.dim() != 3 or not 0 < len(weight) <= _MOST_GROUPS:
        return False
    is_dense = weight.is_contiguous() or weight.mT.is_contiguous()
    is_dense = is_dense or (may_stand_in and not any(weight.stride()))
    if not (is_dense and all(size > 0 and size % _ALIGNMENT == 0 for size in weight.shape[1:])):
        return False
    return torch.compiler.is_compiling() or weight.storage_offset() % _ALIGNMENT == 0


def is_default_for(call: Moe) -> bool:
    """Whether "auto" leaves a call on a GPU to torch's grouped product."""
    tokens = call.input.shape[:-1].numel()
    if tokens < LARGE_BATCH or not all(
        _fits(x, may_stand_in=True) for x in (call.w_in, call.w_out)
    ):
        return False
    width = "narrow" if call.w_out.shape[2] <= _NARROW_EXPERT else "wide"
    kind = width + " training" * call.keep_products
    return not routing.pays_on_gpu("moe", call.input, kind, tokens)


class _Groups:
    """The tokens' choices, sorted by expert. A place is a choice's index in that order."""

    def __init__(self, call: Moe | MoeBackward) -> None:
        chosen, count = call.expert_indices.flatten(), len(call.w_in)
        self._shape = call.expert_indices.shape
        self._is_native = _fits(call.w_in) and _fits(call.w_out) and chosen.numel() > 0
        self.experts, self._order = chosen.clamp(0, count - 1).sort(stable=True)
        self._each = torch.arange(count, dtype=chosen.dtype, device=chosen.device)
        self._ends = torch.searchsorted(self.experts, self._each, right=True, out_int32=True)
        self._tokens = self._order // max(self._shape[-1], 1)
        self.weights = call.expert_weights.flatten().index_select(0, self._order).unsqueeze(1)
        places = torch.arange(len(chosen), device=chosen.device)
        self._places = torch.empty_like(places).scatter_(0, self._order, places)

    def gathered(self, by_token: Tensor) -> Tensor:
        return as_rows(by_token).index_select(0, self._tokens)

    def by_choice(self, by_place: Tensor) -> Tensor:
        return by_place.index_select(0, self._places).view(*self._shape, *by_place.shape[1:])

    def weighted(self, by_place: Tensor) -> Tensor:
        return torch.mul(by_place, self.weights).to(by_place.dtype)

    def _counts(self) -> Tensor:
        return self._ends - F.pad(self._ends[:-1], (1, 0))

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of one size, each with its expert and places. They are padded with a spare row."""
        total, counts = len(self._order), self._counts()
        height = max(-(-total // max(len(counts), 1)), 1)
        own_blocks = (counts + height - 1) // height
        last_blocks = own_blocks.cumsum(0)
        block = torch.arange(min(total, 2 * len(counts)), device=counts.device)
        expert = torch.searchsorted(last_blocks, block, right=True).clamp(max=len(counts) - 1)
        first = (self._ends - counts - (last_blocks - own_blocks) * height)[expert] + block * height
        places = first.unsqueeze(1) + torch.arange(height, device=counts.device)
        places = places.masked_fill(places >= self._ends[expert].unsqueeze(1), total)
        return zip(expert.unsqueeze(1), places, strict=True)

    def product(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Each place's row times its expert's matrix."""
        if self._is_native:
            return F.grouped_mm(rows, weight, offs=self._ends)
        padded, out = F.pad(rows, (0, 0, 0, 1)), rows.new_empty(len(rows) + 1, weight.shape[2])
        for expert, places in self._blocks():
            out[places] = padded[places] @ weight.index_select(0, expert)[0]
        return out[:-1]

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its own places."""
        if self._is_native:
            out = F.grouped_mm(left.T, right, offs=self._ends)
            if _architecture(left.get_device()) // 10 == 9:
                return out
            # On Blackwell torch gives garbage for an empty group.
            return out.masked_fill_((self._counts() == 0).view(-1, 1, 1), 0)
        out = left.new_zeros(len(self._each), left.shape[1], right.shape[1], dtype=torch.float32)
        wide_left, wide_right = (F.pad(x, (0, 0, 0, 1)).float() for x in (left, right))
        for expert, places in self._blocks():
            out.index_add_(0, expert, (wide_left[places].T @ wide_right[places]).unsqueeze(0))
        return out.to(left.dtype)

    def weight_gradient(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        is_transposed = weight.stride(1) < weight.stride(2)
        return self.outer(input, grad).mT if is_transposed else self.outer(grad, input)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return self.outer(grad.new_ones(len(grad), _ALIGNMENT), grad)[:, 0].contiguous()


def _hidden(call: Moe | MoeBackward, products: Tensor) -> Tensor:
    return activated(products, call.activation, call.gate, call.limit, call.alpha, call.up_offset)


def forward(call: Moe) -> tuple[Tensor, Tensor]:
    checks.expert_indices_on_device(call.expert_indices, len(call.w_in))
    groups = _Groups(call)

    def layer(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = groups.product(rows, weight.mT)
        return out if bias is None else out.add_(bias.index_select(0, groups.experts))

    input = groups.gathered(call.input)
    products = layer(groups.weighted(input) if call.weight_inputs else input, call.w_in, call.b_in)
    out = layer(_hidden(call, products), call.w_out, call.b_out)
    out = groups.by_choice(out if call.weight_inputs else out.mul_(groups.weights)).sum(-2)
    return out if call.residual is None else out + call.residual, products


def _through_hidden(call: MoeBackward, grad: Tensor) -> Tensor:
    """The gradient of the first product."""
    name, limit, is_interleaved = call.activation, call.limit, call.gate == "interleaved"

    def through(grad: Tensor, x: Tensor) -> Tensor:
        return through_activation(grad, x if call.alpha == 1 else x * call.alpha, name)

    if not call.gate:
        return through(grad, call.products)
    pairs = call.products.unflatten(1, (grad.shape[1], 2) if is_interleaved else (2, grad.shape[1]))
    gate, up = pairs.unbind(1 + is_interleaved)
    low, factor = (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)
    of_gate = through(grad * (factor + call.up_offset if call.up_offset else factor), low)
    of_up = grad * activated(low, name, None, None, call.alpha, 0.0)
    if limit:
        of_gate, of_up = torch.where(gate == low, of_gate, 0), torch.where(up == factor, of_up, 0)
    return torch.stack([of_gate, of_up], dim=1 + is_interleaved).flatten(1)


def backward(call: MoeBackward) -> list[Tensor | None]:
    for_input, for_weights, for_w_in, for_b_in, for_w_out, for_b_out = (
        bool(call.needs >> index & 1) for index in range(6)
    )
    groups, is_before = _Groups(call), call.weight_inputs
    grad_input = grad_weights = grad_w_in = grad_b_in = grad_w_out = grad_b_out = None
    grad_out, hidden = groups.gathered(call.grad_out), _hidden(call, call.products)
    if for_w_out:
        weighted = hidden if is_before else groups.weighted(hidden)
        grad_w_out = groups.weight_gradient(grad_out, weighted, call.w_out)
    if for_b_out:
        grad_b_out = groups.bias_gradient(grad_out if is_before else groups.weighted(grad_out))
    if call.needs & 0b1111:
        grad = groups.product(grad_out, call.w_out)
        if for_weights and not is_before:
            grad_weights = (grad * hidden).sum(1, dtype=torch.float32)
            if call.b_out is not None:
                bias = call.b_out.index_select(0, groups.experts)
                grad_weights += (grad_out * bias).sum(1, dtype=torch.float32)
        grad = _through_hidden(call, grad if is_before else grad.mul_(groups.weights))
        input: Any = None if call.input is None else groups.gathered(call.input)
        if for_w_in:
            weighted = groups.weighted(input) if is_before else input
            grad_w_in = groups.weight_gradient(grad, weighted, call.w_in)
        if for_b_in:
            grad_b_in = groups.bias_gradient(grad)
        if for_input or (for_weights and is_before):
            grad = groups.product(grad, call.w_in)
            if for_weights and is_before:
                grad_weights = (grad * input).sum(1, dtype=torch.float32)
            grad_input = groups.by_choice(grad.mul_(groups.weights) if is_before else grad).sum(-2)
    if grad_weights is not None:
        grad_weights = groups.by_choice(grad_weights).to(call.expert_weights.dtype)
    return [grad_input, grad_weights, grad_w_in, grad_b_in, grad_w_out, grad_b_out]


class _Grouped(torch.autograd.Function):
    """It saves what the kernel does, where torch's own formulas would keep the gathered tokens."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call = Moe(*arguments)
        with torch.autocast(call.input.device.type, enabled=False):
            out, products = forward(call)
        moe_gradients.save(ctx, call, products)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad_out.device.type, enabled=False):
            grads = moe_gradients.differentiate(lambda *x: backward(MoeBackward(*x)), ctx, grad_out)
        return gradients.where_needed(ctx, grads)


def with_grouped_products(call: Moe) -> Tensor:
    return _Grouped.apply(*call)
