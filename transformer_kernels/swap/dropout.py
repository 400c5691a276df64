"""`nn.Dropout` on its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import functional
from .rule import Method, Rule


@dataclass(frozen=True)
class Dropout(Rule):
    label = "dropout"

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor or module.inplace:
            return stock(module, *args, **kwargs)
        return functional.dropout(args[0], module.p) if module.training else args[0]
