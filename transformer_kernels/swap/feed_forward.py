"""Two projections around an activation, plain or gated, with any ending."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from .. import functional
from ..nn import children
from .block import Block, common_fields, match_ending
from .rule import Leaf, Parts
from .trace import Activate, Argument, Drop, Multiply, Project, Trace


@dataclass(frozen=True)
class FeedForward(Block):
    label = "feed-forward"

    first: str
    gate: str | None
    activation_path: str | None
    activation_name: str | None  # if the code names the function itself
    hidden_dropout: str | None

    def leaves(self) -> Iterator[Leaf]:
        yield self.first, children.read_linear
        yield self.gate, children.read_linear
        yield self.activation_path, children.read_activation
        yield self.hidden_dropout, children.read_dropout
        yield from Block.leaves(self)

    def mixes_dtypes(self, parts: Parts) -> bool:
        """T5 in float16 keeps its last projection wide."""
        dtype = parts[self.first].weight.dtype
        others = parts[self.gate or self.first], parts[self.ending.projection]
        return others[0].weight.dtype != dtype or others[1].weight.dtype != dtype

    def project(self, x: Tensor, parts: Parts) -> Tensor:
        first, last = parts[self.first], parts[self.ending.projection]
        w_gate, b_gate = parts[self.gate] or (None, None)
        return functional.feed_forward(
            x,
            first.weight,
            first.bias,
            last.weight,
            last.bias,
            activation=self.activation_name or parts[self.activation_path],
            w_gate=w_gate,
            b_gate=b_gate,
            dropout_p=parts[self.hidden_dropout] or 0.0,
        )


def match(module: nn.Module, method: str, trace: Trace) -> FeedForward | None:
    ending, hidden = match_ending(trace.result)
    dropout: str | None = None
    gate: str | None = None
    if isinstance(hidden, Drop):
        dropout, hidden = hidden.path, hidden.input
    match hidden:
        case Activate(Project(Argument(index), first), path, name):
            pass
        case Multiply(
            Activate(Project(other, gate), path, name), Project(Argument(index), first)
        ) | Multiply(
            Project(Argument(index), first), Activate(Project(other, gate), path, name)
        ) if other == Argument(index):
            pass
        case _:
            return None
    return FeedForward(
        **common_fields(module, method, trace),
        input=index,
        ending=ending,
        first=first,
        gate=gate,
        activation_path=path,
        activation_name=name,
        hidden_dropout=dropout,
    )
