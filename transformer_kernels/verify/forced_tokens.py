"""Makes several runs of `generate` take the same tokens, so that their scores can be compared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

_STEPS = 8
_LEFT_OUT = ("max_length", "min_length", "min_new_tokens")


class ForcedTokens:
    """The first run picks the likeliest tokens. In 16 bits the next might round another way."""

    def __init__(self) -> None:
        self._tokens: list[Tensor] = []

    def scores(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen: list[Tensor] = []

        def force(_: Tensor, scores: Tensor) -> Tensor:
            if len(seen) == len(self._tokens):
                self._tokens.append(scores.argmax(dim=1, keepdim=True))
            forced = torch.full_like(scores, -torch.inf).scatter_(1, self._tokens[len(seen)], 0)
            seen.append(scores.clone())
            return forced

        kwargs = {name: x for name, x in kwargs.items() if name not in _LEFT_OUT}
        kwargs["max_new_tokens"] = min(kwargs.get("max_new_tokens") or _STEPS, _STEPS)
        own = kwargs.get("logits_processor") or []
        generate(*args, **kwargs | {"logits_processor": LogitsProcessorList([*own, force])})
        return {"scores": torch.cat(seen)}
