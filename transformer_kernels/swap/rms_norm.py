"""The RMS norms that Llama and T5 spell out by hand, and that many other models copy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import functional
from ..backends.checks import KERNEL_DTYPES
from ..nn import children
from ..nn.drop_in import stock_type
from . import source
from .rule import Method, Rule

# Digests of the code that the tests have seen, and whose dtype the normalised input is rounded to
# before it meets the weight.
_KNOWN = {"50b8139e32eaccc8": "input", "7d0aec0d02d7f6bf": "weight"}


@dataclass(frozen=True)
class RMSNorm(Rule):
    label = "norm"

    rounds_to: str

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        # The TorchScript ONNX exporter takes the written-out form, and not torch's rms_norm.
        if kwargs or len(args) != 1 or not children.is_dense(args[0]) or torch.jit.is_tracing():
            return stock(module, *args, **kwargs)
        x, weight, eps = args[0], module.weight, module.variance_epsilon
        known = x.dtype in KERNEL_DTYPES and weight.dtype in KERNEL_DTYPES
        if not (known and children.are_ordinary(weight) and weight.shape == x.shape[-1:]):
            return stock(module, x)
        dtype = x.dtype if self.rounds_to == "input" else weight.dtype
        if x.dtype == weight.dtype == torch.float32:
            return functional.rms_norm(x, weight.shape, weight, eps)
        x = x if x.dtype == dtype else x.float()  # or the result would be rounded twice
        return weight * functional.rms_norm(x, weight.shape, None, eps).to(dtype)


def match(module: nn.Module) -> RMSNorm | None:
    if not hasattr(module, "variance_epsilon"):
        return None
    rounds_to = _KNOWN.get(source.digest(stock_type(module), "forward"))
    return None if rounds_to is None else RMSNorm(rounds_to)
