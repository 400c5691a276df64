"""The fused loss's plan, the same on every device: a chunk of logits at a time, in one buffer.

A row whose target is outside the vocabulary counts as ignored. Gradients are summed in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import arguments, outputs
from .extension import NAMESPACE, ops

# Each chunk rereads the whole weight and its gradient, so a chunk must hold many rows.
CHUNK_BYTES = {"cpu": 128 << 20, "cuda": 512 << 20}
MIN_CHUNK_ROWS = 256
# Probabilities over a large vocabulary are below float16's normal range until they are scaled.
_FLOAT16_BOOST = 2.0**14
# A loss's slope in one logit is at most 1, and an entropy's a quarter of the vocabulary's log.
_STEEPEST_ENTROPY = 8.0


class LossOptions(NamedTuple):
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 stands for none


def _run(
    call: arguments.Loss | arguments.LossBackward,
    grads: Sequence[Tensor],
    factors: Tensor,
    entropy_factors: Tensor | None = None,
    statistics: Tensor | None = None,
) -> Tensor:
    """Returns each row's loss, and fills the `statistics`.

    Those of `grads` that are not empty are of `losses @ factors + entropy @ entropy_factors`.
    """
    input, weight, bias, target = call.input, call.weight, call.bias, call.target
    options = LossOptions(call.label_smoothing, call.logit_scale, call.softcap)
    tokens, vocabulary = input.shape[0], weight.shape[0]
    grad_input, grad_weight, grad_bias = (x if x.numel() else None for x in grads)
    wanted = [x for x in grads if x.numel()]
    if tokens == 0:
        for grad in wanted:
            grad.zero_()
        return factors.new_empty(0)

    pitch = -(-vocabulary // 64) * 64  # cuBLAS is slow on rows that are not aligned
    most = max(CHUNK_BYTES[input.device.type] // (pitch * input.element_size()), MIN_CHUNK_ROWS)
    rows = -(-tokens // -(-tokens // most))  # equal chunks
    buffer = input.new_empty(rows, pitch)[:, :vocabulary]
    boost = _FLOAT16_BOOST / options.logit_scale if input.dtype == torch.float16 else 1.0
    boosted = [x * boost if wanted and x is not None else None for x in (factors, entropy_factors)]
    if grad_bias is not None:
        grad_bias.zero_()

    losses = []
    for first in range(0, tokens, rows):
        chunk = slice(first, first + rows)
        x = input[chunk]
        logits = buffer[: len(x)]
        ops.product_into(logits, x, weight.T, None if bias is None else bias.expand_as(logits))
        multiples = (None if y is None else y[chunk] for y in boosted)
        found = ops.cross_entropy_rows(
            logits, target[chunk], *multiples, *options, statistics is not None
        )
        losses.append(found[0])
        if statistics is not None:
            statistics[chunk] = found[1]
        if grad_input is not None:
            ops.product_into(grad_input[chunk], logits, weight, None)
        if grad_weight is not None:
            ops.product_into(grad_weight, logits.T, x, grad_weight if first else None)
        if grad_bias is not None:
            total = grad_bias.unsqueeze(0)
            ops.product_into(total, x.new_ones(1, len(x)), logits, total)
    for grad in wanted if boost != 1 else ():
        grad.div_(boost)
    return torch.cat(losses)


def _forward(call: arguments.Loss) -> tuple[Tensor, ...]:
    _, statistics, *grads = outputs.linear_cross_entropy_forward(call)
    ones = call.input.new_ones(len(call.target), dtype=torch.float32)
    losses = _run(call, grads, ones, statistics=statistics if call.with_statistics else None)
    return losses.sum() if call.reduce else losses, statistics, *grads


def _backward(call: arguments.LossBackward) -> tuple[Tensor, ...]:
    grads = outputs.linear_cross_entropy_backward(call)
    sizes, grad_entropy = call.grad_losses, call.grad_entropy
    if grad_entropy is not None:
        sizes = torch.cat([sizes, grad_entropy * _STEEPEST_ENTROPY])
    # The logits' gradient is held in their dtype, so a loss scale must stay out of it.
    # One that is not finite must stay in its own row.
    sizes = sizes.abs().nan_to_num(nan=0, posinf=0)
    largest = torch.nn.functional.pad(sizes, (0, 1), value=torch.finfo(torch.float32).tiny).max()
    entropy_factors = None if grad_entropy is None else grad_entropy / largest
    _run(call, grads, call.grad_losses / largest, entropy_factors)
    return tuple(grad.mul_(largest) for grad in grads)


_library = torch.library.Library(NAMESPACE, "IMPL")
for _device in ("CPU", "CUDA"):
    _library.impl("linear_cross_entropy_forward", lambda *x: _forward(arguments.Loss(*x)), _device)
    _library.impl(
        "linear_cross_entropy_backward", lambda *x: _backward(arguments.LossBackward(*x)), _device
    )
