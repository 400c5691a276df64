"""`norm(dropout(projection(x)) + residual)`, as in BERT's output blocks."""

from dataclasses import dataclass

from torch import Tensor, nn

from .. import functional
from .block import Block, common_fields, match_ending
from .rule import Parts
from .trace import Argument, Trace


@dataclass(frozen=True)
class ResidualNorm(Block):
    label = "projection, residual and norm"

    def project(self, x: Tensor, parts: Parts) -> Tensor:
        return functional.linear(x, *parts[self.ending.projection])


def match(module: nn.Module, method: str, trace: Trace) -> ResidualNorm | None:
    ending, source = match_ending(trace.result)
    if ending.norm is None or not isinstance(source, Argument):
        return None
    return ResidualNorm(**common_fields(module, method, trace), input=source.index, ending=ending)
