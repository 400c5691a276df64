"""`nn.LayerNorm` and `nn.RMSNorm` on their own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import functional
from .classes import Method, Rule


@dataclass(frozen=True)
class Norm(Rule):
    label = "norm"

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(args[0]) not in (Tensor, nn.Parameter):
            return stock(module, *args, **kwargs)
        shape, weight = module.normalized_shape, module.weight
        if isinstance(module, nn.RMSNorm):
            return functional.rms_norm(args[0], shape, weight, module.eps)
        return functional.layer_norm(args[0], shape, weight, module.bias, module.eps)
