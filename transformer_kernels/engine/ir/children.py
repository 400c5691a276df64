"""The step that calls a child as it is: a user's module, or one with hooks or unusual weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plain import is_dense
from ..redirect import redirecting
from .steps import Op


class ChildResult(NamedTuple):
    """What a child returns: a row for each token that it was given, perhaps first in a tuple."""

    width: int
    dtype: torch.dtype
    others: tuple[bool, ...] | None = None  # of a tuple: whether each further item is there

    @classmethod
    def of(cls, result: Any, given: Tensor) -> "ChildResult | None":
        """None for anything else, which no plan can go on with."""
        out, *others = result if type(result) is tuple and result else [result]
        if not (is_dense(out) and out.dim() and out.device == given.device):
            return None
        if out.shape[:-1] != given.shape[:-1]:
            return None
        present = tuple(x is not None for x in others) if result is not out else None
        return cls(out.shape[-1], out.dtype, present)


def arrived(result: Any) -> Any:
    """A sharded child returns a stand-in while its collective runs. Any op on it waits for that."""
    return result.clone() if type(result).__name__ == "AsyncCollectiveTensor" else result


class UnexpectedResult(Exception):
    """A child has returned something else than the plan was made for."""

    deed = "returned another shape or dtype than before"

    def __init__(self, path: str, result: Any) -> None:
        super().__init__(f"{path} {self.deed}")
        self.path, self.result = path, result
        self.done: list[Any] = []  # the earlier steps that had effects, with their results


class LayerChanged(UnexpectedResult):
    deed = "changed its layer in the middle of a call"


@dataclass(frozen=True)
class CallChild(Op):
    """Takes the child, its tokens and its other arguments. The last of all are the keywords'."""

    has_effects = True

    path: str
    expected: ChildResult | None = None  # None where every later step takes any operands
    keywords: tuple[str, ...] = ()
    rank: int | None = None  # at which the child sees its tokens, their leading dimensions merged
    copies: bool = False  # as the layer did
    is_saved: bool = False  # attention's backward pass needs the input, which a hook may edit
    contiguous: bool = False

    @property
    def results(self) -> int:
        return 1 + len(self.expected.others or ()) if self.expected else 1

    @property
    def dtype(self) -> torch.dtype | None:
        return self.expected and self.expected.dtype

    def merged(self, x: Tensor) -> Tensor:
        return x if self.rank is None else x.flatten(0, x.dim() - self.rank)

    def __call__(self, child: Any, x: Tensor, *others: Any) -> Any:
        given = self.merged(x).contiguous() if self.contiguous else self.merged(x)
        given = given.clone() if self.copies or (self.is_saved and x.requires_grad) else given
        values, count = (given, *others), 1 + len(others) - len(self.keywords)
        with redirecting(x):
            result = child(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))
        if self.expected is None:
            return result
        if ChildResult.of(result := arrived(result), given) != self.expected:
            raise UnexpectedResult(self.path, result)
        out, *rest = [result] if self.expected.others is None else result
        # Later steps split its features by views, which its own strides might not allow.
        out = out.contiguous().view(*x.shape[:-1], self.expected.width)
        return (out, *rest) if rest else out
