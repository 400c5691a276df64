"""Under a head that reads first tokens, the last layer's feed-forward runs on those alone."""

from typing import Any

from torch import Tensor, nn

from ...backends.torch_private import is_compiled
from ..alias import alias
from . import private


class FirstTokens:
    """Stands in for the last layer's attention, and keeps `[batch, 1, width]` of its result."""

    def __init__(self, starts: Tensor | None) -> None:
        self._starts = starts  # of the sequences, if they are packed
        self.were_taken = False

    def within(self, encoder: Any) -> nn.Module:
        """The encoder to run. Hooks, such as FSDP's, must meet the layer itself."""
        *others, last = encoder.layer or [None]
        if last is None or private.has_foreign_hooks(last, besides=()) or is_compiled(last):
            return encoder
        self.attention = last.attention
        return alias(encoder, {"layer": [*others, alias(last, {"attention": self})]})

    def take(self, hidden: Tensor) -> Tensor:
        self.were_taken = True
        if self._starts is None:
            return hidden[:, :1]
        return hidden.index_select(1, self._starts).transpose(0, 1)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        hidden, *rest = self.attention(*args, **kwargs)
        return self.take(hidden), *rest
