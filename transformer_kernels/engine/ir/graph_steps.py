"""The steps that only Dynamo's graphs have, whose tensors lie in whatever layout the code chose."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import functional
from ...functional import autocast, routing
from ...functional.mask_copies import distinct, kept, own
from .steps import Op, Rotary


@dataclass(frozen=True)
class Unknown(Op):
    """A call that no rule looks into. It stays in the graph as it is, so this step never runs."""


@dataclass(frozen=True)
class Sdpa(Op):
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
    ) -> Tensor:
        options: Any = {"scale": self.scale, "enable_gqa": self.enable_gqa}
        return functional.attention(query, key, value, mask, dropout_p, self.is_causal, **options)


class Term(NamedTuple):
    """What one operand does to the scores."""

    kind: Literal["factor", "divisor", "add", "fill", "keep"]
    number: float = 1.0  # by which the operand is multiplied, or with which its mask fills

    @property
    def is_factor(self) -> bool:
        return self.kind in ("factor", "divisor")

    @property
    def is_fill(self) -> bool:
        return self.kind in ("fill", "keep")


@dataclass(frozen=True)
class AttendSpelled(Op):
    """`softmax(scores) @ value`, with what the code would give in a row that sees no key.

    Its further inputs are one for each term, and then the sizes of the scores' leading axes, if
    the code joins or parts those. `spans` then says which of them each operand runs along.
    """

    input_names = ("query", "key", "value")  # the key is transposed, as the product takes it

    scale: float
    softcap: float | None
    dropout_p: float
    terms: tuple[Term, ...]
    spans: tuple[tuple[bool, ...] | None, ...] = ()

    @staticmethod
    def fills_are_a_mask(terms: tuple[Term, ...]) -> bool:
        """Whether a filled key has no weight in any row that sees another key."""
        fills = {x.number for x in terms if x.is_fill}
        return fills <= {-torch.inf} or (len(fills) == 1 and all(x.kind != "add" for x in terms))

    def __call__(self, *inputs: Any) -> Tensor:
        *inputs, dropout_p = inputs  # type: ignore[assignment]
        count, shape = 3 + len(self.terms), (*inputs[2].shape[:-2], inputs[0].shape[-2], -1)
        query, key, value, *operands = self._regrouped(inputs[:count], inputs[count:])
        dtype = autocast.autocast_dtype(query) or torch.promote_types(query.dtype, value.dtype)
        query, bias, visible, is_empty = self._with_terms(query, operands)
        # The heads' axes become one, so that a bias which the batch shares is not copied for it.
        leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        join = functools.partial(_with_one_axis_of_heads, leading=leading)
        out = functional.attention(
            join(query.to(dtype)), join(key.mT.to(dtype)), join(value.to(dtype)), join(visible),
            dropout_p, scale=self.scale, softcap=self.softcap, bias=join(bias),
        )  # fmt: skip
        out = out.unflatten(1, leading[1:]) if len(leading) > 2 else out
        if is_empty is not None:
            is_readable = is_empty.is_cpu and routing.can_read(is_empty)
            out = (
                torch.where(is_empty, torch.nan, out) if not is_readable or is_empty.any() else out
            )
        return out.reshape(shape) if self.spans else out

    def _regrouped(self, tensors: Any, sizes: Any) -> Any:
        if not self.spans:
            return tensors
        *sizes, _, _ = tensors[0].reshape(*sizes, *tensors[0].shape[-2:]).shape
        return [
            x
            if spans is None
            else x.reshape(
                *(n if y else 1 for n, y in zip(sizes, spans, strict=True)), *x.shape[-2:]
            )
            for x, spans in zip(tensors, self.spans, strict=True)
        ]

    def _with_terms(self, query: Tensor, operands: list[Any]) -> tuple[Any, ...]:
        """The query, the bias, the visible keys, and the rows in which every score is -inf."""
        bias, masks, as_mask = None, [], self.fills_are_a_mask(self.terms)
        for (kind, number), x in zip(self.terms, operands, strict=True):
            if kind in ("factor", "divisor"):
                query = query * x if kind == "factor" else query / x
                continue
            x = torch.atleast_2d(x if x.requires_grad else distinct(x))
            if kind == "add":
                term = x if x.is_floating_point() else x.float()
                term = term if number == 1 else term * number
                bias = kept(term) if bias is None else own(bias + term)
                continue
            masks.append(x if kind == "keep" else own(~x))
            if not as_mask:
                start = query.new_zeros(()) if bias is None else bias
                wide = torch.promote_types(start.dtype, torch.float32)
                bias = own(torch.where(masks[-1], start.to(wide), number))
        visible = functools.reduce(operator.and_, masks) if masks else None
        is_finite = any(x.is_fill and x.number > -torch.inf for x in self.terms)
        if is_finite:
            assert visible is not None
            # Where filled keys take the weight, their scores do not depend on the query.
            if bias is None:
                is_flat = ~visible.any(-1, keepdim=True)
                return torch.where(is_flat, 0, query), None, own(visible | is_flat), None
            tops = [torch.where(x, bias, -torch.inf).amax(-1, True) for x in (~visible, visible)]
            query, visible = torch.where(tops[0] >= tops[1], 0, query), None
        counted = visible if bias is None else bias != -torch.inf
        counted = counted if bias is None or visible is None else counted & visible
        return query, bias, visible, None if counted is None else ~counted.any(-1, keepdim=True)


def _with_one_axis_of_heads(x: Any, leading: Any) -> Any:
    if x is None or len(leading) <= 2:
        return x
    x = x[(None,) * (len(leading) + 2 - x.dim())]
    if all(routing.flag(size == 1) for size in x.shape[1:-2]):
        return x.flatten(1, -3)
    return x.expand(-1, *leading[1:], -1, -1).flatten(1, -3)


@dataclass(frozen=True)
class RotaryOfAnyLayout(Op):
    """`Rotary` of rows with up to three leading axes, whose tables are constant along one."""

    input_names, result_names = Rotary.input_names, Rotary.result_names

    rotary: Rotary

    def __call__(self, x: Tensor, key: None, cos: Tensor, sin: Tensor, *weights: Any) -> Any:
        """The rules give `x` an axis of one head, which is left out here."""
        cos, sin = (y[(None,) * (4 - y.dim())] for y in torch.broadcast_tensors(cos, sin))
        heads = next(axis for axis in (2, 1, 0) if routing.flag(cos.shape[axis] == 1))
        tokens = x.squeeze(-2)[(None,) * (5 - x.dim())].movedim(heads, 2)
        cos, sin = (y.squeeze(heads).expand(-1, tokens.shape[1], -1) for y in (cos, sin))
        out = self.rotary(tokens, None, cos, sin, *weights)[0]
        return out.movedim(2, heads).view(x.shape), None


@dataclass(frozen=True)
class Loss(Op):
    """A projection and its cross-entropy. The labels are in the order of the tokens."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    logit_scale: float
    softcap: float | None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        rows = x.reshape(*target.shape, x.shape[-1])
        return functional.linear_cross_entropy(rows, weight, target, bias=bias, **vars(self))


@dataclass(frozen=True)
class Rows(Op):
    """Some of the tokens, as a loss leaves out the last of each sequence."""

    def __call__(self, x: Tensor, *index: Any) -> Tensor:
        return x[index]
